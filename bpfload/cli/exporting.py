"""The flags for a command that is left running: metrics, and a budget for its overhead."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from bpfload.cli.common import positive
from bpfload.cli.output import note
from bpfload.errors import CommandLineError
from bpfload.kernel.tracee import Tracee
from bpfload.units import percent

if TYPE_CHECKING:
    from bpfload.metrics.exporter import Exporter

T = TypeVar("T")
_USUAL_SERIES, _USUAL_PERCENT = 500, 5


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("leaving it running").add_argument
    text = "serve the results to Prometheus; on loopback, unless HOST is given"
    add("--metrics", metavar="[HOST:]PORT", help=text)
    add("--otlp", metavar="URL", help="push the results to an OpenTelemetry receiver, over HTTP")
    text = f"keys of one metric ({_USUAL_SERIES}); further ones are added to the series `other`"
    add("--max-series", type=positive(int), metavar="N", help=text)
    text = f"take off probes that cost more of a CPU ({_USUAL_PERCENT} with metrics); or `off`"
    add("--max-overhead", type=percent, metavar="PERCENT", help=text)


def max_overhead(args: argparse.Namespace) -> float | None:
    return args.max_overhead or (_USUAL_PERCENT if is_exporting(args) else None)


def is_exporting(args: argparse.Namespace) -> bool:
    return args.metrics is not None or args.otlp is not None


def announce(exporter: Exporter) -> None:
    exporter.begin()
    note(f"attached; the metrics are at {exporter.url}" if exporter.url else "attached")


def load_for(
    tracee: Tracee,
    args: argparse.Namespace,
    load: Callable[[int | None], T],
    exporter: Exporter | None,
) -> T:
    """Call `load` with the process whose files count. An exporter waits for them to turn up."""
    if tracee.scope == "process" or args.no_guard:
        return load(tracee.pid)
    from bpfload.cli.homes import at_home

    return at_home(tracee, load, exporter.wait if exporter else None, args.duration)


def open_exporter(args: argparse.Namespace) -> AbstractContextManager[Exporter | None]:
    if not is_exporting(args):
        if args.max_series:
            raise CommandLineError("--max-series limits metrics", remedy="add --metrics PORT")
        return nullcontext()
    from bpfload.metrics.exporter import Exporter

    return Exporter(args.metrics, args.otlp, args.max_series or _USUAL_SERIES)
