"""Lists all that a binary or the kernel offers to probe. It places nothing, and so is quick."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from typing import Literal, NamedTuple

from bpfload.errors import BpfWarning
from bpfload.formats.btf.types import Kind
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.file import STT_GNU_IFUNC
from bpfload.formats.elf.symtab import SymbolDefinition
from bpfload.formats.image import Image
from bpfload.lang.dwarf_types import C_LANGUAGES, language_of, type_of
from bpfload.lang.model import Probe, ProbeEvent, Where
from bpfload.lang.syntax import Name
from bpfload.progress import tracked
from bpfload.sites import functions, go_convention
from bpfload.sites.providers.candidate import Search
from bpfload.sites.providers.dwarf import open_space
from bpfload.sites.providers.table import find_candidates
from bpfload.sites.spots import instances
from bpfload.sites.usdt.marks import marks_in
from bpfload.target import Target

Arguments = tuple[tuple[str, str], ...]  # the name and the type of each


class Offer(NamedTuple):
    """One thing that can be probed."""

    hook: Literal["function", "tracepoint", "usdt"]
    point: str  # as a definition spells it
    args: Arguments | None  # None without debug info
    returns: str | None = None  # the type of a function's result


def offers(target: Target, binary: str | None, module: str | None) -> Iterator[Offer]:
    """Yield the marks or tracepoints, and then the functions, each in order of name."""
    probe = Probe("", Where(), binary=binary, module=module)
    if binary and (space := open_space(Search(probe, target, False, [], []))):
        if marks_in(space.image.elf):
            yield from _events(probe, ProbeEvent("usdt", "*", "*"), target)
        yield from sorted(set(_program_functions(space.image)), key=_order)
        return
    if not module and target.tracepoints():
        yield from _events(probe, ProbeEvent("tracepoint", "*", "*"), target)
    elif not module:
        message = "the tracepoints are left out, as tracefs cannot be read; try as root"
        warnings.warn(message, BpfWarning, stacklevel=2)
    yield from sorted(set(_kernel_functions(target, module)), key=_order)


def _order(offer: Offer) -> tuple[str, Arguments]:
    return offer.point, offer.args or ()


def _events(probe: Probe, every: ProbeEvent, target: Target) -> list[Offer]:
    search = Search(probe._replace(point=Where(event=every)), target, False, [], [])
    found = set()
    for each in find_candidates(search):
        arguments = tuple((name, str(each.lookup(Name(name)).type)) for name in each.names(True))
        hook: Literal["usdt", "tracepoint"] = "usdt" if every.kind == "usdt" else "tracepoint"
        found.add(Offer(hook, each.site().function, arguments))
    return sorted(found)


def _program_functions(image: Image) -> Iterator[Offer]:
    described = list(_described(image.info)) if image.info else []
    yield from described
    known = {offer.point for offer in described}
    for symbol in image.symbols.named("*"):
        is_entry = functions.is_entry_of(symbol.name, "*") and symbol.type != STT_GNU_IFUNC
        if is_entry and symbol.may_be_code and image.is_code(symbol.address):
            name = demangle(symbol.name)
            if functions.is_entry_of(name, base := name.partition(".")[0]):
                name = base  # it is a clone, such as f.isra.0
            if name not in known:
                yield from _of_symbol(image, symbol, name)


def _of_symbol(image: Image, symbol: SymbolDefinition, name: str) -> Iterator[Offer]:
    """A symbol may be another name for a function that is described, as libc's `malloc` is."""
    function = instances.described_at(image, symbol.address)
    if not (function and image.info and instances.entry_of(function, image) == (symbol.address, 0)):
        yield Offer("function", name, None)
    elif symbol.name.startswith(name):  # a mangled one is listed already, as its source spells it
        yield _offer(function, image.info)._replace(point=name)


def _described(info: DebugInfo) -> Iterator[Offer]:
    """Each function that has code, even if it is inlined everywhere."""
    found = tracked(list(info.find("functions", "*")), "listing functions")
    origins = dict.fromkeys(instances.origin_of(each) for each in found if instances.spans_of(each))
    # Each unit has its own copy of a header's function, from the same line.
    distinct = {
        (instances.full_name(each), each.string("linkage_name"), each.number("decl_line")): each
        for each in origins
    }
    return (_offer(function, info) for function in distinct.values())


def _offer(function: Entry, info: DebugInfo) -> Offer:
    name, declared = instances.full_name(function), instances.origin_of(function)
    parameters = list(declared.children("formal_parameter"))
    # With -g1, a function of C has neither parameters nor a prototype.
    is_bare = language_of(function) in C_LANGUAGES and not (
        parameters or function.number("prototyped")
    )
    if is_bare or instances.is_assembly(function):
        return Offer("function", name, None)
    results = list(filter(go_convention.is_result, parameters))
    passed = (parameter for parameter in parameters if parameter not in results)
    arguments = tuple((p.name or f"arg{n}", str(type_of(p, info))) for n, p in enumerate(passed))
    return Offer("function", name, arguments, str(type_of([*results, declared][0], info)))


def _kernel_functions(target: Target, module: str | None) -> Iterator[Offer]:
    btf, kallsyms = target.module_btf(module) if module else target.btf(), target.kallsyms()
    if btf is None:
        owner = module and module.replace("-", "_")
        own = (s for s in (kallsyms.symbols if kallsyms else ()) if s.is_code and s.module == owner)
        yield from (
            Offer("function", s.name, None) for s in own if functions.is_entry_of(s.name, "*")
        )
        return
    for function in btf.of_kind(Kind.FUNC):
        prototype = function.target
        arguments = tuple((p.name, str(p.type)) for p in prototype.parameters if p.type.id)
        yield Offer("function", function.name, arguments, str(prototype.target))
