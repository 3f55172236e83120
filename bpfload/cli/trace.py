"""bpfload trace"""

from __future__ import annotations

import argparse
import io
import mmap
import os
import sys
from contextlib import ExitStack
from typing import TYPE_CHECKING, BinaryIO

from bpfload.cli import common
from bpfload.cli.files import create_file
from bpfload.cli.output import Output, add_output_arguments, note, warn
from bpfload.errors import CommandLineError
from bpfload.kernel.output_file import OutputFile
from bpfload.kernel.tracee import Tracee
from bpfload.units import seconds

if TYPE_CHECKING:
    from bpfload.trace.summary import Summary
    from bpfload.trace.tracer import Tracer

EXAMPLES = """\
bpfload trace -- make
bpfload trace -e %file --failure -- ./app
bpfload trace -y -e 'read,write' --string-length 200 -p 4242
bpfload trace -s --errno-summary -- git status
bpfload trace --slower 10ms --stack --stop-after 5 -a"""

_Stream = BinaryIO | OutputFile


def configure(parser: argparse.ArgumentParser) -> None:
    count, flag = common.positive(int), "store_true"
    add = parser.add_argument_group("which calls").add_argument
    about = "names, globs and classes such as %%file, with commas; a leading ! leaves them out"
    add("-e", "--event", action="append", default=[], metavar="LIST", help=about)
    add("--failure", "--failed", action=flag, help="only calls that fail")
    about = "only calls that take at least this long, such as 5ms"
    add("--slower", type=common.positive(seconds), default=0, metavar="TIME", help=about)
    about = "unlike --stop-after, a filter: --slower in milliseconds, as in perf trace"
    add("--duration", type=common.positive(float), default=0, metavar="MS", help=about)
    add("--max-events", type=count, default=0, metavar="N", help="stop after N calls")
    about = "stop after S seconds, and end the command if there is one"
    add("--stop-after", type=common.positive(seconds), metavar="S", help=about)
    add("-t", "--tid", type=_ids, default=[], metavar="TIDS", help="as TARGET: running threads")
    add("--filter-pids", type=_ids, default=[], metavar="PIDS", help="leave out these processes")

    add = parser.add_argument_group("what to show").add_argument
    add("-y", "--fd-paths", action=flag, help="the path behind each fd")
    about = "N bytes of each buffer (default 32)"
    add("--string-length", type=_length, default=32, metavar="N", help=about)
    add("-k", "--stack", action=flag, help="each call's user stack")
    add("-T", "--time", action=flag, help="times since boot, not since the first call")
    add("-s", "--summary", action=flag, help="a summary for each thread, in place of the calls")
    add("-S", "--with-summary", action=flag, help="the calls, and then the summary")
    add("--errno-summary", action=flag, help="a summary, with a count for each errno")
    add("--augmenter", metavar="OBJ", help="an object in perf's convention that copies more")
    add("--timeline", metavar="FILE", help="also write a timeline that Perfetto opens")
    add("--color", choices=("auto", "always", "never"), default="auto", help="auto: on a terminal")
    add("-m", "--mmap-pages", type=count, metavar="N", help="the buffer's size (default 32 MiB)")
    add_output_arguments(parser)
    common.add_target_arguments(parser, duration=False)


def run(args: argparse.Namespace) -> int:
    from bpfload.kernel.ending import Ending

    if not args.tid:
        common.require_target(args)
    elif common.has_target(args):
        raise CommandLineError("-t and another TARGET contradict each other", remedy="give one")
    only_summary = (args.summary or args.errno_summary) and not args.with_summary
    tracee = common.tracee_of(args)
    with ExitStack() as stack:
        out = _open(args.output, args, stack)
        timeline = _open(args.timeline, args, stack) if args.timeline else None
        tracer = stack.enter_context(_tracer(args, tracee, out, only_summary))
        if tracer.carriers and sys.stderr.isatty():
            pids = ", ".join(map(str, sorted(tracer.carriers)))
            note(f"not tracing what carries this output: {pids}")
        if args.duration and not (args.command or args.stop_after) and sys.stderr.isatty():
            # In every other command, that flag ends the tracing.
            note(f"showing calls of {args.duration:g} ms or more; --stop-after S sets an end")
        ending = stack.enter_context(Ending(tracee, args.stop_after, signals=True))
        ending.start(tracer, tracer.has_enough)
        if isinstance(out, OutputFile):
            out.begin()
        tracer.write(
            None if only_summary else out,
            json=args.json,
            timeline=timeline,
            colour=_wants_colour(args.color, out),
            absolute_time=args.time,
            utf8=sys.stdout.encoding == "utf-8",
        )
        _print_results(tracer, out, args)
        if tracer.lost and (args.output or only_summary):
            warn(f"{tracer.lost} events were lost; try a larger buffer (-m), or fewer calls (-e)")
        return ending.exit_status()


def _ids(text: str) -> list[int]:
    return [int(common.positive(int)(word)) for word in text.split(",")]


def _length(text: str) -> int:
    if int(text) < 0:
        raise ValueError(text)
    return int(text)


_ids.__name__, _length.__name__ = "list of ids", "length"  # for argparse's messages


def _open(path: str | None, args: argparse.Namespace, stack: ExitStack) -> _Stream:
    if path is None or path == "-":
        return sys.stdout.buffer if path else sys.stderr.buffer
    return stack.enter_context(create_file(path, args))


def _wants_colour(when: str, out: _Stream) -> bool:
    plain = os.environ.get("NO_COLOR") or os.environ.get("TERM") == "dumb"
    return when == "always" or (when == "auto" and out.isatty() and not plain)


def _tracer(args: argparse.Namespace, tracee: Tracee, out: _Stream, only_summary: bool) -> Tracer:
    from bpfload.trace.setup import DEFAULT_BUFFER_SIZE
    from bpfload.trace.tracer import Tracer

    return Tracer(
        args.event,
        failures=args.failure,
        min_duration=max(args.slower, args.duration / 1000),
        string_length=args.string_length,
        fd_paths=args.fd_paths,
        stacks=args.stack and not only_summary,
        events=not only_summary or bool(args.timeline or args.max_events),
        summary=only_summary or args.with_summary,
        max_calls=args.max_events,
        augmenter=args.augmenter,
        system_wide=tracee.system_wide,
        cgroup=tracee.cgroup,
        threads=args.tid,
        ignore=args.filter_pids,
        writes_to=() if only_summary else [out.fileno()],
        buffer_size=args.mmap_pages * mmap.PAGESIZE if args.mmap_pages else DEFAULT_BUFFER_SIZE,
    )


def _print_results(tracer: Tracer, stream: _Stream, args: argparse.Namespace) -> None:
    written = io.StringIO()
    out = Output(written, args.json)
    if args.summary or args.errno_summary or args.with_summary:
        _print_summary(tracer, out, args)
    out.gaps(tracer.gaps)
    stream.write(written.getvalue().encode(sys.stdout.encoding, "backslashreplace"))
    stream.flush()


def _print_summary(tracer: Tracer, out: Output, args: argparse.Namespace) -> None:
    from bpfload.trace.summary import table

    rows = tracer.summary()
    out.results(map(_summary_row, rows), table(rows, by_errno=args.errno_summary))


def _summary_row(row: Summary) -> dict[str, object]:
    fields = row._asdict()
    del fields["sum_of_squares"]
    return {"kind": "summary", **fields, "stddev_ns": round(row.stddev_ns)}
