"""bpfload stubs"""

from __future__ import annotations

import argparse
import os

from bpfload.api.stubs.module import stubs_of
from bpfload.cli.objects import pairs
from bpfload.cli.output import open_output

EXAMPLES = """\
bpfload stubs opens.bpf.o -o opens.py
bpfload stubs main.bpf.c helpers.bpf.c --events 'events=struct event' -o tool_types.py"""


def configure(parser: argparse.ArgumentParser) -> None:
    text = "a .o, or a .c to compile; several objects are linked"
    parser.add_argument("objects", nargs="+", metavar="OBJ", help=text)
    text = "the C type of a buffer's events, where it cannot be inferred"
    parser.add_argument("--events", action="append", default=[], metavar="MAP=TYPE", help=text)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the module to FILE, a .py")
    parser.set_defaults(json=False)


def run(args: argparse.Namespace) -> int:
    events = dict(pairs(args.events, "--events MAP=TYPE"))
    lines = stubs_of(args.objects, events=events, folder=os.path.dirname(args.output or "") or ".")
    with open_output(args) as out:
        out.lines(lines)
    return 0
