"""bpfload probe: print or count variables at any place, with no C and no compiler."""

from __future__ import annotations

import argparse
import shlex
from typing import TYPE_CHECKING

from bpfload.cli import common
from bpfload.cli.definitions import add_definition_arguments
from bpfload.cli.output import add_output_arguments, open_output, show_progress
from bpfload.errors import CommandLineError, FunctionNotFound
from bpfload.kernel.tracee import Tracee

if TYPE_CHECKING:
    from bpfload.query.watch import Query

EXAMPLES = """\
bpfload probe -x ./app 'handle r->id r->path' -- ./app
bpfload probe -x ./app 'handle *r' --if 'r->id > 100' --stack -p 1234
bpfload probe -x libc malloc --hist bytes -- make
bpfload probe do_sys_openat2 --by '$comm,filename' -a --duration 10"""

# The flags that go to `bpfload.probe` as they are.
_OPTIONS = (
    "binary", "module", "where", "by", "sum", "stats", "hist", "step", "interval", "stacks",
    "max_hits", "doubtful", "partial", "btf", "vmlinux", "pid", "string_size", "stack_size",
    "buffer_size", "max_keys",
)  # fmt: skip


def configure(parser: argparse.ArgumentParser) -> None:
    add_definition_arguments(parser)
    parser.add_argument(
        "--if", dest="where", action="append", default=[], metavar="CONDITION",
        help="keep only the hits for which it holds; the kernel decides",
    )  # fmt: skip
    _add_aggregate_arguments(parser)
    text = "show each hit's callers"
    parser.add_argument("-g", "--stack", dest="stacks", action="store_true", help=text)
    text = "stop after N hits, and end the command if there is one"
    parser.add_argument(
        "--max-events", dest="max_hits", type=common.positive(int), metavar="N", help=text
    )
    text = "go on without the sites that the kernel refuses"
    parser.add_argument("--partial", action="store_true", help=text)
    limits = parser.add_argument_group("limits")
    for flag, default, text in (
        ("--string-size", 256, "bytes to show of a string (256)"),
        ("--stack-size", 16384, "bytes of user stack to unwind (16384); 0 follows frame pointers"),
        ("--buffer-size", None, "bytes for the hits that wait to be read (8 MiB; 64 with stacks)"),
        ("--max-keys", 32768, "distinct keys to count (32768)"),
    ):
        limits.add_argument(flag, type=int, default=default, metavar="N", help=text)
    add_output_arguments(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show a rejection's full log")
    common.add_target_arguments(parser)


def _add_aggregate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("aggregates, in place of hits").add_argument
    add(
        "--by", "--count-by", action="append", default=[], metavar="KEY,...",
        help="count hits by expressions, or by $pid, $tid, $comm, $uid, $cpu, $probe, $function, "
        "$site or $stack",
    )  # fmt: skip
    add("--sum", metavar="EXPRESSION", help="add up its values")
    add("--stats", metavar="EXPRESSION", help="give its sum, extremes, mean and percentiles")
    add("--hist", metavar="EXPRESSION", help="count hits by its power of two")
    add("--step", metavar="N", help="give --hist buckets of this width, such as 10 or 5ms")
    text = "show only the N keys with the greatest sums, or else counts"
    add("--top", type=common.positive(int), metavar="N", help=text)
    text = "show the aggregates of every S seconds; a terminal is redrawn"
    add("--interval", type=common.positive(float), metavar="S", help=text)


def run(args: argparse.Namespace) -> int:
    from bpfload.cli.hits import HitPrinter
    from bpfload.kernel.ending import Ending

    common.require_target(args)
    if args.top and not (args.by or (args.stacks and (args.sum or args.stats or args.hist))):
        raise CommandLineError("--top has no keys to choose from", remedy="add --by")
    tracee = common.tracee_of(args)
    show_progress()
    with (
        open_output(args) as output,
        _load(tracee, args) as query,
        Ending(tracee, args.duration, signals=True) as ending,
    ):
        printer = HitPrinter(output, query.request, query.places, args.top)
        ending.start(query, query.has_enough)
        output.begin()
        if args.interval:
            for interval in query.intervals():
                printer.interval(interval, query.lost)
        else:
            for hits in query.batches():
                printer.hits(hits, query.lost)
        printer.finish(query.counts, query.lost, query.untested)
        output.gaps(query.gaps)
        return ending.exit_status()


def _load(tracee: Tracee, args: argparse.Namespace) -> Query:
    from bpfload.query.options import probe

    options = {name: getattr(args, name) for name in _OPTIONS}
    try:
        return probe(
            *args.definitions, system_wide=tracee.system_wide, cgroup=tracee.cgroup, **options
        )
    except FunctionNotFound as error:
        first, *others = args.definitions
        if " " not in first and error.where[0] in others:
            together = shlex.quote(" ".join(args.definitions))
            error.remedy = f"{together}, in quotes, for a point's arguments; or {error.remedy}"
        elif not error.binary:
            program = shlex.quote(args.command[0]) if args.command else "BINARY"
            error.remedy = f"-x {program} for a function of a program; or {error.remedy}"
        raise
