"""Reads tracefs. Where none is mounted, it uses a mount that is attached nowhere."""

from __future__ import annotations

import errno
import os
from collections.abc import Iterator
from contextlib import contextmanager

from bpfload import text
from bpfload.errors import KernelError, ResolveError, suggest
from bpfload.formats.tracepoints import TracepointField, fields_of
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained, privileges, refusal

MOUNT_POINTS = ("/sys/kernel/tracing", "/sys/kernel/debug/tracing")
_CLOEXEC, _CREATE = 1, 6
_ACCESS = (
    "tracefs is not mounted where this user can read it, and mounting it needs CAP_SYS_ADMIN",
    "run as root (sudo), or mount tracefs on /sys/kernel/tracing and let this user read it",
)
_HINTS = {
    errno.EPERM: _ACCESS,
    errno.EACCES: _ACCESS,
    errno.ENODEV: ("this kernel has no tracefs", "a kernel with CONFIG_FTRACE"),
}


def read(path: str) -> str:
    """A file's text. `path` is relative to tracefs, such as "events/sched/sched_switch/format"."""
    with root() as folder:
        try:
            with open(os.open(path, os.O_RDONLY, dir_fd=folder), "rb") as file:
                return text.decode(file.read())
        except OSError as error:
            hints = None if privileges().lockdown == "confidentiality" else _HINTS
            raise refusal(f"cannot read {path} in tracefs", error, hints) from None


def events() -> list[tuple[str, str]]:
    """Every tracepoint, as its group and name."""
    names = (line.partition(":") for line in read("available_events").split())
    return [(group, event) for group, _, event in names]


def fields(group: str, event: str) -> list[TracepointField]:
    """A tracepoint's own fields, without those that all have."""
    return fields_of(read(f"events/{group}/{event}/format"))


def event_id(group: str, event: str) -> int:
    if "/" not in group + event and "\0" not in group + event:
        try:
            return int(read(f"events/{group}/{event}/id"))
        except KernelError as error:
            if error.errno not in (errno.ENOENT, errno.ENOTDIR):
                raise
    name, known = f"{group}:{event}", [":".join(pair) for pair in events()]
    remedy = suggest(name, known, "a name from tracefs's available_events")
    raise ResolveError(f"this kernel has no tracepoint {name}", remedy=remedy)


@contextmanager
def root() -> Iterator[int]:
    """A descriptor for the top folder, to pass as `dir_fd`."""
    with explained("cannot open tracefs", _HINTS):
        folder = _open_root()
    with folder:
        yield folder.fileno()


def _open_root() -> Fd:
    usual, older = MOUNT_POINTS
    if mounted := _mounted(usual):
        return mounted
    try:
        with Fd(syscall.invoke("fsopen", b"tracefs", _CLOEXEC), "tracefs context") as context:
            syscall.invoke("fsconfig", context.fileno(), _CREATE, None, None, 0)
            return Fd(syscall.invoke("fsmount", context.fileno(), _CLOEXEC, 0), "tracefs")
    except OSError:
        # This comes last, as merely looking there makes debugfs mount it.
        if mounted := _mounted(older):
            return mounted
        raise


def _mounted(path: str) -> Fd | None:
    if not os.path.exists(f"{path}/events"):
        return None
    return Fd(os.open(path, os.O_PATH | os.O_DIRECTORY), "tracefs")
