"""The reading end of the walker of Python frames that a session's programs call."""

from __future__ import annotations

import mmap
from contextlib import ExitStack, closing

from bpfload.kernel.linux.ring import map_ring
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.session import Session, hidden_map
from bpfload.planner.plan import PYTHON_KNOWN, PYTHON_NEWS

_ALL = 1 << 20


class PythonRing:
    """It has mappings of its own, so it may outlast the session."""

    def __init__(self, news: Map, known: Map) -> None:
        with ExitStack() as owned:
            ring = map_ring(news.fileno(), news.spec.max_entries, is_perf=False)
            self._ring = owned.enter_context(closing(ring))
            self._known = owned.enter_context(mmap.mmap(known.fileno(), known.spec.value_size))
            self._owned = owned.pop_all()

    @classmethod
    def of(cls, session: Session) -> PythonRing | None:
        """None if no program has the walker."""
        news, known = (hidden_map(session, name) for name in (PYTHON_NEWS, PYTHON_KNOWN))
        return None if news is None or known is None else cls(news, known)

    def take(self) -> list[bytes]:
        return [] if self._known.closed else self._ring.take(_ALL, 0)

    def is_empty(self) -> bool:
        return self._known.closed or not self._ring.pending()

    def start_afresh(self) -> None:
        if not self._known.closed:
            self._known[:] = bytes(len(self._known))

    def close(self) -> None:
        self._owned.close()
