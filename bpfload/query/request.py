"""What the user asks of `bpfload probe`, and what that comes to at each site."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from functools import reduce
from typing import Literal

from bpfload.errors import UsageError, within
from bpfload.formats.elf.symtab import is_glob
from bpfload.lang.buffers import is_text
from bpfload.lang.definitions import check_at_point, check_words
from bpfload.lang.model import Argument, Bounds, Fetch, Probe, Resolution, Site
from bpfload.lang.nodes import walk
from bpfload.lang.parser import parse_expression, parse_list
from bpfload.lang.syntax import Name, Node, Operation
from bpfload.sites.resolve import Resolver
from bpfload.target import Target
from bpfload.tuples import NamedTuple

MAX_KEYS = 16
# Known from the site alone, or only after unwinding, so they serve only as keys to count by.
STACK_KEYS = ("$stack", "$kstack")
LABELS = ("$probe", "$function", "$site", *STACK_KEYS)
# These may go without their $. Stacks may not, as they are settled before any variable is known.
_SHORTHANDS = ("probe", "function", "site")

Aggregate = Literal["count", "sum", "stats", "hist"]


class Request(NamedTuple):
    probes: Sequence[Probe]
    condition: Node | None = None
    keys: Mapping[str, Node] = {}  # --by, under the user's spelling
    measure: Node | None = None  # what `aggregate` is of
    aggregate: Aggregate = "count"
    step: int | None = None  # the width of a histogram's buckets, if they are linear
    interval: float | None = None  # seconds
    stacks: bool = False
    user_stacks: bool = False  # without them, `stacks` are only the kernel's
    stack_size: int = 16384  # of the user's stack to copy and unwind; 0 follows frame pointers
    string_size: int = 256
    list_size: int = 32
    max_keys: int = 32768
    buffer_size: int = 8 << 20
    max_hits: int | None = None
    max_overhead: float | None = None  # percent of a CPU
    is_exported: bool = False  # as metrics, which take each row from the table
    reads_ahead: bool = False  # a thread moves hits to memory whenever the reader falls behind

    @classmethod
    def parse(
        cls,
        probes: Sequence[Probe],
        where: Sequence[str] = (),
        by: Sequence[str] = (),
        aggregate: Aggregate = "count",
        measure: str | None = None,
    ) -> Request:
        """All of `where` must hold. Each of `by` may list several keys."""
        conditions = [parse_expression(text) for text in where]
        condition = reduce(lambda a, b: Operation("&&", a, b), conditions) if conditions else None
        keys = {label: key for text in by for label, key in parse_list(text).items()}
        if len(keys) > MAX_KEYS:
            raise UsageError(f"hits can be counted by at most {MAX_KEYS} keys")
        measured = None if measure is None else parse_expression(measure)
        for tree in filter(None, (condition, measured, *keys.values())):
            check_words(tree, LABELS)
        whole, kernel = (Name(key) in keys.values() for key in STACK_KEYS)
        request = cls(probes, condition, keys, measured, aggregate)
        return request._replace(stacks=whole or kernel, user_stacks=whole)

    @property
    def bounds(self) -> Bounds:
        return Bounds(self.string_size, self.list_size)

    @property
    def counts(self) -> bool:
        return bool(self.keys) or self.measure is not None or self.is_exported

    @property
    def row(self) -> Aggregate:
        """What a row of the table holds. A metric's histogram has a sum too."""
        return "sum" if self.is_exported and self.aggregate == "hist" else self.aggregate

    @property
    def takes_turns(self) -> bool:
        """There are two tables, so that one can be emptied while the other fills."""
        return bool(self.interval) or self.is_exported

    @property
    def counts_in_kernel(self) -> bool:
        """Stacks are unwound outside the kernel, so that is where they are counted."""
        return self.counts and not self.stacks


class BoundSite(NamedTuple):
    """A site, with how to get there each value that the request needs."""

    probe: str
    site: Site  # its fetches are the definition's own arguments, and its condition includes --if
    request: Request
    name: str  # what its hits are called: the probe's name, or else the function that a glob found
    keys: Sequence[Fetch]  # each is named by its label
    labels: Mapping[str, str]  # the other keys, which are known from the site alone
    measured: Fetch | None  # for the aggregate

    @property
    def all_fetches(self) -> tuple[Fetch, ...]:
        return tuple(filter(None, (*self.site.all_fetches, *self.keys, self.measured)))


def find_places(request: Request, target: Target) -> tuple[list[BoundSite], list[str]]:
    """Resolve every probe. The second list holds the warnings."""
    places: list[BoundSite] = []
    warnings: list[str] = []
    for probe in request.probes:
        with within(str(probe.point)):
            resolver = Resolver(probe, target, strings=True, bounds=request.bounds)
            found, resolution = bind(probe, request, resolver)
        places += found
        warnings += resolution.warnings
    return places, list(dict.fromkeys(warnings))


def bind(probe: Probe, request: Request, resolver: Resolver) -> tuple[list[BoundSite], Resolution]:
    """Place what the request needs at each site of one probe."""
    if probe.binary and request.stacks and not request.user_stacks:
        raise UsageError("a place in a program has no kernel stack", remedy="--by '$stack'")
    keys = {label: resolver.spelt_out(key, _SHORTHANDS) for label, key in request.keys.items()}
    # At a return, $site is a value: the statement by which the call left.
    reserved = [name for name in LABELS if name != "$site" or not probe.point.is_return]
    labels = {label: str(key) for label, key in keys.items() if str(key) in reserved}
    extra = {
        label: Argument(label, key, is_key=True)
        for label, key in keys.items()
        if label not in labels
    }
    condition, measure = (
        tree and resolver.spelt_out(tree, _SHORTHANDS)
        for tree in (request.condition, request.measure)
    )
    if measure:
        extra["the measure"] = Argument("the measure", measure, is_number=True)
    for tree in filter(None, (condition, *(argument.expression for argument in extra.values()))):
        _refuse_labels(tree, reserved)
        check_at_point(tree, probe.point)
    resolution = resolver.resolve([*extra.values()], condition=condition)

    places = []
    for site in resolution.sites:
        own = len(site.fetches) - len(extra)
        fetches = dict(zip(extra, site.fetches[own:], strict=True))
        measured = fetches.pop("the measure", None)
        if measure and measured and is_text(measured.type):
            what, remedy = f"cannot measure {measure}, which is text", "--by, or a cast to long"
            raise measure.span.marking(UsageError(what, "only its address is a number", remedy))
        called = _hit_name(probe, site)
        known = {"$probe": called, "$function": site.function, "$site": str(site)}
        places.append(
            BoundSite(
                probe.name, site._replace(fetches=site.fetches[:own]), request,
                called, [*fetches.values()],
                {label: known[name] for label, name in labels.items() if name in known}, measured,
            )
        )  # fmt: skip
    return places, resolution


def _refuse_labels(tree: Node, labels: Sequence[str]) -> None:
    for part in walk(tree):
        if isinstance(part, Name) and part.text in labels:
            raise part.span.marking(
                UsageError(f"{part} can only stand alone, in --by or --count-by")
            )


def _hit_name(probe: Probe, site: Site) -> str:
    name, point = probe.name, probe.point
    if name == point.text and point.event and is_glob(str(point.event)):
        return site.function
    if name == point.text and point.function and is_glob(point.function):
        return name.replace(point.function, site.function, 1)
    return name
