"""Loaded programs, and the verifier's log."""

from __future__ import annotations

import errno
import mmap
import os
from collections.abc import Callable
from functools import cached_property

from bpfload import text
from bpfload.formats.abi.bpf import BpfCommand, ProgType
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Closeable, Fd
from bpfload.kernel.linux.refusals import ENOTSUPP, explained
from bpfload.kernel.runtime import pins
from bpfload.planner.plan import PlannedProgram
from bpfload.tuples import NamedTuple

FIRST_LOG_SIZE, LARGEST_LOG_SIZE = 1 << 20, 1 << 28
_PACKET_GROWTH = 4096
# These write to the caller's context in place, or not at all.
_NO_OUTPUT = (ProgType.RAW_TRACEPOINT, ProgType.SYSCALL)
_CANNOT_RUN = (
    "the kernel cannot test-run this type of program",
    "a raw_tp, syscall, socket, xdp or tc section",
)
_RUN_HINTS = {
    ENOTSUPP: _CANNOT_RUN,
    errno.EOPNOTSUPP: _CANNOT_RUN,
    errno.EINTR: ("a signal came before the last of the runs", "fewer repeats"),
    errno.EINVAL: (
        "the data or context does not suit this type of program",
        "at least 14 bytes of data for a packet, or a context with every field that is read",
    ),
}


class RunResult(NamedTuple):
    value: int  # the low 32 bits of r0
    data: bytes
    context: bytes
    duration_ns: int  # of one run, where the kernel measures it


class Program(Closeable):
    def __init__(
        self, planned: PlannedProgram, fd: Fd, load: Callable[[PlannedProgram], Program]
    ) -> None:
        self.planned, self.name, self._fd = planned, planned.name, fd
        self._load = load

    def fileno(self) -> int:
        return self._fd.fileno()

    @property
    def fd(self) -> int:
        return self._fd.fileno()

    @property
    def id(self) -> int:
        return self.info().id

    @property
    def tag(self) -> str:
        """The kernel's hash of the instructions, in hex."""
        return self.info().tag

    def info(self) -> bpf.ProgramInfo:
        with explained(f"cannot ask about program {self.name!r}"):
            return bpf.program_info(self.fd)

    def test_run(self, data: bytes = b"", context: bytes = b"", *, repeat: int = 0) -> RunResult:
        """Run it in the kernel on a made-up packet or context. Its maps really change."""
        has_output = self.planned.prog_type not in _NO_OUTPUT
        data_out = bytearray(len(data) + _PACKET_GROWTH if data else 0)
        context_in = bytearray(context)
        context_out = bytearray(len(context) + _PACKET_GROWTH if context and has_output else 0)
        packets = (len(data), len(data_out), bytes(data) or None, data_out)
        contexts = (len(context), len(context_out), context_in, context_out)
        fields = (self._unguarded.fd, 0, *packets, repeat, 0, *contexts)
        with explained(f"cannot test-run {self.name!r}", _RUN_HINTS):
            answer = bpf.call(BpfCommand.PROG_TEST_RUN, "IIIIQQIIIIQQ", *fields)[1]
        context = bytes(context_out[: answer[9]] if has_output else context_in)
        return RunResult(answer[1], bytes(data_out[: answer[3]]), context, answer[7])

    @cached_property
    def _unguarded(self) -> Program:
        """The guard would turn away whoever asks for a test run."""
        guarded = self.planned.insns[0].part == "guard" and self.planned.insns[-1].part == "body"
        return self._load(self.planned.without("guard")) if guarded else self

    def pin(self, path: str | os.PathLike[str]) -> None:
        pins.pin(self.fd, path)

    def close(self) -> None:
        self._fd.close()

    def __repr__(self) -> str:
        return f"<program {self.name!r} in {self.planned.section!r}>"


def capture_log(load: Callable[..., Fd], level: int) -> str:
    """Load once more, only for the log. A load that logs can fail for that reason alone."""
    size = FIRST_LOG_SIZE
    while True:
        with mmap.mmap(-1, size) as log:  # only the pages that the kernel fills cost memory
            try:
                load(log=log, log_size=size, log_level=level).close()
            except OSError as error:
                # Before Linux 6.4, a full log loses its end, where the reason is.
                if error.errno == errno.ENOSPC and size < LARGEST_LOG_SIZE:
                    size *= 16
                    continue
            return text.decode(log[: log.find(b"\0")])
