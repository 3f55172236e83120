"""bpfload step"""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

from bpfload import text
from bpfload.asm.insn import Insn
from bpfload.cli.objects import add_plan_arguments, pairs, plan_options
from bpfload.cli.output import CommandLineError, Output, add_output_arguments, open_output, warn
from bpfload.cli.stepper import Stepper
from bpfload.errors import UsageError, within
from bpfload.formats.abi.arch import by_name
from bpfload.formats.elf.file import MAGIC, read_file
from bpfload.objects.listing.assembler import listing_name, read_listing
from bpfload.objects.listing.runnable import code_or_object
from bpfload.objects.source import is_c
from bpfload.vm import display
from bpfload.vm.contexts import pt_regs
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import DEFAULT_LIMIT, LinkedCode, Machine

if TYPE_CHECKING:
    from bpfload.vm.launch import Launcher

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
    source = _read(args.file)
    if isinstance(source, list):
        launcher, machine = None, _start_code(source, args)
    else:
        launcher = _start_object(source, args)
        machine = launcher.machine
    with open_output(args) as out, within(listing_name(args.file)):
        stepper = Stepper(machine, out, args.limit, quiet=args.quiet)
        if stepper.converse() if args.interactive else stepper.finish():
            if launcher:
                launcher.finish()
            _outcome(machine, launcher, out)
    return 0


def _read(path: str) -> list[Insn] | bytes | str:
    """Plain code, an object's bytes, or the path of an object."""
    if is_c(path) or path.endswith(".o") or (path != "-" and read_file(path)[:4] == MAGIC):
        return path
    return code_or_object(read_listing(path), listing_name(path))


def _start_code(insns: list[Insn], args: argparse.Namespace) -> Machine:
    if args.program or args.set or args.attach or args.tail:
        raise CommandLineError("the listing is plain code, with no programs or variables to name")
    machine = Machine(Helpers().table())
    for address, data in _pokes(args):
        machine.memory.place("", address, data)
    machine.packet = _hex(args.packet or "")
    context = _hex(args.memory or args.packet or "")
    if args.reg:
        context = pt_regs(by_name(args.arch), _registers(args))
    machine.start(
        LinkedCode("main", insns), machine.memory.allocate("ctx", context).start, len(context)
    )
    return machine


def _start_object(source: bytes | str, args: argparse.Namespace) -> Launcher:
    from bpfload import api
    from bpfload.kernel.host.target import live_target
    from bpfload.objects.reader import read_object
    from bpfload.planner.plan import Options
    from bpfload.vm.launch import Launcher, choose

    target = live_target(btf=args.btf, vmlinux=args.vmlinux, arch=args.arch)
    options = plan_options(args)
    if isinstance(source, bytes):
        spec = read_object(source, listing_name(args.file))
    else:
        spec = api.read(source, arch=target.arch.name)
    program = choose(spec, args.program or next(iter(args.only), None))
    if program.name in args.skip:
        raise CommandLineError(f"{program.name} is both to run and to be skipped")
    launcher = Launcher(spec, target, Options(**options)._replace(only=()))
    for warning in launcher.plan.warnings:
        warn(warning)
    for address, data in _pokes(args):
        launcher.put(data, address)
    planned = launcher.runnable(program.name, args.site)
    if args.packet is not None:
        launcher.start(planned, b"", packet=_hex(args.packet))
    elif args.memory is not None:
        launcher.start(planned, _hex(args.memory), [len(_hex(args.memory))])
    elif args.reg:
        launcher.start(planned, launcher.registers(_registers(args)))
    else:
        launcher.start(planned, launcher.context(program.name, ()))
    return launcher


def _outcome(machine: Machine, launcher: Launcher | None, out: Output) -> None:
    for kind, fields, line in display.collected(machine, launcher):
        out.row(kind, **fields) if out.json else out.line(line)
    result = machine.result
    if out.json:
        out.row("result", r0=result)
    else:
        negative = f", or {result - (1 << 64)}" if result >> 63 else ""
        out.line(f"result: {result} ({result:#x}{negative})")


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


def _registers(args: argparse.Namespace) -> dict[str, int]:
    return {name: _number(value) for name, value in pairs(args.reg, "--reg NAME=VALUE")}


def _pokes(args: argparse.Namespace) -> list[tuple[int, bytes]]:
    pokes = []
    for place, data in pairs(args.poke, "--poke ADDRESS=HEX"):
        if not 0 <= _number(place) < 1 << 64:
            raise UsageError(f"{place} is not an address")
        is_text = len(data) > 1 and data[0] == data[-1] == '"'
        pokes.append((_number(place), text.encode(data[1:-1]) + b"\0" if is_text else _hex(data)))
    return pokes
