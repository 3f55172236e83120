"""Finds the functions of a program or library by their symbols."""

from __future__ import annotations

import re
from contextlib import suppress
from fnmatch import fnmatchcase

from bpfload.errors import BpfError, FunctionNotFound, ResolveError, suggest
from bpfload.formats.dwarf.debugfile import find_debug_file
from bpfload.formats.elf.demangle import demangle
from bpfload.formats.elf.file import STT_GNU_IFUNC, ElfFile
from bpfload.formats.elf.gopclntab import is_go
from bpfload.formats.elf.source_names import symbols_called
from bpfload.formats.elf.symtab import SymbolDefinition, SymbolTable, is_glob
from bpfload.sites.linking import needed_libraries

# The suffixes of a copy that is entered in place of its function. `.part` and `.cold` are not.
_CLONE = re.compile(r"(\.(isra|constprop|lto_priv|llvm|__uniq|specialized|localalias|[0-9]+))*")
_FRAGMENT = re.compile(r"\.(part|__part|cold|eh|resolver)\b")


def function_offsets(path: str, name: str) -> list[tuple[str, int]]:
    """The name and file offset of each entry of a symbol, a glob, or `symbol@VERSION`."""
    elf = ElfFile.open(path)
    name, _, version = name.partition("@")
    root = match[0] if (match := re.match(r"/proc/[0-9]+/root(?=/)", path)) else ""
    symbols = SymbolTable([elf])
    found = entry_symbols(symbols, name, version.lstrip("@"))
    if not found and (debug := find_debug_file(elf, root)):
        symbols = SymbolTable([elf, debug])
        found = entry_symbols(symbols, name, version.lstrip("@"))
    # As in libbpf, a symbol's own name comes first, even that of an import.
    if not found and not version and not _is_imported(symbols, name):
        found = source_entry_symbols(elf, symbols, name)
    offsets = {
        offset: symbol.name
        for symbol in reversed(found)
        if elf.is_code(symbol.address) and (offset := elf.file_offset(symbol.address)) is not None
    }
    if not offsets:
        raise no_such_function(elf, symbols, name, symbols.function_names(), root)
    return [(symbol, offset) for offset, symbol in sorted(offsets.items())]


def entry_symbols(symbols: SymbolTable, name: str, version: str = "") -> list[SymbolDefinition]:
    """The symbols at which a call of `name` starts: its default version, and its clones."""
    named = [s for s in symbols.named(name) if s.may_be_code and is_entry_of(s.name, name)]
    if version:
        chosen = [symbol for symbol in named if symbol.version == version]
        if named and not chosen:
            known = [f"{symbol.name}@{symbol.version}" for symbol in named if symbol.version]
            raise ResolveError(
                f"{name} has no version {version}", remedy=" or ".join(known) or name
            )
    else:
        current = {symbol.name for symbol in named if symbol.version and symbol.is_default}
        chosen = [symbol for symbol in named if symbol.is_default or symbol.name not in current]
    selectors = {symbol.address for symbol in chosen if symbol.type == STT_GNU_IFUNC}
    if selectors and not is_glob(name):
        variants = sorted(
            {s.name for s in symbols.named(f"__{name}_*") if s.may_be_code and "_chk" not in s.name}
        )
        raise ResolveError(
            f"cannot probe {name}",
            "it is an IFUNC: its symbol only picks one of several versions, once, at start-up",
            f"a version ({', '.join(variants[:12])})"
            if variants
            else "one of its versions, by name",
        )
    return [symbol for symbol in chosen if symbol.address not in selectors]


def source_entry_symbols(elf: ElfFile, symbols: SymbolTable, name: str) -> list[SymbolDefinition]:
    """The symbols at which calls of a C++, Rust or Go function start, in all its overloads."""
    if is_go(elf) and (words := re.findall(r"\w+", name.replace("[...]", "").rpartition(".")[2])):
        from bpfload.formats.elf.go_names import functions_meant

        near = [symbol for symbol in symbols.named(f"*{words[0]}*") if symbol.may_be_code]
        if meant := functions_meant(name, (symbol.name for symbol in near)):
            return [symbol for symbol in near if symbol.name in meant]
    called = [s for s in symbols_called(symbols, name) if s.may_be_code and not is_fragment(s.name)]
    current = {symbol.name for symbol in called if symbol.version and symbol.is_default}
    addresses = {symbol.name: symbol.address for symbol in called}
    comment = elf.section(".comment")
    is_llvm = comment is not None and b"clang" in elf.contents(comment)

    def goes_on_to_another(symbol: SymbolDefinition) -> bool:
        """The destructor that `delete` calls does. So does clang's for a whole object."""
        if not symbol.name.endswith(("D0Ev", "D1Ev") if is_llvm else "D0Ev"):
            return False
        others = (symbol.name[:-3] + ending for ending in ("1Ev", "2Ev"))
        return any(addresses.get(other, symbol.address) != symbol.address for other in others)

    return [
        symbol
        for symbol in called
        if (symbol.is_default or symbol.name not in current)
        and symbol.type != STT_GNU_IFUNC
        and not goes_on_to_another(symbol)
    ]


def without_clone_suffix(symbol: str) -> str:
    """`f` for `f.isra.0`. A fragment such as `f.part.0` keeps its name, as it is no whole call."""
    base, dot, rest = symbol.partition(".")
    return base if _CLONE.fullmatch(dot + rest) else symbol


def is_fragment(symbol: str) -> bool:
    """Whether the compiler split this off a function, so that no call starts here."""
    return bool(_FRAGMENT.search(symbol))


def no_such_function(
    elf: ElfFile, symbols: SymbolTable, name: str, known: set[str], root: str
) -> FunctionNotFound:
    what = f"no function {name!r} in {elf.path}"
    imports = [s for s in symbols.named(name) or symbols_called(symbols, name) if not s.section]
    if imports and not is_glob(name):
        library = defining_library(elf, imports[0].name, root)
        what, remedy = f"{elf.path} does not define {name}", f"probing {library or 'that'}"
        cause = f"it imports it from {library or 'a library'}"
        return FunctionNotFound(what, cause, remedy, name=name, binary=elf.path, is_elsewhere=True)
    if not is_glob(name) and (library := defining_library(elf, name, root)):
        cause = f"it is in {library}, which this file links to"  # as libpthread's are in libc
        return FunctionNotFound(
            what, cause, f"probing {library}", name=name, binary=elf.path, is_elsewhere=True
        )
    if "::" in name or len(known) < 5000:
        known = known | {demangle(other) for other in known if not is_fragment(other)}
    # Comparing with all of a kernel's names would take seconds.
    near = [other for other in known if other[:2] == name[:2] or other[-3:] == name[-3:]]
    remedy = suggest(name, known if len(known) < 5000 else near, "another name, or a glob")
    cause = "" if symbols.is_complete else "the file is stripped"
    return FunctionNotFound(what, cause, remedy, name=name, binary=elf.path)


def is_entry_of(symbol: str, wanted: str) -> bool:
    """Whether calls of the function `wanted`, which may be a glob, start at a symbol."""
    if symbol == wanted:
        return True
    if not is_glob(wanted):
        return symbol.startswith(wanted) and bool(_CLONE.fullmatch(symbol, len(wanted)))
    base = symbol.partition(".")[0]
    is_clone = fnmatchcase(base, wanted) and _CLONE.fullmatch(symbol, len(base))
    is_padding = symbol.startswith(("__pfx_", "__cfi_"))
    return (
        bool(is_clone or fnmatchcase(symbol, wanted)) and not is_fragment(symbol) and not is_padding
    )


def _is_imported(symbols: SymbolTable, name: str) -> bool:
    return not is_glob(name) and any(not symbol.section for symbol in symbols.named(name))


def defining_library(elf: ElfFile, name: str, root: str) -> str | None:
    for path in needed_libraries(elf, root):
        with suppress(BpfError):
            if any(s.may_be_code for s in SymbolTable([ElfFile.open(path)]).named(name)):
                return path
    return None
