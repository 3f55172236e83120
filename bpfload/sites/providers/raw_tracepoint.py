"""The provider for raw tracepoints. Their variables are the arguments that the kernel passes."""

from __future__ import annotations

from fnmatch import fnmatchcase

from bpfload.errors import ResolveError, UnsupportedError, suggest
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind, Type
from bpfload.formats.elf.symtab import is_glob
from bpfload.lang import ir
from bpfload.lang.access import Object
from bpfload.lang.btf_types import from_btf
from bpfload.lang.locations import RegisterValue
from bpfload.lang.model import ProbeEvent, Site
from bpfload.lang.syntax import Name
from bpfload.lang.type_lookup import find_in_btf
from bpfload.lang.types import SourceType
from bpfload.sites import positions
from bpfload.sites.kernel_globals import kernel_global
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.target import Target

# For each tracepoint, BTF has a typedef with its types, and mostly a function with their names.
_TYPES, _NAMES = "btf_trace_", ("__traceiter_", "__probestub_")


def find(search: Search) -> list[Candidate]:
    target, event, module = search.target, search.probe.point.event, search.probe.module
    assert event
    btf = target.module_btf(module) if module else target.btf()
    if btf is None:
        cause = f"{f'the module {module}' if module else 'this kernel'} has no BTF"
        raise UnsupportedError(f"cannot probe {event}", cause, "--btf FILE, or GROUP:TRACEPOINT")
    found = [] if is_glob(event.name) else btf.find(_TYPES + event.name, Kind.TYPEDEF)
    every = found or [each for each in btf.of_kind(Kind.TYPEDEF) if each.name.startswith(_TYPES)]
    known = {each.name.removeprefix(_TYPES): each for each in every}
    if not (names := [name for name in known if fnmatchcase(name, event.name)]):
        remedy = suggest(event.name, known, "module=NAME; in front, for a module's")
        raise ResolveError(f"this kernel has no tracepoint {event.name}", remedy=remedy)
    return [RawTracepointCandidate(target, btf, event._replace(name=n), known[n]) for n in names]


class RawTracepointCandidate(Candidate):
    def __init__(self, target: Target, btf: Btf, event: ProbeEvent, typedef: Type) -> None:
        super().__init__(target, Site(str(event), 0, event=event))
        named = (f for prefix in _NAMES for f in btf.find(prefix + event.name, Kind.FUNC))
        prototype = next(named, typedef.target).target
        parameters = prototype.parameters[1:]  # the first is the tracer's own
        self._btf, self._types = btf, [each.type for each in parameters]
        self._names = [each.name or f"arg{at}" for at, each in enumerate(parameters)]

    def names(self, parameters_only: bool = False) -> list[str]:
        return self._names

    def find_type(self, name: str) -> SourceType | None:
        return find_in_btf(self._btf, name) or super().find_type(name)

    def lookup(self, name: Name) -> Object:
        text, names = name.text, self._names
        if text.startswith("@"):
            return kernel_global(self._target, self._btf, text[1:])
        at = names.index(text) if text in names else positions.position_of(text)
        if at is None:
            cause = f"it has {', '.join(names) or 'none'}"
            raise ResolveError(f"{self._site} has no argument {text!r}", cause)
        if at >= len(names):
            raise positions.beyond_last(str(self._site), at, names)
        word = ir.DirectLoad(ir.binary("+", ir.CONTEXT, 8 * at))
        return Object(from_btf(self._types[at]), RegisterValue(word))
