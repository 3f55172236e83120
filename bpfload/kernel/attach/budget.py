"""Estimates what each probe costs the traced programs, and takes off one that costs too much."""

from __future__ import annotations

import threading
import time
import warnings
from collections import Counter, deque
from collections.abc import Iterator
from contextlib import AbstractContextManager, suppress
from typing import Any

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.errors import BpfError, BpfWarning
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.attach import traps
from bpfload.kernel.attach.attached import Attachments
from bpfload.kernel.attach.gaps import Gap
from bpfload.kernel.attach.loaded import LoadedPlans
from bpfload.kernel.runtime.programs import Program
from bpfload.lang.model import listed
from bpfload.planner import meter
from bpfload.planner.plan import Plan

WINDOW_SECONDS = 10  # the cost is an average over so long, so that a burst passes
_LOOK_SECONDS = 0.2
_BUFFERS = (MapType.RINGBUF, MapType.PERF_EVENT_ARRAY)


class Budget:
    """`lock` is the session's."""

    def __init__(
        self, attachments: Attachments, plans: LoadedPlans, lock: AbstractContextManager[Any]
    ) -> None:
        self._attachments, self._plans, self._lock = attachments, plans, lock
        self._percent = plans.first.max_overhead or 0
        self._spent = Counter({each.probe: 0 for each in plans.first.programs if each.probe})
        self._read: dict[Program, tuple[int, int, int]] = {}  # runs, their time, and one's trap
        self._history = deque[tuple[float, Counter[str]]]()
        self._off: dict[str, tuple[float, str]] = {}  # since when, and why
        self._stop: threading.Event | None = None  # while the thread runs
        if attachments.files:
            traps.trap_costs()

    def start(self) -> None:
        if not self._stop:
            self._stop = threading.Event()
            self._history = deque([(time.monotonic(), self._spent.copy())])
            threading.Thread(target=self._watch, args=[self._stop], daemon=True).start()

    def costs(self) -> dict[str, tuple[int, bool]]:
        """Give each probe's nanoseconds so far, and whether it is still on."""
        with self._lock:
            if self._stop:
                self._charge()
            return {probe: (spent, probe not in self._off) for probe, spent in self._spent.items()}

    def gaps(self) -> list[Gap]:
        gaps = []
        for probe, (since, why) in self._off.items() if self._stop else ():
            seconds = time.monotonic() - since
            message = f"no hit of {probe} was seen for the last {seconds:.1f} s: {why}"
            gaps.append(Gap("over_budget", message, None, {"probe": probe}, seconds=seconds))
        return gaps

    def finish(self) -> list[Gap]:
        gaps = self.gaps()
        if self._stop:
            self._stop.set()
            self._charge()
        self._stop = None
        return gaps

    def _watch(self, stop: threading.Event) -> None:
        while not stop.wait(_LOOK_SECONDS):
            news: list[str] = []
            with self._lock, suppress(BpfError):  # the next look tries again
                news += () if stop.is_set() else self._enforce()
            for message in news:  # without the lock, as writing can block
                warnings.warn(message, BpfWarning, stacklevel=1)

    def _enforce(self) -> Iterator[str]:
        self._charge()
        now, history = time.monotonic(), self._history
        history.append((now, self._spent.copy()))
        while history[1][0] < now - WINDOW_SECONDS:
            history.popleft()
        then, before = history[0]
        recent = Counter({p: spent - before[p] for p, spent in self._spent.items()})
        allowed = self._percent * 1e7 * max(now - then, WINDOW_SECONDS)
        while (
            sum((on := {p: ns for p, ns in recent.items() if p not in self._off}).values())
            > allowed
        ):
            dearest = max(on, key=on.__getitem__)
            # It may have been idle for most of the window.
            began = max(at for at, spent in history if spent[dearest] == before[dearest])
            share = on[dearest] / 1e7 / max(now - began, _LOOK_SECONDS)
            why = f"it cost about {share:.3g}% of a CPU, and all probes may cost {self._percent:g}%"
            others = sorted(_companions(self._plans.first, dearest) - {dearest})
            self._off[dearest] = now, why
            self._off |= dict.fromkeys(others, (now, f"it shares a map with {dearest}"))
            self._attachments.take_off(self._off)
            also = f", and with it {listed(others)}" if others else ""
            yield f"took off {dearest}{also}: {why}; try a rarer point, or a larger --max-overhead"

    def _charge(self) -> None:
        read = {}
        for value, programs in self._plans.meters():
            for program in (each for each in programs if each.planned.probe):
                runs, spent = meter.readings(value, program.planned.slot)
                old_runs, old_spent, trap = self._read.get(program) or (0, 0, self._trap(program))
                self._spent[program.planned.probe] += (runs - old_runs) * trap + spent - old_spent
                read[program] = runs, spent, trap
        self._read = read

    def _trap(self, program: Program) -> int:
        """The dearest of its sites'. Of a probe's programs at one place, only the first pays."""
        probe, payers = program.planned.probe, dict[object, Program]()
        for site in self._attachments.sites:
            if site.program.planned.probe == probe:
                payers.setdefault(meter.place_of(site.point), site.program)
        kernel = self._plans.first.target.version()
        costs = (
            traps.cost_of_reaching(site.point, self._attachments.files, kernel)
            for site in self._attachments.sites
            if site.program is program and payers[meter.place_of(site.point)] is program
        )
        return max(costs, default=0)


def _companions(plan: Plan, probe: str) -> set[str]:
    """An object's programs that share state would go wrong alone, as a return without its entry."""
    state = {
        name
        for name, spec in plan.spec.maps.items()
        if not (spec.type in _BUFFERS or spec.frozen or (plan.spec.script and "." in name[1:]))
    }
    uses: dict[str, set[str]] = {}
    for program in (each for each in plan.programs if each.probe == each.name):
        refs = (insn.ref for insn in program.insns)
        used = {ref[0] for ref in refs if isinstance(ref, MapRef | MapValueRef)}
        uses.setdefault(program.probe, set()).update(used & state)
    found = [probe]
    for known in found:  # it grows
        found += [p for p in uses if p not in found and uses[p] & uses.get(known, set())]
    return set(found)
