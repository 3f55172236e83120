"""Runs one input within a bound on time and on memory."""

import contextlib
import mmap
import resource
import signal
import warnings
from pathlib import Path

from bpfload.errors import BpfError

SECONDS = 5  # of CPU time, so that a busy machine changes nothing
BYTES = 768 << 20  # beyond what the process has already


class Hang(BaseException):
    """No `except Exception` can mistake it for damage."""


@contextlib.contextmanager
def bounded(seconds=SECONDS, memory=BYTES):
    with _time_bound(seconds), _memory_bound(memory):
        yield


def is_accepted(run, data, seconds=SECONDS, memory=BYTES):
    """False for a BpfError. Any other exception is a fault, and passes through."""
    with bounded(seconds, memory), warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            run(data)
        except BpfError as error:
            if isinstance(error.__cause__, MemoryError):
                raise error.__cause__ from None
            assert str(error)
            return False
    return True


@contextlib.contextmanager
def _time_bound(seconds):
    def stop(*_):
        raise Hang(f"no result after {seconds} s")

    before = signal.signal(signal.SIGPROF, stop)
    signal.setitimer(signal.ITIMER_PROF, seconds)
    try:
        yield
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        signal.signal(signal.SIGPROF, before)


@contextlib.contextmanager
def _memory_bound(more):
    before = resource.getrlimit(resource.RLIMIT_AS)
    if more:
        mapped = int(Path("/proc/self/statm").read_text().split()[0]) * mmap.PAGESIZE
        resource.setrlimit(resource.RLIMIT_AS, (mapped + more, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_AS, before)
