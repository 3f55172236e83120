"""bpfload probe: print or count variables at any place, with no C and no compiler."""

from __future__ import annotations

import argparse
import mmap
import shlex
from typing import TYPE_CHECKING

from bpfload.cli import common
from bpfload.cli.definitions import add_definition_arguments, probes_of
from bpfload.cli.output import (
    CommandLineError,
    add_output_arguments,
    open_output,
    show_progress,
    warn,
)
from bpfload.errors import KernelError, ResolveError

if TYPE_CHECKING:
    from bpfload.kernel.runtime.process import Process
    from bpfload.planner.plan import Scope
    from bpfload.query.request import Request
    from bpfload.query.watch import Query

EXAMPLES = """\
bpfload probe -x ./app 'handle r->id r->path' -- ./app
bpfload probe -x ./app 'handle *r' --if 'r->id > 100' --stack -p 1234
bpfload probe -x libc malloc --hist bytes -- make
bpfload probe do_sys_openat2 --count-by '$comm,filename' -a --duration 10"""

_MAX_STRING, _MAX_STACK, _MAX_BUFFER = 4096, 65536, 1 << 30


def configure(parser: argparse.ArgumentParser) -> None:
    add_definition_arguments(parser)
    parser.add_argument(
        "--if", dest="conditions", action="append", default=[], metavar="CONDITION",
        help="keep only the hits for which it holds; the kernel decides",
    )  # fmt: skip
    parser.add_argument(
        "--count-by", action="append", default=[], metavar="KEY,...",
        help="count hits by expressions, or by $pid, $tid, $comm, $uid, $cpu, $probe, $function, "
        "$site or $stack",
    )  # fmt: skip
    parser.add_argument("--hist", metavar="EXPRESSION", help="count hits by its power of two")
    parser.add_argument("-g", "--stack", action="store_true", help="show each hit's callers")
    text = "stop after N hits, and end the command if there is one"
    parser.add_argument("--max-events", type=common.positive(int), metavar="N", help=text)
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


def run(args: argparse.Namespace) -> int:
    from bpfload.cli.ending import Ending
    from bpfload.cli.hits import HitPrinter

    common.require_target(args)
    scope, request = common.scope_of(args), _request(args)
    show_progress()
    with open_output(args) as output, _load(request, scope, args) as watch, Ending(args) as ending:
        for warning in watch.warnings:
            warn(warning)
        printer = HitPrinter(output, request, watch.places)
        process = _start(watch, scope, args)
        ending.watch(watch.session, process, args.duration, watch.has_seen_enough)
        output.begin()
        for site in watch.session.sites:
            if site.error:
                place = watch.with_site_names(str(site.point))
                warn(f"skipped {place}: {site.error.cause or site.error.what}")
        for hits in watch.batches():
            printer.hits(hits, watch.lost())
        ending.stop()
        for hits in watch.rest():
            printer.hits(hits, watch.lost())
        printer.finish(watch.groups(), watch.lost(), watch.undecided())
        output.gaps([*watch.session.gaps, *ending.gaps])
        return ending.exit_status()


def _load(request: Request, scope: Scope, args: argparse.Namespace) -> Query:
    from bpfload.kernel.host.target import live_target
    from bpfload.query.watch import Query

    target = live_target(btf=args.btf, vmlinux=args.vmlinux, pid=args.pid)
    try:
        return Query(request, target, scope, args.cgroup, args.partial)
    except ResolveError as error:
        if not error.what.startswith("no function"):
            raise
        first, *others = args.definitions
        if " " not in first and error.where[0] in others:
            together = shlex.quote(" ".join(args.definitions))
            error.remedy = f"{together}, in quotes, for a point's arguments; or {error.remedy}"
        elif not any(probe.binary for probe in request.probes):
            program = shlex.quote(args.command[0]) if args.command else "BINARY"
            error.remedy = f"-x {program} for a function of a program; or {error.remedy}"
        raise


def _start(watch: Query, scope: Scope, args: argparse.Namespace) -> Process | None:
    if scope != "process":
        watch.watch_mappings(None)
    prepare = watch.watch_mappings if scope == "process" else None
    try:
        return common.start(watch.session, args, prepare)
    except KernelError as error:
        error.where.clear()  # the generated program's names mean nothing to the user
        if (named := watch.with_site_names(error.what)) != error.what:
            error.what = named
            if len(watch.places) > 1 and not args.partial:
                error.remedy = "; or ".join(filter(None, (error.remedy, "--partial")))
        raise


def _request(args: argparse.Namespace) -> Request:
    from bpfload.query.expression import Name, Operation, parse_expression
    from bpfload.query.request import Request

    condition = None
    for node in map(parse_expression, args.conditions):
        condition = node if condition is None else Operation("&&", condition, node)
    labels = [label.strip() for words in args.count_by for label in words.split(",")]
    keys = {label: parse_expression(label) for label in labels}
    stacks = args.stack or Name("$stack") in keys.values()
    if args.max_events and (keys or args.hist is not None):
        cause = "it limits the hits that are printed, and --count-by and --hist print none"
        raise CommandLineError("--max-events cannot end a count", cause, "--duration S")
    size = (64 if stacks else 8) << 20 if args.buffer_size is None else args.buffer_size
    size = _within("--buffer-size", size, 1, _MAX_BUFFER)
    return Request(
        probes_of(args),
        condition,
        keys=keys,
        histogram=None if args.hist is None else parse_expression(args.hist),
        stacks=stacks,
        stack_size=_within("--stack-size", args.stack_size, 0, _MAX_STACK),
        string_size=_within("--string-size", args.string_size, 1, _MAX_STRING),
        max_keys=_within("--max-keys", args.max_keys, 1, 1 << 24),
        buffer_size=max(mmap.PAGESIZE, 1 << (size - 1).bit_length()),
        max_hits=args.max_events,
    )


def _within(flag: str, value: int, least: int, most: int) -> int:
    if not least <= value <= most:
        raise CommandLineError(f"{flag} {value} is out of range", remedy=f"{least} to {most}")
    return value
