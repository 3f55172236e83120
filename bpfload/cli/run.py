"""bpfload run"""

from __future__ import annotations

import argparse
import time
from contextlib import ExitStack
from typing import TYPE_CHECKING

from bpfload import api, text
from bpfload.cli import common
from bpfload.cli.ending import Ending
from bpfload.cli.objects import add_plan_arguments, pairs, plan_options
from bpfload.cli.output import Output, add_output_arguments, open_output, show_progress, warn
from bpfload.cli.results import STDOUT_MAP, RunResults
from bpfload.errors import UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.objects.hooks import BtfHook
from bpfload.planner.guard import SCOPE_MAP
from bpfload.planner.plan import Plan

if TYPE_CHECKING:
    from bpfload.cli.stacks import Stacks
    from bpfload.kernel.events.reader import Reader
    from bpfload.kernel.session import Session

EXAMPLES = """\
bpfload run count.bpf.c -- ./app
bpfload run opensnoop.bpf.o --set targ_failed=true -p 4242
bpfload run latency.bpf.o --attach on_entry=kprobe/vfs_read -a --interval 1
bpfload run 'filter.o/map:wanted.value[0,3...5]=1/' --json -- ./app"""

_TICK = 0.1  # seconds between looks at the clock
_SECONDS_BETWEEN_WARNINGS = 2


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("object", metavar="OBJ", help="a .o, or a .c to compile")
    add_plan_arguments(parser)
    seconds, count = common.positive(float), common.positive(int)
    about = "the C type of a buffer's events, or 'bytes'"
    parser.add_argument("--events", action="append", default=[], metavar="MAP=TYPE", help=about)
    parser.add_argument("--pages", type=count, metavar="N", help="size of each CPU's perf buffer")
    parser.add_argument("--interval", type=seconds, metavar="S", help="print maps every S seconds")
    parser.add_argument("--pin", metavar="DIR", help="keep the maps in DIR, on bpffs")
    parser.add_argument("--partial", action="store_true", help="skip sites that the kernel refuses")
    parser.add_argument("--sites", action="store_true", help="list each site, with its fds")
    parser.add_argument("--bcc", action="store_true", help="OBJ is C in bcc's dialect")
    parser.add_argument("-v", "--verbose", action="store_true", help="print the verifier's log")
    add_output_arguments(parser)
    common.add_target_arguments(parser, no_guard=True)


def run(args: argparse.Namespace) -> int:
    planned = _plan(args)
    with ExitStack() as stack:
        out = stack.enter_context(open_output(args))
        session = stack.enter_context(_load(planned, args))
        stacks = _stacks(session, stack)
        results = RunResults(out, session, stacks)
        ending = stack.enter_context(Ending(args))
        with within(planned.spec.path):
            readers = _readers(session, args)
            if stacks and not (args.command or args.pid):
                stacks.watch(None)
            process = common.start(session, args, stacks.watch if stacks else None)
        ending.watch(session, process, args.duration)
        out.begin()
        for site in session.sites:
            if site.error:
                warn(f"not attached: {site.error}")
        if args.sites:
            _print_sites(session, out)
        pump = _Pump(readers, results, out)
        if not _only_iterators(planned) or common.has_target(args):
            pump.until_done(session, args, stacks)
        ending.stop()
        if stacks:
            stacks.keep_up()
        _print_iterators(session, out)
        pump.drain()
        results.snapshot()
        out.gaps([*session.gaps, *ending.gaps])
        return ending.exit_status()


def _plan(args: argparse.Namespace) -> Plan:
    scope, source = common.scope_of(args), args.object
    options = plan_options(args)
    if args.bcc:
        from bpfload import bcc

        source = bcc.read(source, attach=options["attach"])
    show_progress()
    planned = api.plan(
        source, system_wide=scope == "all", cgroup=args.cgroup if scope == "cgroup" else None,
        btf=args.btf, vmlinux=args.vmlinux, pid=args.pid, **options,
    )  # fmt: skip
    if SCOPE_MAP in planned.maps:
        common.require_target(args)
    if not planned.spec.programs:
        warn(f"{planned.spec.path} has no program")
    elif not planned.attachments:
        remedy = "; ".join(planned.unattached.values()) or "--only PROG, for a ? program"
        raise UsageError(f"{planned.spec.path}: nothing to attach", "no program has a hook", remedy)
    for name, remedy in planned.unattached.items():
        warn(f"{name} is loaded, but not attached: {remedy}")
    return planned


def _load(planned: Plan, args: argparse.Namespace) -> Session:
    cgroup = args.cgroup if planned.scope == "cgroup" else None
    if _traces(planned):
        from bpfload.cli.stacks import with_owners

        planned = planned.extended(with_owners)
    if any(attachment.site for attachment in planned.attachments):
        from bpfload.planner import paging

        planned = planned.extended(paging.extend)
    return api.load(planned, cgroup=cgroup, pin=args.pin, partial=args.partial)


def _readers(session: Session, args: argparse.Namespace) -> list[Reader]:
    types: dict[str, str | type[bytes]] = {STDOUT_MAP: bytes}
    if not args.json:
        types |= session.plan.spec.shown_as
    for name, type_name in pairs(args.events, "--events MAP=TYPE"):
        if name not in session.buffers:
            raise UsageError(f"there is no buffer {name!r}", remedy=suggest(name, session.buffers))
        types[name] = bytes if type_name.strip() == "bytes" else type_name
    readers = [session.events(name, types.get(name), pages=args.pages) for name in session.buffers]
    for reader in readers:
        reader.read_ahead()
    return readers


def _traces(planned: Plan) -> str | None:
    """The STACK_TRACE map that stack ids refer to, if there is just one."""
    names = [spec.name for spec in planned.maps.values() if spec.type == MapType.STACK_TRACE]
    return names[0] if len(names) == 1 else None


def _stacks(session: Session, stack: ExitStack) -> Stacks | None:
    if (traces := _traces(session.plan)) is None:
        return None
    from bpfload.cli.stacks import Stacks

    stacks = Stacks(session.maps[traces], session.maps)
    stack.callback(stacks.close)
    return stacks


class _Pump:
    """Moves events from the readers to the output, with each loss about where it was noticed."""

    def __init__(self, readers: list[Reader], results: RunResults, out: Output) -> None:
        self._readers, self._results, self._out = readers, results, out
        self._lost = {reader.name: 0 for reader in readers}
        self._losses_due = time.monotonic() + _SECONDS_BETWEEN_WARNINGS

    def until_done(self, session: Session, args: argparse.Namespace, stacks: Stacks | None) -> None:
        due = time.monotonic() + args.interval if args.interval else None
        tick = min(_TICK, args.interval or _TICK)
        for reader, batch in session.stream(self._readers, tick=tick):
            if stacks:
                stacks.keep_up()
            if reader:
                self._results.events(reader.name, batch)
            if self._out.json or time.monotonic() >= self._losses_due:
                self._report_losses()
            if due and time.monotonic() >= due:
                due = max(due + args.interval, time.monotonic())
                self._interval()
            self._out.flush()

    def drain(self) -> None:
        for reader in self._readers:
            while batch := reader.read():
                self._results.events(reader.name, batch)
        self._report_losses()

    def _report_losses(self) -> None:
        self._losses_due = time.monotonic() + _SECONDS_BETWEEN_WARNINGS
        for reader in self._readers:
            if newly := reader.lost - self._lost[reader.name]:
                self._lost[reader.name] += newly
                self._results.lost(reader.name, newly)

    def _interval(self) -> None:
        if self._out.json:
            self._out.row("interval", time_ns=time.monotonic_ns())
        else:
            self._out.line(time.strftime("--- %H:%M:%S"))
        self._results.snapshot()


def _only_iterators(planned: Plan) -> bool:
    points = [attachment.point for attachment in planned.attachments]
    return all(isinstance(point, BtfHook) and point.kind == "iter" for point in points)


def _print_sites(session: Session, out: Output) -> None:
    rows = [
        {
            "program": site.program.name,
            "point": str(site.point),
            "program_fd": site.program_fd,
            "link_fd": site.link_fd,
        }
        for site in session.sites
    ]
    if out.json:
        for row in rows:
            out.row("link", **row)
    else:
        out.table(["PROGRAM", "POINT", "PROGRAM FD", "LINK FD"], (list(r.values()) for r in rows))
    out.flush()


def _print_iterators(session: Session, out: Output) -> None:
    for site in session.sites:
        if isinstance(site.point, BtfHook) and site.point.kind == "iter":
            output = text.decode(session.iterate(site.program.name))
            if out.json:
                out.row("iterator", program=site.program.name, text=output)
            else:
                out.stream.write(text.printable(output, keep="\n\t"))
