"""Runs `bpfload` in forks of a process that has imported it, as imports are most of its time."""

import atexit
import functools
import gc
import importlib
import json
import os
import signal
import socket
import sys
from concurrent.futures import ThreadPoolExecutor

# Between them, these import most of what the commands need.
_MODULES = (
    "cli.main cli.probe cli.hits cli.run query.probe planner.calls.follower record.recorder "
    "sites.providers.dwarf sites.providers.dwarf_names sites.code.sites trace.tracer "
    "kernel.attach.uprobes.inherited record.report query.sites trace.descriptions"
)
_LONGEST_REQUEST = 1 << 20
_OWNER = os.getpid()


def is_usable():
    """A test's own fork may have another user, limits or namespaces, which a command inherits."""
    return os.getpid() == _OWNER


def run(arguments, cwd=None):
    """As `subprocess.run` with captured output and no input. It gives the status and the bytes."""
    request = json.dumps([arguments, os.path.abspath(cwd or "."), dict(os.environ)])
    readers, writers = zip(*(os.pipe() for _ in range(3)), strict=True)
    socket.send_fds(_server(), [request.encode()], writers)
    for writer in writers:
        os.close(writer)
    pool = ThreadPoolExecutor(len(readers))
    status, stdout, stderr = pool.map(_read_all, readers)
    pool.shutdown()
    return int(status), stdout, stderr


def _read_all(fd):
    with open(fd, "rb") as file:
        return file.read()


@functools.cache
def _server():
    ours, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
    atexit.register(ours.close)
    with theirs:  # the server ends when ours closes
        starter = os.posix_spawn(
            sys.executable,
            [sys.executable, __file__],
            os.environ,
            # Its standard output must be as unseekable as the pipes that will replace it.
            file_actions=[(os.POSIX_SPAWN_DUP2, theirs.fileno(), fd) for fd in (0, 1)],
        )
    os.waitpid(starter, 0)
    return ours


def _serve():
    """This returns only in a process that is to run the command."""
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    with socket.socket(fileno=os.dup(0)) as requests:
        while True:
            request, fds, _, _ = socket.recv_fds(requests, _LONGEST_REQUEST, 3)
            if not request:
                os._exit(0)
            if not os.fork():
                break
            for fd in fds:
                os.close(fd)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    status, stdout, stderr = fds
    if child := os.fork():
        os.write(status, b"%d" % os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]))
        os._exit(0)
    os.close(status)
    for number, fd in enumerate((os.open(os.devnull, os.O_RDONLY), stdout, stderr)):
        os.dup2(fd, number)
        os.close(fd)
    sys.argv[1:], folder, environment = json.loads(request)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)


if __name__ == "__main__":
    if os.fork():  # some tests expect to have no child
        os._exit(0)
    del sys.path[0]  # its modules have common names
    gc.disable()
    for name in _MODULES.split():
        importlib.import_module(f"bpfload.{name}")
    gc.freeze()
    gc.enable()
    _serve()
    sys.exit(sys.modules["bpfload.cli.main"].main())
