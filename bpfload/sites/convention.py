"""Where the C calling convention puts parameters on entry, and the result on return.

Whatever is not certain is absent, and so is every parameter after it.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Literal

from bpfload.formats.abi.arch import Arch
from bpfload.lang.ir import Load, Reg, Value, binary
from bpfload.lang.locations import InMemory, Location, Piece, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import MAX_DEPTH, SourceType, leaves
from bpfload.tuples import NamedTuple

IN_VECTOR = "it is in a floating-point register, which BPF cannot read"

_Class = Literal["integer", "vector"]
UNCERTAIN = Absent(Reason.UNCERTAIN, "the calling convention does not say for certain where it is")
_VECTOR_REGISTERS = 8


class _Rules(NamedTuple):
    return_address: int  # bytes that the call pushes
    results: tuple[str, str]


_RULES = {"x86_64": _Rules(8, ("ax", "dx")), "arm64": _Rules(0, ("x0", "x1"))}


def pushed_by_call(arch: Arch) -> int:
    return _RULES[arch.name].return_address


def result_registers(arch: Arch) -> tuple[str, str]:
    return _RULES[arch.name].results


def parameter_places(
    arch: Arch, parameters: Sequence[SourceType], result: SourceType, user: bool
) -> list[Location]:
    is_x86 = arch.name == "x86_64"
    free, vectors, stack = list(arch.arguments), _VECTOR_REGISTERS, pushed_by_call(arch)
    if is_x86 and result.kind in ("struct", "union", "opaque"):
        if _is_returned_in_memory(result):
            free.pop(0)  # says where to put the result
        elif _classes(arch, result) is None:
            return [UNCERTAIN] * len(parameters)

    def on_stack() -> Value:
        return binary("+", Reg(arch.stack_pointer), stack)

    found: list[Location] = []
    for type_ in parameters:
        if type_.is_by_address:
            pointer: Value = Reg(free.pop(0)) if free else Load(on_stack(), 8, user)
            stack += 0 if isinstance(pointer, Reg) else 8
            found.append(InMemory(pointer, user))
            continue
        classes = _classes(arch, type_)
        if classes is None:
            break
        is_large = type_.size > 16 and not classes
        if is_large and not is_x86:
            if not free:
                break
            found.append(InMemory(Reg(free.pop(0)), user))
        elif (
            not is_large
            and classes.count("integer") <= len(free)
            and classes.count("vector") <= vectors
        ):
            vectors -= classes.count("vector")
            found.append(_in_registers(classes, free))
        else:
            if not is_x86:
                free, vectors = (free, 0) if "vector" in classes else ([], vectors)
            found.append(InMemory(on_stack(), user))
            stack += (type_.size + 7) // 8 * 8
    return found + [UNCERTAIN] * (len(parameters) - len(found))


def result_place(arch: Arch, result: SourceType, user: bool) -> Location:
    if arch.name == "x86_64" and _is_returned_in_memory(result):
        return InMemory(Reg(arch.result), user)
    classes = (
        ["integer"] * 2 if (result.kind, result.size) == ("int", 16) else _classes(arch, result)
    )
    return _in_registers(classes, list(_RULES[arch.name].results)) if classes else UNCERTAIN


def result_address(arch: Arch, result: SourceType) -> Reg | None:
    """Return the register in which the caller says where to put the result, if it does."""
    if arch.name == "x86_64":
        return Reg(arch.arguments[0]) if _is_returned_in_memory(result) else None
    is_large = result.size > 16 and _classes(arch, result) == []
    return Reg("x8") if result.is_by_address or is_large else None


def may_be_returned_in_vector(arch: Arch, result: SourceType) -> bool:
    """Whether it is a struct of one wide vector, which otherwise is returned in memory."""
    is_large = arch.name == "x86_64" and result.kind in ("struct", "union") and result.size > 16
    return is_large and _parts(result) is not None and not _is_returned_in_memory(result)


def _is_returned_in_memory(result: SourceType) -> bool:
    """On x86-64. One that is a single vector is in a register, if the build allowed AVX."""
    if result.is_by_address:
        return True
    if result.kind not in ("struct", "union") or result.size <= 16:
        return False
    parts = _parts(result)
    return parts is not None and not any(p.is_vector and p.size == result.size for p in parts)


def _in_registers(classes: Sequence[str], free: list[str]) -> Location:
    """Takes the registers that it uses from `free`."""
    if "integer" not in classes:
        return Absent(Reason.OUT_OF_REACH, IN_VECTOR)
    words = [
        RegisterValue(Reg(free.pop(0)))
        if c == "integer"
        else Absent(Reason.OUT_OF_REACH, IN_VECTOR)
        for c in classes
    ]
    return words[0] if len(words) == 1 else Pieces(tuple(Piece(64, word) for word in words))


def _classes(arch: Arch, type_: SourceType) -> list[_Class] | None:
    """The kind of each register that a value takes: none if it is large, and None if unsure."""
    if type_.is_scalar:
        return ["vector" if type_.kind == "float" else "integer"]
    if type_.kind not in ("struct", "union") or not _is_plain(type_):
        return None
    parts = list(leaves(type_))
    if not all(part.type.is_scalar and part.bit_offset is not None for part in parts):
        return None
    floats = {(part.bit_offset, part.type.size) for part in parts if part.type.kind == "float"}
    if arch.name == "arm64":
        is_uniform = all(p.type.kind == "float" for p in parts) and len({s for _, s in floats}) == 1
        if is_uniform and len(floats) <= 4:
            return ["vector"] * len(floats)
    if type_.size > 16:
        return []
    classes: list[_Class] = []
    for word in range((type_.size + 7) // 8):
        inside = [part for part in parts if (part.bit_offset or 0) // 64 == word]
        if not inside or any(
            (p.bit_offset or 0) % (8 * p.type.size) and not p.bit_size for p in inside
        ):
            return None
        is_vector = arch.name == "x86_64" and all(part.type.kind == "float" for part in inside)
        classes.append("vector" if is_vector else "integer")
    return classes


def _is_plain(type_: SourceType) -> bool:
    parts = _parts(type_)
    return parts is not None and all(part.is_plain for part in parts)


def _parts(type_: SourceType) -> list[SourceType] | None:
    """A type and all those in it. None if they are too many."""
    found = [type_]
    for part in found:
        if len(found) > MAX_DEPTH**2:
            return None
        found += [part.target] if part.kind == "array" else [m.type for m in part.members]
    return found
