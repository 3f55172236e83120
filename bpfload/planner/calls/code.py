"""The statements that all probes of a followed call share: its row, its key and its chain."""

from __future__ import annotations

from collections.abc import Collection

from bpfload.asm.refs import MapRef, MapValueRef
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import ir
from bpfload.lang.ir import Assign, Buffer, Const, If, Local, Statement, Statements, Value, binary
from bpfload.planner.calls import tables
from bpfload.planner.calls.tables import PENDING, WATCHES, Flag, Pairing
from bpfload.sites.convention import pushed_by_call
from bpfload.tuples import NamedTuple

ROW, CHAIN = Local("the probe's row"), Local("the calls that are pending in this frame")
LINK = Local("the call's place in its chain")
KEY = Buffer("the call's key", tables.KEPT_KEY_SIZE)
_COOKIE = ir.HelperCall(Helper.get_attach_cookie, "the probe's cookie", (ir.CONTEXT,))
_TASK_IDS = ir.HelperCall(Helper.get_current_pid_tgid, "the ids of the running task")


class Shape(NamedTuple):
    """What the code must know of the plan's maps and files."""

    arch: Arch
    rows_size: int  # of the table's rows; zeros follow them
    longest_chain: int  # a power of two, so that a mask keeps an index inside
    record_size: int  # of the largest record of an entry, less its key
    is_timed: bool  # some return wants its call's duration
    mark_registers: Collection[int]  # those from which marks find their frames
    tested_registers: Collection[int]  # by branches, as offsets in pt_regs
    goroutines: Collection[Value]  # where the files of Go have the address of the running `g`
    reads_memory: bool  # the object's license allows that
    knows_site: bool  # bpf_get_func_ip serves uprobes
    birth: Value  # tells a process from an earlier one with its id
    process: Value  # its id, as we would ask the kernel about it


def word(base: Value, offset: int = 0, size: int = 8) -> ir.DirectLoad:
    return ir.DirectLoad(binary("+", base, offset), size)


def row(field: str, base: Value = ROW) -> ir.DirectLoad:
    return word(base, 8 * tables.WatchRow._fields.index(field))


def chain(field: str, base: Value = CHAIN) -> ir.DirectLoad:
    return word(base, 8 * tables.CHAIN_FIELDS.index(field))


def put(place: ir.DirectLoad, value: Value | int, what: str) -> Statement:
    source = ir.const(value) if isinstance(value, int) else value
    return ir.Store(place.address, place.size, source, what)


def count(counter: ir.DirectLoad, what: str, step: int = 1) -> Statement:
    return ir.AtomicAdd(counter.address, Const(step), what)


def on_map(helper: Helper, name: str, *more: Value) -> ir.HelperCall:
    arguments = ir.MapAddress(MapRef(name)), KEY, *more
    return ir.HelperCall(helper, f"{helper.name} in {name}", arguments)


class CallCode:
    """Each public method of a subclass gives one probe's statements."""

    def __init__(self, shape: Shape) -> None:
        self._shape, self._arch = shape, shape.arch
        self._sp = ir.Reg(shape.arch.stack_pointer)
        self._ip = ir.Reg(shape.arch.instruction_pointer)
        # Each probe's event is our own, and for any other result the kernel would build a sample.
        self._done = ir.Return(Const(0), "0, as this is no hit")

    def _stop_if(self, condition: Value, what: str) -> Statement:
        return If(condition, what, (self._done,))

    def _stop_unless(self, value: Value, what: str) -> Statement:
        return self._stop_if(binary("==", value, 0), what)

    def _has(self, flag: Flag, base: Value = ROW) -> Value:
        return binary("&", row("flags", base), flag)

    def _user_bytes(self, buffer: Buffer, address: Value, start: int = 0) -> Statements:
        """Fill a new buffer from `start` on with the program's memory, or else with zeros."""
        arguments = binary("+", buffer, start), Const(buffer.size - start), address
        read = ir.HelperCall(Helper.probe_read_user, f"reading {buffer}", arguments)
        return ir.Allot(buffer), read

    def _row_at(self, offset: Value) -> Value:
        """The mask shows the verifier that it is aligned, and inside the table."""
        table = ir.MapAddress(MapValueRef(WATCHES))
        return ir.Binary("+", binary("&", offset, tables.row_mask(self._shape.rows_size)), table)

    def _link_at(self, number: Value) -> Value:
        step = binary("*", binary("&", number, self._shape.longest_chain - 1), tables.LINK_SIZE)
        return binary("+", step, chain("links").address)

    def _find_row(self) -> Statement:
        return Assign(ROW, self._row_at(_COOKIE))

    def _find_chain(self) -> Statements:
        found = Assign(CHAIN, on_map(Helper.map_lookup_elem, PENDING))
        return self._find_row(), *self._write_key(), found

    def _entry_sp(self) -> Value:
        return binary("+", self._sp, row("stack"))

    def _write_key(self, frame: Value | None = None, may_be_go: bool = True) -> Statements:
        """Without `frame`, the call is in a program, and the stack pointer tells its frame."""
        return (
            ir.Allot(KEY),
            put(word(KEY, 0, 4), binary(">>", _TASK_IDS, 32), "the process in the call's key"),
            put(word(KEY, 4, 4), row("group"), "the following program in the call's key"),
            put(word(KEY, 8), frame or self._entry_sp(), "the frame in the call's key"),
            put(word(KEY, 16), 0, "the goroutine in the call's key"),
            *map(self._key_by_goroutine, self._shape.goroutines if may_be_go else ()),
        )

    def _key_by_goroutine(self, goroutine: Value) -> Statement:
        """Go moves its stacks. A `g` starts with the bounds of its own."""
        bounds = Buffer("the stack's bounds", 16)
        frame, low, high = word(KEY, 8), word(bounds), word(bounds, 8)
        is_inside = binary("<", binary("-", frame, low), binary("-", high, low))
        by_depth = (
            put(word(KEY, 8), binary("-", high, frame), "the depth in the call's key"),
            put(word(KEY, 16), goroutine, "the goroutine in the call's key"),
        )
        test = If(is_inside, "whether the frame is on a goroutine's stack", by_depth)
        return ir.Block("the goroutine's key", (*self._user_bytes(bounds, goroutine), test))

    def _key_by_caller(self, address: Value) -> Statements:
        return (
            put(word(KEY, 8), address, "the return address in the caller's key"),
            put(word(KEY, 0, 4), 0, "no process in the caller's key, as children share it"),
            put(word(KEY, 16), 0, "no goroutine in the caller's key"),
        )

    def _key_of_record(self, link: Value, birth: Value) -> Statement:
        what = "the call's place plus its process's birth, in the record's key"
        return put(word(KEY, tables.KEY_SIZE), binary("+", birth, link), what)

    def _paired_key(self, pairing: Pairing, is_return: bool) -> Statements:
        """The key of the record of a call whose return the kernel finds."""
        frame: Value = binary("-", self._sp, pushed_by_call(self._arch) if is_return else 0)
        if pairing is Pairing.TRAMPOLINE:
            frame = ir.CONTEXT  # it lies in the trampoline's frame, for entry and return alike
        birth = self._shape.birth if pairing is Pairing.URETPROBE else Const(0)
        return (
            self._find_row(),
            *self._write_key(frame, False),
            self._key_of_record(Const(0), birth),
        )

    def _tenure(self, record: Value) -> ir.DirectLoad:
        return word(record, self._shape.record_size + tables.KEPT_KEY_SIZE)

    def _return_address(self) -> Value:
        if self._arch.name == "arm64":
            return ir.Reg("x30")
        top = Buffer("the return address", 8)
        return ir.Computed(self._user_bytes(top, self._sp), word(top), top.name)

    def _returned_to(self) -> Value:
        return ir.Choice(self._has(Flag.AFTER), self._ip, self._return_address())

    def _function_address(self, probe: Value) -> Value:
        return binary("+", probe, row("to_entry"))
