"""OBJ or DEF: the arguments of the commands that take an object, or else probes' definitions."""

from __future__ import annotations

import argparse
import os
import re
from collections.abc import Sequence
from typing import Any

from bpfload.cli.common import positive
from bpfload.cli.definitions import (
    REQUEST_OPTIONS,
    add_place_arguments,
    add_request_arguments,
    request_options,
)
from bpfload.cli.objects import add_plan_arguments
from bpfload.errors import CommandLineError
from bpfload.objects.source import is_script

_OF_OBJECTS = ("set", "only", "skip", "attach", "tail", "map_size")
# A missing file is still one if its name ends like one, or is a path, and is unlike a point.
_LIKE_FILE = re.compile(r"[^\s@;:]*(\.\w+|/[^\s@;:]*)|.*/map:.*|-", re.DOTALL)
_CLONE = re.compile(r"\w+(\.(isra|constprop|part|cold|llvm)(\.\d+)?)+")


def add_subject_arguments(parser: argparse.ArgumentParser, about_files: str) -> None:
    text = f"{about_files}; or definitions, as for `probe`"
    parser.add_argument("subjects", nargs="*", metavar="OBJ|DEF", help=text)
    add_plan_arguments(parser)
    add_place_arguments(parser)
    text = "look for a function as this process has it; -- COMMAND does likewise"
    parser.add_argument("-p", "--pid", type=positive(int), help=text)
    add_request_arguments(parser)
    parser.set_defaults(command=[])


def objects_of(
    args: argparse.Namespace, of_objects: Sequence[str] = (), of_definitions: Sequence[str] = ()
) -> list[str]:
    """Give the objects' paths, or none for definitions. Refuse the flags of the other kind."""
    if not args.subjects:  # then -- only ends the flags
        args.subjects, args.command = args.command, []
    if not args.subjects:
        raise CommandLineError("name an object, or a probe's definition")
    files = [] if args.binary or args.module else list(filter(_is_file, args.subjects))
    if 0 < len(files) < len(args.subjects):
        what = f"the object {files[0]} must stand alone, or with other objects"
        raise CommandLineError(what, remedy="definitions in a command of their own")
    names_functions = not files or is_script(files[0])
    foreign = (*REQUEST_OPTIONS, "top", *(() if names_functions else ("pid", *of_definitions)))
    for action in args.subparser._actions:
        is_foreign = action.dest in (foreign if files else (*_OF_OBJECTS, *of_objects))
        if is_foreign and getattr(args, action.dest) != action.default:
            kind, other = ("definitions", "an object") if files else ("objects", "a definition")
            what = f"{action.option_strings[0]} is for {kind}, and {args.subjects[0]} is {other}"
            remedy = "-x BINARY, if it is a function there" if files else ""
            raise CommandLineError(
                what, remedy="--arg, in step" if action.dest == "set" else remedy
            )
    if args.command and not names_functions:
        raise CommandLineError(f"{args.subcommand} runs no command", remedy="bpfload run")
    return files


def definition_options(args: argparse.Namespace) -> dict[str, Any]:
    """Give the keywords that `explain_probe` and `ProbeExecution` share."""
    names = ("command", "arch", "btf", "vmlinux", "pid")
    return request_options(args) | {name: getattr(args, name) for name in names}


def _is_file(word: str) -> bool:
    if os.path.exists(word) and not os.path.isdir(word):
        return True
    return bool(_LIKE_FILE.fullmatch(word)) and not _CLONE.fullmatch(word)
