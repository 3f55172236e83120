"""The arguments of the commands that take probes' definitions."""

from __future__ import annotations

import argparse
import os
import shlex
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from bpfload.cli.common import positive
from bpfload.cli.objects import add_kernel_arguments
from bpfload.errors import FunctionNotFound
from bpfload.units import seconds

REQUEST_OPTIONS = (
    "binary", "module", "doubtful", "where", "by", "sum", "stats", "hist", "step", "interval",
    "stacks", "string_size", "list_size", "stack_size", "buffer_size", "max_keys",
)  # fmt: skip


class _Once(argparse.Action):
    """argparse would keep the last value, and drop the others in silence."""

    def __call__(self, parser: argparse.ArgumentParser, args: Any, value: Any, *_: Any) -> None:
        if getattr(args, self.dest) is not None:
            parser.error(f"--{self.dest} is given twice, and one command measures one expression")
        setattr(args, self.dest, value)


def add_definition_arguments(parser: argparse.ArgumentParser, *, optional: bool = False) -> None:
    parser.add_argument(
        "definitions",
        nargs="*" if optional else "+",
        metavar="'POINT ARG...'",
        help="FUNC, FUNC:LINE, FUNC+OFFSET, FUNC%%return, FILE:LINE, 0xADDRESS, GROUP:TRACEPOINT, "
        "usdt:PROVIDER:NAME or profile:99hz; then values such as n, p->next->id, *p, s:string, "
        "arg0, $params, $vars or $retval",
    )
    add_place_arguments(parser)
    add_kernel_arguments(parser)


def add_place_arguments(parser: argparse.ArgumentParser) -> None:
    place = parser.add_mutually_exclusive_group()
    text = "the program or library to probe; by default the kernel, or else the target's own"
    place.add_argument("-x", "--exec", dest="binary", metavar="BINARY", help=text)
    place.add_argument("-m", "--module", metavar="NAME", help="the kernel module to probe")
    text = "give the values that may be wrong, too, as doubtful=yes; does for one definition"
    parser.add_argument("--doubtful", action="store_true", help=text)


def add_request_arguments(parser: argparse.ArgumentParser) -> None:
    """Add the flags that change a probe's generated code."""
    parser.add_argument(
        "--if", dest="where", action="append", default=[], metavar="CONDITION",
        help="keep only the hits for which it holds; the kernel decides",
    )  # fmt: skip
    _add_aggregate_arguments(parser)
    text = "show each hit's callers"
    parser.add_argument("-g", "--stack", dest="stacks", action="store_true", help=text)
    limits = parser.add_argument_group("limits")
    for flag, default, text in (
        ("--string-size", 256, "bytes to show of a string (256)"),
        ("--list-size", 32, "items to show of a vector, a slice or another list (32)"),
        ("--stack-size", 16384, "bytes of user stack to unwind (16384); 0 follows frame pointers"),
        ("--buffer-size", None, "bytes for the hits that wait to be read (8 MiB; 64 with stacks)"),
        ("--max-keys", 32768, "distinct keys to count (32768)"),
    ):
        limits.add_argument(flag, type=int, default=default, metavar="N", help=text)


def request_options(args: argparse.Namespace) -> dict[str, Any]:
    """Give the keywords for `request_of`, from the flags of the place and of the request."""
    return {name: getattr(args, name) for name in REQUEST_OPTIONS}


@contextmanager
def advising(definitions: Sequence[str]) -> Iterator[None]:
    """Say what else a word may have meant that names no function."""
    try:
        yield
    except FunctionNotFound as error:
        from bpfload.kernel.host.target import live_target

        first, *others = definitions
        if os.path.isfile(error.name) and not error.binary:
            error.cause, error.remedy = "that is a file", f"-x {shlex.quote(error.name)}"
        elif " " not in first and error.where and error.where[0] in others:
            together = shlex.quote(" ".join(definitions))
            error.remedy = f"{together}, in quotes, for a point's arguments; or {error.remedy}"
        elif not error.binary and (events := live_target().tracepoints("*", error.name)):
            error.cause, error.remedy = "that is a tracepoint", f"{events[0][0]}:{error.name}"
        elif not error.binary:
            error.remedy = f"{error.remedy}; or -x BINARY, for a function of another program"
        raise


def _add_aggregate_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group("aggregates, in place of hits").add_argument
    add(
        "--by", "--count-by", action="append", default=[], metavar="KEY,...",
        help="count hits by expressions, or by $pid, $tid, $comm, $uid, $cpu, $probe, $function, "
        "$site, $container, $pod, $namespace, $unit, $stack or $kstack",
    )  # fmt: skip
    add("--sum", action=_Once, metavar="EXPRESSION", help="add up its values")
    add(
        "--stats",
        action=_Once,
        metavar="EXPRESSION",
        help="give its sum, extremes, mean and percentiles",
    )
    add("--hist", action=_Once, metavar="EXPRESSION", help="count hits by its power of two")
    add("--step", metavar="N", help="give --hist buckets of this width, such as 10 or 5ms")
    text = "show only the N keys with the greatest sums, or else counts"
    add("--top", type=positive(int), metavar="N", help=text)
    text = "show the aggregates of every S seconds; a terminal is redrawn"
    add("--interval", type=positive(seconds), metavar="S", help=text)
