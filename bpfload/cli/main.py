"""Chooses a command, and turns whatever it raises into a message and an exit status."""

from __future__ import annotations

import argparse
import errno
import gc
import io
import os
import signal
import sys
import warnings
from collections.abc import Sequence
from contextlib import suppress
from functools import partial
from importlib import import_module

from bpfload._version import VERSION
from bpfload.errors import BpfError, BpfWarning, CommandLineError, GapWarning
from bpfload.text import printable

# Each is a module here, with configure(parser), run(args) and EXAMPLES. Only one is imported.
COMMANDS = {
    "run": "run a tracer in Python or C, and print what it collects",
    "probe": "print variables at any place in the kernel or a program, with no C",
    "calls": "show each call of a function as a tree, with values and times",
    "tools": "list the ready tools, or run one, such as opensnoop",
    "trace": "show system calls, as strace does",
    "record": "profile into perf.data, on and off the CPU",
    "report": "read perf.data: tables, folded stacks, flame graphs",
    "check": "ask the verifier about each program; attach nothing",
    "sites": "list the places that a probe resolves to, and its arguments there",
    "inspect": "list an object's programs, maps and variables",
    "explain": "show every generated instruction, with its reason",
    "link": "join several objects into one",
    "stubs": "write Python types for an object's maps, variables and events",
    "asm": "assemble a listing into an object",
    "disasm": "print an object as a listing",
    "step": "run a program in an interpreter, one instruction at a time",
    "doctor": "tell what this kernel and this user can do",
    "completion": "print a completion script for bash, zsh or tcsh",
}
EXAMPLES = """\
bpfload probe 'handle r->id r->path' -- ./app
bpfload calls handle --slower 5ms -p 4242
bpfload trace -e %file -- make
bpfload run tracer.py -- ./app
bpfload COMMAND --help"""
_HELP_WIDTH = 80
_TAKE_A_COMMAND = ("run", "probe", "calls", "tools", "trace", "record", "explain", "step", "check")


class _Parser(argparse.ArgumentParser):
    def format_usage(self) -> str:
        """It comes before a complaint, which ten lines of options would bury."""
        return f"usage: {self.prog} ...  (--help shows the rest)\n"


def build_parser(
    chosen: Sequence[str] = tuple(COMMANDS), words: Sequence[str] = ()
) -> argparse.ArgumentParser:
    """Only the `chosen` commands get their arguments, as that means importing them.

    `words` are those after the command, for one whose arguments depend on them.
    """
    # Left to find the width itself, argparse imports shutil and three compression libraries.
    layout = partial(argparse.RawDescriptionHelpFormatter, width=_HELP_WIDTH)
    parser = _Parser(
        prog="bpfload",
        description="A BPF tracer, profiler and loader: ask a running program or the kernel.",
        epilog=_examples(EXAMPLES),
        formatter_class=layout,
    )
    parser.add_argument("--version", action="version", version=f"bpfload {VERSION}")
    commands = parser.add_subparsers(dest="subcommand", metavar="COMMAND", required=True)
    for name in chosen or COMMANDS:
        summary = COMMANDS[name]
        command = commands.add_parser(
            name, help=summary, description=summary, formatter_class=layout, allow_abbrev=False
        )
        if chosen:
            module = import_module(f"bpfload.cli.{name}")
            command.epilog = _examples(getattr(module, "EXAMPLES", "")) or None
            module.configure(command)
            if hasattr(module, "configure_for"):
                module.configure_for(command, words)
            command.set_defaults(run_subcommand=module.run, subparser=command)
    return parser


def main() -> int:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # for what the terminal's encoding lacks
    # Imports make many objects and no garbage, and at exit there is no point in collecting.
    gc.set_threshold(100_000)
    try:
        return _run(sys.argv[1:])
    finally:
        gc.freeze()


def _run(words: list[str]) -> int:
    args = _parse(words)
    from bpfload.cli.output import report_error, warn  # which --version and --help do without

    if getattr(args, "command", None):  # a service's keeper, though, may be killed as it exits
        from bpfload.kernel.exiting import announce_exit

        announce_exit()
    gaps: list[str] = []

    def show(message: Warning | str, category: type[Warning], *_: object, **__: object) -> None:
        # Tracing ends while its last results are still being printed. Its gaps follow those.
        (gaps.append if category is GapWarning else warn)(str(message))

    def warn_of_gaps() -> None:
        sys.stdout.flush()
        for gap in gaps:
            warn(gap)

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("always", BpfWarning)
            warnings.showwarning = show
            try:
                status: int = args.run_subcommand(args)
            except SystemExit:  # a script's
                warn_of_gaps()
                raise
        warn_of_gaps()
        return status
    except CommandLineError as error:
        print(args.subparser.format_usage(), end="", file=sys.stderr)
        report_error(error)
        return 2
    except BpfError as error:
        report_error(error, verbose=bool(getattr(args, "verbose", False)))
        return 1
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except OSError as error:
        with suppress(OSError):
            sys.stdout.flush()  # the error may be another file's, and the results are wanted
        # Python would try to flush again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        if isinstance(error, BrokenPipeError):
            return 128 + signal.SIGPIPE
        is_full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG) and not error.filename
        what = "write standard output" if is_full else f"use {error.filename or 'a file'}"
        report_error(BpfError(f"cannot {what}", error.strerror or ""))
        return 1


def _parse(words: list[str]) -> argparse.Namespace:
    parser = build_parser([word for word in words[:1] if word in COMMANDS], words[1:])
    # argparse would hand the command's words to our own positional arguments.
    split = words.index("--") if "--" in words and words[0] in _TAKE_A_COMMAND else len(words)
    args, unknown = parser.parse_known_args(words[:split])
    if unknown:  # argparse would show bpfload's usage, and not the subcommand's
        _refuse(unknown, getattr(args, "subparser", parser))
    if split < len(words):
        args.command = words[split + 1 :]
    return args


def _refuse(unknown: Sequence[str], parser: argparse.ArgumentParser) -> None:
    from difflib import get_close_matches

    flags = [flag for flag in parser._option_string_actions if flag.startswith("--")]
    close = get_close_matches(unknown[0].partition("=")[0][:64], flags, n=2, cutoff=0.7)
    remedy = f"\n  try: {' or '.join(close)}" if close and unknown[0].startswith("-") else ""
    parser.error(f"unrecognized arguments: {printable(' '.join(unknown))}{remedy}")


def _examples(lines: str) -> str:
    return "examples:" + "".join(f"\n  {line}" for line in lines.splitlines()) if lines else ""
