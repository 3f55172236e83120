"""USDT probes: their sites, and what a plan needs so that usdt.bpf.h can read their arguments."""

from __future__ import annotations

import struct
from functools import partial

from bpfload.formats.elf.file import ElfFile
from bpfload.lang.ir import Load, nodes
from bpfload.lang.model import Site
from bpfload.objects.hooks import Point, Uprobe, Usdt
from bpfload.objects.spec import BPF_F_SLEEPABLE, ObjectSpec
from bpfload.planner import sleeping
from bpfload.planner.drafts import Draft, DraftPlan
from bpfload.planner.notes import Notes
from bpfload.planner.usdt.arguments import READER, extended_reader, needs_code, table_entry
from bpfload.sites.binaries import root_of
from bpfload.sites.usdt.marks import file_offsets, find_marks
from bpfload.sites.usdt.operands import OperandReader, UsdtArgument
from bpfload.target import Target

SPECS_MAP = "__bpf_usdt_specs"


class UsdtSites:
    """Numbers each distinct list of arguments. A site's cookie is that number."""

    def __init__(self, spec: ObjectSpec, target: Target, notes: Notes) -> None:
        self._table, self._target, self._notes = spec.maps.get(SPECS_MAP), target, notes
        # Values are tuples, and those of different kinds can be equal, so the key is their text.
        self._cookies: dict[str, int] = {}
        self._arguments: dict[int, tuple[UsdtArgument, ...]] = {}
        self._points: dict[tuple[str, int], int] = {}  # (file, offset) -> cookie

    def sites(self, hook: Usdt, path: str) -> list[Uprobe]:
        elf = ElfFile.open(path)
        reader, points = OperandReader(elf, root_of(self._target), self._target), []
        for mark in find_marks(elf, hook.provider, hook.name):
            (offset, semaphore), cookie = file_offsets(elf, mark), 0
            if self._table:
                arguments = reader.arguments(mark.arguments, mark.address)
                cookie = self._points[path, offset] = self._cookie(hook, arguments)
            points.append(Uprobe(path, offset, semaphore=semaphore, cookie=cookie))
        return points

    def add_arguments(self, plan: DraftPlan) -> None:
        """Add the table of arguments to a plan, and the code for those that it cannot express."""
        if not self._table or not self._arguments:
            return
        plan.entries[SPECS_MAP] = {
            struct.pack("=I", cookie): table_entry(arguments, self._table, plan.target.arch)
            for cookie, arguments in self._arguments.items()
        }
        table = plan.maps[SPECS_MAP]
        plan.add_maps(table._replace(max_entries=max(table.max_entries, len(self._arguments))))
        plan.wrap(partial(self._with_reader, plan))

    def site_to_page_in(self, point: Point) -> Site | None:
        if not isinstance(point, Uprobe) or (point.path, point.file_offset) not in self._points:
            return None
        arguments = enumerate(self._arguments[self._points[point.path, point.file_offset]])
        fetches = tuple(a.fetch for n, a in arguments if needs_code(n, a, self._target.arch))
        return Site("", 0, fetches=fetches, binary=point.path)

    def _cookie(self, hook: Usdt, arguments: tuple[UsdtArgument, ...]) -> int:
        for number, argument in enumerate(arguments):
            if argument.value is None:
                self._notes.warn(
                    f"bpf_usdt_arg fails for argument {number} of {hook.provider}:{hook.name}"
                    f" where it is {argument.text}, as {argument.reason}"
                )
        cookie = self._cookies.setdefault(repr(arguments), len(self._cookies))
        self._arguments[cookie] = arguments
        return cookie

    def _with_reader(self, plan: DraftPlan, draft: Draft) -> Draft:
        points, kind, arch = draft.points, draft.kind, plan.target.arch
        places = [(p.path, p.file_offset) for p, _ in points if isinstance(p, Uprobe)]
        cookies = [self._points[place] for place in places if place in self._points]
        # A tail call may come from any site.
        sites = {c: self._arguments[c] for c in (cookies if points else self._arguments)}
        coded = [a for site in sites.values() for n, a in enumerate(site) if needs_code(n, a, arch)]
        if not coded or all(function.name != READER for function in draft.functions):
            return draft
        reads = any(isinstance(node, Load) for a in coded if a.value for node in nodes(a.value))
        is_in_user_code = bool(points) and len(places) == len(points)
        may_sleep = plan.options.may_sleep and sleeping.can_sleep(plan.target)
        if (
            reads
            and is_in_user_code
            and may_sleep
            and sleeping.tolerates_sleep(plan.spec, draft.functions)
        ):
            kind = kind._replace(flags=kind.flags | BPF_F_SLEEPABLE)
        sleeps = bool(kind.flags & BPF_F_SLEEPABLE)
        functions = [
            extended_reader(f, sites, arch, sleeps) if f.name == READER else f
            for f in draft.functions
        ]
        return draft._replace(kind=kind, functions=functions)
