"""Finds the type of a buffer's events: by name, or where only one can be meant."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence

from bpfload.abi.helpers import Helper
from bpfload.asm import opcodes as op
from bpfload.asm.insn import Insn
from bpfload.asm.refs import Label, MapRef
from bpfload.btf.table import Btf
from bpfload.btf.types import COMPOSITES, ENUMS, Kind, Type
from bpfload.errors import UsageError, suggest
from bpfload.linker.model import Plan
from bpfload.spec.model import ObjectSpec

Sizes = dict[str, set[int | None]]  # for each buffer; None stands for a size that varies
_Registers = dict[int, int | str]  # those known to hold a constant, or a map

# The registers that hold the map and the size.
_SENDERS: dict[int, tuple[int, int]] = {
    Helper.perf_event_output: (2, 5),
    Helper.skb_output: (2, 5),
    Helper.xdp_output: (2, 5),
    Helper.ringbuf_output: (1, 3),
    Helper.ringbuf_reserve: (1, 2),
    Helper.ringbuf_reserve_dynptr: (1, 2),
}
_KEYWORDS = {"struct": (Kind.STRUCT,), "union": (Kind.UNION,), "enum": ENUMS}
_ANY_KIND = (*COMPOSITES, *ENUMS, Kind.TYPEDEF, Kind.INT, Kind.FLOAT)
# Up to this size, unrelated structs are often equally large.
_COMMON_SIZE = 16


def named(btf: Btf | None, name: str) -> Type:
    """The type that C would call `name`. The keyword `struct` may be left out."""
    if "{" in name:
        from bpfload.btf.declaration import declare

        return declare(name, btf)
    if btf is None:
        raise UsageError(f"cannot find {name!r}", "the object has no BTF", "compile it with -g")
    keyword, *rest = name.split() or [""]
    bare = " ".join(rest if keyword in _KEYWORDS else [keyword, *rest])
    if found := btf.first(bare, *_KEYWORDS.get(keyword, _ANY_KIND)):
        return found
    known = [str(type_) for type_ in btf.of_kind(*COMPOSITES, Kind.TYPEDEF) if type_.name]
    supply = f"write it out, as in `struct {{ u32 pid; }}`, or declare `{name} *unused;` in the C"
    close = suggest(name, known, supply)
    raise UsageError(
        f"the object has no type {name!r}",
        "BTF keeps only the types that globals, maps and function signatures use",
        close if close == supply else f"{close}; or {supply}",
    )


def sent_sizes(plan: Plan) -> Sizes:
    """The sizes that the programs pass when they send an event."""
    sizes: Sizes = defaultdict(set)
    functions = {f.name: f for program in plan.programs for f in program.functions}
    for function in functions.values():
        for buffer, size in _sends(function.insns):
            sizes[buffer].add(size)
    return dict(sizes)


def inferred(spec: ObjectSpec, buffer: str, sizes: Sizes) -> Type | None:
    """None unless the evidence points at a single type: a wrong one would give wrong values."""
    sent = sizes.get(buffer) or {None}
    declared = spec.maps[buffer].value_type if buffer in spec.maps else None
    if declared and declared.resolved.kind in COMPOSITES:
        return declared
    if spec.btf is None or len(sent - {None}) > 1:
        return None
    size = next(iter(sent - {None}), None)
    rivals = [other for name, other in sizes.items() if name != buffer]
    if any(size is None or size in other for other in rivals):
        return None
    for candidates in _candidates(spec, spec.btf, size):
        structs = {t.resolved.id: t for t in candidates if t.resolved.kind in COMPOSITES}
        if fitting := [t for t in structs.values() if size in (None, t.size)]:
            return fitting[0] if len(fitting) == 1 else None
    return None


def _candidates(spec: ObjectSpec, btf: Btf, size: int | None) -> Iterator[list[Type]]:
    """Types that the author may have meant, from the strongest evidence to the weakest."""
    variables = {v.name: v.type for v in spec.variables.values() if v.type}
    yield [_pointee(type_) for name, type_ in variables.items() if "unused" in name.lower()]
    pointed_at = [_pointee(t) for t in variables.values() if t.resolved.kind == Kind.PTR]
    others = [*variables.values(), *(m.value_type for m in spec.maps.values() if m.value_type)]
    for function in spec.functions.values():
        if function.type_id and function.name not in spec.programs:
            others += [_pointee(p.type) for p in btf[function.type_id].target.parameters]
    yield [t for t in pointed_at + others if "event" in (t.name + t.resolved.name).lower()]
    if size:
        yield pointed_at
    if size and size > _COMMON_SIZE:
        yield others


def _pointee(type_: Type) -> Type:
    target = type_.resolved.target if type_.resolved.kind == Kind.PTR else type_
    return target.resolved if target.resolved.name else target


def _sends(insns: Sequence[Insn]) -> Iterator[tuple[str, int | None]]:
    """Follow constants and maps through the registers, in one pass."""
    loop_heads = _loop_heads(insns)
    arriving: dict[Label, list[_Registers]] = defaultdict(list)
    known: _Registers | None = {}  # None where the previous instruction does not lead here
    for insn in insns:
        if insn.labels or known is None:
            paths = [state for label in insn.labels for state in arriving[label]]
            paths += [] if known is None else [known]
            known = _common(paths) if loop_heads.isdisjoint(insn.labels) else {}
        if insn.is_call and insn.ref is None and insn.imm in _SENDERS:
            buffer, size = (known.get(register) for register in _SENDERS[insn.imm])
            if isinstance(buffer, str):
                yield buffer, size if isinstance(size, int) else None
        if isinstance(insn.ref, Label):
            arriving[insn.ref].append(dict(known))
        if insn.opcode in (op.JMP | op.JA, op.JMP | op.EXIT, op.JUMP_LONG):
            known = None
        else:
            _step(known, insn)


def _step(known: _Registers, insn: Insn) -> None:
    family = insn.opcode & op.CLASS_MASK
    value: int | str | None = None
    if insn.is_call:
        for register in range(6):
            known.pop(register, None)
    elif family in (op.JMP, op.JMP32, op.ST, op.STX):
        return
    elif isinstance(insn.ref, MapRef):
        value = insn.ref.name
    elif family in (op.ALU, op.ALU64) and insn.opcode & op.OPERATION_MASK == op.MOV:
        value = known.get(insn.src) if insn.opcode & op.X else insn.imm
    if value is None:
        known.pop(insn.dst, None)
    else:
        known[insn.dst] = value


def _loop_heads(insns: Iterable[Insn]) -> set[Label]:
    passed: set[Label] = set()
    heads = set()
    for insn in insns:
        passed.update(insn.labels)
        if isinstance(insn.ref, Label) and insn.ref in passed:
            heads.add(insn.ref)
    return heads


def _common(paths: list[_Registers]) -> _Registers:
    first = paths[0] if paths else {}
    return {r: value for r, value in first.items() if all(p.get(r) == value for p in paths)}
