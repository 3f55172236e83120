"""bpfload report."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Iterable

from bpfload.cli.files import OutputFile
from bpfload.cli.output import Output, open_output, warn
from bpfload.errors import UsageError, suggest
from bpfload.kernel.linux.fd import make_room
from bpfload.perfdata.reader import PerfData
from bpfload.record.profile import Profile
from bpfload.stacks.kallsyms_index import read_listing

EXAMPLES = """\
bpfload report
bpfload report --flamegraph profile.html
perf record -g -o - ./app | bpfload report -i - --folded"""

_TOP = 25


def configure(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("-i", "--input", default="perf.data", metavar="FILE", help="the recording; - is stdin")
    add("-o", "--output", metavar="FILE", help="write the text to FILE")
    add("-e", "--event", action="append", metavar="NAME", help="only this event's samples")
    add("--kallsyms", metavar="FILE", help="the recorded kernel's symbols")
    add("--no-inline", dest="inlines", action="store_false", help="leave out inlined functions")
    text = f"rows in each table; 0 is all (default: {_TOP} on a terminal, else all)"
    add("--top", type=int, metavar="N", help=text)
    add = (
        parser.add_argument_group("instead of a table").add_mutually_exclusive_group().add_argument
    )
    add("-D", "--dump-raw-trace", dest="dump", action="store_true", help="print every record")
    add("--json", action="store_true", help="print every sample, as JSON Lines")
    add("--folded", action="store_true", help="print a line for each distinct stack")
    add("--flamegraph", metavar="OUT.html", help="write a page with a flame graph")
    add("--pprof", metavar="OUT", help="write a profile for pprof")


def run(args: argparse.Namespace) -> int:
    kallsyms = read_listing(args.kallsyms)
    make_room(sys.maxsize)  # each large binary is mapped, and holds a descriptor
    with PerfData(sys.stdin.buffer if args.input == "-" else args.input) as data:
        profile = Profile(data, kallsyms=kallsyms, inlines=args.inlines)
        with open_output(args) as output:
            if args.dump:
                from bpfload.record.dump import dump

                _print(output, dump(data))
            elif args.json:
                _print_samples(profile, args, output)
            else:
                _summarise(profile, args, output)
    for message in profile.shortcomings:
        warn(message)
    return 0


def _print_samples(profile: Profile, args: argparse.Namespace, output: Output) -> None:
    from bpfload.record.rows import sample_row

    for seen in profile:
        if _is_chosen(seen.sample.event.name, args.event):
            output.row("sample", **sample_row(profile, seen))
    _check_events(profile, args.event)
    if profile.lost:
        output.row("lost", count=profile.lost)
    output.gaps(profile.gaps)


def _summarise(profile: Profile, args: argparse.Namespace, output: Output) -> None:
    from bpfload.record import table, views

    totals = profile.totals()
    _check_events(profile, args.event)
    totals = {
        stack: total for stack, total in totals.items() if _is_chosen(stack.event, args.event)
    }
    if not totals:
        warn(f"{profile.data.name} has no samples")
    if args.pprof:
        from bpfload.record import pprof

        _save(args.pprof, args, pprof.encode(profile, totals))
    elif args.flamegraph:
        from bpfload.record import flamegraph

        title = "; ".join([os.path.basename(profile.data.name), *profile.shortcomings])
        _save(args.flamegraph, args, flamegraph.page(title, views.views(profile, totals)).encode())
    elif args.folded:
        _print(output, views.folded(views.views(profile, totals)))
    else:
        top = _TOP * output.stream.isatty() if args.top is None else args.top
        _print(output, table.tables(profile, totals, top if top > 0 else None))


def _is_chosen(event: str, chosen: list[str] | None) -> bool:
    """`cycles` also chooses `cycles:u`."""
    return not chosen or event in chosen or event.rpartition(":")[0] in chosen


def _check_events(profile: Profile, chosen: list[str] | None) -> None:
    names = [event.name for event in profile.data.events]
    for wanted in chosen or ():
        if not any(_is_chosen(name, [wanted]) for name in names):
            raise UsageError(
                f"the recording has no event {wanted!r}", remedy=suggest(wanted, names)
            )


def _print(output: Output, lines: Iterable[str]) -> None:
    for line in lines:
        output.line(line)


def _save(path: str, args: argparse.Namespace, content: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(content)
        return
    with OutputFile(path, args) as file:
        file.write(content)
