"""bpfload tools"""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence
from itertools import takewhile

from bpfload.cli import common
from bpfload.cli import run as run_command
from bpfload.cli.exporting import add_export_arguments
from bpfload.cli.objects import add_kernel_arguments
from bpfload.cli.output import add_output_arguments, open_output, report_error
from bpfload.errors import CommandLineError, UsageError, suggest
from bpfload.table import table
from bpfload.tools import ReadyTool, ToolOption, find_tool, find_tools
from bpfload.units import seconds

EXAMPLES = """\
bpfload tools
bpfload tools opensnoop --help
bpfload tools opensnoop --failed -- ./app
bpfload tools opensnoop --source > mine.py"""

_SHORT_FLAGS = {"BINARY": ["-x"]}  # as the other commands have them


def configure(parser: argparse.ArgumentParser) -> None:
    about = "the tool to run; without it, all are listed"
    parser.add_argument("tool", nargs="?", metavar="NAME", help=about)
    parser.add_argument("--source", action="store_true", help="print the tool's script, to copy")
    about = "print the tables every S seconds"
    parser.add_argument("--interval", type=common.positive(seconds), metavar="S", help=about)
    about = "make a table, or the buffer `events`, larger"
    parser.add_argument("--map-size", action="append", default=[], metavar="MAP=N", help=about)
    add_kernel_arguments(parser)
    add_export_arguments(parser)
    add_output_arguments(parser)
    common.add_target_arguments(parser)


def configure_for(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Add the options of the tool that the words name."""
    tools, ours = {tool.name: tool for tool in find_tools()}, list(takewhile("--".__ne__, words))
    if ours and not ours[0].startswith("-") and ours[0] not in tools:
        # Its options would be refused first, and with less reason.
        remedy = suggest(ours[0], tools)
        report_error(UsageError(f"there is no tool {ours[0]!r}", remedy=remedy))
        parser.exit(2)
    if (tool := next((tools[word] for word in ours if word in tools), None)) is None:
        return
    # argparse has no public way to change an argument.
    [name] = (action for action in parser._actions if action.dest == "tool")
    name.nargs, name.help = None, argparse.SUPPRESS
    needed = [option.name for option in tool.options if option.default == ""]
    parser.prog += f" {tool.name}"
    parser.usage = " ".join(["%(prog)s", *needed, "[OPTION...] TARGET"])
    parser.description, parser.epilog = tool.help, None
    parser.conflict_handler = "resolve"  # a tool that reports for itself has its own --interval
    group = parser.add_argument_group(f"options of {tool.name}")
    for option in tool.options:
        if option.name not in needed or "--source" not in ours:
            _add_option(group.add_argument, option)


def _add_option(add: Callable[..., object], option: ToolOption) -> None:
    name, default, about = option.name, option.default, option.help.replace("%", "%%")
    flags = *_SHORT_FLAGS.get(name, ()), "--" + name.lower().replace("_", "-")
    about += f" ({default})" if default else ""
    if default == "":
        add(name, help=about)
    elif default is False:
        add(*flags, dest=name, action="store_const", const="true", help=about)
    elif isinstance(default, int):
        add(*flags, dest=name, type=common.positive(int), metavar="N", help=about)
    elif isinstance(default, float):
        add(*flags, dest=name, type=common.positive(seconds), metavar="S", help=about)
    else:
        add(*flags, dest=name, help=about)


def run(args: argparse.Namespace) -> int:
    if args.tool is None:
        return _list(args)
    tool = find_tool(args.tool)
    if args.source:
        with open_output(args) as out:
            out.begin()
            lines = tool.source.splitlines()
            out.results([{**_row(tool), "source": tool.source}], lines)
        return 0
    given = {option.name: getattr(args, option.name) for option in tool.options}
    settings = [f"--set={name}={value}" for name, value in given.items() if value is not None]
    # Finding the terminal's width would cost imports.
    of_run = argparse.ArgumentParser(formatter_class=args.subparser.formatter_class)
    run_command.configure(of_run)
    return run_command.run(of_run.parse_args([*settings, tool.path], args))


def _list(args: argparse.Namespace) -> int:
    if args.source or common.has_target(args):
        raise CommandLineError("no tool is named", remedy="`bpfload tools`, which lists them")
    tools = find_tools()
    with open_output(args) as out:
        out.begin()
        out.results(
            map(_row, tools), table(["TOOL", "SHOWS"], [(t.name, t.summary) for t in tools])
        )
    return 0


def _row(tool: ReadyTool) -> dict[str, object]:
    options = [option._asdict() for option in tool.options]
    fields = {"name": tool.name, "summary": tool.summary, "path": tool.path, "options": options}
    return {"kind": "tool", **fields}
