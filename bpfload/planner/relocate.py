"""Gathers a program's functions, with their references to the kernel resolved."""

from __future__ import annotations

from collections.abc import Mapping
from functools import cache, cached_property
from typing import TYPE_CHECKING

from bpfload.asm.insn import Function, Insn
from bpfload.asm.refs import CoreRef, ExternRef, FunctionRef, Poison
from bpfload.errors import RelocationError, within
from bpfload.formats.btf.types import Kind
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.notes import Notes
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.planner.kernel_refs import KernelRefs

MAX_FUNCTIONS = 256  # the kernel's limit for one program
_EXCEPTION_TAG = "exception_callback:"
_WHOLE_DECLARATION = 0xFFFF_FFFF  # a tag on a parameter has its index instead


class Relocator:
    def __init__(
        self, spec: ObjectSpec, target: Target, notes: Notes, constants: Mapping[str, object] = {}
    ) -> None:
        self._spec, self._target, self._notes, self._constants = spec, target, notes, constants
        self._function = cache(self._relocated)  # programs share their callees

    def link(self, name: str) -> tuple[Function, ...]:
        """A function, then all that it reaches, depth first as libbpf orders them."""
        linked: dict[str, Function] = {}
        pending = [*self._exception_callbacks(name), name]
        while pending:
            if (current := pending.pop()) in linked:
                continue
            if len(linked) == MAX_FUNCTIONS:
                cause = f"the kernel allows {MAX_FUNCTIONS}"
                raise RelocationError("it calls too many functions", cause, "inline some")
            linked[current] = self._function(current)
            refs = (insn.ref for insn in reversed(linked[current].insns))
            pending += [ref.name for ref in refs if isinstance(ref, FunctionRef)]
        return tuple(linked.values())

    @property
    def kconfig(self) -> dict[int, bytes]:
        """The values of the __kconfig externs, by offset."""
        return self.kernel_refs.kconfig if self._spec.externs else {}

    @cached_property
    def kernel_refs(self) -> KernelRefs:
        from bpfload.planner.kernel_refs import KernelRefs  # generated code has no such references

        return KernelRefs(self._spec, self._target, self._notes, self._constants)

    def _exception_callbacks(self, name: str) -> list[str]:
        """Return the function that bpf_throw ends in. Only a tag on the program names it."""
        found = self._tagged_callbacks.get(self._spec.functions[name].type_id, [])
        if len(found) > 1:
            what = f"{name} has {len(found)} exception callbacks"
            raise RelocationError(what, "the kernel allows one", "remove the other tags")
        if found and found[0] not in self._spec.functions:
            what = f"the exception callback {found[0]} is not defined"
            raise RelocationError(what, remedy="define it as a global __noinline function")
        return found

    @cached_property
    def _tagged_callbacks(self) -> dict[int, list[str]]:
        tagged: dict[int, list[str]] = {}
        for tag in self._spec.btf.of_kind(Kind.DECL_TAG) if self._spec.btf else ():
            if tag.name.startswith(_EXCEPTION_TAG) and tag.words[3] == _WHOLE_DECLARATION:
                tagged.setdefault(tag.target.id, []).append(tag.name.removeprefix(_EXCEPTION_TAG))
        return tagged

    def _relocated(self, name: str) -> Function:
        function = self._spec.functions[name]
        insns: list[Insn] = []
        source = None
        for insn in function.insns:
            source = insn.source or source
            if isinstance(insn.ref, CoreRef | ExternRef | Poison):
                with within(f"{source.file}:{source.line}" if source else f"function {name}"):
                    insns += self.kernel_refs.resolved(insn, insn.ref)
            else:
                insns.append(insn)
        return function._replace(insns=tuple(insns))
