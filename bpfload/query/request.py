"""What the user asks of `bpfload probe`, and what its names mean at each site."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from bpfload.errors import ResolveError, UsageError, suggest, within
from bpfload.formats.elf.symtab import is_glob
from bpfload.lang.definitions import distinct_names, parse_argument
from bpfload.lang.model import Argument, Fetch, Probe, Resolution, Site
from bpfload.lang.source_values import is_text
from bpfload.lang.types import SourceType
from bpfload.query.constants import as_held_by, foregone_comparisons
from bpfload.query.expression import Name, Node, Not, Number, Operation, StringLiteral, names, walk
from bpfload.query.task import TASK_VALUES
from bpfload.sites.resolve import resolve
from bpfload.target import Target

# Known from the site alone, or only after unwinding, so they serve only as keys to count by.
LABELS = ("$probe", "$function", "$site", "$stack")
_BUILT_IN = (*TASK_VALUES, *LABELS)
_HIDDEN = "operand "  # starts the names of the arguments that only expressions use


class Request(NamedTuple):
    probes: Sequence[Probe]
    condition: Node | None = None
    keys: Mapping[str, Node] = {}  # --count-by, under the user's spelling
    histogram: Node | None = None
    stacks: bool = False
    stack_size: int = 16384  # of the user's stack to copy and unwind; 0 follows frame pointers
    string_size: int = 256
    max_keys: int = 32768
    buffer_size: int = 8 << 20
    max_hits: int | None = None

    @property
    def counts(self) -> bool:
        return bool(self.keys) or self.histogram is not None

    @property
    def counts_in_kernel(self) -> bool:
        """Stacks are unwound outside the kernel, so that is where they are counted."""
        return self.counts and not self.stacks

    @property
    def nodes(self) -> list[Node]:
        optional = (self.condition, self.histogram, *self.keys.values())
        return [node for node in optional if node is not None]


class BoundSite(NamedTuple):
    """A site, with the request as it reads there: each Name is an operand or a built-in."""

    probe: str
    site: Site  # its fetches are the definition's own arguments
    request: Request
    operands: Mapping[str, Fetch]
    name: str  # what its hits are called: the probe's name, or else the function that a glob found

    @property
    def labels(self) -> dict[str, str]:
        """The keys to count by that are known from the site alone."""
        known = {"$probe": self.probe, "$function": self.site.function, "$site": str(self.site)}
        named = ((key, node) for key, node in self.request.keys.items() if isinstance(node, Name))
        return {key: known[node.text] for key, node in named if node.text in known}

    @property
    def types(self) -> dict[str, SourceType]:
        """Of every name that an expression may compute with."""
        known = {name: cell.type for name, cell in TASK_VALUES.items()}
        return known | {name: fetch.type for name, fetch in self.operands.items()}


def find_places(request: Request, target: Target) -> tuple[list[BoundSite], list[str]]:
    """Resolve every probe. The second list holds the warnings."""
    places: list[BoundSite] = []
    warnings: list[str] = []
    for probe in request.probes:
        with within(str(probe.point)):
            found, resolution = _Binder(probe, request, target).places()
        places += found
        warnings += (warning.replace(_HIDDEN, "") for warning in resolution.warnings)
    for place in places:
        if place.request.condition is not None:
            warnings += foregone_comparisons(place.request.condition, place.types)
    return places, list(dict.fromkeys(warnings))


class _Binder:
    def __init__(self, probe: Probe, request: Request, target: Target) -> None:
        self._probe, self._request, self._target = probe, request, target
        self._meanings: dict[str, Node] = {}

    def places(self) -> tuple[list[BoundSite], Resolution]:
        for name in dict.fromkeys(name for node in self._request.nodes for name in names(node)):
            # Whether stacks are taken is settled before any variable is known.
            if f"${name}" in _BUILT_IN and name != "stack" and not self._fetches(name):
                self._meanings[name] = Name(f"${name}")
        for part in (part for node in self._request.nodes for part in walk(node)):
            if isinstance(part, Operation):
                self._find_enumerators(part)

        request = self._rewritten()
        wanted = (name for node in request.nodes for name in names(node))
        operands = [name for name in dict.fromkeys(wanted) if name not in _BUILT_IN]
        hidden = [self._argument(name) for name in operands]
        resolution = self._resolve([*self._probe.args, *hidden])
        places = []
        for site in resolution.sites:
            own = tuple(f for f in site.fetches if not f.name.startswith(_HIDDEN))
            used = {
                f.name.removeprefix(_HIDDEN): f for f in site.fetches if f.name.startswith(_HIDDEN)
            }
            site = site._replace(fetches=own)
            places.append(BoundSite(self._probe.name, site, request, used, self._name_at(site)))
        return places, resolution

    def _name_at(self, site: Site) -> str:
        name, point = self._probe.name, self._probe.point
        if name == point.text and point.function and is_glob(point.function):
            return name.replace(point.function, site.function, 1)
        return name

    def _resolve(self, arguments: Sequence[Argument], *, lenient: bool = False) -> Resolution:
        probe = self._probe._replace(args=distinct_names(arguments))
        return resolve(probe, self._target, strings=True, allow_missing=lenient)

    def _argument(self, name: str) -> Argument:
        """An operand is one of the definition's arguments, by name, or any other variable."""
        own = (a for a in self._probe.args if a.name == name and a.root not in ("$params", "$vars"))
        base, _, cast = name.rpartition(" as ")
        if base:
            argument = self._argument(base)._replace(cast=cast)
        else:
            argument = next(own, None) or parse_argument(name)
        if (
            self._probe.point.is_return != (argument.root == "$retval")
            and argument.root[0] not in "%@"
        ):
            raise UsageError(
                f"cannot use {name!r} at {self._probe.point}",
                "$retval exists only in a return probe, and variables only in the others",
                "a run for each; the conditions and keys apply to every probe",
            )
        return argument._replace(name=_HIDDEN + name, is_named=True)

    def _fetches(self, name: str) -> list[Fetch]:
        """What `name` is at each site, or nothing if no variable bears it."""
        if name in _BUILT_IN or name in self._meanings:
            return []
        try:
            sites = self._resolve([self._argument(name)], lenient=True).sites
        except (ResolveError, UsageError):
            return []
        return [site.fetches[0] for site in sites]

    def _find_enumerators(self, node: Operation) -> None:
        """A bare word is an enumerator if the type of a variable across the operator has it."""
        for side, other in ((node.right, node.left), (node.left, node.right)):
            words = [name for name in names(side) if re.fullmatch(r"[^\W\d][\w:]*", name)]
            if not words or node.operator in ("&&", "||"):
                continue
            known: dict[str, SourceType] = {}
            for fetch in (fetch for name in names(other) for fetch in self._fetches(name)):
                for value, name in fetch.type.enumerators.items():
                    for word in words:
                        if word.rpartition("::")[2] == name:
                            self._define(word, Number(as_held_by(fetch.type, value)))
                    known[name] = fetch.type
            for word in words if known else ():
                if word not in (*self._meanings, *_BUILT_IN) and not self._fetches(word):
                    what = f"{word!r} is neither a variable nor of {next(iter(known.values()))}"
                    raise ResolveError(what, remedy=suggest(word, known))

    def _define(self, word: str, number: Number) -> None:
        earlier = self._meanings.get(word)
        if isinstance(earlier, Number) and earlier != number:
            raise UsageError(
                f"{word} is {earlier.value} in one enum and {number.value} in another",
                remedy=f"a number, or each enum's name in front of its own: NAME::{word}",
            )
        self._meanings[word] = number

    def _rewritten(self) -> Request:
        request = self._request
        keys = {
            label: self._rewrite(node, numeric=not isinstance(node, Name))
            for label, node in request.keys.items()
        }
        condition, histogram = (
            None if node is None else self._rewrite(node, numeric=True)
            for node in (request.condition, request.histogram)
        )
        return request._replace(condition=condition, keys=keys, histogram=histogram)

    def _rewrite(self, node: Node, *, numeric: bool) -> Node:
        if isinstance(node, Not):
            return Not(self._rewrite(node.operand, numeric=True))
        if isinstance(node, Operation):
            sides = self._beside(node.left, node.right), self._beside(node.right, node.left)
            numeric = StringLiteral not in map(type, sides)
            left, right = (self._rewrite(side, numeric=numeric) for side in sides)
            self._check_operands(left, right)
            return Operation(node.operator, left, right)
        if not isinstance(node, Name):
            return node
        meaning = self._meanings.get(node.text, node)
        if numeric:
            self._check_operands(meaning)
            if any(fetch.type.kind == "string" for fetch in self._fetches(node.text)):
                return Name(f"{node.text} as x64")  # as in `name != NULL`
        return meaning

    def _beside(self, node: Node, other: Node) -> Node:
        """'a' is text beside text, as 'ab' is. C would compare it with an address."""
        if not (isinstance(node, Number) and node.is_character and isinstance(other, Name)):
            return node
        is_comm = self._meanings.get(other.text, other) == Name("$comm")
        if is_comm or any(is_text(fetch.type) for fetch in self._fetches(other.text)):
            return StringLiteral(bytes([node.value]).rstrip(b"\0"))
        return node

    @staticmethod
    def _check_operands(*nodes: Node) -> None:
        for node in nodes:
            if isinstance(node, Name) and node.text in LABELS:
                raise UsageError(f"{node.text} can only stand alone, in --count-by")
