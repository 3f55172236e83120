"""The BPF side of a recording: the user's object with its epilogues, and the off-CPU programs."""

from __future__ import annotations

import os
import warnings
from collections.abc import Collection
from functools import partial
from typing import NamedTuple

from bpfload.errors import BpfWarning
from bpfload.formats.abi.bpf import MapType
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.fexit import prefer_fexit
from bpfload.planner.plan import Plan, Scope
from bpfload.record import hits, offcpu_program
from bpfload.record.options import RecordOptions
from bpfload.target import Target


class RecordingPlan(NamedTuple):
    plan: Plan
    layouts: list[hits.SampleLayout]  # it grows when a probed file is replaced, and planned anew
    outputs: dict[str, str]  # a PERF_EVENT_ARRAY of the object -> the name of its event


def without_object(target: Target, scope: Scope) -> Plan:
    spec = ObjectSpec("--off-cpu", {}, {}, license="Dual BSD/GPL")
    return Plan(spec, target, scope, {}, (), ())


def for_recording(
    plan: Plan, options: RecordOptions, output_names: Collection[str] = ()
) -> RecordingPlan:
    """`output_names` are bpf-output events that `map:NAME.event=` may refer to."""
    counting = {
        name: event
        for name, event in plan.event_maps.items()
        if event != "bpf-output" and event not in output_names
    }
    outputs = {}
    for name, spec in plan.maps.items():
        if spec.type == MapType.PERF_EVENT_ARRAY and name not in counting:
            outputs[name] = plan.event_maps.get(name, name)
        elif spec.type == MapType.RINGBUF:
            message = f"the ring buffer {name} is not recorded; `bpfload run` prints its events"
            warnings.warn(message, BpfWarning, 1)
    layouts: list[hits.SampleLayout] = []
    extend = partial(_extend, layouts=layouts, options=options, counting=counting)
    return RecordingPlan(plan.extended(extend), layouts, outputs)


def _extend(
    plan: Plan, layouts: list[hits.SampleLayout], options: RecordOptions, counting: dict[str, str]
) -> Plan:
    plan = prefer_fexit(hits.extend(plan._replace(event_maps=counting), layouts))
    if any(attachment.site for attachment in plan.attachments):
        from bpfload.planner import paging

        plan = paging.extend(plan)
    if not options.off_cpu:
        return plan
    settings = offcpu_program.OffCpuSettings(
        options.threshold_ns,
        options.call_graph == "fp",
        options.most_stacks,
        options.most_tasks,
        os.stat("/proc/self/ns/pid").st_ino,
    )
    return offcpu_program.extend(plan, settings)
