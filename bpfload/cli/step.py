"""bpfload step"""

from __future__ import annotations

import argparse

from bpfload import text
from bpfload.api.step import Execution
from bpfload.cli.objects import add_plan_arguments, pairs, plan_options
from bpfload.cli.output import CommandLineError, Output, add_output_arguments, open_output
from bpfload.cli.stepper import Stepper
from bpfload.errors import UsageError, within
from bpfload.kernel.host.target import live_target
from bpfload.objects.listing.assembler import listing_name
from bpfload.vm import display
from bpfload.vm.machine import DEFAULT_LIMIT

EXAMPLES = """\
bpfload step sum.s --memory '01 02 03'
bpfload step -i sum.s
bpfload step opens.bpf.c --program on_open --reg si=0x1000 --poke '0x1000="/etc/passwd"'"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", metavar="FILE.s|OBJ", help="a listing (- is stdin), a .o or a .c")
    parser.add_argument("-i", "--interactive", action="store_true", help="wait before each step")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the outcome")
    about = f"stop after N steps (default {DEFAULT_LIMIT // 10})"
    parser.add_argument("--limit", type=int, default=DEFAULT_LIMIT // 10, metavar="N", help=about)
    parser.add_argument("--program", metavar="PROG", help="which to run, if there are several")
    parser.add_argument("--site", type=int, default=0, metavar="N", help="whose prologue to run")
    context = parser.add_mutually_exclusive_group()
    context.add_argument("--memory", metavar="HEX", help="what r1 points to; r2 is its length")
    context.add_argument("--packet", metavar="HEX", help="a packet, for xdp, tc or a socket")
    about = "a register of the traced code"
    context.add_argument("--reg", action="append", default=[], metavar="NAME=VALUE", help=about)
    about = 'memory of the traced code, as HEX or "TEXT"'
    parser.add_argument("--poke", action="append", default=[], metavar="ADDRESS=DATA", help=about)
    parser.add_argument("--arch", help="x86_64 or arm64; by default this machine's")
    add_plan_arguments(parser)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if args.interactive and args.file == "-":
        raise CommandLineError(
            "-i reads its commands from stdin", remedy="put the listing in a file"
        )
    if args.limit < 1:
        raise CommandLineError("--limit must be at least 1")
    execution = Execution(
        args.file,
        live_target(btf=args.btf, vmlinux=args.vmlinux, arch=args.arch),
        program=args.program,
        site=args.site,
        context=None if args.memory is None else _hex(args.memory),
        packet=None if args.packet is None else _hex(args.packet),
        registers={name: _number(value) for name, value in pairs(args.reg, "--reg NAME=VALUE")},
        memory=dict(map(_poke, pairs(args.poke, "--poke ADDRESS=HEX"))),
        **plan_options(args),
    )
    with open_output(args) as out, within(listing_name(args.file)):
        stepper = Stepper(execution.machine, out, args.limit, quiet=args.quiet)
        if stepper.converse() if args.interactive else stepper.finish():
            _print_outcome(execution, out)
    return 0


def _print_outcome(execution: Execution, out: Output) -> None:
    result = execution.result
    for kind, fields, line in display.collected(execution.machine, execution.launcher):
        out.result(kind, fields, line)
    negative = f", or {result - (1 << 64)}" if result >> 63 else ""
    out.result("result", {"r0": result}, f"result: {result} ({result:#x}{negative})")


def _hex(digits: str) -> bytes:
    try:
        return bytes.fromhex(digits.replace("0x", "").replace(",", " "))
    except ValueError:
        raise CommandLineError(f"{digits!r} is not hex", remedy="pairs of digits: 01 ff") from None


def _number(word: str) -> int:
    try:
        return int(word, 0)
    except ValueError:
        raise CommandLineError(f"{word!r} is not a number") from None


def _poke(pair: tuple[str, str]) -> tuple[int, bytes]:
    place, data = pair
    if not 0 <= _number(place) < 1 << 64:
        raise UsageError(f"{place} is not an address")
    is_text = len(data) > 1 and data[0] == data[-1] == '"'
    return _number(place), text.encode(data[1:-1]) + b"\0" if is_text else _hex(data)
