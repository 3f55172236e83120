"""What a provider returns: sites in the making, each with the names that exist there."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bpfload.errors import ResolveError
from bpfload.lang.access import Object
from bpfload.lang.c_types import INT
from bpfload.lang.check import Checker
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Argument, ExitMark, Probe, Site, SiteWarning
from bpfload.lang.on_entry import as_on_entry
from bpfload.lang.syntax import Name, Node
from bpfload.lang.type_lookup import enum_in_btf, find_in_btf, names_in_btf
from bpfload.lang.types import SourceType
from bpfload.target import Target
from bpfload.tuples import NamedTuple

NO_EXITS = Absent(Reason.OUT_OF_REACH, "the kernel's return probes do not tell the exits apart")


class Search(NamedTuple):
    """A request to a provider, and room for what it has to say besides."""

    probe: Probe
    target: Target
    attaching: bool  # otherwise any file is read, even one that belongs to no running code
    warnings: list[str]
    assumptions: list[str]  # what could not be learned from the target
    suggests: bool = True  # whether a function that is not found is worth a search for its like


class Candidate:
    """A site with no variables, and the kernel's types. A provider overrides what it knows."""

    def __init__(self, target: Target, site: Site) -> None:
        self._target, self._site = target, site
        self.arch, self.user = target.arch, bool(site.binary)

    def site(self) -> Site:
        """Return the site, as yet without fetches."""
        return self._site

    def names(self, parameters_only: bool = False) -> list[str]:
        """List the variables, for `$params`, `$vars` and suggestions."""
        return []

    def lack_of_names(self) -> str:
        """Say why no variable is known, unless there simply are none."""
        return ""

    def lookup(self, name: Name) -> Object:
        raise ResolveError(f"no variable {name.text!r} at {self._site}")

    def find_type(self, name: str) -> SourceType | None:
        return None if self.user else find_in_btf(self._target.btf(), name)

    def find_enum(self, enumerator: str) -> SourceType | None:
        return None if self.user else enum_in_btf(self._target.btf(), enumerator)

    def type_names(self) -> set[str]:
        return set() if self.user else names_in_btf(self._target.btf())

    def at_entry(self) -> Candidate:
        return self

    def kept(self, found: Object) -> Object:
        return found if self.at_entry() is self else as_on_entry(found)

    def exit_marks(self) -> tuple[ExitMark, ...]:
        """At a return, the probes that `$site` needs."""
        return ()

    def settle(self, arguments: Sequence[Argument], checker: Checker) -> Mapping[Node, Object]:
        """Move the site to where the arguments are, and return those that stay as they were."""
        return {}

    def warnings(self) -> list[SiteWarning]:
        return []


def unknown_exit(lack: Absent = NO_EXITS) -> Object:
    """Return `$site` for a return at which nothing tells the exits apart."""
    return Object(INT, lack)


def gone_at_return(name: str, function: str) -> ResolveError:
    return ResolveError(
        f"cannot fetch {name!r} in a return probe on {function}",
        "a function's locals are gone when it returns",
        "a parameter, $retval, or a probe on the line of its `return`",
    )
