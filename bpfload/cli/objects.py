"""The arguments that say how to read and plan an object."""

from __future__ import annotations

import argparse
from collections.abc import Iterable
from typing import Any

from bpfload.errors import CommandLineError


def add_kernel_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--btf", metavar="FILE", help="the kernel's types, where it has none")
    parser.add_argument("--vmlinux", metavar="FILE", help="the kernel's debug info")


def add_plan_arguments(parser: argparse.ArgumentParser) -> None:
    for flag, form, text in (
        ("--set", "NAME=VALUE", "give a global variable its value before loading"),
        ("--only", "PROG", "attach only this program"),
        ("--skip", "PROG", "do not load this program"),
        ("--attach", "PROG=HOOK", "say where a program goes, in place of its section"),
        ("--tail", "MAP[INDEX]=PROG", "put a program in a PROG_ARRAY"),
        ("--map-size", "MAP[.FIELD]=N", "set a map's max_entries, or its key_size or value_size"),
    ):
        parser.add_argument(flag, action="append", default=[], metavar=form, help=text)
    add_kernel_arguments(parser)


def plan_options(args: argparse.Namespace) -> dict[str, Any]:
    """Keywords for `bpfload.plan`, but for those of the kernel and the scope."""
    attach: dict[str, list[str]] = {}
    for program, hook in pairs(args.attach, "--attach PROG=HOOK"):
        attach.setdefault(program, []).append(hook)
    tail, size = "--tail 'MAP[INDEX]=PROG'", "--map-size MAP=ENTRIES or MAP.value_size=BYTES"
    return {
        "constants": dict(pairs(args.set, "--set NAME=VALUE")),
        "only": args.only,
        "skip": args.skip,
        "attach": attach,
        "tail_calls": {_slot(slot, tail): name.strip() for slot, name in pairs(args.tail, tail)},
        "map_sizes": {name: _number(text, size) for name, text in pairs(args.map_size, size)},
    }


def pairs(words: Iterable[str], form: str) -> list[tuple[str, str]]:
    found = []
    for word in words:
        name, equals, value = word.partition("=")
        if not equals or not name.strip():
            raise CommandLineError(f"cannot read {word!r}", remedy=form)
        found.append((name.strip(), value))
    return found


def _slot(text: str, form: str) -> tuple[str, int]:
    name, bracket, index = text.partition("[")
    if not bracket or not index.endswith("]"):
        raise CommandLineError(f"cannot read {text!r}", remedy=form)
    return name.strip(), _number(index[:-1], form)


def _number(text: str, form: str) -> int:
    try:
        return int(text, 16 if "x" in text.lower() else 10)
    except ValueError:
        raise CommandLineError(f"{text!r} is not a number", remedy=form) from None
