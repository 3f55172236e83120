"""bpfload report."""

from __future__ import annotations

import argparse
import sys

from bpfload.cli.files import create_file
from bpfload.cli.output import open_output
from bpfload.record.report import Report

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
    text = "leave out CPython's own frames, where there are Python ones"
    add("--no-interpreter", dest="interpreter", action="store_false", help=text)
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
    source = sys.stdin.buffer if args.input == "-" else args.input
    shown = {"inlines": args.inlines, "interpreter": args.interpreter}
    report = Report(source, events=args.event or (), kallsyms=args.kallsyms, **shown)
    with report, open_output(args) as output:
        if args.dump:
            output.lines(report.dump())
        elif args.json:
            output.results(({"kind": "sample", **row} for row in report.samples()), ())
            if report.profile.lost:
                output.result("lost", {"count": report.profile.lost})
            output.gaps(report.profile.gaps)
        elif args.pprof:
            _save(args.pprof, args, report.pprof())
        elif args.flamegraph:
            _save(args.flamegraph, args, report.flamegraph().encode())
        elif args.folded:
            output.lines(report.folded())
        else:
            default = _TOP if output.stream.isatty() else 0
            top = default if args.top is None else args.top
            output.lines(report.tables(top if top > 0 else None))
    return 0


def _save(path: str, args: argparse.Namespace, content: bytes) -> None:
    if path == "-":
        sys.stdout.buffer.write(content)
        return
    with create_file(path, args) as file:
        file.write(content)
