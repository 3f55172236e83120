"""The BPF side of a recording: the user's object with its epilogues, and our own programs."""

from __future__ import annotations

from collections.abc import Callable, Collection
from functools import partial
from typing import Any

from bpfload import api
from bpfload.errors import CommandLineError
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Path
from bpfload.lang import builtins, ir
from bpfload.lang.codegen import generate
from bpfload.objects.spec import MapSpec, ObjectSpec, SectionKind
from bpfload.planner import planner
from bpfload.planner.drafts import DraftPlan, own_draft
from bpfload.planner.plan import Plan, Scope
from bpfload.planner.python_walker import can_walk
from bpfload.record import hits, offcpu_program
from bpfload.record.options import RecordOptions
from bpfload.record.python_samples import NUMBERS, SAMPLER
from bpfload.tuples import NamedTuple

_NO_OBJECT = ObjectSpec("the profiler", {}, {}, license="Dual BSD/GPL")


class RecordingPlan(NamedTuple):
    plan: Plan
    layouts: list[hits.SampleLayout]  # it grows when a probed file is replaced, and planned anew
    outputs: dict[str, str]  # a PERF_EVENT_ARRAY of the object -> the name of its event


def plan_recording(
    source: api.Source | None,
    options: RecordOptions,
    scope: Scope,
    output_names: Collection[str],
    *,
    btf: Path | None = None,
    vmlinux: Path | None = None,
    pid: int | None = None,
    **choices: Any,
) -> RecordingPlan:
    """`output_names` are bpf-output events that `map:NAME.event=` may refer to."""
    layouts: list[hits.SampleLayout] = []
    outputs: dict[str, str] = {}
    extensions: list[Callable[[DraftPlan], None]] = [
        partial(_take_outputs, names=output_names, outputs=outputs),
        partial(hits.add_epilogues, layouts=layouts, python=options.python),
    ]
    if options.off_cpu:
        extensions.append(partial(offcpu_program.add_programs, options=options))
    if options.samples_python:
        extensions.append(_add_sampler)
    source = _NO_OBJECT if source is None else source
    chosen = api.plan_options(source, scope, **choices)._replace(
        may_sleep=False,  # a sleepable program could not send its hits through bpf-output
        moves_probes=False,  # the kernel takes each sample's registers where the probe is
        stacks=options.call_graph,
        results="hits",
        extensions=extensions,
    )
    spec = api.read(source, constants=chosen.constants)
    plan = planner.plan(spec, live_target(btf=btf, vmlinux=vmlinux, pid=pid), chosen)
    if not (layouts or outputs or options.sampled or options.off_cpu):
        cause = "none of its programs is attached to a probe or a tracepoint, and none has output"
        what = f"{plan.spec.path} has nothing to record"
        raise CommandLineError(what, cause, "add -F to sample as well")
    return RecordingPlan(plan, layouts, outputs)


def _add_sampler(plan: DraftPlan) -> None:
    """Add the program that runs before each sample. The recording puts it on its events."""
    if not can_walk(plan.target):
        return
    number = ir.Buffer("the number of the Python stack", 8)
    walk = builtins.python_stack(with_links=plan.options.stacks == "fp")
    send = builtins.perf_output(NUMBERS, number, ir.Const(number.size), "sending it")
    statements = (
        ir.Allot(number),
        ir.Store(number, number.size, walk, number.name),
        ir.If(ir.DirectLoad(number), "a thread that is in Python", (send,)),
        ir.Return(ir.Const(1), "1, so that the kernel takes its sample"),
    )
    code = generate(statements, plan.target.arch, part="support").listing.function(SAMPLER)
    draft = own_draft(code, "finds a sample's Python frames", SectionKind(ProgType.PERF_EVENT), [])
    plan.drafts.append(draft._replace(is_internal=False, is_guarded=False))
    plan.add_maps(MapSpec(NUMBERS, MapType.PERF_EVENT_ARRAY, 4, 4, plan.target.possible_cpus()))


def _take_outputs(plan: DraftPlan, names: Collection[str], outputs: dict[str, str]) -> None:
    """Note in `outputs` each PERF_EVENT_ARRAY that holds no counter. The recording fills those."""
    for name, spec in plan.spec.maps.items():
        is_counter = plan.event_maps.get(name, "bpf-output") not in ("bpf-output", *names)
        if spec.type == MapType.PERF_EVENT_ARRAY and not is_counter:
            outputs[name] = plan.event_maps.pop(name, name)
        elif spec.type == MapType.RINGBUF and not plan.spec.script:
            message = f"the ring buffer {name} is not recorded; `bpfload run` prints its events"
            plan.notes.warn(message)
