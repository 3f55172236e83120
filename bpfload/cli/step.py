"""bpfload step"""

from __future__ import annotations

import argparse
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any

from bpfload import text
from bpfload.api.step import Execution
from bpfload.cli.definitions import advising
from bpfload.cli.objects import pairs, plan_options
from bpfload.cli.output import Output, add_output_arguments, note, open_output, show_progress
from bpfload.cli.stepper import Stepper
from bpfload.cli.subjects import add_subject_arguments, definition_options, objects_of
from bpfload.errors import CommandLineError, UsageError, within
from bpfload.kernel.host.target import live_target
from bpfload.objects.listing.assembler import listing_name
from bpfload.vm import display
from bpfload.vm.machine import DEFAULT_LIMIT

if TYPE_CHECKING:
    from bpfload.api.script_step import HandlerCall

EXAMPLES = """\
bpfload step sum.s --memory '01 02 03'
bpfload step -i sum.s
bpfload step opens.bpf.c --program on_open --reg si=0x1000 --poke '0x1000="/etc/passwd"'
bpfload step -x ./app 'handle r->id r->path' --arg 'r->id=7' --arg 'r->path=/upload'
bpfload step slow_requests.py --program enter --arg r.size=9000 --arg task.tid=7"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("-i", "--interactive", action="store_true", help="wait before each step")
    parser.add_argument("-q", "--quiet", action="store_true", help="print only the outcome")
    about = f"stop after N steps (default {DEFAULT_LIMIT // 10})"
    parser.add_argument("--limit", type=int, default=DEFAULT_LIMIT // 10, metavar="N", help=about)
    parser.add_argument("--program", metavar="PROG", help="which to run, if there are several")
    parser.add_argument("--site", type=int, default=0, metavar="N", help="which site is hit")
    context = parser.add_mutually_exclusive_group()
    context.add_argument("--memory", metavar="HEX", help="what r1 points to; r2 is its length")
    context.add_argument("--packet", metavar="HEX", help="a packet, for xdp, tc or a socket")
    about = "a register of the traced code"
    context.add_argument("--reg", action="append", default=[], metavar="NAME=VALUE", help=about)
    about = 'a value for a definition or a handler: a number, an enumerator or "TEXT"'
    parser.add_argument("--arg", action="append", default=[], metavar="NAME=VALUE", help=about)
    about = 'memory of the traced code, as HEX or "TEXT"'
    parser.add_argument("--poke", action="append", default=[], metavar="ADDRESS=DATA", help=about)
    parser.add_argument("--arch", help="x86_64 or arm64; by default this machine's")
    add_subject_arguments(parser, "a listing (- is stdin), a .o, a .c or a script (.py)")
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    paths = objects_of(args, ("program", "memory", "packet"), ("arg",))
    if args.interactive and "-" in paths:
        raise CommandLineError(
            "-i reads its commands from stdin", remedy="put the listing in a file"
        )
    if args.limit < 1:
        raise CommandLineError("--limit must be at least 1")
    given: dict[str, Any] = {
        "site": args.site,
        "limit": args.limit,
        "registers": {name: _number(value) for name, value in pairs(args.reg, "--reg NAME=VALUE")},
        "memory": dict(map(_poke, pairs(args.poke, "--poke ADDRESS=HEX"))),
        "args": {name: _value(word) for name, word in pairs(args.arg, "--arg NAME=VALUE")},
    }
    if not paths:
        return _step_probe(args, given)
    execution = Execution(
        paths if paths[1:] else paths[0],
        live_target(btf=args.btf, vmlinux=args.vmlinux, pid=args.pid, arch=args.arch),
        command=args.command,
        program=args.program,
        context=None if args.memory is None else _hex(args.memory),
        packet=None if args.packet is None else _hex(args.packet),
        **given,
        **plan_options(args),
    )
    with open_output(args) as out, within(" + ".join(map(listing_name, paths))):
        if execution.handler:
            return _step_handler(args, execution, execution.handler, out)
        stepper = Stepper(
            execution.machine, execution.machine.steps(args.limit), out, quiet=args.quiet
        )
        if stepper.converse() if args.interactive else stepper.finish():
            _print_outcome(execution, out)
    return 0


def _step_handler(
    args: argparse.Namespace, execution: Execution, handler: HandlerCall, out: Output
) -> int:
    from bpfload.cli.script_results import simulated_entries, simulated_outcome

    if handler.sites > 1:
        note(f"at {handler.site}; --site chooses, from 0 to {handler.sites - 1}")
    entries = partial(simulated_entries, handler.script)
    stepper = Stepper(execution.machine, iter(execution), out, quiet=args.quiet, entries=entries)
    if stepper.converse() if args.interactive else stepper.finish():
        for kind, fields, line in simulated_outcome(handler.script):
            out.result(kind, fields, line)
    return 0


def _step_probe(args: argparse.Namespace, given: dict[str, Any]) -> int:
    from bpfload.cli.hits import HitPrinter
    from bpfload.query.step import ProbeExecution

    show_progress()
    with advising(args.subjects):
        run = ProbeExecution(*args.subjects, **given, **definition_options(args))
    if len(run.places) > 1:
        note(f"at {run.site}; --site chooses, from 0 to {len(run.places) - 1}")
    with open_output(args) as out:
        stepper = Stepper(run.machine, iter(run), out, quiet=args.quiet)
        if not (stepper.converse() if args.interactive else stepper.finish()):
            return 0
        printer = HitPrinter(out, run.request._replace(interval=None), run.places)
        hits, counts = [run.hit] if run.hit else [], run.counts()
        if not (hits or counts or run.lost or run.untested):
            out.line("[no hit, as the condition is false]")
        printer.hits(hits, run.lost)
        printer.finish(lambda: counts, run.lost, run.untested)
    return 0


def _value(word: str) -> object:
    """A number as C writes it, text, or JSON. Any other word is text, or an enumerator."""
    import json

    from bpfload.lang import c_types

    if _is_quoted(word):
        return word[1:-1]
    digits = word.strip().removeprefix("-")
    with suppress(UsageError):
        if digits[:1].isdecimal() and digits.isascii():
            return c_types.literal(digits)[0] * (-1 if digits != word.strip() else 1)
    with suppress(ValueError, RecursionError):
        return json.loads("0" if word in ("NULL", "null") else word)
    return word


def _is_quoted(word: str) -> bool:
    return len(word) > 1 and word[0] == word[-1] == '"'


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
    return _number(place), text.encode(data[1:-1]) + b"\0" if _is_quoted(data) else _hex(data)
