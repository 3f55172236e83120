"""What `bpfload step DEF` does: it runs a probe's generated code on one made-up hit."""

from __future__ import annotations

import warnings
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from bpfload.errors import BpfWarning, UsageError, within
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Path
from bpfload.objects.hooks import Kprobe, Uprobe
from bpfload.query.aggregates import LOST, UNDECIDED
from bpfload.query.code import HITS
from bpfload.query.counts import Count
from bpfload.query.hits import Hit, HitDecoder
from bpfload.query.preview import Preview
from bpfload.query.program import gather, with_sleep
from bpfload.query.totals import Totals
from bpfload.vm.machine import DEFAULT_LIMIT, Executed
from bpfload.vm.memory import BYTE_ORDER
from bpfload.vm.one_call import OneCall


class ProbeExecution:
    """One run of a probe's code in the interpreter. Iterating takes its steps.

    args       values by expression or by argument's name, such as {"r->id": 7, "$comm": "app"}
    registers  those of the traced code
    memory     what lies at each address
    site       which site is hit, counting from 0 through those of all the definitions
    command    is not run, and only says where to look for a function
    arch       "x86_64" or "arm64"; by default this machine's

    The other options are those of `bpfload.probe` that change its code.
    """

    def __init__(
        self,
        *definitions: str,
        args: Mapping[str, object] = {},
        registers: Mapping[str, int] = {},
        memory: Mapping[int, bytes] = {},
        site: int = 0,
        limit: int = DEFAULT_LIMIT,
        command: Sequence[Path] = (),
        arch: str | None = None,
        btf: Path | None = None,
        vmlinux: Path | None = None,
        pid: int | None = None,
        **options: Any,
    ) -> None:
        target = live_target(btf=btf, vmlinux=vmlinux, pid=pid, arch=arch)
        preview = Preview(definitions, target, command, **options)
        self.request, self.places = preview.request, with_sleep(preview.places, target)
        if not 0 <= site < len(self.places):
            remedy = f"a number from 0 to {len(self.places) - 1}"
            raise UsageError(f"there is no site {site}", remedy=remedy)
        self.site = self.places[site].site
        for warning in preview.warnings:
            warnings.warn(warning, BpfWarning, stacklevel=2)

        spec, hooks, layouts = gather(self.places, target, "process")
        self._decoder = HitDecoder(self.places, layouts)
        name, point = next((n, hook) for n in hooks for hook, at in hooks[n] if at is self.site)
        origin, find = preview.address(site), partial(preview.object, site)
        call = OneCall(spec, name, self.site, target, origin, find, registers, memory)
        world, self.machine = call.launcher.helpers.world, call.launcher.machine
        world.cookie = point.cookie if isinstance(point, Kprobe | Uprobe) else 0
        for text, value in args.items():
            with within(f"--arg {text}"):
                call.give(text, preview.tree(site, text), value)
        self._steps = call.start(limit)

    def __iter__(self) -> Iterator[Executed]:
        return self._steps

    @property
    def hit(self) -> Hit | None:
        """Give the hit, after taking any steps that are left; None if it was dropped or counted."""
        return None if self.request.counts else next(iter(self._hits()), None)

    def counts(self) -> list[Count]:
        """Give the aggregates that the hit has left, as `Query.counts` does."""
        totals = Totals(self.request, self.places, self._decoder, self.machine.maps)  # type: ignore[arg-type]
        hits = self._hits()
        totals.add(hits if self.request.counts else ())
        return totals.counts()

    @property
    def lost(self) -> int:
        """1 if the hit found no room."""
        return self._counter(LOST)

    @property
    def untested(self) -> int:
        """1 if the hit was dropped because its condition was neither true nor false."""
        return self._counter(UNDECIDED)

    def _hits(self) -> list[Hit]:
        self._finish()
        ring = self.machine.maps.get(HITS)
        return list(self._decoder.hits(ring.queue if ring else []))

    def _counter(self, name: str) -> int:
        self._finish()
        values = self.machine.maps[name].values.values()
        return sum(int.from_bytes(region.data, BYTE_ORDER) for region in values)

    def _finish(self) -> None:
        for _ in self._steps:
            pass
