"""`__arg_ctx` for kernels before 6.8, which know a context only by the name of its struct."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection
from functools import cache

from bpfload.formats.abi.bpf import ProgType
from bpfload.formats.btf.types import GLOBAL, STATIC, Kind, Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.objects.spec import CONTEXT_TAG
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.target import Target


def name_contexts(plan: DraftPlan) -> None:
    """Declare each tagged function anew, for each type of program that calls it."""
    btf, writer = plan.spec.btf, plan.btf
    assert btf and writer
    tagged: dict[int, set[int]] = defaultdict(set)  # function -> the indexes of its parameters
    for tag in btf.find(CONTEXT_TAG, Kind.DECL_TAG):
        tagged[tag.target.id].add(tag.words[3])

    @cache
    def declaration(type_id: int, prog_type: ProgType) -> int:
        name = _context_name(plan.target, prog_type)
        return _declare(writer, btf[type_id], tagged[type_id], name)

    def fitted(draft: Draft) -> Draft:
        entry, *callees = draft.functions
        for index, callee in enumerate(callees):
            if callee.is_global and callee.type_id in tagged:
                type_id = declaration(callee.type_id, draft.kind.prog_type)
                callees[index] = callee._replace(type_id=type_id)
        return draft._replace(functions=(entry, *callees))

    plan.wrap(fitted)


def _context_name(target: Target, prog_type: ProgType) -> str:
    """It is in the table that the verifier itself reads. Some types of program have none."""
    kernel = target.hook_btf()
    table = kernel and kernel.first("bpf_ctx_convert", Kind.STRUCT)
    member = table and table.member(f"BPF_PROG_TYPE_{prog_type.name}_prog")
    return member.type.name if member and member.type.resolved.kind == Kind.STRUCT else ""


def _declare(writer: BtfWriter, function: Type, contexts: Collection[int], name: str) -> int:
    prototype = function.target
    if not name:
        # A static function is verified with each caller, whose context it then gets.
        return writer.add(Kind.FUNC, function.name, prototype.id, vlen=STATIC)
    context = writer.pointer(writer.composite(name, 0, []))
    parameters = [
        (parameter.name, context if index in contexts else parameter.type.id)
        for index, parameter in enumerate(prototype.parameters)
    ]
    fitted = writer.prototype(prototype.target.id, parameters)
    return writer.add(Kind.FUNC, function.name, fitted, vlen=GLOBAL)
