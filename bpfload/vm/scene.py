"""Makes up the registers and memory in which a site's variables have the values that are asked."""

from __future__ import annotations

from collections.abc import Mapping
from ipaddress import ip_address
from typing import Any

from bpfload import text
from bpfload.asm.encoding import lay_out
from bpfload.errors import UsageError
from bpfload.lang import access, buffers, codec, codegen, containers, ir
from bpfload.lang.access import Object
from bpfload.lang.builtins import COMM_SIZE
from bpfload.lang.ir import (
    AtEntry,
    Binary,
    Computed,
    Const,
    DirectLoad,
    Load,
    Source,
    Value,
    binary,
)
from bpfload.lang.missing import Absent, Unavailable
from bpfload.lang.model import Site
from bpfload.lang.nodes import rewritten
from bpfload.lang.syntax import Formatted, Node, RawOffset
from bpfload.lang.types import CHAR, SourceType, array_of, integer
from bpfload.vm import viewed
from bpfload.vm.launch import Launcher
from bpfload.vm.machine import MASK, LinkedCode
from bpfload.vm.memory import BYTE_ORDER

# The values that helpers give, and no register: each one's field in the World, and its type.
OF_WORLD = {
    "$pid": ("pid", integer(4)),
    "$tid": ("tid", integer(4)),
    "$uid": ("uid", integer(4)),
    "$cpu": ("cpu", integer(4)),
    "$time": ("time_ns", integer(8)),
    "$comm": ("comm", array_of(CHAR, COMM_SIZE)),
    "$duration": ("", integer(8)),
}
# The context is followed by the registers at the call's entry, or by a tracepoint's texts.
_CONTEXT_SIZE = 8192
_REACH = 1 << 16  # bytes of zeros on each side of a made-up pointer
_RAW = "giving what it is made of, or --reg and --poke"


class Scene:
    """A register that is not given is 0, and memory that no given value lies in is unreadable."""

    def __init__(
        self, launcher: Launcher, site: Site, origin: int, registers: Mapping[str, int]
    ) -> None:
        """`origin` is the address of the code from which the given objects count."""
        self._launcher, self._machine, self._site = launcher, launcher.machine, site
        self._arch, self._memory = launcher.target.arch, launcher.machine.memory
        self._world, self._next_text = launcher.helpers.world, _CONTEXT_SIZE
        self._time, self._duration = self._world.time_ns, 0
        self._world.function = origin
        self._has_registers = not site.event or site.event.has_registers
        if registers and not self._has_registers:
            raise UsageError(f"{site} has no registers", remedy="--arg FIELD=VALUE")
        own = {self._arch.instruction_pointer: origin} if self._has_registers else {}
        half = launcher.registers({**own, **registers}).ljust(_CONTEXT_SIZE, b"\0")
        self._context = self._memory.allocate("the given context", 2 * half)
        self._shift = site.address - origin
        self._registers = 0  # where those that an object names lie in the context

    def begin(self, *, at_entry: bool = False) -> bytes:
        """Set the clock for the hit, or for its call's entry, and give the context there."""
        self._world.time_ns = self._time - self._duration & MASK if at_entry else self._time
        context = self._context.data[_CONTEXT_SIZE if at_entry else 0 :]
        if self._has_registers:
            ip = self._evaluate(self._plain(ir.Reg(self._arch.instruction_pointer))) + self._shift
            at = self._arch.pt_regs[self._arch.instruction_pointer]
            context[at : at + 8] = (ip & MASK).to_bytes(8, BYTE_ORDER)
        return bytes(context)

    def set_world(self, name: str, value: object) -> None:
        """Give a value to one of OF_WORLD."""
        field, type_ = OF_WORLD[name]
        data = _encoded(type_, value)
        value = text.c_string(data) if type_.is_text else int.from_bytes(data, BYTE_ORDER)
        if field:
            setattr(self._world, field, value)
            self._time = self._world.time_ns
        else:
            self._duration = int(value)

    def give(self, found: Object, value: object) -> None:
        """Store a value in an object, and make up each pointer on the way that is still NULL."""
        if not viewed.is_shown_form(found, value):
            self.give_plain(found, value)
            return
        if isinstance(found.place, Absent):
            raise UsageError("it has no place at this site", found.place.detail)
        entered = containers.at_entry(found)
        self._registers = _CONTEXT_SIZE if entered else 0
        try:
            viewed.give(self, entered or found, value)
        finally:
            self._registers = 0

    def make(self, value: Value, number: int) -> None:
        self._solve(self._plain(value), number, MASK)

    def value_of(self, value: Value) -> int:
        return self._evaluate(self._plain(value))

    def put_at(self, address: Value, data: bytes) -> None:
        self._write(self._place(self._plain(address)), data)

    def give_plain(self, found: Object, value: object) -> None:
        type_ = found.type
        try:
            if isinstance(value, str) and type_.kind != "array" and _takes_text(type_):
                self._store(access.whole(buffers.as_text(found)), text.encode(value) + b"\0")
            elif isinstance(value, bytes) and _may_point(type_):
                self._write(self._place(self._plain(access.scalar(found))), value)
            else:
                self._store(
                    access.whole(found), _encoded(type_, value, found.bit_size), found.bit_size
                )
        except Unavailable as lack:
            raise UsageError("it has no place at this site", lack.absent.detail) from None

    def _store(self, source: Source, data: bytes, bits: int = 0) -> None:
        source = self._plain(source)
        if isinstance(source, ir.Copy | ir.CString):
            if isinstance(source, ir.CString):
                self._make_room(source, len(data) - 1)
            self._write(self._place(source.address), data)
            return
        words = source.words if isinstance(source, ir.Words) else (source,)
        for word, at in zip(words, range(0, len(data), 8), strict=False):
            part = data[at : at + 8]
            number, mask = int.from_bytes(part, BYTE_ORDER), (1 << (bits or 8 * len(part))) - 1
            self._solve(word, number, mask)
            if self._evaluate(word) & mask != number & mask:
                raise UsageError("it cannot have that value", f"here it is {source}", _RAW)

    def _make_room(self, string: ir.CString, length: int) -> None:
        """A tracepoint's field may only say where in the record its text is, and how long."""
        start, size = string.address, string.length
        if size is not None and not isinstance(size, Const):
            self._solve(size, length, MASK)
            if isinstance(start, Binary) and start.left == ir.RECORD:
                if self._next_text + length >= len(self._context.data):
                    raise UsageError("the text is too long", f"a record has {_CONTEXT_SIZE} bytes")
                self._solve(start.right, self._next_text, MASK)
                self._next_text += length + 1

    def _solve(self, value: Value, number: int, mask: int) -> None:
        """Make those bits of a value the number's, as far as undoing its operations can."""
        match value:
            case Load(address, size) | DirectLoad(address, size):
                at = self._place(address)
                old = int.from_bytes(self._memory.peek(at, size), BYTE_ORDER)
                new = (old & ~mask | number & mask) % (1 << 8 * size)
                self._write(at, new.to_bytes(size, BYTE_ORDER))
            case ir.Extend(inner, bits):
                self._solve(inner, number, mask & (1 << bits) - 1)
            case Binary(">>" | "s>>", inner, Const(shift)):
                self._solve(inner, number << shift, mask << shift & MASK)
            case Binary("<<", inner, Const(shift)):
                self._solve(inner, number >> shift, mask >> shift)
            case Binary("+", inner, Const(offset)):
                self._solve(inner, number - offset, mask)
            case Binary("-", inner, other):
                self._solve(inner, number + self._evaluate(other), mask)
            case Binary("*", inner, Const(factor)) if factor:
                self._solve(inner, number // factor, mask)
            case Binary("/", inner, Const(divisor)):
                self._solve(inner, number * divisor, mask)
            case ir.Choice(condition, then, otherwise):
                self._solve(then if self._evaluate(condition) else otherwise, number, mask)
            case Binary("&", inner, Const(kept)):
                self._solve(inner, number, mask & kept)
            case Binary("|", low, high):
                self._solve(low, number, mask)
                self._solve(high, number, mask)
            case Computed((), inner) | Computed((ir.Assign(_, inner),), _):
                self._solve(inner, number, mask)

    def _place(self, address: Value) -> int:
        pointer = address
        while isinstance(pointer, Binary) and pointer.operator == "+":
            pointer = pointer.left
        if not self._evaluate(pointer):
            self._solve(pointer, self._launcher.put(bytes(2 * _REACH)) + _REACH, MASK)
        return self._evaluate(address)

    def _write(self, address: int, data: bytes) -> None:
        for at, byte in enumerate(data, address):
            region = self._memory.near(at)
            if region is None or not region.start <= at < region.end:
                region = self._memory.place("", at, bytes(1))
            region.data[at - region.start] = byte

    def _evaluate(self, value: Value) -> int:
        """Run its code, so that it means what it will in the program. One that fails is 0."""
        body = ir.Try((ir.Return(value, "the value"),)), ir.Return(Const(0), "no value")
        code = lay_out([codegen.generate(body, self._arch).listing.function()])
        return self._machine.run(LinkedCode("", code), self._context.start)

    def _plain(self, source: Any, registers: int = 0) -> Any:
        """Put loads from the context in place of registers, and of what the entry keeps."""

        def replacement(node: object) -> Source | None:
            match node:
                case ir.Reg(name):
                    offset = (registers or self._registers) + self._arch.pt_regs[name]
                    return DirectLoad(binary("+", ir.CONTEXT, offset))
                case DirectLoad(AtEntry(kept)) | ir.RecordAddress(
                    AtEntry(ir.Copy(kept) | ir.CString(kept))
                ):
                    plain: Source = self._plain(kept, _CONTEXT_SIZE)
                    return plain
            return None

        return rewritten(source, replacement)


def _may_point(type_: SourceType) -> bool:
    return type_.kind == "pointer" or (type_.is_hex and type_.size == 8)


def _takes_text(type_: SourceType) -> bool:
    """A mark's argument, and many a system call's, is a pointer that is declared as a word."""
    is_word = (type_.kind, type_.size) == ("int", 8) and (not type_.signed or type_.name == "s64")
    return buffers.is_text(type_) or _may_point(type_) or is_word


def unformatted(tree: Node, value: object) -> tuple[Node, object]:
    """Take a format off an expression, and turn a value as that shows it into the one stored."""
    while isinstance(tree, Formatted) and not isinstance(tree.operand, RawOffset):
        try:
            if tree.format == "ip" and isinstance(value, str):
                value = ip_address(value).packed
            elif tree.format == "port" and isinstance(value, int):
                value = int.from_bytes(value.to_bytes(2, "big"), BYTE_ORDER)
        except (ValueError, OverflowError):
            raise UsageError(f"{value!r} is not a valid {tree.format}") from None
        tree = tree.operand
    return tree, value


def _encoded(type_: SourceType, value: object, bits: int = 0) -> bytes:
    if type_.kind == "string":
        raise UsageError(f"{value!r} is no text", remedy="double quotes around it")
    if isinstance(value, int) and value < 0 and _may_point(type_):
        value += 1 << 64
    if bits:
        return codec.to_bits(type_, value, bits).to_bytes(8, BYTE_ORDER)
    return codec.encode_as(type_, value)
