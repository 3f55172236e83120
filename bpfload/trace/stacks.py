"""Unwinds the copies of user stacks that come with calls, and writes them out."""

from __future__ import annotations

import json
import os
import struct
import time
from collections import deque

from bpfload import text
from bpfload.formats.abi.arch import Arch
from bpfload.kernel.events.mappings import MappingWatcher
from bpfload.perfdata.records import Sideband
from bpfload.stacks.symbolizer import Frame, Symbolizer
from bpfload.stacks.unwind import MACHINES, Unwinder

_INDENT = " " * 26


class StackWriter:
    def __init__(self, arch: Arch) -> None:
        self.as_json, self._drained_at = False, 0
        self._symbolizer = Symbolizer()
        self._machine = MACHINES[os.uname().machine]
        self._unwinder = Unwinder(self._symbolizer, self._machine)
        self._registers = struct.Struct(f"={arch.pt_regs_size // 8}Q")
        self._slots = [arch.pt_regs[name] // 8 for name in arch.dwarf_registers]
        self._watchers: list[MappingWatcher] = []
        self._waiting: deque[Sideband] = deque()

    def watch(self, pid: int | None, inherit: bool) -> None:
        self._watchers.append(MappingWatcher(self._symbolizer, pid, inherit=inherit))

    def catch_up(self, time_ns: int) -> None:
        """Learn what was mapped until then. A later execve must not rename a stack."""
        if time_ns > self._drained_at:
            self._drained_at = time.monotonic_ns()
            for watcher in self._watchers:
                self._waiting += watcher.take()
        while self._waiting and self._waiting[0].time_ns <= time_ns:
            self._symbolizer.apply(self._waiting.popleft())

    def close(self) -> None:
        while self._watchers:
            self._watchers.pop().close()

    def __call__(self, pid: int, time_ns: int, data: bytes) -> bytes:
        """`data` is pt_regs, and then the stack."""
        if len(data) < self._registers.size:
            return b""
        self.catch_up(time_ns)
        words = self._registers.unpack_from(data)
        registers = {number: words[slot] for number, slot in enumerate(self._slots)}
        if self._symbolizer.processes.space(pid).mappings.at(registers[self._machine.pc]) is None:
            self._symbolizer.capture(pid)
        chain, complete, _ = self._unwinder.unwind(pid, registers, data[self._registers.size :])
        frames = self._symbolizer.call_chain(pid, chain, 0)
        return self._json(frames, complete) if self.as_json else self._text(frames, complete)

    @staticmethod
    def _json(frames: list[Frame], complete: bool) -> bytes:
        rows = [{"symbol": f.symbol, "dso": f.dso, "address": f.address} for f in frames]
        return f', "stack": {json.dumps(rows)}, "stack_complete": {json.dumps(complete)}'.encode()

    @staticmethod
    def _text(frames: list[Frame], complete: bool) -> bytes:
        lines = [f"{frame} ({frame.dso or '?'})" for frame in frames] + ["..."] * (not complete)
        return "".join(f"{_INDENT}{text.printable(line)}\n" for line in lines).encode()
