"""The objects to be linked, and which of them supplies each global name."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from bpfload.errors import FormatError, RelocationError, within
from bpfload.formats.btf.types import STATIC, Kind, Type
from bpfload.formats.elf import file as elf_file
from bpfload.formats.elf.file import ElfFile, Symbol
from bpfload.objects.linking.agreement import disagreement
from bpfload.objects.reader import btf_of
from bpfload.objects.spec import KCONFIG
from bpfload.tuples import NamedTuple

SINGLE_SECTIONS = ("license", "version")  # these are not joined: all objects must agree on them
_OF_THE_KERNEL = {KCONFIG: "__kconfig", ".ksyms": "__ksym"}


class LinkInput:
    def __init__(self, elf: ElfFile) -> None:
        self.elf, self.path, self.btf = elf, elf.path, btf_of(elf)
        declared = self.btf.of_kind(Kind.FUNC, Kind.VAR) if self.btf else []
        self.globals = {found.name: found for found in declared if found.linkage != STATIC}
        tables = self.btf.of_kind(Kind.DATASEC) if self.btf else []
        self.homes = {p.variable.id: table.name for table in tables for p in table.placements}
        # By section number: where it starts in the output, and the definitions that have lost.
        self.starts: dict[int, int] = {}
        self.overridden: dict[int, list[range]] = {}

    def is_left_out(self, variable: Type) -> bool:
        """Whether it is a license or a version that an earlier object has given already."""
        home = self.homes.get(variable.id, "")
        section = self.elf.section(home) if home in SINGLE_SECTIONS else None
        return bool(section and section.number not in self.starts)

    def is_overridden(self, section: int, offset: int) -> bool:
        return any(offset in span for span in self.overridden.get(section, ()))


class GlobalSymbol(NamedTuple):
    """One object's definition or declaration of a name."""

    owner: LinkInput
    symbol: Symbol

    @property
    def is_defined(self) -> bool:
        return self.symbol.section != elf_file.SHN_UNDEF

    @property
    def is_strong(self) -> bool:
        return self.symbol.binding != elf_file.STB_WEAK

    @property
    def declaration(self) -> Type | None:
        return self.owner.globals.get(self.symbol.name)

    @property
    def home(self) -> str:
        """The section that it lies in, or is declared to."""
        if self.is_defined:
            return self.owner.elf.section_at(self.symbol.section).name
        return self.owner.homes.get(self.declaration.id, "") if self.declaration else ""


def resolve_globals(inputs: Sequence[LinkInput]) -> dict[str, GlobalSymbol]:
    """Choose for each name the strong definition, else the first weak one, else a declaration."""
    uses: dict[str, list[GlobalSymbol]] = {}
    for owner in inputs:
        with within(owner.path):
            for symbol in owner.elf.symbols():
                if symbol.binding != elf_file.STB_LOCAL:
                    _check_placed(owner.elf, symbol)
                    uses.setdefault(symbol.name, []).append(GlobalSymbol(owner, symbol))
    chosen = {name: _resolve(name, found) for name, found in uses.items()}
    for owner in inputs:
        _note_overridden(owner, chosen)
    return chosen


def _note_overridden(owner: LinkInput, chosen: Mapping[str, GlobalSymbol]) -> None:
    """A definition that has lost is still in use if it has another name, as an alias has."""
    kept, lost = set[tuple[int, int]](), list[Symbol]()
    for symbol in owner.elf.symbols():
        if symbol.binding != elf_file.STB_LOCAL and chosen[symbol.name].owner is not owner:
            lost.append(symbol)
        elif symbol.size:
            kept.add((symbol.section, symbol.value))
    for symbol in lost:
        if (symbol.section, symbol.value) not in kept:
            span = range(symbol.value, symbol.value + symbol.size)
            owner.overridden.setdefault(symbol.section, []).append(span)


def _check_placed(elf: ElfFile, symbol: Symbol) -> None:
    if symbol.section >= min(len(elf.sections), elf_file.SHN_LORESERVE):
        remedy = "give it an initial value, or compile with -fno-common"
        raise FormatError(f"{symbol.name} lies in no section", remedy=remedy)


def _resolve(name: str, uses: list[GlobalSymbol]) -> GlobalSymbol:
    chosen = max(uses, key=lambda use: (use.is_defined, use.is_defined and use.is_strong))
    for other in uses:
        if other is not chosen and not (other.is_defined and other.home in SINGLE_SECTIONS):
            _check_agreement(name, chosen, other)
    # A weak definition stays weak, so that a later link can still override it.
    is_strong = chosen.is_strong if chosen.is_defined else any(use.is_strong for use in uses)
    symbol = chosen.symbol._replace(
        binding=elf_file.STB_GLOBAL if is_strong else elf_file.STB_WEAK,
        visibility=max(use.symbol.visibility for use in uses),
    )
    return chosen._replace(symbol=symbol)


def _check_agreement(name: str, chosen: GlobalSymbol, other: GlobalSymbol) -> None:
    here, there = chosen.owner.path, other.owner.path
    if other.is_defined and other.is_strong:
        remedy = "make one of them static or __weak, or declare it extern"
        raise RelocationError(f"{name} is defined twice", f"in {here} and in {there}", remedy)
    what = f"{here} and {there} disagree about {name}"
    if other.home in _OF_THE_KERNEL and chosen.home not in ("", other.home):
        mark = _OF_THE_KERNEL[other.home]
        cause = f"it lies in {chosen.home} in the first, and is {mark} in the second"
        raise RelocationError(what, cause, "rename one, or declare it with a plain extern")
    if chosen.declaration and other.declaration:
        is_map = ".maps" in (chosen.home, other.home)
        if cause := disagreement(chosen.declaration, other.declaration, is_map=is_map):
            raise RelocationError(what, cause, "declare it in one header that both include")
