"""Reports long work to the logger `bpfload.progress`, which an application may show.

Each record has `task`, `done` and `total`. The last one of a task has `done == total`.
"""

from __future__ import annotations

import time
from collections.abc import Callable, Collection, Iterator
from typing import TypeVar

QUIET_SECONDS = 0.5
_INTERVAL = 0.1

_Item = TypeVar("_Item")
# Called before the first record. A command sets logging up only then, as it is slow to import.
before_logging: list[Callable[[], None]] = []


class Progress:
    def __init__(self, task: str, total: int) -> None:
        self._task, self._total = task, total
        self._due, self._is_shown = time.monotonic() + QUIET_SECONDS, False

    def reach(self, done: int) -> None:
        if time.monotonic() >= self._due:
            self._due, self._is_shown = time.monotonic() + _INTERVAL, True
            self._log(done)

    def finish(self) -> None:
        if self._is_shown:
            self._log(self._total)

    def _log(self, done: int) -> None:
        import logging

        while before_logging:
            before_logging.pop()()
        facts = {"task": self._task, "done": done, "total": self._total}
        logger = logging.getLogger("bpfload.progress")
        logger.info("%s: %d of %d", self._task, done, self._total, extra=facts)


def tracked(items: Collection[_Item], task: str) -> Iterator[_Item]:
    progress = Progress(task, len(items))
    try:
        for done, item in enumerate(items):
            progress.reach(done)
            yield item
    finally:
        progress.finish()
