"""Runs a docs page.

A code block after a line such as `name.s`: is a file. In a console block, each "$ " line is a
command, and the lines after it are its output, in which "..." stands for anything.

`python tests/examples/pages.py docs/tutorial.md` rewrites the outputs that have changed.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_BLOCK = re.compile(
    r"(?:^`(?P<file>[\w.]+)`:\n)?^```(?P<kind>\w*)\n(?P<text>.*?)^```$", re.M | re.S
)


def commands(page, folder):
    """Write the page's files as they come, and give each command with its expected output."""
    for block in _BLOCK.finditer(page.read_text()):
        if block["file"]:
            (folder / block["file"]).write_text(block["text"])
        elif block["kind"] == "console":
            for entry in re.split(r"^\$ ", block["text"], flags=re.M)[1:]:
                yield entry.split("\n", 1)


def run(command, folder):
    path = os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"]
    environment = os.environ | {"PATH": path, "PYTHONUNBUFFERED": "1"}
    return subprocess.run(
        command.removeprefix("sudo "), shell=True, cwd=folder, env=environment, text=True,
        stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    ).stdout  # fmt: skip


def matches(expected, output):
    return re.fullmatch(re.escape(expected).replace(re.escape("..."), ".*"), output, re.S)


def refresh(page):
    with tempfile.TemporaryDirectory() as folder:
        for command, expected in commands(page, Path(folder)):
            output = run(command, folder)
            if not matches(expected, output):
                old, new = (f"$ {command}\n{text}" for text in (expected, output))
                page.write_text(page.read_text().replace(old, new, 1))


if __name__ == "__main__":
    refresh(Path(sys.argv[1]))
