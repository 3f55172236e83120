"""What a held command does between its fork and its execve."""

from __future__ import annotations

import ctypes
import errno
import fcntl
import gc
import os
import signal
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from typing import NoReturn, Protocol

from bpfload.errors import KernelError, UsageError
from bpfload.kernel.linux.fd import restore_limit
from bpfload.tuples import NamedTuple

# The child reports an errno: 0 once it is ready, and another if its execve fails.
REPORT_SIZE = 4
DIED = b"\xff" * REPORT_SIZE
_NEVER_RAN = 127
_STDOUT, _DEVNULL = -2, -3  # as the subprocess module numbers them
_IGNORED_BY_PYTHON = (signal.SIGPIPE, signal.SIGXFSZ)


class Marker(Protocol):
    def own_mark(self) -> Callable[[int], None]:
        """A function that sets the calling process's mark without a system call."""


class Identity(NamedTuple):
    uid: int
    gid: int
    groups: list[int]
    environment: dict[str, str]


class Launch(NamedTuple):
    path: bytes
    argv: list[bytes]
    environment: list[bytes]
    cwd: str | os.PathLike[str] | None
    streams: Sequence[int | None]
    identity: Identity | None


def prepare(
    argv: Sequence[str | os.PathLike[str]],
    user: str | int | None,
    env: Mapping[str, str] | None,
    cwd: str | os.PathLike[str] | None,
    streams: Sequence[int | None],
) -> Launch:
    if isinstance(argv, (str, bytes)) or not argv:
        raise UsageError("a command is a list of words", remedy='["make", "-j"], for example')
    if any(fd is not None and fd < 0 and fd not in (_STDOUT, _DEVNULL) for fd in streams):
        remedy = "a file, a descriptor from os.pipe(), subprocess.DEVNULL or subprocess.STDOUT"
        raise UsageError("a command's stream cannot be subprocess.PIPE", remedy=remedy)
    identity = None if user is None else _identity(user)
    if env is None:
        env = {**os.environ, **(identity.environment if identity else {})}
    words = [os.fsencode(word) for word in argv]
    settings = [os.fsencode(f"{name}={value}") for name, value in env.items()]
    if any(b"\0" in word for word in words + settings):
        raise UsageError("a command and its environment cannot contain NUL")
    return Launch(_find(words[0], env), words, settings, cwd, streams, identity)


def fork(launch: Launch, gate: int, report: int, marker: Marker | None, undo: ExitStack) -> int:
    """Start the child. `undo` receives the step that kills it."""
    # PyDLL keeps the GIL, and so makes no futex call between the mark and the execve.
    execve = ctypes.PyDLL(None, use_errno=True).execve
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings():
            # Python warns of other threads' locks; the child takes none.
            warnings.simplefilter("ignore", DeprecationWarning)
            pid = os.fork()
        if pid == 0:
            _run(launch, gate, report, marker, mask, execve)
        undo.callback(_kill, pid)
        return pid
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _run(
    launch: Launch,
    gate: int,
    report: int,
    marker: Marker | None,
    mask: Iterable[int],
    execve: Callable[..., int],
) -> NoReturn:
    try:
        gc.disable()  # a finalizer could close a descriptor, or make some other system call
        mark = _marking(marker) if marker else lambda is_starting: None
        gate, report = _above_streams(gate), _above_streams(report)
        _set_up(launch, keep=(gate, report))
        _reset_signals(mask)
        arguments = (launch.path, _vector(launch.argv), _vector(launch.environment))
        os.write(report, bytes(REPORT_SIZE))
        if os.read(gate, 1):
            os.close(gate)
            mark(True)
            execve(*arguments)
            mark(False)
            raise OSError(ctypes.get_errno(), "execve")
    except (OSError, KernelError) as error:
        os.write(report, (error.errno or errno.EIO).to_bytes(REPORT_SIZE, "little"))
    finally:
        os._exit(_NEVER_RAN)


def _marking(marker: Marker) -> Callable[[bool], None]:
    # It is loaded by now. A command without a marker does without the whole planner.
    from bpfload.planner.guard import OUTSIDE, STARTING

    mark = marker.own_mark()
    return lambda is_starting: mark(STARTING if is_starting else OUTSIDE)


def _set_up(launch: Launch, keep: tuple[int, ...]) -> None:
    sources = [os.open(os.devnull, os.O_RDWR) if fd == _DEVNULL else fd for fd in launch.streams]
    copies = [fd if fd is None or fd == _STDOUT else _above_streams(fd) for fd in sources]
    for number, copy in enumerate(copies):
        if copy is not None:
            os.dup2(1 if copy == _STDOUT else copy, number)
    # Close now what execve would: a held child must keep no probe alive, and no other child held.
    for fd in map(int, os.listdir("/proc/self/fd")):
        with suppress(OSError):
            if fd not in keep and not os.get_inheritable(fd):
                os.close(fd)
    restore_limit()
    if launch.identity:
        os.setgroups(launch.identity.groups)
        os.setgid(launch.identity.gid)
        os.setuid(launch.identity.uid)
    if launch.cwd is not None:
        os.chdir(launch.cwd)


def _reset_signals(mask: Iterable[int]) -> None:
    for number in signal.valid_signals():
        if number in _IGNORED_BY_PYTHON or callable(signal.getsignal(number)):
            signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _above_streams(fd: int) -> int:
    return fcntl.fcntl(fd, fcntl.F_DUPFD_CLOEXEC, 3)


def _vector(words: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    return (ctypes.c_char_p * (len(words) + 1))(*words, None)


def _kill(pid: int) -> None:
    with suppress(ChildProcessError, ProcessLookupError):
        os.kill(pid, signal.SIGKILL)
        os.waitpid(pid, 0)


def _find(name: bytes, env: Mapping[str, str]) -> bytes:
    """Search PATH now, so that the child makes exactly one execve."""
    if b"/" in name:
        return name
    for folder in os.get_exec_path(env):
        path = os.path.join(os.fsencode(folder), name)
        if os.path.isfile(path) and os.access(path, os.X_OK):
            return os.path.abspath(path)
    shown = os.fsdecode(name)
    remedy = f"./{shown}" if os.path.isfile(name) else "its full path; sudo resets PATH"
    raise KernelError(f"cannot run {shown!r}", "it is not in PATH", remedy, errno=errno.ENOENT)


def _identity(user: str | int) -> Identity:
    import pwd

    is_number = isinstance(user, int) or user.isdecimal()
    try:
        entry = pwd.getpwuid(int(user)) if is_number else pwd.getpwnam(str(user))
    except (KeyError, ValueError):
        if is_number and 0 <= int(user) < (1 << 32) - 1:
            return Identity(int(user), int(user), [], {})
        raise UsageError(f"there is no user {user!r}", remedy="a login name or a uid") from None
    names = {"HOME": entry.pw_dir, "USER": entry.pw_name, "LOGNAME": entry.pw_name}
    return Identity(entry.pw_uid, entry.pw_gid, os.getgrouplist(entry.pw_name, entry.pw_gid), names)
