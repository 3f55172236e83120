"""Attaches the programs that see calls: at the chosen calls' functions, or at two tracepoints.

The tracepoints slow every call of every process, so the functions serve wherever they can.
"""

from __future__ import annotations

import os
import struct
from collections.abc import Callable, Collection, Iterator
from contextlib import suppress

from bpfload.errors import BpfError
from bpfload.kernel.attach import tracing
from bpfload.kernel.attach.link import Link, close_all
from bpfload.kernel.attach.sites import LoadedSite
from bpfload.kernel.session import Session, attach_beside, load_beside
from bpfload.objects.hooks import BtfHook, RawTracepoint
from bpfload.trace.blocked import may_be_in_call
from bpfload.trace.setup import TracerPlan

_IDLE, _AWAITING_EXECVE, _TRACING = range(3)  # the phases of native/bpf/state.h
_BURST_GAP_NS = 100_000
_WORD = struct.Struct("=I")


class CallHooks:
    """The session owns the programs and their links. `close` frees the rest."""

    def __init__(self, session: Session, plan: TracerPlan, selected: Collection[int]) -> None:
        self._session, self._plan, self._selected = session, plan, selected
        self._function_links: list[Link] = []
        self._has_tracepoints, self._owner = False, os.getpid()
        self._iterator: Link | None = None
        if plan.iterator:
            with suppress(BpfError):  # every entry is then sent at once
                program = load_beside(session, plan.iterator)
                self._iterator = tracing.iterator(program.fd, "iter/task")
                session.variables["burst_gap"] = _BURST_GAP_NS

    def attach(self, running: Callable[[], Collection[int]], *, at_execve: bool) -> None:
        """`running` gives the processes that may be inside a call already."""
        if not (self._function_links or self._has_tracepoints):
            with suppress(BpfError):  # as where a live patch has taken one of the functions
                self._function_links = attach_beside(self._session, list(self._function_sites()))
        # A function's hook misses the exit of a call that began before it was there.
        if self._function_links and not may_be_in_call(running(), self._selected):
            self._session.variables["by_functions"] = 1
        elif not self._has_tracepoints:
            attach_beside(self._session, list(self._tracepoint_sites()))
            self._session.variables["by_functions"], self._has_tracepoints = 0, True
            links, self._function_links = self._function_links, []
            close_all(links)
        if self._session.variables["phase"] != _TRACING:
            self._session.variables["phase"] = _AWAITING_EXECVE if at_execve else _TRACING

    def begin(self) -> None:
        """A command runs. If it is outside the traced cgroup, the programs missed its execve."""
        self._session.variables["phase"] = _TRACING

    def held_entries(self) -> list[bytes]:
        """The records of the calls in progress whose threads have held them back."""
        data, at = tracing.read_iterator(self._iterator) if self._iterator else b"", 0
        entries = []
        while at < len(data):
            start = at + _WORD.size
            end = start + _WORD.unpack_from(data, at)[0]
            if _WORD.unpack_from(data, end)[0]:  # otherwise the call returned meanwhile
                entries.append(data[start:end])
            at = end + _WORD.size
        return entries

    def stop(self) -> list[bytes]:
        """Begin no more calls, and give the last held entries. The links go one by one."""
        if self._owner != os.getpid():  # a forked copy shares the variables, and only lets go
            return []
        self._session.variables["burst_gap"] = 0
        try:
            return self.held_entries()
        finally:
            self._session.variables["phase"] = _IDLE

    def close(self) -> None:
        iterator, self._iterator = self._iterator, None
        if iterator:
            iterator.close()

    def _tracepoint_sites(self) -> Iterator[LoadedSite]:
        for planned in self._plan.at_tracepoints():
            yield LoadedSite(load_beside(self._session, planned), RawTracepoint(planned.name))

    def _function_sites(self) -> Iterator[LoadedSite]:
        if not self._plan.functions or tracing.is_ftrace_off():
            return
        entering, exiting, refusing = self._plan.at_functions()
        places = [(entering, "fentry", each) for each in self._plan.functions]
        places += [(exiting, "fexit", each) for each in self._plan.functions if each.returns]
        if self._plan.seccomp:
            places.append((refusing, "fexit", self._plan.seccomp))
        for planned, kind, function in places:
            program = load_beside(self._session, planned._replace(attach_btf_id=function.type_id))
            yield LoadedSite(program, BtfHook(kind, function.name))
