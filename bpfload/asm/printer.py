"""One instruction as text, in LLVM's syntax."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import ByteOrder, encode, positions, signed
from bpfload.asm.insn import Insn
from bpfload.asm.refs import ExternRef, FunctionRef, KernelRef, Label, MapRef, MapValueRef, Poison
from bpfload.asm.table import form_of
from bpfload.formats.abi.helpers import Helper


def format_insn(insn: Insn, symbol: str = "", byte_order: ByteOrder = "little") -> str:
    """Names the helper, label, map or function that `insn` refers to, unless `symbol` does.

    Names come from the object, so pass the result through `text.printable`.
    """
    symbol = symbol or _name(insn)
    form = form_of(insn._replace(src=0, offset=0) if symbol and not insn.is_jump else insn)
    if form is None:
        return ".byte " + ", ".join(f"{byte:#04x}" for byte in encode([insn], byte_order))
    return form.syntax.format(
        dst=insn.dst,
        src=insn.src,
        kind=insn.src,
        imm=number(insn.imm),
        offset=f" {'-' if insn.offset < 0 else '+'} {abs(insn.offset)}",
        jump=symbol or f"{insn.offset:+}",
        long_jump=symbol or f"{insn.imm:+}",
        callee=symbol or insn.imm,
        wide=symbol or number(insn.imm if insn.src else _shortest(insn.imm)),
        spaces=f"{insn.imm >> 16 & 0xFFFF}, {insn.imm & 0xFFFF}",
    )


def renumber_labels(insns: Sequence[Insn]) -> list[Insn]:
    """Name the labels that `label_jumps` made after the slots where they have ended up."""
    renamed = {
        label: Label(f"L{slot}")
        for slot, insn in zip(positions(insns), insns, strict=False)
        for label in insn.labels
        if label.name[:1] == "L" and label.name[1:].isdecimal()
    }
    return [
        insn._replace(
            ref=renamed.get(insn.ref, insn.ref) if isinstance(insn.ref, Label) else insn.ref,
            labels=tuple(renamed.get(label, label) for label in insn.labels),
        )
        for insn in insns
    ]


def unique_labels(insns: Sequence[Insn], last: Sequence[Label] = ()) -> dict[Label, str]:
    """A name for each label that `insns` place, numbered where several share one."""
    names: dict[Label, str] = {}
    uses: Counter[str] = Counter()
    for label in (*(label for insn in insns for label in insn.labels), *last):
        name = label.name or "L"
        uses[name] += 1
        names[label] = name if uses[name] == 1 else f"{name}.{uses[name]}"
    return names


def format_labelled(insn: Insn, names: Mapping[Label, str]) -> str:
    return format_insn(insn, names.get(insn.ref, "") if isinstance(insn.ref, Label) else "")


def format_code(insns: Sequence[Insn], last: Sequence[Label] = ()) -> str:
    """A listing that assembles. `last` are labels that follow the last instruction."""
    names, lines = unique_labels(insns, last), []
    for insn in insns:
        lines += [f"{names[label]}:" for label in insn.labels]
        code = format_labelled(insn, names)
        lines.append(f"    {code:<34} # {insn.why}" if insn.why else f"    {code}")
    return "\n".join(lines + [f"{names[label]}:" for label in last])


def helper_name(helper: int) -> str:
    """Empty for a number that this release does not know."""
    try:
        return f"bpf_{Helper(helper).name}"
    except ValueError:
        return ""


def number(value: int) -> str:
    """Decimal where it is probably a quantity, and hex where it is probably bits."""
    return str(value) if abs(value) < 1 << 16 or value % 1000 == 0 else hex(value)


def _shortest(wide: int) -> int:
    return signed(wide, 64) if wide >= (1 << 64) - 4096 else wide


def _name(insn: Insn) -> str:
    ref = insn.ref
    if isinstance(ref, Label):
        return ref.name
    if isinstance(ref, MapValueRef):
        return ref.variable or (f"{ref.map} + {ref.offset}" if ref.offset else ref.map)
    if isinstance(ref, FunctionRef | MapRef | ExternRef | KernelRef):
        return ref.name
    if isinstance(ref, Poison) and insn.is_call:
        return "unresolved"
    if insn.opcode == op.JMP | op.CALL and not insn.src and not insn.offset:
        return helper_name(insn.imm)
    return ""
