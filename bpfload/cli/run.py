"""bpfload run"""

from __future__ import annotations

import argparse
import io
import math
import time
from contextlib import AbstractContextManager, nullcontext, redirect_stdout
from functools import partial
from typing import TYPE_CHECKING

from bpfload import api, text
from bpfload.api.run import Runner
from bpfload.cli import common
from bpfload.cli.exporting import (
    add_export_arguments,
    announce,
    is_exporting,
    load_for,
    max_overhead,
    open_exporter,
)
from bpfload.cli.objects import add_plan_arguments, pairs, plan_options
from bpfload.cli.output import Output, add_output_arguments, open_output, show_progress, warn
from bpfload.cli.results import STDOUT_MAP, RunResults
from bpfload.errors import CommandLineError, within
from bpfload.kernel.ending import Ending
from bpfload.kernel.tracee import Tracee
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.plan import Plan
from bpfload.table import table
from bpfload.units import seconds

if TYPE_CHECKING:
    from bpfload.cli.script_results import PrintedLines
    from bpfload.metrics.exporter import Exporter

EXAMPLES = """\
bpfload run count.bpf.c -- ./app
bpfload run main.bpf.o helpers.bpf.o -- ./app
bpfload run slow_requests.py --set LIMIT=8192 -p 4242
bpfload run opensnoop.bpf.o --set targ_failed=true -p 4242
bpfload run latency.bpf.o --attach on_entry=kprobe/vfs_read -a --interval 1
bpfload run 'filter.o/map:wanted.value[0,3...5]=1/' --json -- ./app"""

_TICK = 0.1  # seconds between looks at the clock
_SECONDS_BETWEEN_WARNINGS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    about = "a .o, a .c to compile, or a script (.py); several objects are linked"
    parser.add_argument("objects", nargs="+", metavar="OBJ", help=about)
    add_plan_arguments(parser)
    count, period = common.positive(int), common.positive(seconds)
    about = "the C type of a buffer's events, or 'bytes'"
    parser.add_argument("--events", action="append", default=[], metavar="MAP=TYPE", help=about)
    parser.add_argument("--pages", type=count, metavar="N", help="size of each CPU's perf buffer")
    parser.add_argument("--interval", type=period, metavar="S", help="print maps every S seconds")
    parser.add_argument("--pin", metavar="DIR", help="keep the maps in DIR, on bpffs")
    parser.add_argument("--partial", action="store_true", help="skip sites that the kernel refuses")
    parser.add_argument("--sites", action="store_true", help="list each site, with its fds")
    parser.add_argument("--bcc", action="store_true", help="OBJ is C in bcc's dialect")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the verifier's log")
    add_export_arguments(parser)
    add_output_arguments(parser)
    common.add_target_arguments(parser, no_guard=True)


def run(args: argparse.Namespace) -> int:
    with open_exporter(args) as exporter:
        return _run(args, exporter)


def _run(args: argparse.Namespace, exporter: Exporter | None) -> int:
    if exporter and args.interval:
        remedy = "rate(METRIC[1m]) in Prometheus"
        raise CommandLineError("--interval does not go with metrics", remedy=remedy)
    tracee = common.tracee_of(args)
    first_lines = io.StringIO()  # what a script prints as it is imported obeys -o and --json too
    with redirect_stdout(first_lines) if args.json or args.output else nullcontext():
        plan = load_for(tracee, args, partial(_plan, args, tracee), exporter)
    with (
        open_output(args) as out,
        _script_output(plan, out) as printed,
        Runner(
            plan,
            types=_types(plan, args),
            pages=args.pages,
            cgroup=tracee.cgroup,
            pin=args.pin,
            partial=args.partial,
        ) as runner,
        _exported(runner, exporter),
        Ending(tracee, args.duration, signals=True) as ending,
    ):
        if printed:
            printed.write(first_lines.getvalue())
        with within(plan.spec.path):
            ending.start(runner, exporter.has_failed if exporter else bool)
        out.begin()
        if exporter:
            announce(exporter)
        if printed:
            printed.begin()
        for site in runner.session.sites:
            if site.error:
                warn(f"not attached: {site.error}")
        if args.sites:
            _print_sites(runner, out)
        try:
            _Printer(runner, out, args).print_all()
        except SystemExit:  # in a plain function, whose results may be short too
            runner.session.finish()
            out.gaps(runner.gaps)
            raise
        out.gaps(runner.gaps)
        return ending.exit_status()


def _exported(runner: Runner, exporter: Exporter | None) -> AbstractContextManager[None]:
    if not exporter:
        return nullcontext()
    from bpfload.metrics.of_object import ObjectMetrics

    if not runner.session.plan.spec.script:
        return exporter.reading(partial(ObjectMetrics, runner))
    from bpfload.metrics.of_script import ScriptMetrics

    return exporter.reading(partial(ScriptMetrics, runner))


def _script_output(plan: Plan, out: Output) -> AbstractContextManager[PrintedLines | None]:
    if not plan.spec.script:
        return nullcontext()
    from bpfload.cli.script_results import printing_to

    return printing_to(out)


def _plan(args: argparse.Namespace, tracee: Tracee, pid: int | None) -> Plan:
    source, options = args.objects, plan_options(args)
    _check_several(args)
    if args.bcc:
        from bpfload import bcc

        source = bcc.read(source[0], attach=options["attach"])
    show_progress()
    plan = api.plan(
        source, system_wide=tracee.system_wide, cgroup=tracee.cgroup,
        btf=args.btf, vmlinux=args.vmlinux, pid=pid, name_stacks=True,
        command=tracee.command, max_overhead=max_overhead(args),
        sums=is_exporting(args) and not args.pin,  # pins have one layout, with metrics or without
        **options,
    )  # fmt: skip
    if SCOPE_MAP in plan.maps:
        common.require_target(args)
    return plan


def _check_several(args: argparse.Namespace) -> None:
    if args.bcc and args.objects[1:]:
        raise CommandLineError("--bcc takes one file", remedy="#include the others in it")
    for word in () if args.command else args.objects[1:]:
        if not word.partition("/map:")[0].endswith((".o", ".c", ".s")):
            import shutil

            if shutil.which(word):
                raise CommandLineError(f"{word} is a program", remedy=f"-- {word}, to trace it")


def _types(plan: Plan, args: argparse.Namespace) -> dict[str, str | type[bytes]]:
    types: dict[str, str | type[bytes]] = {STDOUT_MAP: bytes} if STDOUT_MAP in plan.maps else {}
    if not args.json:
        types |= plan.spec.shown_as
    for name, type_name in pairs(args.events, "--events MAP=TYPE"):
        types[name] = bytes if type_name.strip() == "bytes" else type_name
    return types


class _Printer:
    """Prints events as they come, each loss about where it was noticed, and the maps when due."""

    def __init__(self, runner: Runner, out: Output, args: argparse.Namespace) -> None:
        self._runner, self._out, self._interval = runner, out, args.interval or math.inf
        self._results, self._is_exported = _results_of(runner, out), is_exporting(args)
        self._lost = {reader.name: 0 for reader in runner.readers}
        self._between_losses = _TICK if args.json else _SECONDS_BETWEEN_WARNINGS

    def print_all(self) -> None:
        now = time.monotonic()
        losses_due, maps_due = now + self._between_losses, now + self._interval
        for name, batch in self._runner.batches(min(_TICK, self._interval)):
            if name:
                self._results.events(name, batch)
            if (now := time.monotonic()) >= losses_due:
                losses_due = now + self._between_losses
                self._print_losses()
                self._results.warn_early()
            if now >= maps_due:
                maps_due = max(maps_due + self._interval, now)
                stamp = time.strftime("--- %H:%M:%S")
                self._out.result("interval", {"time_ns": time.monotonic_ns()}, stamp)
                self._results.snapshot()
            self._out.flush()
        for program, written in self._runner.iterate():
            output = text.decode(written)
            row = {"kind": "iterator", "program": program, "text": output}
            self._out.results([row], [output.removesuffix("\n")] if output else [], keep="\n\t")
        for name, batch in self._runner.rest():
            self._results.events(name, batch)
        self._print_losses()
        if not self._is_exported:
            self._results.snapshot()

    def _print_losses(self) -> None:
        for reader in self._runner.readers:
            if newly := reader.lost - self._lost[reader.name]:
                self._lost[reader.name] += newly
                self._results.lost(reader.name, newly)


def _results_of(runner: Runner, out: Output) -> RunResults:
    if not runner.session.plan.spec.script:
        types = {reader.name: reader.type for reader in runner.readers}
        return RunResults(out, runner.session, runner.stacks, types)
    from bpfload.cli.script_results import ScriptResults

    return ScriptResults(out, runner.session)


def _print_sites(runner: Runner, out: Output) -> None:
    fields = ("program", "point", "program_fd", "link_fd")
    rows = [(s.program.name, str(s.point), s.program_fd, s.link_fd) for s in runner.session.sites]
    out.results(
        ({"kind": "link", **dict(zip(fields, row, strict=True))} for row in rows),
        table(["PROGRAM", "POINT", "PROGRAM FD", "LINK FD"], rows),
    )
    out.flush()
