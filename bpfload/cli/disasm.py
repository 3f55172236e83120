"""bpfload disasm"""

from __future__ import annotations

import argparse

from bpfload.cli.output import open_output
from bpfload.objects.conversion import disassemble

EXAMPLES = """\
bpfload disasm count.bpf.o
bpfload disasm --btf count.bpf.o -o count.s"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("object", metavar="OBJ", help="a .o, or a .c to compile")
    text = "include .BTF and .BTF.ext, which maps and CO-RE need when it is assembled again"
    parser.add_argument("--btf", action="store_true", help=text)
    parser.add_argument("-o", "--output", metavar="FILE", help="write the listing to FILE")
    parser.set_defaults(json=False)


def run(args: argparse.Namespace) -> int:
    lines = disassemble(args.object, btf=args.btf)
    with open_output(args) as out:
        out.lines(lines)
    return 0
