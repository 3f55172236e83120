"""Every instruction that bpfload generates has a reason that can be read alone."""

import re

import pytest

import bpfload
from bpfload.asm.printer import format_insn
from bpfload.explain.text import shown
from bpfload.kernel.host.target import live_target
from bpfload.query.options import request_of
from bpfload.query.program import generate
from bpfload.query.request import find_places
from bpfload.record.options import RecordOptions
from bpfload.record.planning import plan_recording
from bpfload.trace.augmenter import Augmenter
from support import CHECKOUT

# Root, as a target without it has no sleepable programs, and so no pagers.
pytestmark = pytest.mark.root

FRAGMENT = re.compile(r"^(and|so|or|but|then|of|goes)\b|[,:;]$")


def is_readable(why):
    return len(why.split()) > 1 and not FRAGMENT.search(why)


def check(plan, written=None):
    """`written` is the object as its author wrote it, if there is one."""
    functions = written.functions.values() if written else ()
    own = {insn[:3] for function in functions for insn in function.insns}
    generated = [
        (program.name, insn)
        for program in shown(plan, support=True)
        for insn in program.insns
        if insn.why or insn.part != "body" or program.is_internal or insn[:3] not in own
    ]
    assert len(generated) > 20
    bad = {
        f"{name}: {insn.why or format_insn(insn)}"
        for name, insn in generated
        if not is_readable(insn.why)
    }
    assert not bad, "\n".join(sorted(bad))


@pytest.mark.parametrize("why", ["", "has", "go", "at this level,", "the key:", "and its thread"])
def test_a_fragment_is_no_reason(why):
    assert not is_readable(why)


@pytest.mark.parametrize("scope", [{}, {"cgroup": "/sys/fs/cgroup"}, {"system_wide": True}])
def test_an_object(everything, scope):
    source, attach = everything
    plan = bpfload.plan(source, attach=attach, name_stacks=True, **scope)
    check(plan, plan.spec)


@pytest.mark.parametrize("call_graph", ["fp", "dwarf"])
def test_a_recording(everything, call_graph):
    source, attach = everything
    options = RecordOptions._make([None] * len(RecordOptions._fields))._replace(
        call_graph=call_graph, off_cpu=True, off_cpu_threshold=1, off_cpu_stacks=8, off_cpu_tasks=8
    )
    plan = plan_recording(source, options, "process", (), attach=attach).plan
    check(plan, plan.spec)


def test_an_augmenter(compile_bpf):
    source = compile_bpf(CHECKOUT / "examples/augmenter.bpf.c")
    plan = Augmenter(source, live_target(), "process", range(300)).plan
    check(plan, bpfload.read(source))


@pytest.mark.parametrize(
    "options",
    [
        {"where": ['job->name ~ "f*t" && job->size / job->flags > -2 || $comm == "app"']},
        {"by": ["job->name,$pid,$cpu"], "hist": "job->size << 2"},
        {"stats": "job->size", "interval": 1},
        {"by": ["$stack"]},
    ],
)
@pytest.mark.parametrize("scope", ["process", "all"])
def test_a_query(app, options, scope):
    definitions = ["work *job job->name:string total", "work:4 job->flags"]
    target = live_target()
    places, _ = find_places(request_of(*definitions, binary=app, **options), target)
    check(generate(places, target, scope).plan)
