"""The variables of an async function or block, as its future keeps them.

rustc makes the body a function that polls the future. The future is an enum with a variant for each
`.await`, which holds the variables that outlive it. Optimised code has no other location for those.
"""

from __future__ import annotations

from collections.abc import Iterator

from bpfload.formats.dwarf.units import Entry
from bpfload.formats.image import Image
from bpfload.formats.machine.code import FunctionCode
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.dwarf_types import type_of
from bpfload.lang.locations import InMemory
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.types import Member, leaves
from bpfload.lang.views.rust import UNRESUMED, kept_by
from bpfload.sites.spots import instances
from bpfload.sites.variables.frame import FunctionFrame

_NOT_KEPT = ir.Unknown(Absent(Reason.UNDEFINED, "the future does not hold it at this .await"))
_AS_PASSED = "it is the argument as it was passed, and the function may have changed its copy"
_NOT_STORED = "the future may not have been given its latest value yet"
_MOST_AHEAD = 400  # instructions, in search of a store that is overdue


def future_of(poll: Entry, frame: FunctionFrame, image: Image) -> Future | None:
    """The first parameter of a poll is a pinned pointer to its future."""
    parameter = next(poll.children("formal_parameter"), None)
    if parameter is None or image.info is None:
        return None
    pointer = Object(type_of(parameter, image.info), frame.variable(parameter), user=True)
    if pointer.type.template != "core::pin::Pin" or not pointer.type.members:
        return None  # old versions do not describe it
    whole = access.pointee(access.part(pointer, pointer.type.members[0]))
    if poll.tag != "subprogram" and frame.is_in_frame(whole.place):
        whole = whole._replace(place=Absent())  # the optimiser keeps only what it needs of a local
    return Future(poll, image, whole)


class Future:
    def __init__(self, poll: Entry, image: Image, whole: Object) -> None:
        self._poll, self._image, self._whole = poll, image, whole
        variants = self._whole.type.variants
        self._tag = variants and variants.tag
        self._saved = kept_by(whole.type)
        self._captured = {member.name: member for member in self._saved.pop(UNRESUMED)}

    def names(self) -> list[str]:
        kept = (member.name for members in self._saved.values() for member in members)
        return [name for name in dict.fromkeys((*self._captured, *kept)) if name[:2] != "__"]

    def between_polls(self, name: str) -> Object:
        """Return a variable as the future holds it when a poll starts, whichever poll that is."""
        held = dict(self._holders(name))
        type_ = next(iter(held.values())).type
        if self._tag is None:
            return Object(type_, Absent())
        whole, tag = self._whole, self._tag

        def offset(state: ir.Value) -> ir.Value:
            found: ir.Value = _NOT_KEPT
            for number, member in held.items():
                if member.type.name == type_.name:
                    here = ir.Const((member.bit_offset or 0) // 8)
                    found = ir.Choice(ir.binary("==", state, number), here, found)
            return found

        try:
            state = access.scalar(whole.at(tag.type, whole.place, tag.bit_offset or 0))
            address = ir.binary("+", access.memory_of(whole).address, ir.let(state, offset))
        except Unavailable as lack:
            return whole.at(type_, lack.absent)
        doubt = "" if self._poll.tag == "subprogram" else _NOT_STORED
        return whole.at(type_, InMemory(address, True))._replace(doubt=doubt)

    def while_polled(self, variable: Entry, address: int) -> Object | None:
        """Return a variable that is in scope at an address, if it surely is one of the future's."""
        assert self._image.info
        name, type_ = variable.name, type_of(variable, self._image.info)
        code = instances.code_of(instances.outermost(self._poll), self._image)
        if sum(other.name == name for other in self._locals()) > 1:
            return None
        saved = {m.bit_offset: m for ms in self._saved.values() for m in ms if m.name == name}
        if variable.parent is self._poll:  # it was captured, and no local shadows it yet
            saved = {}
        member = next(iter(saved.values()), self._captured.get(name))
        if member is None or len(saved) > 1 or member.type.name != type_.name:
            return None
        is_copy = not saved and self._poll.name.startswith("{async_fn")
        if is_copy and not _stays_valid(member):
            return None
        doubt = _AS_PASSED if is_copy else _NOT_STORED if _is_due(member, code, address) else ""
        found = self._whole.at(type_, self._whole.place, member.bit_offset or 0)
        return found._replace(doubt=doubt)

    def _holders(self, name: str) -> Iterator[tuple[int, Member]]:
        captured = self._captured.get(name)
        if captured:
            yield UNRESUMED, captured
        for number, members in self._saved.items():
            named = [member for member in members if member.name == name]
            if named:
                # Nothing says which of several shadows the others.
                yield (number if len(named) == 1 else -number), named[0]
            elif (
                captured
                and _stays_valid(captured)
                and not any(_overlap(captured, m) for m in members)
            ):
                yield number, captured

    def _locals(self) -> Iterator[Entry]:
        blocks = list(instances.origin_of(self._poll).children("lexical_block"))
        for block in blocks:
            blocks += block.children("lexical_block")
            yield from block.children("variable")


def _stays_valid(captured: Member) -> bool:
    """Whether it owns nothing, so that the place from which it was moved still has its value."""
    type_ = captured.type
    parts = (leaf.type for leaf in leaves(type_))
    return type_.name.startswith("&") or all(p.is_scalar and p.kind != "pointer" for p in parts)


def _overlap(one: Member, other: Member) -> bool:
    distance = ((other.bit_offset or 0) - (one.bit_offset or 0)) // 8
    return -other.type.size < distance < one.type.size


def _is_due(member: Member, code: FunctionCode, address: int) -> bool:
    """Whether a store to a member may come before the next call, which could look at it."""
    start = (member.bit_offset or 0) // 8
    offsets = range(start, start + min(member.type.size, access.MAX_ASSEMBLED))
    pending = [address]
    for at in pending:
        if len(pending) > _MOST_AHEAD:
            return True
        if (instruction := code.instructions.get(at)) is None or instruction.effect == "call":
            continue
        is_store = instruction.effect in ("store", "spill") and "sp" not in str(
            code.destination(instruction)
        )
        if is_store and any(code.accesses(instruction, None, offset) for offset in offsets):
            return True
        pending += (following for following in code.successors(at) if following not in pending)
    return False
