"""Chooses the binary for a definition that names none, where the kernel lacks its point."""

from __future__ import annotations

import os
import re
import shlex
import warnings
from collections.abc import Sequence

from bpfload.errors import BpfError, BpfWarning, FunctionNotFound, ResolveError, suggest, within
from bpfload.formats.dwarf.debugfile import find_debug_file
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.elf.symtab import SymbolTable
from bpfload.lang.model import Probe, ProbeEvent, Where, listed
from bpfload.sites import binaries, functions, linking
from bpfload.sites.providers.candidate import Search
from bpfload.sites.providers.table import find_candidates
from bpfload.sites.usdt.marks import Mark, marks_in, matching
from bpfload.target import Target

_LAUNCHERS = ("bash", "dash", "env", "nice", "nohup", "setsid", "sudo", "taskset", "timeout")
_PYTHON = re.compile(r"(lib)?python3")
_INTERPRETED = "it has no machine code of its own, as the interpreter runs it"
_SEE_PYTHON = "`record -g`, or --stack at a native function or system call, for Python's frames"


def needs_binary(probe: Probe, target: Target) -> bool:
    """Tell whether it says nothing of where it is, and is not in the kernel."""
    point = probe.point
    if probe.binary or probe.module:
        return False
    if not (point.function or point.file):
        return bool(point.event and not point.event.is_in_kernel)
    kallsyms = target.kallsyms()
    if point.function and kallsyms and any(s.is_code for s in kallsyms.named(point.function)):
        return False
    return _absence(probe, None, target, suggests=False) is not None


def with_binary(probe: Probe, target: Target, files: Sequence[str]) -> Probe:
    """Choose among a tracee's `files`: its program, or else the one library that fits."""
    if not files or not needs_binary(probe, target):
        return probe
    with within(str(probe.point)):
        if event := probe.point.event:
            return probe._replace(binary=_owner_of_mark(event, target, files))
        return probe._replace(binary=_owner(probe, target, files))


def warn_of_namesakes(probes: Sequence[Probe], target: Target, program: str) -> None:
    """A user who meant the program's function would otherwise get no hits, and no reason."""
    for probe in probes:
        name = probe.point.function
        if name and not (probe.binary or probe.module) and _defines(program, name, target):
            message = f"probing {name} in the kernel, and not in {program}; -x chooses"
            warnings.warn(message, BpfWarning, stacklevel=3)


def _owner(probe: Probe, target: Target, files: Sequence[str]) -> str:
    (program, *libraries), name = files, probe.point.function
    absence = _absence(probe, program, target)
    if absence is None:
        found = [path for path in libraries if name and _defines(path, name, target)]
        return _choose(f"{name}", program, [program, *found])
    if found := _holders(probe, target, libraries) or _holders(
        probe, target, _of_descendants(target, files)
    ):
        return _choose(f"{name or probe.point.file}", program, found)
    is_python = any(_PYTHON.match(os.path.basename(path)) for path in files)
    if is_python and (probe.point.file or "").endswith(".py"):
        raise ResolveError("a line of Python cannot be probed", _INTERPRETED, _SEE_PYTHON)
    if not isinstance(absence, FunctionNotFound):
        raise absence
    what = f"no function {name!r} in the kernel, in {program} or in its libraries"
    if os.path.basename(program) in _LAUNCHERS:
        cause = f"{program} is most likely there to start another program"
        raise FunctionNotFound(
            what, cause, "-x and that program", name=absence.name, binary=program
        )
    if is_python:
        cause = f"if it is written in Python, {_INTERPRETED}"
        raise FunctionNotFound(what, cause, f"{_SEE_PYTHON}; {absence.remedy}", name=absence.name)
    # A name that is close to one of the program's is more likely meant than one of the kernel's.
    in_kernel = _absence(probe, None, target)
    remedies = [absence.remedy, f"in the kernel, {in_kernel.remedy}" if in_kernel else ""]
    remedy = "; ".join(filter(None, remedies))
    raise FunctionNotFound(what, absence.cause, remedy, name=absence.name)


def _holders(probe: Probe, target: Target, libraries: Sequence[str]) -> list[str]:
    name = probe.point.function
    found = [path for path in libraries if name and _defines(path, name, target)]
    return found or [path for path in libraries if _has_hidden(path, probe, target)]


def _of_descendants(target: Target, known: Sequence[str]) -> list[str]:
    """The further files of a running process's descendants, which are traced with it."""
    files = linking.files_of_descendants(target.pid) if target.pid else []
    return [path for path in files if path not in known]


def _owner_of_mark(event: ProbeEvent, target: Target, files: Sequence[str]) -> str:
    marks: dict[str, list[Mark]] = {}
    for is_own in (True, False):
        paths = files if is_own else _of_descendants(target, files)
        marks |= {path: marks_in(elf) for path in paths if (elf := _opened(path, target))}
        if found := [path for path in marks if matching(marks[path], event.group, event.name)]:
            return _choose(str(event), files[0], found)
    known = {f"usdt:{mark}": mark.name for its in marks.values() for mark in its}
    namesakes = " or ".join(point for point, name in known.items() if name == event.name)
    remedy = namesakes or suggest(str(event), known) or "-x BINARY, for a file that it loads later"
    raise ResolveError(f"no such USDT mark in {files[0]} or in its libraries", remedy=remedy)


def _choose(name: str, program: str, found: Sequence[str]) -> str:
    """Of the files that have a name, the program wins. Among libraries, the user must choose."""
    first, *others = found
    if others and first != program:
        choices = " or ".join(f"-x {shlex.quote(path)}" for path in found)
        what = f"{name} is in {len(found)} libraries of {program}"
        raise ResolveError(what, "they may be different code", choices)
    if others:
        message = f"probing {name} in {program}, and not in {listed(others)}; -x chooses"
        warnings.warn(message, BpfWarning, stacklevel=4)
    return first


def _absence(
    probe: Probe, binary: str | None, target: Target, suggests: bool = True
) -> BpfError | None:
    """Why that binary, or with None the kernel, lacks the probe's function or its source line."""
    name = probe.point.function
    point = Where(name, text=name) if name else probe.point
    bare = probe._replace(point=point, args=(), binary=binary, inlines=True)
    try:
        find_candidates(Search(bare, target, False, [], [], suggests))
    except ResolveError as error:
        # Any other complaint about a function, such as that it is an IFUNC, shows that it exists.
        return error if isinstance(error, FunctionNotFound) or not name else None
    return None


def _defines(path: str, name: str, target: Target) -> bool:
    """Look only at a library's own symbols, which is quick."""
    elf = _opened(path, target)
    return elf is not None and any(
        symbol.may_be_code and functions.is_entry_of(symbol.name, name)
        for symbol in SymbolTable([elf]).named(name)
    )


def _has_hidden(path: str, probe: Probe, target: Target) -> bool:
    """Look for a source line, a mangled name, or a symbol that only a library's debug file has."""
    if (elf := _opened(path, target)) is None:
        return False
    if not (name := probe.point.function):
        return _absence(probe, path, target) is None
    debug = find_debug_file(elf, binaries.root_of(target))
    symbols = SymbolTable([elf, debug] if debug else [elf])
    is_named = any(symbol.may_be_code for symbol in symbols.named(name))
    return is_named or bool(functions.source_entry_symbols(elf, symbols, name))


def _opened(path: str, target: Target) -> ElfFile | None:
    """A process may map code that is in no ELF file, such as a compiler's memfd."""
    try:
        return ElfFile.open(binaries.find_binary(path, target))
    except BpfError:
        return None
