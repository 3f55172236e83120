"""bpfload link"""

from __future__ import annotations

import argparse

from bpfload.cli.files import write_object
from bpfload.objects.linking.linker import link

EXAMPLES = """\
bpfload link main.bpf.o helpers.bpf.o -o tool.bpf.o
bpfload link --arch arm64 main.bpf.c helpers.bpf.c -o tool.bpf.o"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("objects", nargs="+", metavar="OBJ", help="a .o, or a .c or .s to build")
    text = "the linked object; - is standard output"
    parser.add_argument("-o", "--output", metavar="OBJ", required=True, help=text)
    parser.add_argument("--arch", help="compile C for x86_64 or arm64; by default for this machine")


def run(args: argparse.Namespace) -> int:
    write_object(link(args.objects, arch=args.arch), args.output, args)
    return 0
