"""What it costs to reach a program, which no code in the program can time."""

from __future__ import annotations

import ctypes
import mmap
import os
import time
from collections.abc import Callable, Iterable
from contextlib import ExitStack, closing, suppress
from functools import cache

from bpfload.asm.builder import R0, Listing
from bpfload.errors import BpfError
from bpfload.formats.abi import arch
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.machine.emulation import is_emulated
from bpfload.kernel.attach import multi, perf_events
from bpfload.kernel.attach.uprobes.probed import ProbedFile
from bpfload.kernel.host import features
from bpfload.kernel.linux import bpf, syscall
from bpfload.objects.hooks import Kprobe, PerfEvent, Point, Uprobe
from bpfload.tuples import NamedTuple

# Nanoseconds. These are small beside a uprobe's, so they are not measured.
_KPROBE, _INTERRUPT, _CALL = 300, 2000, 50
_ROUNDS, _CALLS = 4, 50
_APART = 64
_MFD_CLOEXEC = 1


class TrapCosts(NamedTuple):
    """Nanoseconds for one hit of a uprobe, by what the kernel does with the instruction there."""

    emulated: int = 1000
    stepped: int = 3000  # run out of line, which takes a second trap


# Two functions, each of which starts with an instruction of one of those kinds.
_FUNCTIONS = {
    # push %rbp, pop %rbp, ret; and xor %eax,%eax, ret
    arch.X86_64.name: (b"\x55\x5d\xc3", b"\x31\xc0\xc3"),
    # ret; and mov x0, #0, ret
    arch.ARM64.name: (b"\xc0\x03\x5f\xd6", b"\x00\x00\x80\xd2\xc0\x03\x5f\xd6"),
}


def cost_of_reaching(point: Point, files: Iterable[ProbedFile], kernel: int) -> int:
    """Nanoseconds for each hit. A uprobe's file is among the `files`; `kernel` is the version."""
    if not isinstance(point, Uprobe):
        return {Kprobe: _KPROBE, PerfEvent: _INTERRUPT}.get(type(point), _CALL)
    file = next((each.fd for each in files if each.fd and point.path in each.paths), None)
    costs, code = trap_costs(), os.pread(file.fileno(), 16, point.file_offset) if file else b""
    is_cheap = is_emulated(arch.by_name().name, code, kernel)
    return (costs.emulated if is_cheap else costs.stepped) + point.is_return * costs.emulated


@cache
def trap_costs() -> TrapCosts:
    """They differ tenfold between machines, so they are measured, on code of our own in memory."""
    functions = _FUNCTIONS[arch.by_name().name]
    code = b"".join(function.ljust(_APART, b"\0") for function in functions)
    with suppress(OSError, BpfError), ExitStack() as owned:  # memory may not be executable
        # conda's Python has no os.memfd_create.
        memory = syscall.invoke("memfd_create", b"bpfload-traps", _MFD_CLOEXEC)
        file = owned.enter_context(open(memory, "r+b", buffering=0))
        file.write(code)
        start = _mapped(file.fileno(), owned)
        calls = [ctypes.PYFUNCTYPE(None)(start + _APART * n) for n in range(len(functions))]
        plain = _timed(calls[0])
        _probe([Uprobe(f"/proc/self/fd/{file.fileno()}", _APART * n) for n in range(2)], owned)
        return TrapCosts(*(max(_timed(call) - plain, 0) for call in calls))
    return TrapCosts()


def _mapped(file: int, owned: ExitStack) -> int:
    """Python's mmap gives no address for memory that is not writable."""
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.restype, size = ctypes.c_long, ctypes.c_size_t(mmap.PAGESIZE)
    access = mmap.PROT_READ | mmap.PROT_EXEC
    if (start := libc.mmap(None, size, access, mmap.MAP_PRIVATE, file, ctypes.c_long(0))) == -1:
        raise OSError(ctypes.get_errno(), "cannot map code")
    owned.callback(libc.munmap, ctypes.c_long(start), size)
    return int(start)


def _probe(points: list[Uprobe], owned: ExitStack) -> None:
    a, has_multi = Listing(), features.has("uprobe_multi")
    a.mov(R0, 0)
    a.exit()
    kind = AttachType.TRACE_UPROBE_MULTI if has_multi else 0
    loaded = bpf.load_program("bpfload_traps", ProgType.KPROBE, a.to_bytes(), attach_type=kind)
    program = owned.enter_context(loaded).fileno()
    if has_multi:
        owned.enter_context(
            closing(multi.uprobes(program, AttachType.TRACE_UPROBE_MULTI, points, os.getpid()))
        )
    for point in () if has_multi else points:
        owned.enter_context(closing(perf_events.uprobe(program, point, os.getpid())))


def _timed(call: Callable[[], object]) -> int:
    rounds = []
    for _ in range(_ROUNDS):
        start = time.perf_counter_ns()
        for _ in range(_CALLS):
            call()
        rounds.append(time.perf_counter_ns() - start)
    return min(rounds) // _CALLS
