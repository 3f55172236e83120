"""Writes out the user stacks that come with calls, for the formatter in C."""

from __future__ import annotations

import json
import sys

from bpfload import text
from bpfload.formats.abi.arch import Arch
from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.kernel.python_ring import PythonRing
from bpfload.kernel.session import Session
from bpfload.stacks.resolver import CallStack, StackResolver

_INDENT = " " * 26


class StackWriter(StackResolver):
    def __init__(self, arch: Arch, session: Session) -> None:
        super().__init__()
        self.follow_python(PythonRing.of(session))
        self.as_json, self._arch = False, arch

    def watch(self, pid: int | None, inherit: bool) -> None:
        self.follow(MappingWatcher(self.symbolizer, pid, inherit=inherit))

    def __call__(self, pid: int, time_ns: int, data: bytes) -> bytes:
        """`data` is the number of the Python stack, pt_regs, and then the stack."""
        size = 8 + self._arch.pt_regs_size
        if len(data) < size:
            return b""
        python = int.from_bytes(data[:8], sys.byteorder)
        stack = self.from_copy(pid, time_ns, self._arch, data[8:size], data[size:], python)
        return (_json(stack) if self.as_json else _text(stack)).encode()


def _json(stack: CallStack) -> str:
    rows = [{**frame.row(), "address": frame.address} for frame in stack.frames]
    return f', "stack": {json.dumps(rows)}, "stack_complete": {json.dumps(stack.complete)}'


def _text(stack: CallStack) -> str:
    lines = [str(f) if f.language else f"{f} ({f.dso or '?'})" for f in stack.frames]
    if not stack.complete:
        lines.append("...")
    return "".join(f"{_INDENT}{text.printable(line)}\n" for line in lines)
