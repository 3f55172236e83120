"""What `bpfload run` does, beyond loading: it reads every buffer, and names stacks."""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import closing
from typing import TYPE_CHECKING, Any

from bpfload import api
from bpfload.errors import BpfWarning, UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.tool import Tool
from bpfload.objects.hooks import BtfHook, Point
from bpfload.planner.plan import Plan
from bpfload.planner.stack_owners import OWNERS

if TYPE_CHECKING:
    from bpfload.kernel.events.reader import Reader
    from bpfload.kernel.stack_map import StackMap

_TICK_SECONDS = 0.1


class Runner(Tool):
    """Runs a planned object. `spawn`, `follow` or `attach` starts it, and `batches` reads it.

    types  the type of each buffer's events, as for `Session.events`; by default it is inferred
    pages  the size of each CPU's perf buffer

    The other options are those of `bpfload.load`.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        types: Mapping[str, Any] = {},
        pages: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        _check_hooks(plan)
        self.stacks: StackMap | None = None
        self.events_read = Counter[str]()  # by buffer
        with self._owned as owned, within(plan.spec.path):
            self.session = self._session = owned.enter_context(api.load(plan, **options))
            if OWNERS in plan.maps:
                from bpfload.kernel.stack_map import StackMap

                maps = self.session.maps
                [traces] = (m for m in maps.values() if m.spec.type == MapType.STACK_TRACE)
                stacks = StackMap(traces, maps)
                self.stacks = owned.enter_context(closing(stacks))
            self.readers = self._open_readers(types, pages)
            self._owned = owned.pop_all()

    def batches(self, tick: float = _TICK_SECONDS) -> Iterator[tuple[str | None, list[Any]]]:
        """Give each buffer's name with its next events, and (None, []) every `tick` seconds.

        It ends with tracing, and at once if there are only iterators and no process to wait for.
        """
        self._check_started()
        plan = self.session.plan
        only_iterates = all(_is_iterator(a.point) for a in plan.attachments)
        if self._processes or not only_iterates or _has_struct_ops(plan):
            for reader, batch in self.session.stream(self.readers, tick=tick):
                self._name_stacks()
                if reader:
                    self.events_read[reader.name] += len(batch)
                yield reader.name if reader else None, batch
        self.stop()
        self.session.finish()
        yield from self.rest()

    def rest(self) -> Iterator[tuple[str, list[Any]]]:
        """Give what the buffers hold now, such as the events that iterators have sent."""
        self._name_stacks()
        for reader in self.readers:
            while batch := reader.read():
                self.events_read[reader.name] += len(batch)
                yield reader.name, batch

    def iterate(self) -> Iterator[tuple[str, bytes]]:
        """Run each iter program, and give its name and what it wrote."""
        for site in self.session.sites:
            if _is_iterator(site.point):
                yield site.program.name, self.session.iterate(site.program.name)

    def _open_readers(self, types: Mapping[str, Any], pages: int | None) -> list[Reader]:
        buffers = self.session.buffers
        for name in types:
            if name not in buffers:
                raise UsageError(f"there is no buffer {name!r}", remedy=suggest(name, buffers))
        readers = [self.session.events(name, types.get(name), pages=pages) for name in buffers]
        for reader in readers:
            reader.read_ahead()
        return readers

    def _watch_mappings(self, pid: int | None, inherit: bool) -> None:
        if self.stacks:
            self.stacks.watch(pid)

    def _name_stacks(self) -> None:
        if self.stacks:
            self.stacks.keep_up()


def _check_hooks(plan: Plan) -> None:
    registers = _has_struct_ops(plan)  # that needs no program, as the kernel has defaults
    if not registers:
        api.expect_programs(plan.spec)
    if plan.spec.programs and not (plan.attachments or registers):
        remedy = "; ".join(plan.unattached.values()) or "--only NAME, for a ? program or struct_ops"
        raise UsageError(f"{plan.spec.path}: nothing to attach", "no program has a hook", remedy)
    for name, remedy in plan.unattached.items():
        warnings.warn(f"{name} is loaded, but not attached: {remedy}", BpfWarning, stacklevel=3)


def _has_struct_ops(plan: Plan) -> bool:
    return any(spec.type == MapType.STRUCT_OPS for spec in plan.maps.values())


def _is_iterator(point: Point) -> bool:
    return isinstance(point, BtfHook) and point.kind == "iter"
