"""Moves uprobes to instructions that the kernel emulates, wherever no program can tell.

It works on finished programs, so it serves definitions, scripts, objects and our own alike. All
programs at one address move together or not at all, and so they keep their order.
"""

from __future__ import annotations

from collections import defaultdict
from contextlib import suppress
from functools import cache
from typing import TYPE_CHECKING

from bpfload.errors import UnsupportedError
from bpfload.objects.hooks import Point, Uprobe
from bpfload.planner.drafts import DraftPlan
from bpfload.sites.code.library import library_of
from bpfload.sites.code.moves import cheaper_place
from bpfload.sites.code.text import ProgramText

if TYPE_CHECKING:
    from bpfload.planner.moved_registers import RegisterUse

# By file offset, the probes there: each with the number of its draft, in rising order.
_Probes = dict[int, list[tuple[int, Uprobe]]]


def move_probes(plan: DraftPlan) -> None:
    """An extension. It comes after all that adds uprobes, or that reads their cookies."""
    files = defaultdict[str, _Probes](lambda: defaultdict(list))
    for number, draft in enumerate(plan.drafts):
        for point, _ in draft.points:
            if isinstance(point, Uprobe):
                files[point.path][point.file_offset].append((number, point))
    mover = _Mover(plan)
    for path, probes in files.items():
        with suppress(UnsupportedError):  # it is a 32-bit program
            mover.choose(library_of(plan.target).text(path), probes)
    mover.carry_out()


class _Mover:
    def __init__(self, plan: DraftPlan) -> None:
        self._plan = plan
        self._use = cache(self._register_use)
        self._moved = defaultdict[int, dict[Point, Point]](dict)  # by draft

    def choose(self, text: ProgramText, probes: _Probes) -> None:
        """From the last one back, so that a probe knows what has become of those on its way."""
        staying, first_at = 1 << 64, dict[int, int]()  # the next that stays; who runs first where
        for offset in sorted(probes, reverse=True):
            here, address = probes[offset], text.image.elf.address_of(offset)
            move = None if address is None else cheaper_place(text, address, self._plan.target)
            end = offset + move.step if move else offset
            if end < offset:
                is_in_order = probes.keys().isdisjoint(range(end, offset))
            else:
                is_in_order = end <= staying and here[-1][0] < first_at.get(end, 1 << 64)
            if move and is_in_order and all(self._use(n).allows(move, p) for n, p in here):
                for number, point in here:
                    cookie = point.cookie | self._use(number).tag(move, point)
                    moved = point._replace(file_offset=end, moved_by=move.step, cookie=cookie)
                    self._moved[number][point] = moved
            else:
                end = offset
            staying = end if end <= offset else staying
            first_at[end] = here[0][0]

    def carry_out(self) -> None:
        drafts = self._plan.drafts
        for number, moved in self._moved.items():
            points = [(moved.get(point, point), site) for point, site in drafts[number].points]
            functions = self._use(number).restoring()
            drafts[number] = drafts[number]._replace(functions=functions, points=points)

    def _register_use(self, number: int) -> RegisterUse:
        from bpfload.planner.moved_registers import RegisterUse  # most plans have no move

        return RegisterUse(self._plan.drafts[number], self._plan.target)
