"""Carry a command's streams and signals between this process and a guest's ports."""

from __future__ import annotations

import os
import select
import selectors
import signal
import socket
import threading
from collections.abc import Mapping
from contextlib import suppress
from types import FrameType

from guests.store import GuestError

_BOOT_SECONDS = 240
_CHUNK = 1 << 16
_STATUS_DIGITS = 3


class Stream:
    """One output of the command, which the guest ends with a mark and the exit status."""

    def __init__(self, end_mark: bytes) -> None:
        self._end_mark = end_mark
        self._held = b""
        self.status: int | None = None

    def feed(self, data: bytes) -> bytes:
        """The bytes that are now known to be the command's own."""
        data = self._held + data
        own, mark, status = data.partition(self._end_mark)
        if mark and len(status) == _STATUS_DIGITS:
            self.status = int(status)
        if not mark:
            sizes = range(len(self._end_mark), 0, -1)
            undecided = next((n for n in sizes if data.endswith(self._end_mark[:n])), 0)
            own = data[: len(data) - undecided]
        self._held = data[len(own) :]
        return own


def relay(ports: Mapping[str, socket.socket], end_mark: bytes, *, stdin: bool) -> int | None:
    """The command's exit status, or None if the guest ended first."""
    if not _has_booted(ports["signals"]):
        return None
    _forward_signals(ports["signals"])
    if stdin:
        threading.Thread(target=_forward_stdin, args=[ports["stdin"]], daemon=True).start()
    else:
        ports["stdin"].shutdown(socket.SHUT_WR)
    with selectors.DefaultSelector() as selector:
        for name, fd in (("stdout", 1), ("stderr", 2)):
            selector.register(ports[name], selectors.EVENT_READ, (fd, Stream(end_mark)))
        while selector.get_map():
            for key, _ in selector.select():
                fd, stream = key.data
                data = os.read(key.fd, _CHUNK)
                if not data:
                    return None
                own = stream.feed(data)
                while own:
                    own = own[os.write(fd, own) :]
                if stream.status is not None:
                    selector.unregister(key.fileobj)
    status: int = stream.status
    return status


def _has_booted(port: socket.socket) -> bool:
    """Wait until the guest says so. Until then there is no command, so a signal ends the guest."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if not select.select([port], [], [], _BOOT_SECONDS)[0]:
        raise GuestError(f"the guest has not booted after {_BOOT_SECONDS} s\n  try: without --kvm")
    return bool(port.recv(_CHUNK))


def _forward_stdin(port: socket.socket) -> None:
    with suppress(OSError):
        while data := os.read(0, _CHUNK):
            port.sendall(data)
    with suppress(OSError):
        port.shutdown(socket.SHUT_WR)


def _forward_signals(port: socket.socket) -> None:
    """The first signal of a kind goes to the command; a second one ends the guest."""

    def forward(number: int, _frame: FrameType | None) -> None:
        signal.signal(number, signal.default_int_handler)
        port.sendall(b"%d\n" % number)

    for number in (signal.SIGINT, signal.SIGTERM):
        signal.signal(number, forward)
