"""bpfload asm"""

from __future__ import annotations

import argparse
import os

from bpfload.cli.files import write_object
from bpfload.objects.conversion import assemble
from bpfload.objects.listing.assembler import listing_name, read_listing

EXAMPLES = """\
bpfload asm count.s -o count.o
bpfload disasm --btf count.o | bpfload asm - -o again.o"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("listing", metavar="FILE.s", help="in LLVM's syntax; - is standard input")
    parser.add_argument("-o", "--output", metavar="OBJ", help="by default FILE.o")
    parser.add_argument("--big-endian", action="store_true", help="as for bpfeb")


def run(args: argparse.Namespace) -> int:
    listing = read_listing(args.listing)
    data = assemble(listing, name=listing_name(args.listing), big_endian=args.big_endian)
    path = args.output or ("-" if args.listing == "-" else os.path.splitext(args.listing)[0] + ".o")
    write_object(data, path, args)
    return 0
