"""Checks the place of a uprobe, and moves it off an instruction that the kernel gets wrong."""

from __future__ import annotations

import re
from collections.abc import Collection, Iterator
from itertools import chain, islice

from bpfload.errors import ResolveError
from bpfload.formats.machine.code import UNKNOWN_VECTOR, Instruction
from bpfload.sites.code.bodies import Body
from bpfload.sites.code.hazards import hazard_at
from bpfload.sites.code.library import references_of
from bpfload.sites.code.text import Extent, ProgramText
from bpfload.tuples import NamedTuple

_FARTHEST = 16  # instructions
_TRANSFERS = ("call", "branch", "jump", "stop")


class Needs(NamedTuple):
    """What a probe reads, and so what must be the same wherever it goes."""

    registers: Collection[str] = ()
    memory: bool = False
    is_pinned: bool = False  # it reads its own address


def check_boundary(text: ProgramText, address: int) -> None:
    """The kernel would put a breakpoint anywhere: in data, or inside an instruction."""
    what = f"cannot probe {text.name_of(address)} in {text.path}"
    if not text.image.is_code(address):
        raise ResolveError(what, "there is no code there", "a function's name")
    if text.image.symbols.starting_at(address):
        return
    piece = text.extent_of(address)
    if text.arch.name == "arm64":
        if address % 4:
            raise ResolveError(what, "it is not the start of an instruction", "a multiple of 4")
    elif piece and text.code(piece).is_inside_instruction(address):
        start = max(at for at in text.code(piece).instructions if at < address)
        raise ResolveError(what, "it is not the start of an instruction", text.name_of(start))


def safe_address(
    text: ProgramText, address: int, needs: Needs, kernel: int, *, force: bool = False
) -> int:
    """Where a probe fires as often and reads the same. `kernel` is its version, or 0."""
    hazard = hazard_at(text, address)
    if hazard is None:
        return address
    for other in () if needs.is_pinned else equivalents(text, address, needs):
        if hazard_at(text, other) is None:
            return other
    if force and hazard.may_be_forced:
        return address
    if kernel in hazard.kernels or (hazard.kernels and not kernel):
        cause = f"{hazard.cause}, and no instruction beside it gives the same hits and values"
        what = f"cannot probe {text.name_of(address)} in {text.path}"
        forcing = "; or force=yes; in front, if it has none" if hazard.may_be_forced else ""
        raise ResolveError(what, cause, f"another line or offset{forcing}")
    return address


def equivalents(text: ProgramText, address: int, needs: Needs) -> Iterator[int]:
    piece = text.extent_of(address)
    body = Body(text, piece.start if piece else address)
    # A case of a switch may start anywhere, but not right after a function does.
    if address not in body.instructions or (body.has_unread_table and address != body.start):
        return iter(())
    ways = _onward(body, address, needs), _backward(body, address, needs)
    return chain.from_iterable(islice(way, _FARTHEST) for way in ways)


def _onward(body: Body, address: int, needs: Needs) -> Iterator[int]:
    while _can_pass(body, instruction := body.instructions[address], needs):
        address = instruction.end
        if address not in body.instructions or _is_join(body, address):
            return
        yield address


def _backward(body: Body, address: int, needs: Needs) -> Iterator[int]:
    by_end = {instruction.end: instruction for instruction in body.instructions.values()}
    while address != body.start and address in by_end:
        if not _can_pass(body, by_end[address], needs) or _is_join(body, address):
            return
        address = by_end[address].address
        yield address


def _is_join(body: Body, address: int) -> bool:
    """Whether anything but the instruction before may lead there, even from another function."""
    if address in body.targets:
        return True
    piece = body.text.extent_of(address) or Extent(address, address + 1)
    return references_of(body.text).may_enter(piece, [address])


def _can_pass(body: Body, instruction: Instruction, needs: Needs) -> bool:
    if instruction.effect in _TRANSFERS:
        return False
    if instruction.effect == "none":
        return True
    name, operands = body.text.words(instruction)
    is_store = instruction.effect != "plain" or name.startswith("push")
    if needs.memory and (is_store or (name, operands) == UNKNOWN_VECTOR):
        return False
    return not set(needs.registers) & _written(body, instruction, name, operands)


def _written(body: Body, instruction: Instruction, name: str, operands: str) -> set[str]:
    arch = body.text.arch
    if (name, operands) == UNKNOWN_VECTOR:
        return set(arch.pt_regs) - {arch.stack_pointer}
    # capstone names the flags in several ways, and leaves out a base that arm64 writes back.
    written = body.text.written_by(instruction) | {"flags", "pstate"}
    return written | set(
        re.findall(r"\[(\w+)(?:[^]]*\]!|\], )", operands) if arch.name == "arm64" else ()
    )
