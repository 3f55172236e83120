"""System calls as the leaves of a tree: two raw tracepoints, and the meaning of their words."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from functools import cache
from typing import Any

from bpfload.asm.encoding import signed
from bpfload.formats.abi import syscalls
from bpfload.formats.abi.arch import Arch
from bpfload.formats.tracepoints import TracepointField, fields_of
from bpfload.lang import ir
from bpfload.lang.model import Fetch, ProbeEvent, Site
from bpfload.lang.types import STRING, integer
from bpfload.lang.values import HexNumber
from bpfload.query.calls import failures
from bpfload.query.calls.roles import SiteRole, Step
from bpfload.target import Target

_LONG = integer(8, signed=True)
_TEXTS = 2  # a path is among a call's first arguments
_NARROW = ("int", "unsigned int", "unsigned", "umode_t", "u32", "pid_t", "uid_t", "gid_t")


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
        if (fields := self._parameters(name)) is None:
            return {f"arg{n}": HexNumber(values[f"arg{n}"] % (1 << 64)) for n in range(6)}
        return {field.name: _typed(field, n, values) for n, field in enumerate(fields)}

    def _read_parameters(self, name: str) -> list[TracepointField] | None:
        spelt = {ours: theirs for theirs, ours in syscalls.TRACEFS_NAMES.items()}.get(name, name)
        description = self._target.tracepoint_format("syscalls", f"sys_enter_{spelt}")
        own = (f for f in fields_of(description or "") if not f.name.startswith("__"))
        return [field for field in own if not field.is_dynamic] if description else None


def _typed(field: TracepointField, position: int, values: Mapping[str, Any]) -> Any:
    word = values[f"arg{position}"]
    text = values.get(f"text{position}")
    if field.type == "const char *" and "name" in field.name.replace("path", "name"):
        return HexNumber(word % (1 << 64)) if text is None else text
    if "*" in field.type or field.name in ("addr", "brk", "start"):
        return HexNumber(word % (1 << 64))
    return signed(word, 32) if field.type.removeprefix("const ") in _NARROW else word
