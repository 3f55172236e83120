"""Turns what an object's programs send into samples: their hits, and their own events."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, cast

from bpfload.kernel.session import Session
from bpfload.lang.values import Record, members_of
from bpfload.objects.spec import EMITTED
from bpfload.perfdata.attr import Event
from bpfload.perfdata.samples import Sample
from bpfload.record import hits
from bpfload.record.conventions import EMITTED_EVENT
from bpfload.record.planning import RecordingPlan
from bpfload.record.recording import Recording

if TYPE_CHECKING:
    from bpfload.api.script_session import ScriptSession


def connect_programs(recording: Recording, session: Session, planned: RecordingPlan) -> None:
    """Give the programs somewhere to write. Call it before they are attached."""
    sources, maps = recording.sources, session.maps
    attr = sources.output_attr(recording.options.call_graph)
    names = dict.fromkeys(layout.event for layout in planned.layouts)
    events = {name: sources.declare(name, attr) for name in names}

    def write_output(sample: Sample) -> None:
        # The kernel gives bpf-output the period 0, which would weigh nothing in a report.
        recording.write_sample(sample._replace(period=1))

    def write_hit(sample: Sample) -> None:
        sample = hits.at_caller(planned.layouts, sample)
        name, arguments = hits.unpack(planned.layouts, sample.raw)
        chain = recording.call_chain(sample, hits.python_of(planned.layouts, sample.raw))
        write_output(
            sample._replace(event=events[name], raw=arguments, callchain=chain, registers=())
        )

    def write_emitted(event: Event, sample: Sample) -> None:
        fields = cast("ScriptSession", session).run.decoded(sample.raw)
        assert isinstance(fields, Record)
        raw, chain = hits.as_json(dict(members_of(fields))), recording.call_chain(sample, 0)
        write_output(sample._replace(event=event, raw=raw, callchain=chain, registers=()))

    if events:
        sources.connect(maps[hits.HITS], attr, sources.rewritten, write_hit)
    for table, name in planned.outputs.items():
        if table == EMITTED:
            write = partial(write_emitted, sources.declare(EMITTED_EVENT, attr))
            sources.connect(maps[table], attr, sources.rewritten, write)
        else:
            sources.connect(maps[table], attr, sources.rewritten, write_output, name)
