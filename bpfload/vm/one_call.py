"""Fits a site's program to the interpreter, which has one call and so need not pair its return."""

from __future__ import annotations

from bpfload.asm.builder import R0, Listing, expanded
from bpfload.asm.insn import Insn
from bpfload.asm.refs import MapValueRef
from bpfload.formats.abi.arch import Arch
from bpfload.formats.abi.bpf import MapType
from bpfload.lang import codegen, ir, kept
from bpfload.lang.model import Site
from bpfload.objects.spec import MapSpec, ObjectSpec
from bpfload.planner.program import prepend

ENTRY = "entry"  # names the program at the call's entry, and the record that it fills
_RECORD = MapValueRef(ENTRY)


def for_one_call(spec: ObjectSpec, name: str, site: Site, arch: Arch) -> ObjectSpec:
    """Keep only that program, and add one for the entry if its return needs values from there."""
    program, function = spec.programs[name], expanded(spec.functions[name], _finding_record)
    if not site.kept:
        return spec._replace(programs={name: program}, functions={name: function})

    def compiled(*statements: ir.Statement) -> Listing:
        return codegen.generate(statements, arch, part="calls", may_sleep=site.may_sleep).listing

    record, done = ir.MapAddress(_RECORD), ir.Return(ir.Const(0), "nothing for perf to record")
    entry = compiled(*kept.writing(site.kept, record), done).function(ENTRY)
    if kept.CLOCK in site.kept:
        hand_over = ir.Pass((ir.CONTEXT,), ("ctx, for the program",))
        function = prepend(function, compiled(kept.stopping_clock(record), hand_over))
    return spec._replace(
        programs={ENTRY: program._replace(name=ENTRY), name: program},
        functions={ENTRY: entry, name: function},
        maps={**spec.maps, ENTRY: MapSpec(ENTRY, MapType.ARRAY, 4, kept.record_size(site.kept), 1)},
    )


def _finding_record(_: int, insn: Insn) -> Listing | None:
    if insn.helper != kept.RECORD.helper:
        return None
    a = Listing(insn.part)
    a.load_wide(R0, _RECORD, why=kept.RECORD.name)
    return a
