"""Runs the walker of Python frames on threads that were asleep before the recording began."""

from __future__ import annotations

import struct
import sys
from contextlib import closing, suppress
from functools import cached_property

from bpfload.errors import BpfError
from bpfload.kernel.attach import tracing
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.runtime.programs import Program
from bpfload.kernel.session import Session, hidden_map
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.plan import PYTHON_MAPS, Options
from bpfload.planner.planner import plan
from bpfload.planner.python_walker import add_sleeper

_LOST_STACK = 1


class PythonSleepers:
    """It shares the maps of the session's walker, and loads nothing until it is asked."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._loader: Loader | None = None

    def stack_of(self, tid: int) -> int:
        """Give the number of a thread's Python stack. It takes Linux 6.1 to ask for one thread."""
        with suppress(BpfError):
            if self._program:
                link = tracing.iterator(self._program.fileno(), "a thread", struct.pack("=I", tid))
                with closing(link):
                    return int.from_bytes(tracing.read_iterator(link), sys.byteorder)
        return _LOST_STACK

    def close(self) -> None:
        if self._loader:
            self._loader.close()

    @cached_property
    def _program(self) -> Program | None:
        maps = {n: m for n in PYTHON_MAPS if (m := hidden_map(self._session, n)) is not None}
        spec, options = ObjectSpec("the walker", {}, {}), Options("all", extensions=[add_sleeper])
        with suppress(BpfError):
            planned = plan(spec, self._session.plan.target, options)
            self._loader = Loader(planned, borrowed=maps)
            return self._loader.load(planned.programs[0])
        return None
