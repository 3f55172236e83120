"""The flags that turn a command's results into metrics."""

from __future__ import annotations

import argparse
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import TYPE_CHECKING, TypeVar

from bpfload.cli.common import positive
from bpfload.cli.output import note
from bpfload.errors import CommandLineError
from bpfload.kernel.tracee import Tracee

if TYPE_CHECKING:
    from bpfload.metrics.exporter import Exporter

T = TypeVar("T")
_USUAL_SERIES = 500


def add_export_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("metrics").add_argument
    text = "serve the results to Prometheus; on loopback, unless HOST is given"
    add("--metrics", metavar="[HOST:]PORT", help=text)
    add("--otlp", metavar="URL", help="push the results to an OpenTelemetry receiver, over HTTP")
    text = f"keys of one metric ({_USUAL_SERIES}); further ones are added to the series `other`"
    add("--max-series", type=positive(int), metavar="N", help=text)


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

    return at_home(tracee, load, exporter and exporter.wait, args.duration)


def open_exporter(args: argparse.Namespace) -> AbstractContextManager[Exporter | None]:
    if not is_exporting(args):
        if args.max_series:
            raise CommandLineError("--max-series limits metrics", remedy="add --metrics PORT")
        return nullcontext()
    from bpfload.metrics.exporter import Exporter

    return Exporter(args.metrics, args.otlp, args.max_series or _USUAL_SERIES)
