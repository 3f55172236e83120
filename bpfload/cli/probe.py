"""bpfload probe: print or count variables at any place, with no C and no compiler."""

from __future__ import annotations

import argparse
import time
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from bpfload.cli import common
from bpfload.cli.definitions import (
    add_definition_arguments,
    add_request_arguments,
    advising,
    request_options,
)
from bpfload.cli.exporting import (
    add_export_arguments,
    announce,
    is_exporting,
    load_for,
    max_overhead,
    open_exporter,
)
from bpfload.cli.output import add_output_arguments, note, open_output, show_progress
from bpfload.errors import CommandLineError
from bpfload.kernel.tracee import Tracee

if TYPE_CHECKING:
    from bpfload.cli.hits import HitPrinter
    from bpfload.query.watch import PrintedQuery

EXAMPLES = """\
bpfload probe 'handle r->id r->path' -- ./app
bpfload probe -x ./app 'handle *r' --if 'r->id > 100' --stack -p 1234
bpfload probe -x libc malloc --hist bytes -- make
bpfload probe do_sys_openat2 --by '$comm,filename' -a --duration 10
bpfload probe -x ./app 'handle%return' --hist '$duration' -a --metrics 9435"""

_PRINTED_GAPS = ("lost", "untested")  # among the hits, by their printer
_SECONDS_BETWEEN_LOSSES = 0.05
_NOT_FOR_METRICS = {
    "interval": ("--interval", "rate(METRIC[1m]) in Prometheus"),
    "top": ("--top", "topk(N, METRIC) in Prometheus, or --max-series N"),
    "max_hits": ("--max-events", "--duration S"),
}


def configure(parser: argparse.ArgumentParser) -> None:
    add_definition_arguments(parser)
    add_request_arguments(parser)
    text = "stop after N hits, and end the command if there is one"
    parser.add_argument(
        "--max-events", dest="max_hits", type=common.positive(int), metavar="N", help=text
    )
    text = "go on without the sites that the kernel refuses"
    parser.add_argument("--partial", action="store_true", help=text)
    add_export_arguments(parser)
    add_output_arguments(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show a rejection's full log")
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bpfload.cli.hits import HitPrinter
    from bpfload.kernel.ending import Ending

    common.require_target(args)
    if is_exporting(args):
        return _export(args)
    if args.top and not (args.by or (args.stacks and (args.sum or args.stats or args.hist))):
        raise CommandLineError("--top has no keys to choose from", remedy="add --by")
    tracee = common.tracee_of(args)
    show_progress()
    with (
        open_exporter(args),  # which refuses its other flags
        open_output(args) as output,
        load_for(tracee, args, partial(_load, tracee, args), None) as query,
        Ending(tracee, args.duration, signals=True) as ending,
    ):
        printer = HitPrinter(output, query.request, query.places, args.top)
        ending.start(query, query.has_enough)
        output.begin()
        if not tracee.command:
            note("attached")
        if args.interval:
            for interval in query.intervals():
                printer.interval(interval, query.lost)
        else:
            _print_hits(query, printer)
        printer.finish(query.counts if query.request.counts else list, query.lost, query.untested)
        output.gaps(gap for gap in query.gaps if gap.kind not in _PRINTED_GAPS)
        return ending.exit_status()


def _print_hits(query: PrintedQuery, printer: HitPrinter) -> None:
    lost, due = 0, 0.0
    for hits in query.as_taken():
        if (now := time.monotonic()) >= due:  # asking takes as long as printing 400 hits
            lost, due = query.lost, now + _SECONDS_BETWEEN_LOSSES
        printer.hits(hits, lost)


def _export(args: argparse.Namespace) -> int:
    from bpfload.kernel.ending import Ending
    from bpfload.metrics.of_query import QueryMetrics

    for name, (flag, remedy) in _NOT_FOR_METRICS.items():
        if vars(args)[name]:
            raise CommandLineError(f"{flag} does not go with metrics", remedy=remedy)
    tracee = common.tracee_of(args)
    with open_exporter(args) as exporter, open_output(args) as output:
        assert exporter
        with (
            load_for(tracee, args, partial(_load, tracee, args), exporter) as query,
            exporter.reading(partial(QueryMetrics, query)),
            Ending(tracee, args.duration, signals=True) as ending,
        ):
            ending.start(query, exporter.has_failed)
            output.begin()
            announce(exporter)
            query.wait()
            output.gaps(query.gaps)
            return ending.exit_status()


def _load(tracee: Tracee, args: argparse.Namespace, pid: int | None) -> PrintedQuery:
    from bpfload.kernel.host.target import live_target
    from bpfload.query.options import request_of
    from bpfload.query.watch import PrintedQuery

    options = request_options(args)
    with advising(args.definitions), ExitStack() as undo:
        request = request_of(*args.definitions, **options, max_hits=args.max_hits)
        if is_exporting(args) and request.stacks:
            raise CommandLineError("a stack cannot be a label", remedy="--by '$function'")
        request = request._replace(is_exported=is_exporting(args), max_overhead=max_overhead(args))
        request = request._replace(reads_ahead=not request.stacks)  # those have a large buffer
        target = live_target(btf=args.btf, vmlinux=args.vmlinux, pid=pid)
        target.is_for_command = bool(tracee.command) and tracee.scope == "process"
        query = PrintedQuery(request, target, tracee.scope, tracee.cgroup, args.partial)
        undo.enter_context(query)
        query.load_for(tracee.command)  # now, while Ctrl-C can still break it off
        undo.pop_all()
        return query
