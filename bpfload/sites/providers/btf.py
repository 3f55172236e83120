"""The provider for a kernel without DWARF: kallsyms has its functions, and BTF their parameters."""

from __future__ import annotations

from collections import Counter

from bpfload.errors import FunctionNotFound, ResolveError, suggest
from bpfload.formats.btf.types import Kind, Type
from bpfload.formats.elf.symtab import is_glob
from bpfload.formats.kallsyms import KernelSymbol
from bpfload.lang.access import Object
from bpfload.lang.btf_types import from_btf
from bpfload.lang.ir import Reg
from bpfload.lang.locations import RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import Probe, Site
from bpfload.lang.syntax import Name
from bpfload.lang.type_lookup import find_in_btf
from bpfload.lang.types import SourceType, integer
from bpfload.sites import convention, positions
from bpfload.sites.functions import is_entry_of
from bpfload.sites.kernel_globals import kernel_global
from bpfload.sites.providers.candidate import Candidate, Search, unknown_exit
from bpfload.sites.spaces import ROOT_SEES_ADDRESSES
from bpfload.target import Target

GET_DWARF = "the kernel's debug package (on Debian, linux-image-RELEASE-dbg), or --vmlinux FILE"


def find(search: Search) -> list[Candidate]:
    probe, function = search.probe, search.probe.point.function
    sites = _find_sites(probe, search.target, search.assumptions, search.suggests)
    if probe.inlines and function and not probe.point.is_return:
        search.assumptions.append(f"{function} is not inlined anywhere (only DWARF would tell)")
        unseen = f"inlined copies of {function} cannot be seen without debug info"
        sites = [site._replace(may_be_short=(unseen,)) for site in sites]
    return [BtfCandidate(search.target, site) for site in sites]


def _find_sites(probe: Probe, target: Target, assumptions: list[str], suggests: bool) -> list[Site]:
    point, kallsyms = probe.point, target.kallsyms()
    if point.address is not None:
        # The kernel itself refuses an address inside an instruction.
        symbol = kallsyms.containing(point.address) if kallsyms else None
        if symbol is None or not symbol.is_code:
            raise ResolveError(
                f"cannot probe {point}", "kallsyms shows no function there", "a name"
            )
        site = Site(symbol.name, point.address, symbol=symbol.name, module=symbol.module)
        return [
            site._replace(
                symbol_offset=point.address - symbol.address, kernel_address=point.address
            )
        ]
    if point.function is None or point.line or point.file:
        raise ResolveError(f"cannot probe {point}", "files and lines need DWARF", GET_DWARF)
    name = point.function
    if kallsyms is None:
        assumptions.append(f"the kernel has one function {name}, and no clone of it")
        btf = target.module_btf(probe.module) if probe.module else target.btf()
        every = (
            (btf.of_kind(Kind.FUNC) if is_glob(name) else btf.find(name, Kind.FUNC))
            if btf
            else None
        )
        names = (
            [name] if every is None else list(dict.fromkeys(function.name for function in every))
        )
        running = [KernelSymbol(0, "t", each, probe.module) for each in names]
    else:
        running = (
            kallsyms.lasting_code(name) if is_glob(name) else kallsyms.named(name, clones=True)
        )
    uses = Counter(symbol.name for symbol in running)
    sites: dict[int | str, Site] = {}
    for symbol in running:
        is_wanted = probe.module is None or symbol.module == probe.module.replace("-", "_")
        if symbol.is_code and is_wanted and is_entry_of(symbol.name, name):
            if uses[symbol.name] > 1 and not symbol.address:
                cause = "several functions have that name, and kallsyms hides their addresses"
                raise ResolveError(
                    f"cannot tell where {symbol.name} is", cause, ROOT_SEES_ADDRESSES
                )
            offset = point.offset or 0
            address = symbol.address and symbol.address + offset
            site = Site(
                symbol.name.partition(".")[0],
                address,
                is_return=point.is_return,
                symbol=symbol.name,
                symbol_offset=offset,
                kernel_address=address if uses[symbol.name] > 1 else 0,
                module=symbol.module,
            )
            sites.setdefault(symbol.address or symbol.name, site)
    if not sites:
        known = (s.name for s in (kallsyms.symbols if kallsyms and suggests else ()) if s.is_code)
        near = [other for other in known if other[:3] == name[:3] or other[-4:] == name[-4:]]
        where = f"module {probe.module}" if probe.module else "the kernel"
        cause = "it is misspelt, inlined everywhere, or in a module that is not loaded"
        remedy = suggest(name, near, GET_DWARF) if near else GET_DWARF
        raise FunctionNotFound(f"no function {name!r} in {where}", cause, remedy, name=name)
    return list(sites.values())


class BtfCandidate(Candidate):
    """The calling convention holds at the entry alone, so the probe never moves."""

    def __init__(self, target: Target, site: Site) -> None:
        super().__init__(target, site)
        self._btf = target.module_btf(site.module) if site.module else target.btf()
        self._described = self._btf.find(site.function, Kind.FUNC) if self._btf else []

    def names(self, parameters_only: bool = False) -> list[str]:
        parameters = self._prototype.parameters if self._prototype else ()
        return [parameter.name for parameter in parameters if parameter.name]

    def at_entry(self) -> Candidate:
        site = self._site
        return (
            BtfCandidate(self._target, site._replace(is_return=False)) if site.is_return else self
        )

    def find_type(self, name: str) -> SourceType | None:
        return find_in_btf(self._btf, name) or super().find_type(name)

    def lack_of_names(self) -> str:
        return "" if self._prototype else "neither DWARF nor BTF describes the function"

    @property
    def _prototype(self) -> Type | None:
        return self._described[0].target if self._described else None

    @property
    def _doubt(self) -> str:
        """Why the calling convention cannot be trusted here, if so."""
        site = self._site
        if site.symbol != site.function and ".llvm." not in (site.symbol or ""):
            return f"{site.symbol} is a clone, whose parameters only DWARF can place"
        if site.symbol_offset:
            return "beyond a function's entry, only DWARF can place its variables"
        kallsyms = self._target.kallsyms()
        namesakes = kallsyms.named(site.function) if kallsyms and site.kernel_address else []
        if len(self._described) > 1 or sum(s.module == site.module for s in namesakes) > 1:
            return "several functions have that name, and BTF does not tell them apart"
        return ""

    def lookup(self, name: Name) -> Object:
        text = name.text
        if text[0] == "@":
            return kernel_global(self._target, self._btf, text[1:])
        return unknown_exit() if text == "$site" else self._of_function(text)

    def _of_function(self, name: str) -> Object:
        arch, prototype = self.arch, self._prototype
        if self._site.is_return and name != "$retval":
            return self.kept(self.at_entry().lookup(Name(name)))
        if name == "$retval" and prototype is None:
            return Object(integer(8, is_hex=True), RegisterValue(Reg(arch.result)))
        position = positions.position_of(name)
        if position is not None and name not in self.names():
            return self._at_position(position)
        if prototype is None:
            cause = (
                "BTF does not describe the function"
                if self._btf
                else "the kernel has neither DWARF nor BTF"
            )
            raise ResolveError(f"no variable {name!r} in {self._site.function}", cause, GET_DWARF)
        result, doubt = from_btf(prototype.target), self._doubt
        if name == "$retval":
            if result.kind == "void":
                raise ResolveError(f"{self._site.function} has no $retval", "it returns nothing")
            return Object(
                result,
                Absent(Reason.UNCERTAIN, doubt)
                if doubt
                else convention.result_place(arch, result, False),
            )
        names = [parameter.name for parameter in prototype.parameters]
        if name not in names:
            cause = "without DWARF, only parameters are known: " + (
                ", ".join(self.names()) or "none"
            )
            raise ResolveError(
                f"no variable {name!r} in {self._site.function}",
                cause,
                suggest(name, names, GET_DWARF),
            )
        return self._at_position(names.index(name))

    def _at_position(self, position: int) -> Object:
        prototype, doubt = self._prototype, self._doubt
        if prototype is None:
            word = positions.passed_word(self.arch, position, False)
            return positions.unplaced(doubt) if doubt else word
        result = from_btf(prototype.target)
        # A parameter of type void stands for "...".
        types = [from_btf(each.type) for each in prototype.parameters if each.type.id]
        if position >= len(types) == len(prototype.parameters):
            raise positions.beyond_last(self._site.function, position, self.names())
        word = positions.passed_word(self.arch, position, False, types, result)
        found = positions.unplaced(doubt) if doubt else word
        return found._replace(type=types[position]) if position < len(types) else found
