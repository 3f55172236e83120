"""Every form in which `bpfload report` shows a recording."""

from __future__ import annotations

import os
import sys
import warnings
from collections.abc import Collection, Iterator
from functools import cached_property
from typing import IO, Any

from bpfload.errors import BpfWarning, UsageError, suggest
from bpfload.kernel.linux.fd import make_room
from bpfload.perfdata.reader import PerfData
from bpfload.record import views
from bpfload.record.options import read_kallsyms
from bpfload.record.profile import Observation, Profile, ProfileStack, Total


class Report:
    """A report shows a recording as tables, stacks, a flame graph, a pprof profile or rows.

    source       the recording's path, or a binary file
    events       only the samples of these events; "cycles" also chooses "cycles:u"
    kallsyms     a file with the recorded kernel's symbols
    inlines      with False, leave out inlined functions
    interpreter  with False, leave out CPython's own frames from stacks that have Python ones
    """

    def __init__(
        self,
        source: str | os.PathLike[str] | IO[bytes] = "perf.data",
        *,
        events: str | Collection[str] = (),
        kallsyms: str | os.PathLike[str] | None = None,
        inlines: bool = True,
        interpreter: bool = True,
    ) -> None:
        self._events = [events] if isinstance(events, str) else list(events)
        symbols = read_kallsyms(kallsyms)
        make_room(sys.maxsize)  # each large binary is mapped, and holds a descriptor
        self.profile = Profile(
            PerfData(source), kallsyms=symbols, inlines=inlines, interpreter=interpreter
        )

    def tables(self, top: int | None = None) -> list[str]:
        """Give the lines of a table for each event, with its `top` functions or with all."""
        from bpfload.record.table import tables

        return list(tables(self.profile, self._totals, top))

    def folded(self) -> list[str]:
        """Give a line for each distinct stack, with its weight."""
        return views.folded(views.views(self.profile, self._totals))

    def flamegraph(self) -> str:
        """Give a self-contained HTML page."""
        from bpfload.record.flamegraph import page

        graphs = views.views(self.profile, self._totals)
        name = os.path.basename(self.profile.data.name)
        return page("; ".join([name, *self.profile.shortcomings]), graphs)

    def pprof(self) -> bytes:
        """Give a gzipped profile in pprof's format."""
        from bpfload.record.pprof import encode

        return encode(self.profile, self._totals)

    def samples(self) -> Iterator[dict[str, Any]]:
        """Give the fields of each `sample` row, in time order."""
        for seen in self.profile:
            if _is_chosen(seen.sample.event.name, self._events):
                yield self._row(seen)
        self._check_events()

    def dump(self) -> Iterator[str]:
        """Give the lines that describe every record, in the file's order."""
        from bpfload.record.dump import dump

        return dump(self.profile.data)

    def close(self) -> None:
        """Close the recording, and warn of what it lacks."""
        self.profile.data.close()
        for message in self.profile.shortcomings:
            warnings.warn(message, BpfWarning, stacklevel=2)

    def __enter__(self) -> Report:
        return self

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        if failure:
            self.profile.data.close()
        else:
            self.close()

    @cached_property
    def _totals(self) -> dict[ProfileStack, Total]:
        totals = self.profile.totals()
        self._check_events()
        chosen = {s: total for s, total in totals.items() if _is_chosen(s.event, self._events)}
        if not chosen:
            warnings.warn(f"{self.profile.data.name} has no samples", BpfWarning, stacklevel=4)
        return chosen

    def _check_events(self) -> None:
        # In pipe mode, the events are known only once the recording has been read.
        names = [event.name for event in self.profile.data.events]
        for wanted in self._events:
            if not any(_is_chosen(name, [wanted]) for name in names):
                remedy = suggest(wanted, names)
                raise UsageError(f"the recording has no event {wanted!r}", remedy=remedy)

    def _row(self, seen: Observation) -> dict[str, Any]:
        sample = seen.sample
        row: dict[str, Any] = {
            "event": sample.event.name,
            "pid": sample.pid,
            "tid": sample.tid,
            "comm": seen.comm,
            "cpu": sample.cpu if sample.cpu >= 0 else None,
            "time_ns": sample.time_ns,
            "period": sample.period,
            "stack": [{**f.row(), "address": f.address, "inlined": f.inlined} for f in seen.stack],
        }
        if sample.event.is_off_cpu:
            row.update(reason=seen.reason, waker=seen.waker._asdict() if seen.waker else None)
        elif (arguments := self.profile.arguments(sample)) is not None:
            row["args"] = arguments
            if cut := self.profile.truncated(sample):
                row["truncated"] = cut
        elif sample.raw:
            row["raw"] = sample.raw.hex()
        return row


def _is_chosen(event: str, chosen: list[str]) -> bool:
    return not chosen or event in chosen or event.rpartition(":")[0] in chosen
