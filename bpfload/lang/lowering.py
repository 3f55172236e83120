"""Spells out the IR's larger operations, such as reading a string, in terms of its small ones."""

from __future__ import annotations

from typing import Any

from bpfload.asm.refs import MapRef
from bpfload.formats.abi.arch import Arch
from bpfload.lang import ir
from bpfload.lang.frame import SCRATCH, SCRATCH_SIZE
from bpfload.lang.ir import (
    Allot,
    Assign,
    AtomicAdd,
    Binary,
    Block,
    Buffer,
    Choice,
    Computed,
    Const,
    DirectLoad,
    HelperCall,
    If,
    Leave,
    Local,
    Statement,
    Statements,
    Store,
    Unknown,
    Value,
    binary,
)
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import COUNT_SIZE, IS_CUT

UNREADABLE = Unknown(Absent(Reason.UNREADABLE, "the memory was unreadable"))

# A per-CPU array. Each value is scratch memory, and after that the number of its claimants.
SCRATCH_MAP, SCRATCH_SLOTS, SCRATCH_VALUE_SIZE = "bpfload.scratch", 8, SCRATCH_SIZE + 8

# Helpers by their numbers, as the table of those is slow to import.
_LOOK_UP, _READ_USER, _READ_KERNEL, _READ_USER_STRING, _READ_KERNEL_STRING = 1, 112, 113, 114, 115
_COPY_FROM_USER = 148  # as _READ_USER, but it brings the page in
_KERNEL_BIT = {"x86_64": 63, "arm64": 55}
_MOST_CLEARED_BY_STORES = 64
_PIECE, _MOST_PIECES = 32, 16


def loading(load: ir.Load, may_sleep: bool) -> Value:
    word, width = Buffer("what was copied", 8), load.size if load.size in (1, 2, 4, 8) else 8
    clear = [ir.Clear(word, 8, "")] if width != load.size else []
    read = _read(_reader(load.user, may_sleep), word, Const(load.size), load.address)
    value = Computed((Allot(word), *clear, _checked(read)), DirectLoad(word, width))
    return ir.extend(value, 8 * load.size, True) if load.signed else value


def copying_or_zeros(to: Value, size: int, address: Value) -> HelperCall:
    """Read a program's memory with no branch for a failure, and without waiting for a page."""
    return _read(_READ_USER, to, Const(size), address)


def writing(statement: Store | ir.Clear, arch: Arch, may_sleep: bool) -> Statements:
    """Return what clears memory, or stores there anything but a single value."""
    to, size = statement.to, statement.size
    if isinstance(statement, ir.Clear):
        if size > _MOST_CLEARED_BY_STORES:
            return (_clearing(to, size),)
        parts = aligned_parts(ir.base_and_offset(to)[1], size)
        return tuple(Store(binary("+", to, at), width, Const(0), "") for at, width in parts)
    source = statement.source
    if isinstance(source, ir.Copy):
        reader = _reader(source.user, may_sleep)
        return (_checked(_read(reader, to, Const(min(size, source.size)), source.address)),)
    if isinstance(source, ir.CString):
        return _copying_text(source, to, size, arch, may_sleep)
    if isinstance(source, ir.Counted):
        return _copying_counted(source, to, size, arch, may_sleep)
    if isinstance(source, ir.EitherText):
        then, otherwise = (Store(to, size, text, "") for text in (source.then, source.otherwise))
        return (If(source.condition, "", (then,), (otherwise,)),)
    if isinstance(source, ir.Noted):
        place = binary("+", to, source.size)
        note = ir.Try((Store(place, size - source.size, source.note, ""),))
        return Store(to, source.size, source.value, ""), ir.Clear(place, COUNT_SIZE, ""), note
    if isinstance(source, ir.Filled):
        return Assign(source.to, to), *source.statements
    assert isinstance(source, ir.Words)
    size = min(size, source.size)
    words = zip(range(0, size, 8), source.words, strict=False)
    stores = [Store(binary("+", to, at), min(8, size - at), word, "") for at, word in words]
    end = [Store(binary("+", to, size - 1), 1, Const(0), "")] if source.is_text else []
    return (*stores, *end)


def clearing_in_loop(to: Value, size: int, name: str) -> Statements:
    """Clear many bytes much sooner than a `Clear` does, but at more work for the verifier."""
    counter = Local(f"the pass in clearing {name}")
    piece = Local(f"the next {_PIECE} bytes of {name}")
    pieces, rest = divmod(size, _PIECE)
    if size <= _MOST_CLEARED_BY_STORES or pieces > _MOST_PIECES:
        return (ir.Clear(to, size, f"clearing {name}"),)
    address = binary("+", to, binary("*", counter, _PIECE))
    step = Assign(piece, address), ir.Clear(piece, _PIECE, f"clearing {piece}")
    end = ir.Clear(binary("+", to, size - rest), rest, f"clearing the end of {name}")
    return ir.Repeat(counter, pieces, step), end


def signed_division(division: Binary) -> Value:
    """Divide the magnitudes, as BPF has signed division only from Linux 6.6."""

    def divided(left: Value, right: Value) -> Value:
        result = Binary(division.operator[1], negated_if(left, left), negated_if(right, right))
        return negated_if(binary("^", left, right) if division.operator == "s/" else left, result)

    return ir.let(division.left, lambda a: ir.let(division.right, lambda b: divided(a, b)))


def negated_if(negative: Value, value: Value) -> Value:
    """Negate `value` if `negative` is so, without a branch."""
    sign = binary("s>>", negative, 63)
    return binary("-", binary("^", value, sign), sign)


def with_scratch(body: Statements, none_free: Statements) -> Statements:
    """Claim scratch memory around `body`, which must not return.

    A program can be preempted, or sleep, so its CPU's memory is not its alone. Whoever counts
    itself in as the only claimant of a slot has it.
    """
    slot, key = Local("the scratch slot"), Buffer("the scratch slot's number", 4)
    claimants, what = binary("+", SCRATCH, SCRATCH_SIZE), "the claimants of the scratch slot"
    look_up = HelperCall(
        _LOOK_UP, "finding a scratch slot", (ir.MapAddress(MapRef(SCRATCH_MAP)), key)
    )
    release = AtomicAdd(claimants, Const(-1), what)
    is_alone = Binary("==", DirectLoad(claimants, 8, "their number"), Const(1))
    attempt = (
        Store(key, 4, slot, key.name),
        Assign(SCRATCH, look_up),
        If(SCRATCH, SCRATCH.name, (
            AtomicAdd(claimants, Const(1), what),
            If(is_alone, what, (Leave("the search"),), claim="this run is the only one"),
            release,
        )),
    )  # fmt: skip
    search = (Allot(key), ir.Repeat(slot, SCRATCH_SLOTS, attempt), *none_free, Leave("the code"))
    claim = Assign(SCRATCH, Const(0)), Block("the search", search)
    return (Block("the code", (*claim, Block("the code with scratch memory", body), release)),)


def aligned_parts(offset: int, size: int) -> list[tuple[int, int]]:
    """Divide bytes into stores, each a start from `offset` and a width. The stack wants that."""
    parts, at = [], 0
    while at < size:
        width = next(n for n in (8, 4, 2, 1) if n <= size - at and (offset + at) % n == 0)
        parts.append((at, width))
        at += width
    return parts


def calls_helper(tree: ir.Source | Statements) -> bool:
    calling = HelperCall | ir.Load | ir.Copy | ir.CString
    return any(
        isinstance(part, calling)
        or (isinstance(part, ir.Clear) and part.size > _MOST_CLEARED_BY_STORES)
        for part in ir.nodes(tree)
    )


def clobbers(value: Value) -> bool:
    """Say whether computing it may change any of r0 to r5."""
    return any(
        isinstance(part, HelperCall | ir.Load | Computed)
        or (isinstance(part, Binary) and part.operator in ("s/", "s%"))
        for part in ir.nodes(value)
    )


def uses(tree: Any, local: Local) -> bool:
    pending = [tree]
    for part in pending:
        if part is local:
            return True
        if isinstance(part, tuple):
            pending += part
    return False


def uses_context(body: Statements) -> bool:
    return uses(body, ir.CONTEXT) or any(isinstance(part, ir.Reg) for part in ir.nodes(body))


def _copying_text(
    text: ir.CString, to: Value, size: int, arch: Arch, may_sleep: bool
) -> Statements:
    address, length = Local("its address"), Local("its length")
    steps: list[Statement] = [Assign(address, text.address)]
    room: Value = Const(size)  # for the text and its NUL
    if text.length is not None:
        # The byte behind the buffer may not be readable, so the room for the NUL is cleared first.
        steps += [Assign(length, _at_most(text.length, size - 1)), ir.Clear(to, size, "")]
        room = length

    def reading(from_user: int, from_kernel: int) -> Value:
        reads = (_read(helper, to, room, address) for helper in (from_kernel, from_user))
        return _by_owner(text, address, arch, *reads)

    copied = Local("the read")
    steps.append(Assign(copied, reading(_READ_USER_STRING, _READ_KERNEL_STRING)))
    if text.user and may_sleep:
        # The copy that brings the page in goes past the NUL, and equal strings must be equal keys.
        again = Assign(copied, _read(_READ_USER_STRING, to, room, address))
        touch = _read(_COPY_FROM_USER, to, room, address)._replace(name="bringing its page in")
        paging = touch, _clearing(to, size), again
        steps.append(If(Binary("s<", copied, Const(0)), "", paging, claim="the read has failed"))
    steps.append(_checked(copied))
    if text.length is not None:
        whole = _checked(reading(_READ_USER, _READ_KERNEL))
        steps.append(If(Binary(">=", copied, length), "a NUL in place of its last byte", (whole,)))
    if text.if_shorter:
        last = ir.Load(binary("+", binary("+", address, length), -1), 1, text.user)
        tests = (ir.Require(each, text.if_shorter) for each in (Binary(">=", copied, length), last))
        steps.append(If(length, "whether it has any bytes", tuple(tests)))
    return tuple(steps)


def _copying_counted(
    counted: ir.Counted, to: Value, size: int, arch: Arch, may_sleep: bool
) -> Statements:
    run, start = counted.run, COUNT_SIZE if counted.has_count else 0
    address, wanted, count = Local("its address"), Local("its length"), Local("the bytes to copy")
    assert run.length is not None
    steps: list[Statement] = [Assign(address, run.address), Assign(wanted, run.length)]
    there: Value = wanted
    if counted.most is not None:
        there = ir.let(counted.most, lambda most: Choice(Binary("<", wanted, most), wanted, most))
    reads = (
        _read(_reader(is_user, may_sleep and run.user), binary("+", to, start), count, address)
        for is_user in (False, True)
    )
    steps += [
        Assign(count, _at_most(there, size - start)),
        ir.Clear(to, size, ""),
        _checked(_by_owner(run, address, arch, *reads)),
    ]
    if counted.has_count:
        cut = Choice(Binary(">", wanted, count), Const(IS_CUT), Const(0))
        steps.append(Store(to, COUNT_SIZE, binary("|", count, cut), ""))
    return tuple(steps)


def _by_owner(
    text: ir.CString, address: Value, arch: Arch, from_kernel: Value, from_user: Value
) -> Value:
    """Few kernels' debug info tells a __user pointer from another. Its top bits do."""
    is_kernels = Binary("s<", binary("<<", address, 63 - _KERNEL_BIT[arch.name]), Const(0))
    return from_user if text.user else Choice(is_kernels, from_kernel, from_user)


def _at_most(length: Value, most: int) -> Value:
    if isinstance(length, Const):
        return length if 0 <= length.value < most else Const(most)
    return Binary("min", length, Const(most))


def _reader(user: bool, may_sleep: bool) -> int:
    if not user:
        return _READ_KERNEL
    return _COPY_FROM_USER if may_sleep else _READ_USER


def _read(helper: int, to: Value, size: Value, address: Value) -> HelperCall:
    return HelperCall(helper, "the read", (to, size, address))


def _clearing(to: Value, size: int) -> HelperCall:
    return HelperCall(_READ_KERNEL, "clearing it by a read from NULL", (to, Const(size), Const(0)))


def _checked(result: Value) -> Statement:
    return ir.Require(Binary("s>=", result, Const(0)), UNREADABLE)
