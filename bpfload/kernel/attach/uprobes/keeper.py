"""The keeper: a process of its own that holds what arms a session's uprobes.

It acts even while the session's process is stopped, blocked or dead. It arms new tasks, lets go of
a file before a writer may change it, and in the end removes the definitions from tracefs.
"""

from __future__ import annotations

import errno
import gc
import marshal
import os
import resource
import select
import signal
import time
import warnings
from collections.abc import Callable, Collection
from contextlib import ExitStack, suppress
from typing import Any, NoReturn

from bpfload.formats.abi.bpf import BpfCommand
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.attach.uprobes.arming import Arming
from bpfload.kernel.attach.uprobes.definitions import Definitions
from bpfload.kernel.attach.uprobes.newcomers import Newcomers
from bpfload.kernel.host import files
from bpfload.kernel.linux import bpf, syscall
from bpfload.kernel.linux.fd import Fd, pipe
from bpfload.tuples import NamedTuple

_TIDY_SECONDS = 0.25
_NAME = b"uprobe-keeper"  # not ours, so that `pkill bpfload` spares it
_SET_NAME = 15
_MOST_FDS = 1 << 20  # each traced thread takes a few


class News(NamedTuple):
    overwritten: list[int]  # the files that it has let go of
    late: int  # as in Arming
    joined: int
    failures: list[int]
    traps: dict[int, int]  # as in Newcomers


class Keeper:
    """The session's end. Its requests are `_Service`'s public methods, and fail with OSErrors."""

    def __init__(self, definitions: Definitions, newcomers: Newcomers | None) -> None:
        self._asked = 0
        with ExitStack() as ours, ExitStack() as theirs:
            requests, self._requests = pipe(theirs, ours)
            self._replies, replies = pipe(ours, theirs)
            owner = Fd(syscall.invoke("pidfd_open", os.getpid(), 0), "the keeper's owner")
            theirs.enter_context(owner)
            keep = [requests.fileno(), replies.fileno(), owner.fileno(), *definitions.fds]
            service = _Service(definitions, newcomers, requests, replies, owner)
            _start(service.run, keep + (newcomers.fds if newcomers else []))
            self._owned = ours.pop_all()

    def ask(self, request: str, *arguments: object) -> Any:
        self._asked += 1
        _send(self._requests, (self._asked, request, arguments))
        number = None
        while number != self._asked:  # an interrupted request leaves its reply behind
            number, code, answer = _receive(self._replies)
        if code:
            raise OSError(code, os.strerror(code))
        return answer

    def close(self) -> None:
        self._owned.close()


class _Service:
    def __init__(
        self,
        definitions: Definitions,
        newcomers: Newcomers | None,
        requests: Fd,
        replies: Fd,
        owner: Fd,
    ) -> None:
        self._definitions, self._newcomers = definitions, newcomers
        self._requests, self._replies, self._owner = requests, replies, owner
        self._arming = Arming(newcomers)
        self.arm, self.admit = self._arming.arm, self._arming.admit
        self.admit_cgroup = self._arming.admit_cgroup
        self._held: set[int] = set()
        self._leases: dict[int, Fd] = {}
        self._overwritten: list[int] = []
        self._pinned: list[int] = []
        self._adopted: list[Link] = []

    def hold(self, file: int, path: str) -> None:
        """From now on, let go of the file before anybody writes to it."""
        self._held.add(file)
        with ExitStack() as undo:
            lease = undo.enter_context(files.open_file(path))
            if files.take_lease(lease):
                self._leases[file] = lease
                undo.pop_all()

    def let_go(self, file: int) -> None:
        self._held.discard(file)
        self._arming.disarm(file)
        if lease := self._leases.pop(file, None):
            lease.close()

    def news(self) -> tuple[Any, ...]:
        arming, traps = self._arming, self._newcomers.traps if self._newcomers else {}
        return self._overwritten, arming.late, arming.joined, arming.failures, traps

    def outlast(self, links: list[int]) -> None:
        """Go on after the session, for as long as a link with one of these ids exists."""
        self._pinned += links

    def adopt(self, fds: list[int]) -> None:
        """Take a copy of these links of the session's, so that the wait for their end is ours."""
        for number in fds:
            copy = syscall.invoke("pidfd_getfd", self._owner.fileno(), number, 0)
            self._adopted.append(Link(Fd(copy, "a link of the session's"), slow=True))

    def stop_watching(self) -> None:
        """Leave the tracepoints before the session does, which attached to them first.

        The kernel waits for a grace period when the first of two programs goes.
        """
        close_all(self._newcomers.links if self._newcomers else [])

    def run(self) -> None:
        try:
            with suppress(OSError, ValueError):
                resource.setrlimit(resource.RLIMIT_NOFILE, (_MOST_FDS, _MOST_FDS))
            signals, wake = os.pipe2(os.O_NONBLOCK)
            signal.set_wakeup_fd(wake)
            signal.signal(files.LEASE_SIGNAL, lambda *_: None)
            signal.pthread_sigmask(signal.SIG_UNBLOCK, [files.LEASE_SIGNAL])
            with suppress(BrokenPipeError):
                self._serve(signals, [self._requests, self._owner], lambda: True)
            self._replies.close()
            self._serve(signals, [], self._is_pinned)
        finally:
            _hurry(False)
            for file in [*self._held]:
                self.let_go(file)
            close_all(self._adopted)
            # The links may be open for a moment yet, in a dying owner or in a fork of it.
            pause = 0.01
            while not self._definitions.remove_own():
                time.sleep(pause := min(2 * pause, _TIDY_SECONDS))

    def _serve(self, signals: int, session: list[Fd], is_wanted: Callable[[], bool]) -> None:
        waiter = select.poll()
        for fd in (signals, *(source.fileno() for source in session)):
            waiter.register(fd, select.POLLIN)
        if self._newcomers:
            waiter.register(self._newcomers.fileno(), select.POLLIN)
        tidied = time.monotonic()
        _hurry(True)
        while is_wanted():
            ready = dict(waiter.poll(1000 * _TIDY_SECONDS))
            if signals in ready:
                os.read(signals, 4096)
                self._yield_to_writers()
            self._arming.welcome()
            if self._owner.fileno() in ready:
                return
            if self._requests.fileno() in ready:
                self._answer()
            if time.monotonic() > tidied + _TIDY_SECONDS:
                self._arming.tidy()
                tidied = time.monotonic()

    def _answer(self) -> None:
        number, request, arguments = _receive(self._requests)
        try:
            _hurry(request == "news")  # the others can keep the kernel busy for seconds
            reply = (number, 0, getattr(self, request)(*arguments))
        except OSError as error:
            reply = (number, error.errno or errno.EIO, None)
        _hurry(True)
        _send(self._replies, reply)

    def _yield_to_writers(self) -> None:
        for file in [file for file, lease in self._leases.items() if not files.is_leased(lease)]:
            self.let_go(file)
            self._overwritten.append(file)

    def _is_pinned(self) -> bool:
        while self._pinned and signal.SIGTERM not in signal.sigpending():
            with suppress(FileNotFoundError):
                bpf.open_by_id(BpfCommand.LINK_GET_FD_BY_ID, self._pinned[-1]).close()
                return True
            self._pinned.pop()
        return False


def _start(work: Callable[[], None], keep: Collection[int]) -> None:
    """Run `work` in a grandchild, which no signal to our group reaches and no wait of ours sees."""
    mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
    try:
        with warnings.catch_warnings():
            # Python warns of other threads' locks; the keeper takes none.
            warnings.simplefilter("ignore", DeprecationWarning)
            if not (child := os.fork()):
                _become_keeper(work, keep)
        with suppress(ChildProcessError):  # SIGCHLD may be ignored
            os.waitpid(child, 0)
    finally:
        signal.pthread_sigmask(signal.SIG_SETMASK, mask)


def _become_keeper(work: Callable[[], None], keep: Collection[int]) -> NoReturn:
    try:
        gc.freeze()  # a finalizer of the session's could close a number that is in use again
        os.setsid()
        os.chdir("/")
        for fd in map(int, os.listdir("/proc/self/fd")):
            with suppress(OSError):
                if fd not in keep:
                    os.close(fd)
        while os.open(os.devnull, os.O_RDWR) < 2:
            continue
        syscall.invoke("prctl", _SET_NAME, _NAME)
        if not os.fork():
            work()
    finally:
        os._exit(0)


def _hurry(wanted: bool) -> None:
    """At a real-time priority, a new task is as a rule armed before it has run at all."""
    policy, priority = (os.SCHED_FIFO, 1) if wanted else (os.SCHED_OTHER, 0)
    with suppress(OSError):
        os.sched_setscheduler(0, policy, os.sched_param(priority))


def _send(into: Fd, message: tuple[Any, ...]) -> None:
    data = marshal.dumps(message)
    data = len(data).to_bytes(4, "little") + data
    while data:
        data = data[os.write(into.fileno(), data) :]


def _receive(source: Fd) -> Any:
    def read(size: int) -> bytes:
        data = b""
        while len(data) < size:
            if not (more := os.read(source.fileno(), size - len(data))):
                raise BrokenPipeError(errno.EPIPE, "the other end has gone")
            data += more
        return data

    return marshal.loads(read(int.from_bytes(read(4), "little")))
