"""A link: what keeps one program at its hook."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress

from bpfload.kernel.linux.fd import Fd

_CLOSING_THREADS = 64


class Link:
    """Closing it detaches the program. A sampled event has one descriptor for each CPU."""

    def __init__(self, *fds: Fd, slow: bool = False) -> None:
        self.fds, self.what = fds, fds[0].what
        self.slow = slow  # does closing wait for the kernel's grace periods?
        self.is_pinned = False  # then closing must not detach, where that is a step of its own
        self._owner = os.getpid()

    @property
    def is_ours(self) -> bool:
        """Whether it is open, in the process that made it. A forked copy only lets go."""
        return not self.closed and self._owner == os.getpid()

    def fileno(self) -> int:
        return self.fds[0].fileno()

    @property
    def closed(self) -> bool:
        return self.fds[0].closed

    def close(self) -> None:
        for fd in reversed(self.fds):
            fd.close()

    def __repr__(self) -> str:
        return f"<link to {self.what}{', closed' if self.closed else ''}>"


def close_all(links: Sequence[Link]) -> None:
    """Close in reverse order. Slow links go side by side, so that they share their waits."""
    slow = [link for link in links if link.slow and not link.closed]
    try:
        if len(slow) > 1:
            _close_together(slow)
    finally:
        for link in reversed(links):
            link.close()


def _close_together(links: list[Link]) -> None:
    import threading

    def work() -> None:
        with suppress(IndexError):
            while True:
                links.pop().close()

    threads = []
    with suppress(RuntimeError):  # no more threads can be started
        for _ in range(min(len(links), _CLOSING_THREADS)):
            thread = threading.Thread(target=work)
            thread.start()
            threads.append(thread)
    for thread in threads:
        thread.join()
