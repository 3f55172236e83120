"""bpfload calls: each call of a function as a tree, with values and times."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING

from bpfload.cli import common
from bpfload.cli.definitions import add_place_arguments, advising
from bpfload.cli.exporting import load_for
from bpfload.cli.files import create_file
from bpfload.cli.objects import add_kernel_arguments
from bpfload.cli.output import add_output_arguments, note, open_output, show_progress
from bpfload.kernel.tracee import Tracee

if TYPE_CHECKING:
    from bpfload.query.calls.summary import FunctionTimes
    from bpfload.query.calls.tracer import CallTracer
    from bpfload.timeline import Writable

EXAMPLES = """\
bpfload calls handle -- ./app
bpfload calls 'handle r->path' --slower 5ms --into 'on_*' -p 1234
bpfload calls --failed __sys_setsockopt -- ./app"""

_OPTIONS = (
    "binary", "module", "into", "skip", "depth", "syscalls", "slower", "where", "failed",
    "doubtful", "btf", "vmlinux", "max_functions", "string_size", "list_size", "buffer_size",
)  # fmt: skip


def configure(parser: argparse.ArgumentParser) -> None:
    text = "the root of each tree; values such as r->id may follow it, in place of its parameters"
    parser.add_argument("function", metavar="FUNCTION", help=text)
    add_place_arguments(parser)
    add_kernel_arguments(parser)
    add = parser.add_argument_group("callees").add_argument
    add("--depth", type=int, metavar="N", help="how many levels to find (3)")
    text = "add these functions, such as those behind a pointer"
    add("--into", action="append", default=[], metavar="GLOB", help=text)
    text = "leave out these functions, and all that only they call"
    add("--skip", action="append", default=[], metavar="GLOB", help=text)
    add("--syscalls", action="store_true", help="show system calls too")
    add = parser.add_argument_group("keep only the trees whose root").add_argument
    add("--slower", metavar="TIME", help="takes at least this long, such as 5ms")
    text = "meets this condition, which may use $retval and $duration"
    add("--if", dest="where", action="append", default=[], metavar="CONDITION", help=text)
    add("--failed", action="store_true", help="fails; and mark the deepest failure")
    add = parser.add_argument_group("limits").add_argument
    for flag, default, text in (
        ("--max-functions", None, "functions and inlined calls to probe (500; 200 in the kernel)"),
        ("--string-size", 128, "bytes to show of a string (128)"),
        ("--list-size", 8, "elements to show of a container (8)"),
        ("--buffer-size", 32 << 20, "bytes for the events that wait to be read (32 MiB)"),
    ):
        add(flag, type=int, default=default, metavar="N", help=text)
    text = "stop after N trees, and end the command if there is one"
    add("--max-events", type=common.positive(int), metavar="N", help=text)
    parser.add_argument(
        "--timeline", metavar="FILE", help="also write a timeline that Perfetto opens"
    )
    add_output_arguments(parser)
    parser.add_argument("-v", "--verbose", action="store_true", help="show a rejection's full log")
    common.add_target_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bpfload.cli.trees import TreePrinter
    from bpfload.kernel.ending import Ending

    common.require_target(args)
    tracee = common.tracee_of(args)
    show_progress()
    with ExitStack() as owned:
        output = owned.enter_context(open_output(args))
        timeline = args.timeline and owned.enter_context(create_file(args.timeline, args))
        load = partial(_load, tracee, args, timeline)
        tracer = owned.enter_context(load_for(tracee, args, load, None))
        ending = owned.enter_context(Ending(tracee, args.duration, signals=True))
        tracer.trees_wanted = args.max_events
        ending.start(tracer, lambda: tracer.trees_wanted == 0)
        output.begin()
        if not tracee.command:
            note("attached")
        printer = TreePrinter(output, tracer.start_ns)
        printer.cost(tracer.cost_ns)
        for trees in tracer.batches():
            printer.trees(trees)
        printer.summary(functions := tracer.summary())
        if functions and not (args.into or args.json):
            _explain_own_time(functions, tracer)
        output.gaps(tracer.gaps)
        return ending.exit_status()


def _explain_own_time(functions: Sequence[FunctionTimes], tracer: CallTracer) -> None:
    """A dispatcher seems to take the time of whichever handler it calls."""
    from bpfload.query.calls.tracer import calls_through_pointer

    dearest = max(functions, key=lambda each: each.own_ns - each.probes_ns)
    is_most = 2 * (dearest.own_ns - dearest.probes_ns) > functions[0].total_ns
    if is_most and calls_through_pointer(tracer, dearest.function):
        what = f"the OWN time of {dearest.function} includes what it calls through pointers"
        note(f"{what}; --into GLOB shows those functions")


def _load(
    tracee: Tracee, args: argparse.Namespace, timeline: Writable | None, pid: int | None
) -> CallTracer:
    from bpfload.query.calls.tracer import calls

    options = {name: vars(args)[name] for name in _OPTIONS}
    options |= {"system_wide": tracee.system_wide, "cgroup": tracee.cgroup}
    with advising([args.function]), ExitStack() as undo:
        tracer = undo.enter_context(calls(args.function, timeline=timeline, pid=pid, **options))
        tracer.load_for(tracee.command)  # now, while Ctrl-C can still break it off
        undo.pop_all()
        return tracer
