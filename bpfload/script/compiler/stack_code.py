"""The statements that capture a stack, which is then known by the hash of its frames.

A STACK_TRACE map would lose one of any two stacks whose hashes meet in a bucket. Here the first
sight of a stack puts its frames in NEW_STACKS, which the reader keeps emptying.
"""

from __future__ import annotations

from bpfload.asm.refs import MapRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, ir
from bpfload.lang.ir import Buffer, Const, DirectLoad, HelperCall, If, Local, Store, Value, binary
from bpfload.lang.model import Site
from bpfload.script.compiler.writer import ZERO, Datum, StatementWriter, storing
from bpfload.script.shapes import StackNumber
from bpfload.script.stack_names import FRAMES, KNOWN_STACKS, NEW_STACKS, SIGHTING
from bpfload.target import Target

_MULTIPLIER = 0x9E37_79B9_7F4A_7C15
_BPF_F_USER_STACK = 1 << 8
_PYTHON_AT, _FRAMES_AT = 24, 32  # in a sighting


def capture_stack(
    w: StatementWriter, site: Site, target: Target, pid: Value | None, name: str
) -> Datum:
    """Give the user's stack of process `pid`, or with None the kernel's."""
    seen = Buffer("the frames", SIGHTING.size, is_opaque=True)
    flags = ZERO if pid is None else Const(_BPF_F_USER_STACK)
    walk = ir.CONTEXT, binary("+", seen, _FRAMES_AT), Const(8 * FRAMES), flags
    python, second = binary("+", seen, _PYTHON_AT), binary("+", seen, _FRAMES_AT + 8)
    number = builtins.python_stack(with_links=True) if pid else ZERO
    # Where CPython keeps no frame pointer, the kernel's walk would give one stack many hashes.
    drop = Store(second, 8, ZERO, "the other frames, which the Python stack has")
    filling: ir.Statements = (
        Store(python, 8, number, "the number of the Python stack"),
        Store(binary("+", seen, 16), 8, _caller(site, target) if pid else ZERO, "the caller"),
        HelperCall(Helper.get_stack, "walking the stack", walk),
        *([If(binary(">", DirectLoad(python), 1), "a Python stack", (drop,))] if pid else []),
    )
    return _captured(w, StackNumber(), seen, filling, pid, name)


def capture_symbol(w: StatementWriter, address: Value, pid: Value | None, name: str) -> Datum:
    """Give the function at an address in process `pid`, or with None in the kernel."""
    seen = Buffer(f"the address of {name}", SIGHTING.size, is_opaque=True)
    filling = storing(binary("+", seen, 16), (ZERO, ZERO, address, ZERO), seen.name)
    return _captured(w, StackNumber(is_symbol=True), seen, (filling,), pid, name)


def _captured(
    w: StatementWriter,
    shape: StackNumber,
    seen: Buffer,
    filling: ir.Statements,
    pid: Value | None,
    name: str,
) -> Datum:
    number = w.cell(name, shape, in_memory=True)
    assert number.buffer
    index, word = Local("the frame's number"), Local("a frame")
    mixed = binary("*", binary("^", number.datum.word, word), _MULTIPLIER)
    step = (
        ir.Assign(
            word, DirectLoad(binary("+", binary("+", binary("<<", index, 3), seen), _FRAMES_AT))
        ),
        If(binary("==", word, 0), "the last frame", (ir.Leave("the hash"),)),
        ir.Assign(word, mixed),
        Store(number.buffer, 8, binary("^", binary(">>", word, 32), word), "the frames' hash"),
    )
    known, new = (ir.MapAddress(MapRef(each)) for each in (KNOWN_STACKS, NEW_STACKS))
    noting = HelperCall(
        Helper.map_update_elem, "noting its frames", (new, number.buffer, seen, ZERO)
    )
    marking = known, number.buffer, number.buffer, ZERO
    lost = w.counting("full_map", "stacks found no room, and have no frames")
    first_sight = (
        Store(seen, 8, builtins.TIME, "the time, as an execve changes what addresses mean"),
        If(ir.extend(noting, 32, False), name, (lost,), (
            HelperCall(Helper.map_update_elem, "marking it as seen", marking),
        )),
    )  # fmt: skip
    with w.block():
        w.add(
            ir.Allot(seen),
            Store(
                binary("+", seen, 8), 8, Const(-1) if pid is None else pid, "the stack's process"
            ),
            *filling,
            Store(number.buffer, 8, _start_of_hash(seen), "the frames' hash"),
            ir.Block("the hash", (ir.Repeat(index, 1 if shape.is_symbol else FRAMES, step),)),
        )
        look_up = HelperCall(Helper.map_lookup_elem, "finding it", (known, number.buffer))
        w.add(If(look_up, "whether the stack has been seen", (), first_sight))
    return number.datum


def _start_of_hash(seen: Buffer) -> Value:
    process, caller, python = (DirectLoad(binary("+", seen, at)) for at in (8, 16, _PYTHON_AT))
    native = binary("*", binary("+", binary("*", process, _MULTIPLIER), caller), _MULTIPLIER)
    return binary("^", native, python)


def _caller(site: Site, target: Target) -> Value:
    """At its first instruction a function has no frame yet, so the walk would skip its caller."""
    if not site.binary or not site.symbol or site.symbol_offset or site.is_return:
        return ZERO
    if target.arch.name == "arm64":
        return ir.Reg("x30")
    return ir.otherwise(ir.Load(ir.Reg(target.arch.stack_pointer), 8, True), ZERO)
