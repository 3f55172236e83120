"""bpfload tools"""

from __future__ import annotations

import argparse
from collections.abc import Sequence

from bpfload.cli import common
from bpfload.cli import run as run_command
from bpfload.cli.objects import add_kernel_arguments
from bpfload.cli.output import add_output_arguments, open_output
from bpfload.errors import CommandLineError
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
    add_output_arguments(parser)
    common.add_target_arguments(parser)


def configure_for(parser: argparse.ArgumentParser, words: Sequence[str]) -> None:
    """Add the options of the tool that the first word names."""
    tool = next((tool for tool in find_tools() if tool.name in words[:1]), None)
    if tool is None:
        return
    parser.description, parser.epilog = tool.help, None
    parser.prog += f" {tool.name}"
    parser.usage = (
        "%(prog)s "
        + "".join(f"{o.name} " for o in tool.options if o.default == "")
        + "[OPTION...] TARGET"
    )
    parser.conflict_handler = "resolve"  # a tool that reports for itself has its own --interval
    group = parser.add_argument_group(f"options of {tool.name}")
    for option in tool.options:
        name, default, about = option.name, option.default, option.help.replace("%", "%%")
        flags = *_SHORT_FLAGS.get(name, ()), "--" + name.lower().replace("_", "-")
        if default == "":
            group.add_argument(name, nargs="?", help=about)
        elif default is False:
            group.add_argument(*flags, dest=name, action="store_const", const="true", help=about)
        else:
            about += f" ({default})" if default else ""
            metavar = {int: "N", float: "S"}.get(type(default), name)
            group.add_argument(*flags, dest=name, metavar=metavar, help=about)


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
    settings = [word for option in tool.options for word in _setting(option, args)]
    # Finding the terminal's width would cost imports.
    of_run = argparse.ArgumentParser(formatter_class=args.subparser.formatter_class)
    run_command.configure(of_run)
    return run_command.run(of_run.parse_args([*settings, tool.path], args))


def _setting(option: ToolOption, args: argparse.Namespace) -> list[str]:
    if (value := getattr(args, option.name, None)) is not None:
        return [f"--set={option.name}={value}"]
    if option.default == "":
        remedy = f"bpfload tools {args.tool} {option.name} ..."
        raise CommandLineError(f"{args.tool} needs {option.help}", remedy=remedy)
    return []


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
