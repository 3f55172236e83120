"""Lists all that a binary or the kernel offers to probe. It places nothing, and so is quick."""

from __future__ import annotations

import json
import warnings
from collections import defaultdict
from collections.abc import Iterable, Iterator
from fnmatch import fnmatchcase
from functools import cache as memoised
from typing import Literal

from bpfload import cache
from bpfload._version import VERSION
from bpfload.errors import BpfWarning, ResolveError, suggest
from bpfload.formats.btf.types import Kind
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.file import STT_GNU_IFUNC
from bpfload.formats.elf.source_names import symbols_called
from bpfload.formats.elf.symtab import SymbolDefinition
from bpfload.formats.image import Image
from bpfload.lang.dwarf_types import C_LANGUAGES, language_of, type_of
from bpfload.lang.model import Probe, ProbeEvent, Where
from bpfload.lang.syntax import Name
from bpfload.progress import tracked
from bpfload.sites import functions, go_convention
from bpfload.sites.go_convention import DICTIONARY
from bpfload.sites.providers import tracepoint, usdt
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.sites.providers.dwarf import is_foreign, open_space
from bpfload.sites.spots import instances
from bpfload.sites.usdt.marks import marks_in
from bpfload.target import Target
from bpfload.tuples import NamedTuple

_CACHE_FROM = 1000  # functions; fewer are listed as quickly as the cache is read

Arguments = tuple[tuple[str, str], ...]  # the name and the type of each


class Offer(NamedTuple):
    """One thing that can be probed."""

    hook: Literal["function", "tracepoint", "usdt"]
    point: str  # as a definition spells it
    args: Arguments | None  # None without debug info
    returns: str | None = None  # the type of a function's result
    variadic: bool = False


def offers(target: Target, glob: str, binary: str | None, module: str | None) -> list[Offer]:
    """List the marks or tracepoints, and then the functions, each in order of name.

    The glob fits a function as in a definition, and any other point as a whole or by its last part.
    """
    search = Search(Probe("", Where(), binary=binary, module=module), target, False, [], [])
    may_be_function = ":" not in glob.replace("::", "")
    space = open_space(search)
    if space and (binary or is_foreign(space.image, target.build_id(module))):
        found = _file_functions(space.image, glob) if may_be_function else []
        return [*_marks(search, space.image, glob), *found] if binary else found
    found = _in_order(_kernel_functions(target, module, glob)) if may_be_function else []
    return found if module else [*_tracepoints(target, glob), *found]


def _in_order(found: Iterable[Offer]) -> list[Offer]:
    return sorted(set(found), key=lambda offer: (offer.point, offer.args or (), str(offer.returns)))


def _fits(point: str, glob: str) -> bool:
    spellings = point, point.removeprefix("usdt:"), point.rpartition(":")[2]
    short = f"usdt:{spellings[2]}" if point.startswith("usdt:") else point
    return any(fnmatchcase(spelling, glob) for spelling in (*spellings, short))


def _marks(search: Search, image: Image, glob: str) -> list[Offer]:
    if not any(_fits(f"usdt:{mark}", glob) for mark in marks_in(image.elf)):
        return []
    every = search.probe._replace(point=Where(event=ProbeEvent("usdt", "*", "*")))
    found = (_of_event("usdt", each) for each in usdt.find(search._replace(probe=every)))
    return _in_order(offer for offer in found if _fits(offer.point, glob))


def _tracepoints(target: Target, glob: str) -> list[Offer]:
    if (names := target.tracepoints()) is None:
        message = "the tracepoints are left out, as tracefs cannot be read; try as root"
        warnings.warn(message, BpfWarning, stacklevel=4)
    fitting = [pair for pair in names or () if _fits(":".join(pair), glob)]
    return _in_order(_of_event("tracepoint", each) for each in tracepoint.read(target, fitting))


def _of_event(hook: Literal["usdt", "tracepoint"], event: Candidate) -> Offer:
    arguments = tuple((name, str(event.lookup(Name(name)).type)) for name in event.names(True))
    return Offer(hook, event.site().function, arguments)


def _file_functions(image: Image, glob: str) -> list[Offer]:
    """The whole list of a large file with debug info is kept, as it takes seconds to make."""
    key = None
    if glob == "*" and image.info and image.debug and (build := image.debug.build_id):
        key = f"{build.hex()[:128]}-{len(image.elf.data)}-{len(image.debug.data)}-{VERSION}"
    if key and (data := cache.read("functions", key)):
        return [
            Offer(hook, point, None if args is None else tuple(map(tuple, args)), *rest)
            for hook, point, args, *rest in json.loads(data)
        ]
    found = _in_order(_read_functions(image, glob))
    if key and len(found) >= _CACHE_FROM and image.info and not image.info.missing_parts:
        cache.write("functions", key, json.dumps(found).encode())
    return found


def _read_functions(image: Image, glob: str) -> Iterator[Offer]:
    described = list(_described(image.info, glob)) if image.info else []
    yield from described
    known, table = {offer.point for offer in described}, image.symbols
    for symbol in (*table.named(glob), *(symbols_called(table, glob) if glob != "*" else ())):
        is_entry = functions.is_entry_of(symbol.name, "*") and symbol.type != STT_GNU_IFUNC
        if is_entry and symbol.may_be_code and image.is_code(symbol.address):
            name = functions.without_clone_suffix(demangle(symbol.name))
            if name not in known:
                yield from _of_symbol(image, symbol, name)


def _of_symbol(image: Image, symbol: SymbolDefinition, name: str) -> Iterator[Offer]:
    """A symbol may be another name for a function that is described, as libc's `malloc` is."""
    function = instances.described_at(image, symbol.address)
    if not (function and image.info and instances.entry_of(function, image) == (symbol.address, 0)):
        yield Offer("function", name, None)
    elif symbol.name.startswith(name):  # a mangled one is listed already, as its source spells it
        yield _offer(function, image.info)._replace(point=name)


def _described(info: DebugInfo, glob: str) -> Iterator[Offer]:
    """Each function that has code, even if it is inlined everywhere."""
    found = tracked(list(info.find("functions", glob.rpartition("::")[2])), "finding functions")
    origins: dict[Entry, Entry] = {}
    for each in filter(instances.spans_of, found):
        origin = instances.origin_of(each)
        # Go lists what has no name only where the function is not inlined.
        is_whole = each.tag == "subprogram" and go_convention.is_go(each)
        origins[origin] = each if is_whole else origins.get(origin, origin)
    # Each unit has its own copy of a header's function, from the same line.
    distinct = {
        (instances.full_name(each), each.string("linkage_name"), each.number("decl_line")): each
        for each in origins.values()
        if instances.is_called(each, glob)
    }
    return (_offer(function, info) for function in tracked([*distinct.values()], "listing them"))


def _offer(function: Entry, info: DebugInfo) -> Offer:
    name = instances.full_name(function)
    declared = function if go_convention.is_go(function) else instances.origin_of(function)
    parameters = list(declared.children("formal_parameter"))
    # With -g1, a function of C has neither parameters nor a prototype.
    is_bare = language_of(function) in C_LANGUAGES and not (
        parameters or function.number("prototyped")
    )
    if is_bare or instances.is_assembly(function):
        return Offer("function", name, None)
    passed = (p for p in parameters if not go_convention.is_result(p) and p.name != DICTIONARY)
    arguments = tuple(
        (p.name if p.name and not go_convention.is_unnamed(p) else f"arg{n}", str(type_of(p, info)))
        for n, p in enumerate(passed)
    )
    results = [str(type_of(r, info)) for r in go_convention.results_of(declared) or [declared]]
    result = f"({', '.join(results)})" if results[1:] else results[0]
    variadic = any(declared.children("unspecified_parameters"))
    return Offer("function", name, arguments, result, variadic)


def _kernel_functions(target: Target, module: str | None, glob: str) -> Iterator[Offer]:
    """BTF has the parameters, and kallsyms says which functions are there now, in any module."""
    kallsyms, owner = target.kallsyms(), module and module.replace("-", "_")
    is_running = kallsyms is not None and (not owner or kallsyms.has_module(owner))
    if module and not (is_running or target.module_btf(module)):
        remedy = suggest(module, target.modules(), f"modprobe {module}")
        raise ResolveError(f"module {module} is not loaded", remedy=remedy)
    names: dict[str | None, set[str]] = defaultdict(set)
    for symbol in kallsyms.lasting_code(glob) if kallsyms and is_running else ():
        if owner in (None, symbol.module) and functions.is_entry_of(symbol.name, glob):
            names[symbol.module].add(functions.without_clone_suffix(symbol.name))
    spelt = memoised(str)
    for holder in names if is_running else [owner]:
        btf, left = target.module_btf(holder) if holder else target.btf(), set(names[holder])
        for function in btf.of_kind(Kind.FUNC) if btf else ():
            if function.name in names[holder] if is_running else fnmatchcase(function.name, glob):
                left.discard(function.name)
                prototype = function.target
                given = tuple((p.name, spelt(p.type)) for p in prototype.parameters if p.type.id)
                variadic = len(given) < len(prototype.parameters)
                yield Offer("function", function.name, given, spelt(prototype.target), variadic)
        yield from (Offer("function", name, None) for name in left)
