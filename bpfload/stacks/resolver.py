"""The one way from a captured stack to its frames, for every command."""

from __future__ import annotations

import struct
import time
import warnings
from collections import deque
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Protocol

from bpfload.errors import BpfWarning, UnsupportedError
from bpfload.formats.abi.arch import Arch, by_name
from bpfload.perfdata.records import Sideband
from bpfload.perfdata.samples import CONTEXT_USER, Sample
from bpfload.stacks import procfs
from bpfload.stacks.symbolizer import Frame, Symbolizer
from bpfload.stacks.unwind import MACHINES, Unwinder, Unwound
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.stacks.python.frames import PythonFrames
    from bpfload.stacks.python.news import NewsSource

_MOST_WAITING = 1 << 14


class CallStack(NamedTuple):
    frames: tuple[Frame, ...]  # innermost first
    complete: bool  # known to reach the thread's first function


class ChangeSource(Protocol):
    """Reports what processes map, fork and execute, as a MappingWatcher does."""

    def take(self) -> list[Sideband]: ...
    def close(self) -> None: ...


class StackResolver:
    """Unwinds stacks and names their frames, each by the mappings of its own moment.

    A live tool gives it sources to `follow`. One that has the records in order already, as the
    reader of a recording does, applies them to `symbolizer` itself.

    A `python` argument is what the walker of Python frames returned where the stack was taken.
    """

    def __init__(self, symbolizer: Symbolizer | None = None) -> None:
        self.symbolizer = symbolizer or Symbolizer()
        self.python: PythonFrames | None = None
        self._sources: list[ChangeSource] = []
        self._waiting: deque[Sideband] = deque()
        self._taken_at = self.cut_python_stacks = 0
        self._unwinders: dict[str | None, Unwinder | None] = {}  # by the name of an architecture

    def follow(self, source: ChangeSource) -> None:
        """The source is closed with the resolver."""
        self._sources.append(source)

    def follow_python(self, source: NewsSource | None) -> PythonFrames:
        """Add Python frames from now on. With None there is no walker, and a warning says so."""
        from bpfload.stacks.python.frames import PythonFrames

        self.python = PythonFrames(self.symbolizer, source)
        return self.python

    def close(self) -> None:
        if self.python:
            self.python.close()
        while self._sources:
            self._sources.pop().close()

    def poll(self) -> None:
        """Empty the sources, so that they do not overflow while no stack comes."""
        self._take()
        while len(self._waiting) > _MOST_WAITING:
            self.symbolizer.apply(self._waiting.popleft())

    def catch_up(self, time_ns: int) -> None:
        """Learn what had been mapped by then, and no more: a later execve must not rename it."""
        if time_ns > self._taken_at:
            self._take()
        while self._waiting and self._waiting[0].time_ns <= time_ns:
            self.symbolizer.apply(self._waiting.popleft())

    def from_addresses(
        self, pid: int, time_ns: int, addresses: Iterable[int], python: int = 0, *, certain: int = 1
    ) -> CallStack:
        """A user stack that the kernel has walked by its frame pointers.

        The first `certain` addresses do not depend on those.
        """
        self.catch_up(time_ns)
        chain = [address for address in addresses if address]
        # CPython's others may be anything, and would have /proc read at each hit.
        self.symbolizer.capture_for(pid, chain[:certain] if python > 1 else chain)
        mixed, _ = self._with_python(pid, python, [CONTEXT_USER, *chain], certain)
        return CallStack(tuple(self.symbolizer.call_chain(pid, mixed, 0)), complete=False)

    def from_copy(
        self, pid: int, time_ns: int, arch: Arch, regs: bytes, stack: bytes, python: int = 0
    ) -> CallStack:
        """A user stack from its `struct pt_regs`, and the memory above its stack pointer."""
        self.catch_up(time_ns)
        words = struct.unpack_from(f"={arch.pt_regs_size // 8}Q", regs)
        registers = {
            n: words[arch.pt_regs[name] // 8] for n, name in enumerate(arch.dwarf_registers)
        }
        pc, unwinder = registers[MACHINES[arch.name].pc], self.unwinder(arch.name)
        if not pc or not unwinder:  # a kernel thread has no user stack
            return CallStack((), complete=not pc)
        self.symbolizer.capture_for(pid, [pc])
        user = unwinder.unwind(pid, registers, stack)
        chain, is_cut = self._with_python(pid, python, user.chain, user.bounds)
        frames = self.symbolizer.call_chain(pid, chain, 0)
        return CallStack(tuple(frames), user.complete and not is_cut)

    def from_sample(self, sample: Sample, arch_name: str | None = None) -> list[Frame]:
        """The frames of one of perf's samples, which is unwound if it has a copy of its stack."""
        has_copy = sample.registers and sample.user_stack
        chain = self.sample_chain(sample, arch_name)[0] if has_copy else sample.callchain
        frames = self.symbolizer.call_chain(sample.pid, chain, sample.mode)
        if sample.ip and not frames:
            return self.symbolizer.call_chain(sample.pid, [sample.ip], sample.mode)
        return frames

    def sample_chain(
        self, sample: Sample, arch_name: str | None = None, python: int = 0
    ) -> tuple[tuple[int, ...], Unwound | None]:
        """A sample's addresses with the user's filled in, and how any unwinding went."""
        unwinder = self.unwinder(arch_name) if sample.registers else None
        chain, user = unwinder.call_chain(sample) if unwinder else (sample.callchain, None)
        if python and CONTEXT_USER in chain:
            start, bounds = chain.index(CONTEXT_USER), user.bounds if user else 1
            mixed, is_cut = self._with_python(sample.pid, python, chain[start:], bounds)
            self.cut_python_stacks += is_cut
            chain = (*chain[:start], *mixed)
        return chain, user

    def sleeper_chain(
        self, pid: int, sp: int, pc: int, size: int, python: int = 0
    ) -> tuple[int, ...]:
        """The addresses of a thread that sleeps now, from `size` bytes of its stack."""
        if not (unwinder := self.unwinder(None)):
            return ()
        registers = {unwinder.machine.sp: sp, unwinder.machine.pc: pc}
        user = unwinder.unwind(pid, registers, procfs.memory(pid, sp, size))
        return tuple(self._with_python(pid, python, user.chain, user.bounds)[0])

    def _with_python(
        self, pid: int, number: int, chain: Sequence[int], bounds: Sequence[int] | int
    ) -> tuple[Sequence[int], bool]:
        return self.python.added_to(pid, number, chain, bounds) if self.python else (chain, False)

    def _take(self) -> None:
        if self.python:
            self.python.poll()
        self._taken_at = time.monotonic_ns()
        changes = (change for source in self._sources for change in source.take())
        self._waiting += sorted(changes, key=attrgetter("time_ns"))

    def unwinder(self, arch_name: str | None) -> Unwinder | None:
        """None names this machine's architecture."""
        if arch_name not in self._unwinders:
            self._unwinders[arch_name] = None
            try:
                machine = MACHINES[by_name(arch_name).name]
                self._unwinders[arch_name] = Unwinder(self.symbolizer, machine)
            except UnsupportedError:
                warnings.warn(f"cannot unwind the stacks of {arch_name} programs", BpfWarning, 1)
        return self._unwinders[arch_name]
