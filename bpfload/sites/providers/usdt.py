"""The provider for USDT marks. Their arguments are arg0, arg1 and so on."""

from __future__ import annotations

from functools import cached_property

from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.lang.access import Object
from bpfload.lang.locations import RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.model import ProbeEvent, Site
from bpfload.lang.syntax import Name
from bpfload.lang.types import SourceType
from bpfload.sites.positions import position_of
from bpfload.sites.providers.candidate import Candidate, Search
from bpfload.sites.providers.dwarf import open_space
from bpfload.sites.spaces import Space
from bpfload.sites.usdt.marks import Mark, file_offsets, find_marks
from bpfload.sites.usdt.operands import OperandReader
from bpfload.target import Target


def find(search: Search) -> list[Candidate]:
    probe, event = search.probe, search.probe.point.event
    space = open_space(search) if probe.binary else None
    if space is None or event is None:
        what = f"{probe.point} does not say which program or library has it"
        raise UsageError(what, remedy="-x BINARY, or exec=BINARY; in front of the definition")
    image = space.image
    reader = OperandReader(image.elf, image.root, search.target)
    marks = find_marks(image.elf, event.group, event.name)
    return [UsdtCandidate(search.target, space, mark, reader) for mark in marks]


class UsdtCandidate(Candidate):
    """Whatever is no argument of the mark is left to the debug info, if the file has any."""

    def __init__(self, target: Target, space: Space, mark: Mark, reader: OperandReader) -> None:
        image, event = space.image, ProbeEvent("usdt", mark.provider, mark.name)
        site = Site(
            str(event), mark.address, event=event, semaphore=file_offsets(image.elf, mark)[1]
        )
        if symbol := image.symbols.containing(mark.address):
            site = site._replace(symbol=symbol.name, symbol_offset=mark.address - symbol.address)
        super().__init__(target, space.placed(site, mark.address))
        self.arch, self._space = image.arch, space
        self._arguments = reader.arguments(mark.arguments, mark.address)

    def names(self, parameters_only: bool = False) -> list[str]:
        return [f"arg{position}" for position in range(len(self._arguments))]

    def lookup(self, name: Name) -> Object:
        position = position_of(name.text)
        if position is not None and position < len(self._arguments):
            argument = self._arguments[position]
            if argument.value is None:
                reason = f"its operand is {argument.text}, and {argument.reason}"
                return Object(argument.type, Absent(Reason.OUT_OF_REACH, reason))
            return Object(argument.type, RegisterValue(argument.value))
        if position is None and (name.text.startswith("@") or self._space.image.info):
            return self._described.lookup(name)
        what = f"{self._site.function} has no argument {name.text!r}"
        raise ResolveError(what, f"it has {len(self._arguments)}", suggest(name.text, self.names()))

    def find_type(self, name: str) -> SourceType | None:
        return self._described.find_type(name)

    def find_enum(self, enumerator: str) -> SourceType | None:
        return self._described.find_enum(enumerator)

    def type_names(self) -> set[str]:
        return self._described.type_names()

    @cached_property
    def _described(self) -> Candidate:
        from bpfload.sites.providers.dwarf_names import DwarfCandidate
        from bpfload.sites.spots.entries import at_address

        spot = at_address(self._space.image, self._site.address)
        return DwarfCandidate(self._target, self._space, spot, is_return=False)
