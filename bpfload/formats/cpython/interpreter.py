"""Tells which CPython an ELF file holds, from the symbols that even a stripped one exports."""

from __future__ import annotations

from bpfload.formats.cpython.layout import CPythonLayout
from bpfload.formats.cpython.versions import DECLARED_AT, LAYOUTS
from bpfload.formats.elf.file import SHN_UNDEF, ElfFile
from bpfload.formats.elf.symtab import SymbolDefinition, SymbolTable
from bpfload.tuples import NamedTuple

_LEVELS, _CANDIDATE = {0xA: "a", 0xB: "b", 0xC: "rc"}, 0xC
# Builds whose objects differ from their version's, each by a function that only it has.
_VARIANTS = {"_Py_DecRefShared": "free-threaded", "_Py_NegativeRefcount": "a debug build"}


class Interpreter(NamedTuple):
    """A CPython in a file. Without a `layout`, nothing may be assumed of its memory."""

    version: str  # such as "3.12.1"; before 3.11 a file tells only "3.10" or "before 3.10"
    layout: CPythonLayout | None
    why_unknown: str = ""  # if it has no layout; such as "it is free-threaded"
    evaluator: range = range(0)  # the addresses of _PyEval_EvalFrameDefault


def interpreter_in(file: ElfFile) -> Interpreter | None:
    """Give None for any other file, also for a `python` that has its interpreter in libpython."""
    names = (section for section in file.sections if section.type == "SHT_STRTAB")
    if all(file.data.find(b"PyEval_EvalFrame", s.offset, s.offset + s.size) < 0 for s in names):
        return None  # at little cost, as every file in a stack is asked
    symbols = SymbolTable([file])
    if not (evaluator := _defined(symbols, "_PyEval_EvalFrameDefault")):
        is_older = _defined(symbols, "PyEval_EvalFrameEx")
        return Interpreter("before 3.10", None, _out_of_range()) if is_older else None
    version, minor, is_final = _version(file, symbols)
    span = range(evaluator.address, evaluator.address + evaluator.size)
    reasons = [f"it is {kind}" for name, kind in _VARIANTS.items() if _defined(symbols, name)]
    if minor not in LAYOUTS:
        reasons.append(_out_of_range())
    elif not is_final:
        reasons.append("it is a pre-release")
    elif not file.is_64_bit:
        reasons.append("it is a 32-bit program")
    elif not _declares_its_layout(file, symbols, minor):
        reasons.append(f"its objects are not laid out as those of 3.{minor}")
    if reasons:
        return Interpreter(version, None, reasons[0], span)
    return Interpreter(version, LAYOUTS[minor], "", span)


def _out_of_range() -> str:
    return f"bpfload knows 3.{min(LAYOUTS)} to 3.{max(LAYOUTS)}"


def _defined(symbols: SymbolTable, name: str) -> SymbolDefinition | None:
    found = (s for s in symbols.named(name) if s.name == name and s.section != SHN_UNDEF)
    return next(found, None)


def _version(file: ElfFile, symbols: SymbolTable) -> tuple[str, int, bool]:
    """The version as text, its minor number if it is a 3, and whether its ABI was frozen."""
    if not (symbol := _defined(symbols, "Py_Version")):
        is_310 = _defined(symbols, "PyIter_Send")
        return ("3.10", 10, True) if is_310 else ("before 3.10", 0, True)
    number = int.from_bytes(file.read(symbol.address, min(symbol.size, 8)), file.byte_order)
    major, minor, micro, release = (number >> shift & 0xFF for shift in (24, 16, 8, 0))
    level, serial = divmod(release, 16)
    suffix = f"{_LEVELS[level]}{serial}" if level in _LEVELS else ""
    return f"{major}.{minor}.{micro}{suffix}", minor if major == 3 else 0, level >= _CANDIDATE


def _declares_its_layout(file: ElfFile, symbols: SymbolTable, minor: int) -> bool:
    """From 3.13 an interpreter lists its own offsets, which must then agree with ours."""
    runtime = _defined(symbols, "_PyRuntime")
    return runtime is not None and all(
        int.from_bytes(file.read(runtime.address + at, 8), file.byte_order)
        == getattr(LAYOUTS[minor], name)
        for name, at in DECLARED_AT.get(minor, {}).items()
    )
