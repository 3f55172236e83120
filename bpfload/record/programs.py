"""Joins a session's BPF programs to a recording: their hits, their own events, and waits."""

from __future__ import annotations

from collections.abc import Iterable
from functools import partial

from bpfload.kernel.session import Session
from bpfload.perfdata import attr as a
from bpfload.perfdata.samples import Sample
from bpfload.record import conventions, hits, offcpu, offcpu_program
from bpfload.record.planning import RecordingPlan
from bpfload.record.recording import Recording


class Programs:
    """This connects the programs to the rings, so make it before the session attaches."""

    def __init__(self, recording: Recording, session: Session, planned: RecordingPlan) -> None:
        self._recording, self.session, self._layouts = recording, session, planned.layouts
        sources, options = recording.sources, recording.options
        attr = sources.output_attr(options.call_graph)
        names = dict.fromkeys(layout.event for layout in planned.layouts)
        self._hit_events = {name: sources.declare(name, attr) for name in names}
        if names:
            sources.connect(session.maps[hits.HITS], attr, sources.rewritten, self._hit)
        for table, name in planned.outputs.items():
            sources.connect(session.maps[table], attr, sources.rewritten, self._output, name)
        self._waits = None
        if options.off_cpu:
            self._waits = offcpu.Waits(sources.declare(a.OFF_CPU, offcpu.ATTR), session.maps)
            ends = session.maps[offcpu_program.WAIT_EVENTS]
            sources.connect(ends, sources.output_attr(None), sources.notes, self._wait_ended)
        if offcpu_program.STACK_EVENTS in session.maps:
            attr = sources.output_attr("dwarf")
            attr = attr._replace(sample_type=attr.sample_type & ~a.CALLCHAIN)
            beginnings = session.maps[offcpu_program.STACK_EVENTS]
            sources.connect(beginnings, attr, sources.rewritten, self._wait_began)

    def adopt(self, pids: Iterable[int]) -> None:
        if self._waits:
            size = self._recording.options.stack_size
            self._waits.adopt(pids, partial(self._recording.resolver.sleeper_chain, size=size))

    def write_sums(self) -> None:
        self._write_waits(self._waits.sums() if self._waits else ())

    def write_unfinished(self, now: int) -> None:
        self._write_waits(
            self._waits.unfinished(now, self._recording.caveats) if self._waits else ()
        )

    def _hit(self, sample: Sample) -> None:
        sample = hits.at_caller(self._layouts, sample)
        name, arguments = hits.unpack(self._layouts, sample.raw)
        event, chain = self._hit_events[name], self._recording.call_chain(sample)
        self._output(sample._replace(event=event, raw=arguments, callchain=chain, registers=()))

    def _output(self, sample: Sample) -> None:
        # The kernel gives bpf-output the period 0, which would weigh nothing in a report.
        self._recording.write_sample(sample._replace(period=1))

    def _wait_began(self, sample: Sample) -> None:
        assert self._waits
        self._waits.began(sample.raw, self._recording.call_chain(sample))

    def _wait_ended(self, sample: Sample) -> None:
        assert self._waits
        if wait := self._waits.ended(sample, self._recording.options.threshold_ns):
            self._write_waits([wait])

    def _write_waits(self, waits: Iterable[Sample]) -> None:
        for wait in waits:
            if wait.address and wait.address not in conventions.WAKERS:
                self._recording.introduce(*divmod(wait.address, 1 << 32))
            self._recording.write_sample(wait)
