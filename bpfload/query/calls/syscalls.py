"""System calls as the leaves of a tree: two raw tracepoints, and the meaning of their words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache, partial
from typing import Any

from bpfload.asm.encoding import signed
from bpfload.formats.abi import syscalls
from bpfload.formats.abi.arch import Arch
from bpfload.formats.tracepoints import TracepointField, fields_of
from bpfload.lang import ir
from bpfload.lang.field_types import type_at_system_call
from bpfload.lang.model import Fetch, ProbeEvent, Site
from bpfload.lang.type_lookup import find_in_btf
from bpfload.lang.types import STRING, SourceType, integer
from bpfload.lang.values import HexNumber
from bpfload.query.calls import failures
from bpfload.query.calls.roles import SiteRole, Step
from bpfload.target import Target

_LONG = integer(8, signed=True)
_TEXTS = 2  # a path is among a call's first arguments
_MINUS_ONE = 0xFFFF_FFFF  # even where a descriptor or an id is unsigned

_Parameter = tuple[TracepointField, SourceType]


def saved_register(name: str, arch: Arch) -> ir.Value:
    """The program's register, at either tracepoint."""
    return ir.Load(ir.binary("+", ir.DirectLoad(ir.CONTEXT), arch.pt_regs[name]), 8, False)


def syscall_sites(arch: Arch) -> Iterator[tuple[Site, SiteRole]]:
    passed = ("r10" if name == "cx" else name for name in arch.arguments[:6])
    words = [saved_register(name, arch) for name in passed]
    second = ir.DirectLoad(ir.binary("+", ir.CONTEXT, 8))
    fetches = (
        Fetch("number", "the call's number", _LONG, second),
        *(Fetch(f"arg{n}", f"argument {n}", _LONG, word) for n, word in enumerate(words)),
        *(
            Fetch(f"text{n}", f"text {n}", STRING, ir.CString(words[n], True))
            for n in range(_TEXTS)
        ),
    )
    # On arm64 a function that has no frame leaves the stack pointer as it was.
    frame = ir.binary("-", saved_register(arch.stack_pointer, arch), 1)
    yield _site("sys_enter", fetches), SiteRole(Step.SYSCALL, frame=frame)
    result = Fetch("retval", "the call's result", _LONG, second)
    yield (
        _site("sys_exit", (result,)),
        SiteRole(Step.SYSCALL_RETURN, frame=frame, failure=failures.ERRNO),
    )


def _site(name: str, fetches: tuple[Fetch, ...]) -> Site:
    event = ProbeEvent("raw_tp", "raw_tp", name)
    return Site(str(event), 0, fetches=fetches, event=event)


class SyscallNames:
    """The names of the calls and of their parameters, as tracefs has them."""

    def __init__(self, target: Target) -> None:
        self._target, self._parameters = target, cache(self._read_parameters)
        self._names = {number: name for name, number in syscalls.numbers(target.arch.name).items()}

    def name(self, values: Mapping[str, Any]) -> str:
        return self._names.get(values["number"], f"syscall_{values['number']}")

    def arguments(self, name: str, values: Mapping[str, Any]) -> dict[str, Any]:
        if (parameters := self._parameters(name)) is None:
            return {f"arg{n}": HexNumber(values[f"arg{n}"] % (1 << 64)) for n in range(6)}
        return {f.name: _typed(f, type_, n, values) for n, (f, type_) in enumerate(parameters)}

    def _read_parameters(self, name: str) -> list[_Parameter] | None:
        spelt = {ours: theirs for theirs, ours in syscalls.TRACEFS_NAMES.items()}.get(name, name)
        description = self._target.tracepoint_format("syscalls", f"sys_enter_{spelt}")
        own = (f for f in fields_of(description or "") if not f.name.startswith("__"))
        find = partial(find_in_btf, self._target.btf())
        typed = [(field, type_at_system_call(field, find)) for field in own if not field.is_dynamic]
        return typed if description else None


def _typed(
    field: TracepointField, type_: SourceType, position: int, values: Mapping[str, Any]
) -> Any:
    word = values[f"arg{position}"]
    text = values.get(f"text{position}")
    if field.type == "const char *" and "name" in field.name.replace("path", "name"):
        return HexNumber(word % (1 << 64)) if text is None else text
    if "*" in field.type or field.name in ("addr", "brk", "start"):
        return HexNumber(word % (1 << 64))
    if (bits := 8 * type_.size) >= 64:
        return word
    low = word % (1 << bits)
    return signed(low, bits) if type_.signed or low == _MINUS_ONE else low
