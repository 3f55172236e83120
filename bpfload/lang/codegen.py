"""Compiles trees of values to BPF, with a reason on every instruction.

A value is computed into one register, with r0 as its partner. What must outlive a helper call
waits on the stack. No instruction is newer than Linux 5.5.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from bpfload.asm.builder import FP, R0, R1, R2, R3, R6, R7, R8, U8, U64, Listing, Register, Width
from bpfload.asm.refs import Label
from bpfload.formats.abi.arch import Arch
from bpfload.lang import ir
from bpfload.lang.ir import (
    Binary,
    Choice,
    Const,
    Copy,
    CString,
    Extend,
    HelperCall,
    Load,
    Reg,
    Source,
    Unknown,
    Value,
    Words,
    binary,
)
from bpfload.lang.model import Fetch, Site

READ_FAILED, NO_VALUE = 1, 2  # what `err` can be, besides 0

# bpf_probe_read_kernel and _user, and their _str forms. abi.helpers is slow to import.
_READ, _READ_STRING = (113, 112), (115, 114)
_COPY_FROM_USER = 148  # as _READ, but it brings the page in
_KERNEL_BIT = {"x86_64": 63, "arm64": 55}
_ARITHMETIC = {
    "+": "add", "-": "sub", "*": "mul", "/": "div", "%": "mod", "&": "and_", "|": "or_",
    "^": "xor", "<<": "lsh", ">>": "rsh", "s>>": "arsh",
}  # fmt: skip
_JUMPS = {
    "==": "jeq", "!=": "jne", "<": "jlt", "<=": "jle", ">": "jgt", ">=": "jge",
    "s<": "jslt", "s<=": "jsle", "s>": "jsgt", "s>=": "jsge",
}  # fmt: skip


class Slot(NamedTuple):
    offset: int
    size: int


def emit_fetches(
    a: Listing,
    site: Site,
    arch: Arch,
    slots: Sequence[Slot | None],
    base: Register,
    scratch: int = 0,
) -> None:
    """Write each argument to its slot, which counts from `base` (r9 or the frame pointer).

    r6 must hold ctx. Afterwards r7 has a bit for each argument not delivered, and r8 is `err`.
    r0 to r5 are lost, and so are `scratch_size` bytes below the top `scratch` of the stack.
    """
    Emitter(a, arch, R6, scratch, site.may_sleep).fetches(site.fetches, slots, base)


def scratch_size(site: Site, arch: Arch) -> int:
    emitter = Emitter(Listing(), arch, R6)
    emitter.fetches(
        site.fetches, [Slot(0, 8 if f.type.is_scalar else 512) for f in site.fetches], R6
    )
    return emitter.deepest


def cannot_fail(source: Source) -> bool:
    """Nor does it call a helper."""
    return not any(
        isinstance(node, HelperCall | Load | Copy | CString | Unknown) or _may_divide_by_zero(node)
        for node in ir.nodes(source)
    )


class Emitter:
    def __init__(
        self, a: Listing, arch: Arch, context: Register, scratch: int = 0, may_sleep: bool = False
    ) -> None:
        self._readers = (_READ[False], _COPY_FROM_USER) if may_sleep else _READ
        self.a, self._arch, self._context = a, arch, context
        self._depth = self.deepest = scratch
        self._name = ""
        self._exits: dict[int, Label] = {}

    def fetches(
        self,
        fetches: Sequence[Fetch],
        slots: Sequence[Slot | None],
        base: Register,
        bits: bool = True,
    ) -> None:
        """As `emit_fetches`. Without `bits`, r7 is left alone."""
        a = self.a
        wanted = [
            (n, f, slot) for n, (f, slot) in enumerate(zip(fetches, slots, strict=True)) if slot
        ]
        absent = [(number, fetch) for number, fetch, _ in wanted if fetch.source is None]
        if bits:
            a.mov(
                R7, sum(1 << number for number, _ in absent), why="a bit for each missing argument"
            )
        if absent:
            a.mov(R8, NO_VALUE, why=f"err: no value of {', '.join(f.name for _, f in absent)} here")
        else:
            a.mov(R8, 0, why="err: none so far")
        for number, fetch, slot in wanted:
            self._name, self._exits = fetch.expression, {}
            if fetch.source is None:
                self._clear(fetch, slot, base, f"{fetch.name} is zero: {fetch.reason}")
                continue
            self._deliver(fetch, fetch.source, slot, base)
            if self._exits:
                self._recover(fetch, slot, base, 1 << number if bits else 0)

    def compute(self, fetch: Fetch, value: Value, dst: Register) -> None:
        """For a value that `cannot_fail`. Only `dst` and r0 change."""
        self._name = fetch.expression
        self._value(value, dst)

    def _deliver(self, fetch: Fetch, source: Source, slot: Slot, base: Register) -> None:
        a, name = self.a, self._name
        if isinstance(source, Copy):
            self._value(source.address, R3)
            a.mov(R2, min(source.size, slot.size), why=f"the size of {name}")
            self._read(self._readers[source.user], base, slot.offset)
        elif isinstance(source, CString):
            self._text(source, slot, base)
        elif isinstance(source, Words):
            is_text = fetch.type.kind == "string"
            size = min(slot.size, 8 * len(source.words) if is_text else fetch.type.size)
            for at, word in zip(range(0, size, 8), source.words, strict=False):
                self._value(word, R3)
                self._store(base, Slot(slot.offset + at, min(8, size - at)))
            if is_text:
                a.store(U8, base[slot.offset + size - 1], 0, why="end the string")
        else:
            self._value(source, R3)
            self._store(base, Slot(slot.offset, min(slot.size, 8)))

    def _text(self, text: CString, slot: Slot, base: Register) -> None:
        a, read, copied = self.a, _READ_STRING[text.user], Label("copied")
        if self._readers[text.user] == _COPY_FROM_USER:
            self._aim_at_text(text, slot)
            self._call(read, base, slot.offset)
            a.jsge(R0, 0, copied, why="otherwise its page may just not be in memory yet")
            self._aim_at_text(text, slot)
            self._call(_COPY_FROM_USER, base, slot.offset)
            # That copy went past the string's end, and equal strings must make equal keys.
            a.mov(R3, 0, why="the pages are in; a read from NULL fails, and so clears the buffer")
            a.mov(R2, slot.size, why="all of it")
            self._call(_READ[False], base, slot.offset)
        self._aim_at_text(text, slot)
        if not text.user:
            # Few kernels' debug info tells a __user pointer from another. Its top bits do.
            in_kernel = Label("in_kernel")
            a.mov(R0, R3, why="whose memory is that?")
            a.lsh(R0, 63 - _KERNEL_BIT[self._arch.name], why="one bit of the address tells")
            a.jslt(R0, 0, in_kernel, why="set: the kernel's")
            self._read(_READ_STRING[True], base, slot.offset)
            a.goto(copied, why="it was the user's")
            a.place(in_kernel)
        self._read(read, base, slot.offset)
        a.place(copied)

    def _aim_at_text(self, text: CString, slot: Slot) -> None:
        """Leave the address in r3, and the most bytes to copy in r2."""
        a = self.a
        if text.length is None or isinstance(text.length, Const):
            self._value(text.address, R3)
            room = slot.size if text.length is None else min(slot.size, text.length.value + 1)
            a.mov(R2, room, why="room for the string and its NUL")
        else:
            fits = Label("fits")
            self._pair(text.address, text.length, R3)
            a.mov(R2, R0, why=f"the length of {self._name}")
            a.jlt(R2, slot.size, fits, why="does it fit?")
            a.mov(R2, slot.size - 1, why="no: cut it")
            a.place(fits)
            a.add(R2, 1, why="and a NUL")

    def _recover(self, fetch: Fetch, slot: Slot, base: Register, bit: int) -> None:
        a, done, lost = self.a, Label("fetched"), Label("lost")
        a.goto(done, why=f"{fetch.name} has arrived")
        if NO_VALUE in self._exits:
            a.place(self._exits[NO_VALUE])
            a.jne(R8, 0, lost, why="keep an earlier error")
            a.mov(R8, NO_VALUE, why=f"err: no value of {fetch.name} this time")
            if READ_FAILED in self._exits:
                a.goto(lost, why="skip the other error")
        if READ_FAILED in self._exits:
            a.place(self._exits[READ_FAILED])
            a.mov(R8, READ_FAILED, why=f"err: reading {fetch.name} failed")
        a.place(lost)
        if bit:
            a.mov(R0, bit, why=f"the bit of {fetch.name}")
            a.or_(R7, R0, why="mark it missing")
        self._clear(fetch, slot, base, f"a missing {fetch.name} is zero")
        a.place(done)

    def _clear(self, fetch: Fetch, slot: Slot, base: Register, why: str) -> None:
        type_ = fetch.type
        size = 1 if type_.kind == "string" else min(slot.size, 8 if type_.is_scalar else type_.size)
        if size > 64:
            self.a.mov(R3, 0, why=f"{why}: a read from NULL fails, and so clears the buffer")
            self.a.mov(R2, size, why="all of it")
            self._call(_READ[False], base, slot.offset)
            return
        for offset, width in aligned_parts(Slot(slot.offset, size)):
            self.a.store(Width(width), base[offset], 0, why=why)

    def _store(self, base: Register, slot: Slot) -> None:
        for offset, width in aligned_parts(slot):
            self.a.store(Width(width), base[offset], R3, why=f"deliver {self._name}")
            if offset + width < slot.offset + slot.size:
                self.a.rsh(R3, 8 * width, why="its next bytes")

    def _value(self, value: Value, dst: Register) -> None:
        a, name = self.a, self._name
        if isinstance(value, Const):
            a.mov(dst, value.value, why=f"{name}: the constant {value}")
        elif isinstance(value, Reg):
            saved = self._context[self._arch.pt_regs[value.name]]
            a.load(U64, dst, saved, why=f"{name}: {value}, as the probe saved it")
        elif isinstance(value, HelperCall):
            a.mov(R1, self._context, why="ctx")
            a.call(value.helper, why=f"{name}: ask for {value}")
            a.mov(dst, R0, why="the answer")
        elif isinstance(value, Extend):
            self._value(value.value, dst)
            self._extend(dst, value.bits, value.signed)
        elif isinstance(value, Load):
            self._load(value, dst)
        elif isinstance(value, Binary):
            self._binary(value, dst)
        elif isinstance(value, Choice):
            otherwise, chosen = Label("otherwise"), Label("chosen")
            self._value(value.condition, dst)
            if isinstance(value.otherwise, Unknown):
                a.jeq(dst, 0, self._exit(NO_VALUE), why=f"{name}: otherwise it is not known")
                self._value(value.then, dst)
                return
            a.jeq(dst, 0, otherwise, why=f"{name}: its location depends on that")
            self._value(value.then, dst)
            a.goto(chosen, why="skip the other case")
            a.place(otherwise)
            self._value(value.otherwise, dst)
            a.place(chosen)

    def _load(self, load: Load, dst: Register) -> None:
        a, is_odd = self.a, load.size not in (1, 2, 4, 8)
        self._value(load.address, R3)
        slot = self._push()
        if is_odd:
            a.store(U64, FP[slot], 0, why="clear the bytes that the read leaves")
        a.mov(R2, load.size, why="read just its width")
        self._read(self._readers[load.user], FP, slot)
        a.load(
            U64 if is_odd else Width(load.size), dst, FP[slot], why=f"{self._name}: what was read"
        )
        if load.signed:
            self._extend(dst, 8 * load.size, True)
        self._depth -= 8

    def _binary(self, node: Binary, dst: Register) -> None:
        a, (symbol, left, right) = self.a, node
        why = f"{self._name}: {symbol} {right}"[:80]
        if symbol in ("s/", "s%"):
            self._value(_without_sign(node), dst)
            return
        operand: Register | int = R0
        if isinstance(right, Const) and -(1 << 31) <= right.value < 1 << 31 and right.value:
            self._value(left, dst)
            operand = right.value
        else:
            self._pair(left, right, dst)
        if _may_divide_by_zero(node):
            a.jeq(R0, 0, self._exit(NO_VALUE), why="nothing divides by zero")
        if symbol in ir.SHIFTS and operand is R0:
            within = Label("within")
            a.jlt(R0, 64, within, why="BPF would wrap a longer shift")
            getattr(a, _ARITHMETIC[symbol])(dst, 63, why="so shift out all but one bit,")
            a.mov(R0, 1, why="and then that one")
            a.place(within)
        if symbol in _ARITHMETIC:
            getattr(a, _ARITHMETIC[symbol])(dst, operand, why=why)
            return
        holds, compared = Label("holds"), Label("compared")
        getattr(a, _JUMPS[symbol])(dst, operand, holds, why=why)
        a.mov(dst, 0, why="false")
        a.goto(compared, why="skip the other case")
        a.place(holds)
        a.mov(dst, 1, why="true")
        a.place(compared)

    def _pair(self, left: Value, right: Value, dst: Register) -> None:
        """Leave `left` in `dst`, and `right` in r0."""
        if isinstance(right, Const | Reg):
            self._value(left, dst)
            self._value(right, R0)
            return
        self._value(right, dst)
        slot = self._push()
        self.a.store(U64, FP[slot], dst, why="set that aside")
        self._value(left, dst)
        self.a.load(U64, R0, FP[slot], why="take back what was set aside")
        self._depth -= 8

    def _extend(self, dst: Register, bits: int, signed: bool) -> None:
        why = f"{self._name}: keep {bits} bits"
        if bits in (8, 16, 32):
            self.a.extend(Width(bits // 8, signed), dst, why=why + ", with their sign" * signed)
        elif bits < 64:
            self.a.lsh(dst, 64 - bits, why=f"{why}: move them to the top,")
            shift = self.a.arsh if signed else self.a.rsh
            shift(dst, 64 - bits, why="and back down" + ", copying the sign bit" * signed)

    def _read(self, helper: int, base: Register, offset: int) -> None:
        self._call(helper, base, offset)
        self.a.jslt(R0, 0, self._exit(READ_FAILED), why="negative: the memory was unreadable")

    def _call(self, helper: int, base: Register, offset: int) -> None:
        self.a.mov(R1, base, why="into the stack," if base is FP else "into the buffer,")
        self.a.add(R1, offset, why="at this offset")
        self.a.call(helper, why="a bad pointer fails safely")

    def _push(self) -> int:
        self._depth += 8
        self.deepest = max(self.deepest, self._depth)
        return -self._depth

    def _exit(self, error: int) -> Label:
        return self._exits.setdefault(error, Label("fault" if error == READ_FAILED else "unknown"))


def aligned_parts(slot: Slot) -> list[Slot]:
    """The stack takes only aligned stores."""
    parts, (offset, left) = [], slot
    while left > 0:
        width = next(size for size in (8, 4, 2, 1) if size <= left and offset % size == 0)
        parts.append(Slot(offset, width))
        offset, left = offset + width, left - width
    return parts


def _may_divide_by_zero(node: Source) -> bool:
    if not isinstance(node, Binary) or node.operator[-1] not in "/%":
        return False
    return not (isinstance(node.right, Const) and node.right.value)


def _without_sign(node: Binary) -> Value:
    """Signed division came with Linux 6.6, so divide the magnitudes."""

    def negated_if(negative: Value, value: Value) -> Value:
        sign = binary("s>>", negative, 63)
        return binary("-", binary("^", value, sign), sign)

    _, left, right = node
    result = Binary(node.operator[1], negated_if(left, left), negated_if(right, right))
    return negated_if(binary("^", left, right) if node.operator == "s/" else left, result)
