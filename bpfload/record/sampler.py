"""The program that gives samples their Python frames. Every recording with call chains loads it."""

from __future__ import annotations

import os

from bpfload.kernel.host.target import BTF_FOLDER, live_target
from bpfload.kernel.python_ring import PythonRing
from bpfload.kernel.session import Session
from bpfload.planner.plan import Plan
from bpfload.planner.store import PlanCache
from bpfload.record.options import RecordOptions
from bpfload.record.python_samples import NUMBERS, SAMPLER
from bpfload.record.recording import Recording


def sampler_plan(options: RecordOptions) -> Plan:
    """For a recording that has no other programs. Planning would be a fifth of its start."""

    def make() -> Plan:
        from bpfload.record.planning import plan_recording

        return plan_recording(None, options, "all", ()).plan._replace(replan=None)

    if not os.access(f"{BTF_FOLDER}/vmlinux", os.R_OK):  # then the kernel alone does not decide
        return make()
    target = live_target()
    name = f"sampler-{options.call_graph}-{target.possible_cpus()}"
    return PlanCache(target, "record").get(name, make)


def connect_sampler(recording: Recording, session: Session) -> None:
    """Let the recording read what the walker of Python frames sends, from any program."""
    if recording.options.python:
        recording.follow_python(PythonRing.of(session))
    if NUMBERS in session.maps:
        recording.sources.walk_python(session.programs[SAMPLER].fileno(), session.maps[NUMBERS])
