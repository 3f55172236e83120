"""The ready tools. Each file here is a script, which is read without being run."""

from __future__ import annotations

import ast
import os
import re
from functools import cached_property

from bpfload.errors import UsageError, suggest
from bpfload.tuples import NamedTuple

_FOLDER = os.path.dirname(__file__)
_OPTION = re.compile(r"^([A-Z][A-Z_]*)(?:: [^=]+)? = (.+?)  # (.+)$", re.MULTILINE)


class ToolOption(NamedTuple):
    """A constant of a tool's first paragraph of code. One whose default is "" must be given."""

    name: str
    default: object
    help: str


class ReadyTool:
    """A script that comes with bpfload. It serves as a path, as in `bpfload.load(tool)`."""

    def __init__(self, name: str) -> None:
        self.name, self.path = name, os.path.join(_FOLDER, f"{name}.py")

    def __fspath__(self) -> str:
        return self.path

    def __repr__(self) -> str:
        return f"<tool {self.name}: {self.summary}>"

    @cached_property
    def source(self) -> str:
        with open(self.path, encoding="utf-8") as file:
            return file.read()

    @property
    def help(self) -> str:
        return self.source.split('"""')[1].strip()

    @property
    def summary(self) -> str:
        return self.help.partition("\n")[0]

    @property
    def options(self) -> list[ToolOption]:
        paragraph = next((p for p in self.source.split("\n\n") if _OPTION.match(p)), "")
        return [
            ToolOption(name, ast.literal_eval(default), about)
            for name, default, about in _OPTION.findall(paragraph)
        ]


def find_tools() -> list[ReadyTool]:
    """List the ready tools, by name."""
    files = sorted(os.listdir(_FOLDER))
    return [ReadyTool(file[:-3]) for file in files if file.endswith(".py") and file[0] != "_"]


def find_tool(name: str) -> ReadyTool:
    """Give the ready tool of this name. Its options are the `constants` of `bpfload.load`."""
    tools = {tool.name: tool for tool in find_tools()}
    if name not in tools:
        raise UsageError(f"there is no tool {name!r}", remedy=suggest(name, tools))
    return tools[name]
