"""What an object's maps and variables hold, and what their names say that they are."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, Any

from bpfload.formats.abi.bpf import MapType
from bpfload.histogram import BucketCounts, by_log2
from bpfload.kernel.runtime.maps import Map
from bpfload.kernel.runtime.nested import MapOfMaps
from bpfload.lang.render import RUN_STYLE, render_bare
from bpfload.lang.values import members_of
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.kernel.session import Session

# These hold no results, only references.
_PLUMBING = (MapType.PROG_ARRAY, MapType.PERF_EVENT_ARRAY, MapType.CGROUP_ARRAY)
_WORD = re.compile(r"[A-Z]?[a-z]+2?|[A-Z]+2?(?![a-z])")
_HISTOGRAM_WORDS = frozenset(("hist", "hists", "hist2", "histogram", "histograms", "log2"))
_MOST_SLOTS = 65
_STACK_WORD = re.compile(r"(u|k|user|kern|kernel|call)?stack(trace)?(id)?[s2]?")
_NOT_STACK_IDS = ("size", "sz", "len", "depth", "pointer", "ptr")

Entries = list[tuple[Any, Any]]


class MapContents(NamedTuple):
    name: str
    map: Map
    entries: Entries  # those whose value is not all zero. A map of maps has names for values
    declared: Mapping[str, str] | None  # the object's histograms, if it says which they are

    @property
    def totals(self) -> Entries:
        """The entries, with the CPUs' values added up where they can be."""
        if not self.map.per_cpu:
            return self.entries
        return [(key, _summed(values)) for key, values in self.entries]

    def histograms(self) -> list[tuple[dict[str, Any], BucketCounts]]:
        """If the keys are slots: a histogram for each value of the key's other members."""
        totals = self.totals
        if not all(type(count) is int for _, count in totals):
            return []
        if self.declared is not None:
            member = self.declared.get(self.name)
            return [] if member is None else _bcc_histograms(totals, member)
        if all(type(slot) is int and 0 <= slot < _MOST_SLOTS for slot, _ in totals):
            counts = dict(totals)
            found = histogram_in(self.name, [counts.get(n, 0) for n in range(_MOST_SLOTS)])
            return [({}, found)] if found else []
        return []


def map_contents(session: Session) -> Iterator[MapContents]:
    """Each map that holds results. An inner map that is not declared follows its outer one."""

    def contents(name: str, found: Map) -> Iterator[MapContents]:
        histograms = session.plan.spec.histograms
        if not found.listable:
            return
        if not isinstance(found, MapOfMaps):
            entries = [entry for entry in found.items() if not is_zero(entry[1])]
            yield MapContents(name, found, entries, histograms)
            return
        declared, ids = {other.id: title for title, other in session.maps.items()}, found.ids()
        titles = [
            (key, declared.get(number, f"{name}[{render_bare(key, RUN_STYLE)}]"))
            for key, number in ids
        ]
        yield MapContents(name, found, titles, histograms)
        for (key, title), (_, number) in zip(titles, ids, strict=True):
            if number not in declared and (inner := found.get(key)) is not None:
                yield from contents(title, inner)

    for name, spec in session.plan.spec.maps.items():
        if spec.data is None and spec.type not in _PLUMBING and not name.startswith("__bpf_usdt"):
            yield from contents(name, session.maps[name])


def writable_variables(session: Session) -> dict[str, Any]:
    declared = session.plan.spec.variables
    return {name: session.variables[name] for name in declared if not declared[name].constant}


def histogram_in(name: str, value: object) -> BucketCounts | None:
    """An array of counts is taken for libbpf-tools' slots if its name says so."""
    if not isinstance(value, list | tuple) or len(value) > _MOST_SLOTS:
        return None
    if name != "slots" and _HISTOGRAM_WORDS.isdisjoint(words_of(name)):
        return None
    if not all(type(count) is int and count >= 0 for count in value):
        return None
    return BucketCounts(by_log2, dict(enumerate(value)))


def is_stack_id(name: str) -> bool:
    words = words_of(name)
    return any(map(_STACK_WORD.fullmatch, words)) and words[-1] not in _NOT_STACK_IDS


def words_of(name: str) -> list[str]:
    """Those of `lat_hist` or `latHist`, in lower case."""
    return [word.lower() for word in _WORD.findall(name)]


def is_zero(value: object) -> bool:
    if isinstance(value, Mapping):
        return all(is_zero(value[name]) for name in value)
    if isinstance(value, list | tuple | bytes):
        return all(map(is_zero, value))
    return not value


def _bcc_histograms(entries: Entries, member: str) -> list[tuple[dict[str, Any], BucketCounts]]:
    """`member` of the key holds the slot, or "" for all of it. bcc's slot n + 1 is by_log2's n."""
    found: dict[str, tuple[dict[str, Any], BucketCounts]] = {}
    for key, count in entries:
        rest = dict(members_of(key)) if isinstance(key, Mapping) else {"": key}
        slot = max(rest.pop(member) - 1, 0)
        _, histogram = found.setdefault(repr(rest), (rest, BucketCounts(by_log2)))
        if slot < _MOST_SLOTS:
            histogram.add(slot, count)
    return list(found.values())


def _summed(per_cpu: Sequence[Any]) -> object:
    """Plain counters and arrays of them add up. Anything else is kept for each CPU."""
    if all(type(value) is int for value in per_cpu):
        return sum(per_cpu)
    if all(isinstance(v, list) and all(type(n) is int for n in v) for v in per_cpu):
        return [sum(column) for column in zip(*per_cpu, strict=True)]
    return per_cpu
