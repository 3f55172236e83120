"""The interpreter's state as text."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import signed
from bpfload.asm.printer import format_insn, number
from bpfload.asm.table import form_of
from bpfload.formats.btf.types import Type
from bpfload.lang import codec
from bpfload.lang.render import to_json
from bpfload.vm.machine import Executed, Machine
from bpfload.vm.memory import Memory

if TYPE_CHECKING:
    from bpfload.vm.launch import Launcher

_ROW = 8
_MOST_BYTES = 16
Collected = tuple[str, Mapping[str, object], str]  # a JSON row's kind and fields, and its line


def show_value(memory: Memory, value: int | None) -> str:
    if value is None:
        return "?"
    if region := memory.near(value):
        return region.describe(value)
    return number(signed(value, 64) if signed(value, 64) >= -(1 << 16) else value)


def show_step(machine: Machine, before: Sequence[int | None], step: Executed) -> str:
    """The instruction, and what it changed."""
    memory, form = machine.memory, form_of(step.insn)
    set_here = step.insn.dst if form and form.syntax[1:].startswith("{dst} ") else None
    if step.insn.is_call and step.insn.src != op.PSEUDO_CALL:
        set_here = 0
    changes = [
        f"r{register} = {show_value(memory, value)}"
        for register, (old, value) in enumerate(zip(before, step.registers, strict=True))
        if value is not None and (value != old or register == set_here)
    ]
    for address, data in step.writes:
        more = f" ... ({len(data)} bytes)" if len(data) > _MOST_BYTES else ""
        changes.append(f"[{memory.describe(address)}] = {data[:_MOST_BYTES].hex(' ')}{more}")
    return (
        f"{step.pc:4}  {format_insn(step.insn):<34}  {', '.join([*changes, *step.notes])}".rstrip()
    )


def show_registers(machine: Machine) -> Iterator[str]:
    for register, value in enumerate(machine.registers):
        bits = "" if value is None else f"{value:#018x}"
        yield f"r{register:<3}{bits:>19}  {show_value(machine.memory, value)}"


def show_stack(machine: Machine) -> Iterator[str]:
    """The rows that have been written. Two dots stand for a byte that has not."""
    for frame in machine.frames:
        stack, written = frame.stack, frame.stack.written or bytearray()
        for at in reversed(range(0, len(written), _ROW)):
            if any(written[at : at + _ROW]):
                cells = (
                    f"{stack.data[i]:02x}" if written[i] else ".." for i in range(at, at + _ROW)
                )
                yield f"{stack.describe(stack.start + at):<9}{' '.join(cells)}"


def show_memory(memory: Memory, address: int, size: int) -> Iterator[str]:
    data = memory.peek(address, size)
    for at in range(0, len(data), _ROW):
        yield f"{memory.describe(address + at):<16} {data[at : at + _ROW].hex(' ')}"
    if not data:
        yield f"nothing can be read at {address:#x}"


def collected(machine: Machine, launcher: Launcher | None) -> Iterator[Collected]:
    """Events, entries that are not all zero, and variables: each as a JSON row and as a line."""
    for name, found in machine.maps.items():
        spec = found.spec
        layout = launcher.event_type(name) if launcher else None
        for record in found.queue:
            value = _plain(layout, record.ljust(layout.size if layout else 0, b"\0"))
            yield "event", {"map": name, "value": value}, f"{name}: {value}"
        for raw, region in found.values.items():
            if spec.data is None and any(region.data):
                key, value = _plain(spec.key_type, raw), _plain(spec.value_type, region.data)
                yield "entry", {"map": name, "key": key, "value": value}, f"{name}[{key}] = {value}"
    for name, variable in launcher.spec.variables.items() if launcher else ():
        section = None if variable.constant else machine.maps[variable.map].lookup(bytes(4))
        if section:
            value = _plain(variable.type, section.data[variable.offset :][: variable.size])
            yield "variable", {"name": name, "value": value}, f"{name} = {value}"


def _plain(type_: Type | None, data: bytes | bytearray) -> object:
    return to_json(codec.decode(type_, bytes(data)))
