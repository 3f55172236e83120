"""bpfload disasm"""

from __future__ import annotations

import argparse
from collections.abc import Mapping

from bpfload.asm.insn import Function
from bpfload.cli.output import open_output
from bpfload.errors import BpfError, within
from bpfload.formats.elf.file import ElfFile
from bpfload.objects.listing.disassembler import disassemble_file
from bpfload.objects.reader import read_object
from bpfload.objects.source import object_bytes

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
    data = object_bytes(args.object)
    file = ElfFile(data, args.object)
    with within(args.object):
        lines = list(disassemble_file(file, btf=args.btf, functions=_functions(data)))
    with open_output(args) as out:
        for line in lines:
            out.line(line)
    return 0


def _functions(data: bytes) -> Mapping[str, Function]:
    """For their source lines. An object that cannot be loaded can still be listed."""
    try:
        return read_object(data).functions
    except BpfError:
        return {}
