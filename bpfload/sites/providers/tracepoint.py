"""The provider for the kernel's tracepoints. Their variables are the fields of their records."""

from __future__ import annotations

from collections.abc import Iterable
from functools import cached_property

from bpfload.errors import ResolveError, UnsupportedError, suggest
from bpfload.formats.elf.symtab import is_glob
from bpfload.formats.print_formats import NameTable, name_tables, printed_pointers
from bpfload.formats.tracepoints import SYSTEM_CALL_GROUPS, TracepointField, fields_of
from bpfload.lang import ir
from bpfload.lang.access import Object
from bpfload.lang.field_types import declared_type, type_at_system_call
from bpfload.lang.locations import Captured, InMemory, RegisterValue
from bpfload.lang.model import ProbeEvent, Site, listed
from bpfload.lang.printed_fields import as_printed
from bpfload.lang.syntax import Name
from bpfload.lang.type_lookup import find_in_kernel
from bpfload.lang.types import STRING, SourceType
from bpfload.sites.kernel_globals import kernel_global
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.target import Target

# The first field of a kprobe or uprobe that somebody has defined in tracefs.
_OF_PROBES = ("__probe_ip", "__probe_func")
_LIST = "`bpfload sites -l '*:*'`, which lists the tracepoints"


def find(search: Search) -> list[Candidate]:
    target, event = search.target, search.probe.point.event
    assert event
    names = target.tracepoints(event.group, event.name)
    if names is None:
        raise UnsupportedError(
            f"cannot find the tracepoint {event}",
            "tracefs, which describes the tracepoints, cannot be read",
            "run as root (sudo), or mount tracefs on /sys/kernel/tracing and let this user read it",
        )
    found = read(target, names)
    if names and not found:
        cause = "it is a probe that was defined in tracefs, and no tracepoint"
        raise ResolveError(f"cannot probe {event}", cause, "the function that it probes")
    if not found:
        raise no_such_tracepoint(target, event.group, event.name)
    return found


def read(target: Target, names: Iterable[tuple[str, str]]) -> list[Candidate]:
    """Make the candidate for each of these, unless it is only a probe that somebody has defined."""
    found: list[Candidate] = []
    for group, name in names:
        description = target.tracepoint_format(group, name) or ""
        candidate = TracepointCandidate(target, ProbeEvent("tracepoint", group, name), description)
        if not any(field in _OF_PROBES for field in candidate.names()):
            found.append(candidate)
    return found


def no_such_tracepoint(target: Target, group: str, name: str) -> ResolveError:
    what, known = f"this kernel has no tracepoint {group}:{name}", target.tracepoints() or []
    namesakes = [":".join(pair) for pair in known if pair[1] == name]
    if is_glob(name):
        close = suggest(f"{group}:*", (f"{other}:*" for other, _ in known), _LIST)
    else:
        otherwise = f"usdt:{group}:{name}, for a program's mark; or {_LIST}"
        close = suggest(f"{group}:{name}", map(":".join, known), otherwise)
    return ResolveError(what, remedy=" or ".join(namesakes) or close)


class TracepointCandidate(Candidate):
    def __init__(self, target: Target, event: ProbeEvent, description: str) -> None:
        super().__init__(target, Site(str(event), 0, event=event))
        self._description, fields = description, fields_of(description)
        self._is_system_call = event.group in SYSTEM_CALL_GROUPS
        self._has_words = event.group == "syscalls"
        # Newer kernels add copies of a call's strings, but not to the record that BPF is given.
        self._fields = {f.name: f for f in fields if not (self._has_words and f.is_dynamic)}

    def names(self, parameters_only: bool = False) -> list[str]:
        """`$params` leaves out what the kernel adds for itself, such as __syscall_nr."""
        return [name for name in self._fields if not (parameters_only and name.startswith("__"))]

    def find_type(self, name: str) -> SourceType | None:
        return find_in_kernel(self._target, name)

    def lookup(self, name: Name) -> Object:
        if name.text.startswith("@"):
            return kernel_global(self._target, self._target.btf(), name.text[1:])
        if name.text not in self._fields:
            what = f"{self._site} has no field {name.text!r}"
            cause = "" if self._fields else "it has none"
            if name.text == "args" and self._fields:  # as bpftrace has it
                raise ResolveError(what, remedy=f"a field's bare name: {listed(self.names(True))}")
            raise ResolveError(what, cause, suggest(name.text, self._fields))
        return self._field(self._fields[name.text])._replace(user=self._is_system_call)

    def _field(self, field: TracepointField) -> Object:
        type_ = (type_at_system_call if self._has_words else declared_type)(field, self.find_type)
        if field.is_dynamic:
            return _dynamic(field, type_)
        pointers, tables = self._printing
        type_ = as_printed(type_, pointers.get(field.name), tables.get(field.name), self._target)
        if type_.is_scalar and _is_aligned(field):
            return Object(type_, RegisterValue(_loaded(field)))
        return Object(type_, InMemory(ir.binary("+", ir.RECORD, field.offset), False))

    @cached_property
    def _printing(self) -> tuple[dict[str, str], dict[str, NameTable]]:
        return printed_pointers(self._description), name_tables(self._description)


def _dynamic(field: TracepointField, type_: SourceType) -> Object:
    """The field itself holds only the length of an array, and where in the record that starts."""
    locator = _loaded(field)
    start = ir.binary("+", ir.extend(locator, 16, False), field.span(0).start)
    address, size = ir.binary("+", ir.RECORD, start), ir.binary(">>", locator, 16)
    if type_.is_text:
        return Object(STRING, Captured(ir.CString(address, False, size)))
    return Object(type_, InMemory(address, False), extent=size)


def _is_aligned(field: TracepointField) -> bool:
    """The verifier allows only these to be loaded straight from the record."""
    return field.size in (1, 2, 4, 8) and field.offset % field.size == 0


def _loaded(field: TracepointField) -> ir.Value:
    return ir.DirectLoad(ir.binary("+", ir.CONTEXT, field.offset), field.size)
