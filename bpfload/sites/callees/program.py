"""The functions of a program and its libraries, and the calls in their machine code."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from fnmatch import fnmatchcase
from functools import cached_property

from bpfload.formats.elf.demangle import demangle
from bpfload.formats.machine.code import Instruction
from bpfload.lang.model import Site
from bpfload.sites import binaries
from bpfload.sites.callees.routine import CallEdge, Routine
from bpfload.sites.code import stubs
from bpfload.sites.code.exits import ExitProbes, entry_address
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.sites.code.text import ProgramText
from bpfload.sites.functions import without_clone_suffix
from bpfload.sites.spaces import ProgramSpace
from bpfload.sites.spots import entries
from bpfload.sites.spots.entries import Spot
from bpfload.target import Target

_RELATIVE = (8, 1027)  # the relocations of x86-64 and arm64 that only add the file's base


class ProgramRoutines:
    """`home` is the file in which the search starts. Only with `abroad` does it leave that."""

    def __init__(self, target: Target, home: str, abroad: bool) -> None:
        self.target, self.library, self.abroad = target, library_of(target), abroad
        self.home = self.library.text(home)
        self._known: dict[NativeFunction, ProgramRoutine] = {}

    def of_site(self, site: Site) -> ProgramRoutine:
        assert site.binary
        return self.at(NativeFunction(self.library.text(site.binary), site.address), site.function)

    def at(self, native: NativeFunction, name: str = "") -> ProgramRoutine:
        if native not in self._known:
            self._known[native] = ProgramRoutine(self, native, name)
        return self._known[native]

    def imported(self, text: ProgramText, slot: int) -> list[ProgramRoutine]:
        """Leave out the versions of an IFUNC such as memcpy, which are many, small and hot."""
        name = stubs.name_in_slot(text, slot)
        if not name:  # a position-independent file reaches even its own functions so
            moved, table = text.relocations.get(slot), text.image.section_of(slot)
            if not (moved and moved.type in _RELATIVE and table and table.name.startswith(".got")):
                return []
            return [self.at(NativeFunction(text, moved.addend))]
        return [
            self.at(each, demangle(name))
            for each in self.library.imported(text, slot, self.abroad)
            if any(s.name == name for s in each.text.image.symbols.starting_at(each.address))
        ]

    def named(self, text: ProgramText, name: str) -> list[ProgramRoutine]:
        """The functions that a file defines or imports under a name."""
        symbols = [s for s in text.image.symbols.named(name) if s.name == name]
        if own := dict.fromkeys(s.address for s in symbols if s.may_be_code):
            return [self.at(NativeFunction(text, address)) for address in own]
        slots = (
            (at for at in text.relocations if stubs.name_in_slot(text, at) == name)
            if symbols
            else ()
        )
        return [*dict.fromkeys(each for slot in slots for each in self.imported(text, slot))]

    def matching(self, text: ProgramText, glob: str) -> list[ProgramRoutine]:
        names = dict.fromkeys(symbol.name for symbol in text.image.symbols.named(glob))
        return [
            each for name in names if fnmatchcase(name, glob) for each in self.named(text, name)
        ]

    def exits_of(self, routines: Iterable[Routine]) -> ExitProbes:
        natives = [each.native for each in routines if isinstance(each, ProgramRoutine)]
        return ExitProbes(self.library, natives, self.abroad)

    def follow_tail_calls(self, routines: Sequence[Routine]) -> None:
        """Tell each of these where its jumps can lead."""
        exits = self.exits_of(routines)
        for native in exits.entries:
            jumps = (exits.reached_by(callee) for callee in exits.jumped_to_by(native))
            routine = self.at(native)
            routine.tail_callees = {self.at(reached) for each in jumps for reached in each}
            routine.may_end_unseen = exits.is_open(native)

    def returns_from(self, names: Collection[str]) -> Iterator[int]:
        """The addresses in the home file to which calls of these functions return."""
        text = self.home
        for callee in text.called_addresses() if text.names_any(*names) else ():
            slot = stubs.pointer_behind(text, callee) if text.image.is_code(callee) else None
            own = (symbol.name for symbol in text.image.symbols.starting_at(callee))
            if any(name in names for name in ([stubs.name_in_slot(text, slot)] if slot else own)):
                yield from (call.end for call in text.calls_of(callee))


class ProgramRoutine(Routine):
    def __init__(self, routines: ProgramRoutines, native: NativeFunction, name: str) -> None:
        self._routines, self.native, self._given_name = routines, native, name
        name = name or str(native)
        name = name if native.text.is_go else without_clone_suffix(name)
        super().__init__(routines.target, name, native.address)
        image = native.text.image
        self.is_foreign = native.text is not routines.home and not image.elf.section(".debug_info")

    @cached_property
    def place(self) -> tuple[ProgramSpace, Spot]:
        target = self.target
        image = self._routines.library.image(self.native.text.path, binaries.root_of(target))
        spot = entries.at_start(image, self.start)
        if self._given_name:
            spot = spot._replace(function=self._given_name)
        return ProgramSpace(image, target), spot

    def can_be_probed(self) -> bool:
        return entry_address(*self.native) is not None

    def is_in_loop(self, address: int) -> bool:
        piece = self.native.text.extent_of(address)
        code = self.native.text.code(piece) if piece else None
        if code is None or address not in code.instructions:
            return True
        return bool(code.reached(code.successors(address), {address}))

    def _decoded_edges(self) -> Iterator[CallEdge]:
        body = self._routines.library.body(self.native)
        for call in body.instructions.values():
            if call.effect == "call" and self.native.text.words(call)[0] not in ("syscall", "svc"):
                yield from self._edges(call, call.target, stubs.slot_called(self.native.text, call))
        for jump in body.jumps:
            slot = None if jump.target else jump.slot
            yield from self._edges(body.instructions[jump.address], jump.target, slot)

    def _edges(self, call: Instruction, target: int | None, slot: int | None) -> Iterator[CallEdge]:
        routines, text, end = self._routines, self.native.text, call.end - self.start
        if slot is None:
            if target and text.is_function(target):
                yield CallEdge(end, routines.at(NativeFunction(text, target)))
        elif imported := routines.imported(text, slot):
            yield from (CallEdge(end, callee) for callee in imported)
        elif not stubs.name_in_slot(text, slot):
            yield CallEdge(end, None)

    def _named(self, symbol: str) -> Routine | None:
        found = self._routines.named(self.native.text, symbol)
        return found[0] if len(found) == 1 else None
