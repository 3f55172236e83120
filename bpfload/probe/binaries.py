"""Finds a program or library by the name that the user gave, and its functions by symbol."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator
from fnmatch import fnmatchcase

from bpfload import text
from bpfload.elf.debugfile import find_debug_file, inside
from bpfload.elf.file import SHF_EXECINSTR, STT_GNU_IFUNC, ElfFile, absolute, decoding
from bpfload.elf.symtab import Definition, SymbolTable, is_glob
from bpfload.errors import BpfError, ResolveError, UnsupportedError, UsageError, suggest
from bpfload.target import Target

# The suffixes of a copy that is entered in place of its function. `.part` and `.cold` are not.
_CLONE = re.compile(r"(\.(isra|constprop|lto_priv|llvm|__uniq|specialized|localalias|[0-9]+))*")
_FRAGMENT = re.compile(r"\.(part|cold|resolver)\b")
_GO_SECTIONS = (".go.buildinfo", ".gopclntab", ".note.go.buildid")
_TRIPLETS = {"x86_64": "x86_64-linux-gnu", "arm64": "aarch64-linux-gnu"}
_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"
_DELETED = " (deleted)"


def root_of(target: Target) -> str:
    """The folder that the target's files lie under; empty if it sees what we see."""
    if target.pid is None:
        return ""
    root = f"/proc/{target.pid}/root"
    try:
        mounts = [os.readlink(f"/proc/{pid}/ns/mnt") for pid in (target.pid, "self")]
        return "" if mounts[0] == mounts[1] and os.path.samefile(root, "/") else root
    except OSError:
        return ""


def find_binary(name: str, target: Target) -> str:
    """A path that we can open, for a path, a command, or a library such as `c` or `libssl`."""
    if "\0" in name:
        raise UsageError(f"bad file name {name!r}")
    root, mapped = root_of(target), _mapped_files(target)
    if "/" in name:
        is_ours = not name.startswith("/") or name.startswith("/proc/")
        path = name if is_ours else inside(root, name)
        if running := mapped.get(os.path.realpath(path) if not root else path.removeprefix(root)):
            return running
        if not os.path.exists(path):
            where = f" in the container of process {target.pid}" if root and not is_ours else ""
            raise ResolveError(f"there is no file {name}{where}", remedy="check the path")
        return absolute(path)
    is_named = re.compile(rf"(lib)?{re.escape(name)}(-[0-9.]+)?(\.so)?(\.[0-9]+)*").fullmatch
    if paths := [path for seen, path in mapped.items() if is_named(os.path.basename(seen))]:
        return _only(name, paths, f"process {target.pid} maps")
    search_path = _USUAL_PATH if root else os.environ.get("PATH", _USUAL_PATH)
    commands = [inside(root, os.path.join(folder, name)) for folder in search_path.split(":")]
    for path in [*([] if root else [name]), *commands]:
        if os.path.isfile(path):
            return absolute(path)
    for folder in _library_folders(target, root):
        files = (
            inside(root, f"{folder}/{file}")
            for file in _list(inside(root, folder))
            if is_named(file)
        )
        if paths := [path if root else os.path.realpath(path) for path in files if _is_elf(path)]:
            return _only(name, paths, f"{folder} holds")
    cause = "it is not in this folder or on PATH, and no library has that name"
    raise ResolveError(f"cannot find the binary {name!r}", cause, "its whole path")


def function_offsets(path: str, name: str, *, is_return: bool = False) -> list[tuple[str, int]]:
    """The name and file offset of each entry of a symbol, a glob, or `symbol@VERSION`."""
    elf = ElfFile.open(path)
    if is_return:
        refuse_go_return(elf)
    name, _, version = name.partition("@")
    root = match[0] if (match := re.match(r"/proc/[0-9]+/root(?=/)", path)) else ""
    symbols = SymbolTable([elf])
    found = entry_symbols(symbols, name, version.lstrip("@"))
    if not found and (debug := find_debug_file(elf, root)):
        symbols = SymbolTable([elf, debug])
        found = entry_symbols(symbols, name, version.lstrip("@"))
    offsets = {
        offset: symbol.name
        for symbol in reversed(found)
        if _is_in_code(elf, symbol) and (offset := elf.file_offset(symbol.address)) is not None
    }
    if not offsets:
        raise no_such_function(elf, symbols, name, symbols.function_names(), root)
    return [(symbol, offset) for offset, symbol in sorted(offsets.items())]


def entry_symbols(symbols: SymbolTable, name: str, version: str = "") -> list[Definition]:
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


def is_fragment(symbol: str) -> bool:
    """Whether the compiler split this off a function, so that no call starts here."""
    return bool(_FRAGMENT.search(symbol))


def refuse_go_return(elf: ElfFile) -> None:
    if any(section.name in _GO_SECTIONS for section in elf.sections):
        raise UnsupportedError(
            f"a return probe could crash {elf.path}",
            "it is a Go program: Go moves its stacks, and the probe changes a return address",
            "a probe on the line of the return statement, or force=yes; before a probe's name",
        )


def no_such_function(
    elf: ElfFile, symbols: SymbolTable, name: str, known: set[str], root: str
) -> ResolveError:
    if not is_glob(name) and any(not symbol.section for symbol in symbols.named(name)):
        library = _defining_library(elf, name, root)
        cause = f"it imports it from {library or 'a library'}"
        return ResolveError(
            f"{elf.path} does not define {name}", cause, f"probing {library or 'that'}"
        )
    # Comparing with all of a kernel's names would take seconds.
    near = [other for other in known if other[:2] == name[:2] or other[-3:] == name[-3:]]
    remedy = suggest(name, known if len(known) < 5000 else near, "another name, or a glob")
    cause = "" if symbols.is_complete else "the file is stripped"
    return ResolveError(f"no function {name!r} in {elf.path}", cause, remedy)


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


def _is_in_code(elf: ElfFile, symbol: Definition) -> bool:
    code = (section for section in elf.sections if section.flags & SHF_EXECINSTR)
    return any(0 <= symbol.address - section.address < section.size for section in code)


def _defining_library(elf: ElfFile, name: str, root: str) -> str | None:
    from bpfload.abi.arch import by_machine

    with decoding("the dynamic section"):
        tables = elf.reader.iter_sections("SHT_DYNAMIC")
        tags = [tag for table in tables for tag in table.iter_tags()]  # type: ignore[attr-defined]
    origin = os.path.dirname(elf.path.removeprefix(root))
    own = (getattr(tag, "runpath", "") or getattr(tag, "rpath", "") for tag in tags)
    folders = [folder.replace("$ORIGIN", origin) for paths in own for folder in paths.split(":")]
    folders = [*filter(None, folders), *_library_folders(Target(by_machine(elf.machine)), root)]
    for needed in (tag.needed for tag in tags if hasattr(tag, "needed")):
        for path in (inside(root, os.path.join(folder, needed)) for folder in folders):
            try:
                if any(s.may_be_code for s in SymbolTable([ElfFile.open(path)]).named(name)):
                    return path
            except BpfError:
                continue
    return None


def _mapped_files(target: Target) -> dict[str, str]:
    """The code that the target has mapped: each file's name there, and a path to the very file."""
    files: dict[str, str] = {}
    lines = _read(f"/proc/{target.pid}/maps").splitlines() if target.pid is not None else []
    root = root_of(target)
    for fields in (line.split(None, 5) for line in lines):
        if len(fields) == 6 and "x" in fields[1] and fields[5].startswith("/"):
            name = fields[5].removesuffix(_DELETED)
            # After chroot alone, the kernel names the file as we see it.
            name = name.removeprefix(os.path.realpath(root).rstrip("/")) if root else name
            span = "-".join(f"{int(end, 16):x}" for end in fields[0].split("-"))
            replaced = f"/proc/{target.pid}/map_files/{span}"
            files.setdefault(name, replaced if fields[5].endswith(_DELETED) else root + name)
    return files


def _library_folders(target: Target, root: str) -> Iterator[str]:
    if not root:
        yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    triplet = _TRIPLETS[target.arch.name]
    for prefix in ("/usr/local", "/usr", ""):
        yield from (f"{prefix}/lib/{triplet}", f"{prefix}/lib64", f"{prefix}/lib")
    for file in _list(inside(root, "/etc/ld.so.conf.d")):
        lines = _read(inside(root, f"/etc/ld.so.conf.d/{file}")).splitlines()
        yield from (line.strip() for line in lines if line.startswith("/"))


def _only(name: str, paths: list[str], holder: str) -> str:
    distinct = sorted(set(paths))
    if len(distinct) > 1:
        cause = f"{holder} {' and '.join(distinct)}"
        raise ResolveError(f"the name {name!r} is ambiguous", cause, "the whole name or path")
    return distinct[0]


def _is_elf(path: str) -> bool:
    """libc.so, for one, is a linker script."""
    return _read(path, 4) == "\x7fELF"


def _read(path: str, most: int = 1 << 26) -> str:
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            return text.decode(file.read(most))
    except OSError:
        return ""


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
