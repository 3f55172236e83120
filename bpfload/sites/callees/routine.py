"""A function whose calls can be followed, in a program or in the kernel."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from functools import cached_property

from bpfload.formats.dwarf.units import Entry
from bpfload.sites.providers.candidate import Candidate
from bpfload.sites.providers.dwarf_names import DwarfCandidate
from bpfload.sites.spaces import Space
from bpfload.sites.spots import instances
from bpfload.sites.spots.entries import Spot
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class CallEdge(NamedTuple):
    """An instruction that calls, or that jumps to another function."""

    end: int  # where it ends, counted from the start of its function
    callee: Routine | None  # None if a pointer decides


class Routine(ABC):
    """There is one object for each address. `start` is that, as the running code or file has it."""

    is_foreign = False  # it lies in a library, and its own callees are of little interest
    tail_callees: Collection[Routine] = ()  # all that it can reach by jumps
    may_end_unseen = True  # a missing return does not show that a call was unwound

    def __init__(self, target: Target, name: str, start: int) -> None:
        self.target, self.name, self.start = target, name, start

    @property
    @abstractmethod
    def place(self) -> tuple[Space, Spot] | None:
        """Its entry in a file, unless only kallsyms and BTF know it."""

    @abstractmethod
    def _decoded_edges(self) -> Iterator[CallEdge]:
        """What its machine code says."""

    @abstractmethod
    def _named(self, symbol: str) -> Routine | None:
        """The one function that a call of this name would reach."""

    def candidate(self, is_return: bool) -> Candidate:
        assert self.place
        return DwarfCandidate(self.target, *self.place, is_return)

    def can_be_probed(self) -> bool:
        return True

    def lines_setting(self, errno: int) -> list[str]:
        """The source lines whose code loads this errno, negated. Only the kernel's are read."""
        return []

    @property
    def described(self) -> Entry | None:
        return self.place[1].instance if self.place else None

    @cached_property
    def is_declared(self) -> bool:
        is_assembly = self.described and instances.is_assembly(self.described)
        return not (is_assembly or self.candidate(False).lack_of_names())

    @cached_property
    def edges(self) -> list[CallEdge]:
        """The debug info's call sites name some callees that the instructions do not."""
        edges = list(self._decoded_edges())
        if edges and all(edge.callee for edge in edges):
            return edges
        known = {edge.end for edge in edges if edge.callee}
        stated = {end: name for end, name in self._call_sites() if end not in known}
        found = {end: callee for end, name in stated.items() if (callee := self._named(name))}
        return [*(e for e in edges if e.end not in found), *map(CallEdge._make, found.items())]

    def holder_of(self, edge: CallEdge) -> Entry | None:
        """The innermost inlined call, or else the function itself, whose code has the edge."""
        if not (self.place and self.described):
            return None
        return instances.innermost(self.described, self.place[1].address + edge.end - 1)

    def _call_sites(self) -> Iterator[tuple[int, str]]:
        if not (self.place and self.described):
            return
        scopes, start = [self.described], self.place[1].address
        for scope in scopes:
            scopes += scope.children("lexical_block", "inlined_subroutine")
            for call in scope.children("call_site", "GNU_call_site"):
                end = call.address("call_return_pc") or call.address("low_pc")
                called = call.follow("call_origin") or call.follow("abstract_origin")
                if end and called:
                    yield end - start, called.string("linkage_name") or called.name
