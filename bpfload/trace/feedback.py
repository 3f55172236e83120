"""Finds the processes that carry our output. Tracing them would make more output, without end."""

from __future__ import annotations

import os
from collections.abc import Iterable, Iterator
from contextlib import suppress

from bpfload import proc

# These pass a terminal's text on through a socket, which does not say who is at its other end.
_RELAYS = ("sshd", "dropbear", "mosh-server", "tmux", "screen", "SCREEN", "gnome-terminal")
_DISPLAYS = ("Xorg", "Xwayland")


def carriers(fds: Iterable[int]) -> set[int]:
    """Whoever reads these pipes or terminals, whoever reads what those write, and so on."""
    channels = _channels("self", fds)
    found = {pid for pid in _ancestors() if _name(pid).startswith(_RELAYS)} if channels else set()
    processes = proc.pids()
    reading = {pid: set(_read_by(pid)) for pid in processes} if channels else {}
    while readers := {pid for pid in reading if reading[pid] & channels}:
        for pid in readers:
            del reading[pid]
            channels |= _channels(str(pid), (1, 2))
        found |= readers
    if any(channel.startswith("/dev/pts/") for channel in channels):
        found |= {pid for pid in processes if _name(pid).startswith(("tmux", *_DISPLAYS))}
    return found


def _channels(process: str, fds: Iterable[int]) -> set[str]:
    links = (_link(f"/proc/{process}/fd/{fd}") for fd in fds)
    return {link for link in links if link.startswith(("pipe:", "/dev/pts/", "socket:"))}


def _read_by(pid: int) -> Iterator[str]:
    with suppress(OSError):
        for fd in os.listdir(f"/proc/{pid}/fd"):
            link = _link(f"/proc/{pid}/fd/{fd}")
            if link.endswith("/ptmx"):
                yield "/dev/pts/" + proc.fields(f"/proc/{pid}/fdinfo/{fd}").get("tty-index", "")
            elif link.startswith("pipe:"):
                flags = int(proc.fields(f"/proc/{pid}/fdinfo/{fd}").get("flags", "0"), 8)
                if flags & os.O_ACCMODE != os.O_WRONLY:
                    yield link


def _ancestors() -> Iterator[int]:
    pid = os.getppid()
    while pid > 0:
        yield pid
        pid = int(proc.fields(f"/proc/{pid}/status").get("PPid", 0))


def _name(pid: int) -> str:
    return proc.fields(f"/proc/{pid}/status").get("Name", "")


def _link(path: str) -> str:
    try:
        return os.readlink(path)
    except OSError:
        return ""
