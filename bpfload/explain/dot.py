"""A plan's control flow, in Graphviz's language."""

from __future__ import annotations

from collections.abc import Iterator
from itertools import pairwise

from bpfload import text
from bpfload.asm.encoding import positions, signed
from bpfload.asm.insn import Insn
from bpfload.asm.printer import format_labelled, renumber_labels, unique_labels
from bpfload.asm.refs import FunctionRef
from bpfload.asm.table import form_of
from bpfload.explain.text import reason, shown, source_text
from bpfload.planner.plan import Plan, PlannedProgram

_GREY = "#ececec"
_COLOURS = {
    "guard": "#fde9d9",
    "prologue": "#dcebfa",
    "body": "#ffffff",
    "probe": "#ffffff",
    "drops": "#e6f4e1",
    "calls": "#efe4f7",
}


def draw(plan: Plan, support: bool = False) -> Iterator[str]:
    yield "digraph plan {"
    yield '  node [shape=box, style=filled, fontname="monospace", fontsize=10];'
    for index, program in enumerate(shown(plan, support)):
        yield f"  subgraph cluster_{index} {{"
        yield f'    label="{_escape(f"{program.name}: {program.section}")}";'
        yield from (f"    {line}" for line in _blocks(program, f"p{index}_"))
        yield "  }"
    yield "}"


def _blocks(program: PlannedProgram, prefix: str) -> Iterator[str]:
    insns = renumber_labels(program.insns)
    slots, names = positions(insns), unique_labels(insns)
    leaders = [0] + [
        index
        for index, (before, insn) in enumerate(pairwise(insns), 1)
        if insn.labels or before.is_jump or _ends(before) or before.part != insn.part
    ]
    places = {label: slots[i] for i in leaders for label in insns[i].labels}
    for start, end in pairwise([*leaders, len(insns)]):
        node, last, lines = f"{prefix}{slots[start]}", insns[end - 1], []
        for slot, insn in zip(slots[start:end], insns[start:end], strict=True):
            if insn.source and insn.source.line:
                lines.append(f"# {source_text(insn.source)}")
            why = reason(insn)
            lines.append(
                f"{slot:3}  {format_labelled(insn, names)}" + (f"  # {why}" if why else "")
            )
            if isinstance(insn.ref, FunctionRef):
                yield f"{node} -> {prefix}{slot + 1 + signed(insn.imm, 32)} [style=dashed];"
        label = "".join(_escape(line) + "\\l" for line in lines)
        yield f'{node} [label="{label}", fillcolor="{_COLOURS.get(last.part, _GREY)}"];'
        forks = last.is_jump and not _ends(last)
        if last.is_jump and last.ref in places:
            yield f"{node} -> {prefix}{places[last.ref]}{' [label=yes]' if forks else ''};"
        if not _ends(last) and end < len(insns):
            yield f"{node} -> {prefix}{slots[end]}{' [label=no]' if forks else ''};"


def _ends(insn: Insn) -> bool:
    """Whether control never falls through it."""
    form = form_of(insn)
    return form is not None and form.action in ("goto", "exit")


def _escape(line: str) -> str:
    return text.printable(line).replace("\\", "\\\\").replace('"', '\\"').replace("&", "&amp;")
