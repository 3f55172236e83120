"""Reads and runs the examples on a page of the manual. docs/internals/testing.md has the rules.

`python -m tests.examples.pages docs/guide/tutorial.md` rewrites the outputs that have changed.
"""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple
from xml.etree import ElementTree

CHECKOUT = Path(__file__).resolve().parents[2]
PAGES = sorted(
    [*CHECKOUT.glob("docs/**/*.md"), CHECKOUT / "README.md", CHECKOUT / "examples/README.md"]
)
APP = CHECKOUT / "examples/demo/server.c"
GUEST_MARK, NOT_RUN_MARK, SLOW_MARK = "in a guest", "not run: ", "slow: "

_BLOCK = re.compile(
    r"(?:^<!-- (?P<mark>[^\n]*?) -->\n)?(?:^`(?P<file>[\w.-]+)`:\n)?"
    r"^```(?P<kind>\w*)\n(?P<text>.*?)^```$(?:\n+```output\n(?P<output>.*?)^```$)?",
    re.M | re.S,
)
_ANY_FENCE = re.compile(r"^[\s>]*(?:```|~~~)", re.M)
_PICTURE = re.compile(r"^!\[.*\]\((.*\.svg)\)$", re.M)
_WHOLE_SYSTEM = re.compile(r"bpfload .*(?:doctor| -a\b| --all\b)|system_wide=True")
_DURATION = r"\b\d+(?:\.\d+)?[num]?s\b"
_SHARES = r" *\d+\.\d\d% +\d+\.\d\d% +\d+"  # how a row of a profile starts
# What differs from run to run: how it looks on a page, and what that stands for.
_VARYING = {
    r"\.\.\.": r".*",
    _DURATION: _DURATION,
    _SHARES: _SHARES,
    r" *\b\d+\.\d{3,}": r" *\d+\.\d+",  # a time
    r"\b4242\b": r"\d+",  # a process
    r"\b0x[0-9a-f]{12}\b": r"0x[0-9a-f]+",  # an address
}
# A background job that outlived a failed command would keep the output's pipe open.
_SHELL_PRELUDE = """sudo() { "$@"; }; trap 'kill $(jobs -p) 2> /dev/null || :' EXIT\n"""


class PageError(Exception):
    """A block that would go untested."""


class File(NamedTuple):
    name: str
    text: str


class Command(NamedTuple):
    line: int
    language: str  # "sh" or "python"
    text: str
    output: str | None  # None where the page shows none
    in_guest: bool

    @property
    def needs_root(self):
        return self.language == "python" or bool(re.search(r"\bsudo ", self.text))


def read(page):
    """The text of a page, with a console block in place of each picture of a terminal."""
    return _PICTURE.sub(
        lambda picture: f"```console\n{_text_in(page.parent / picture[1])}```", page.read_text()
    )


def _text_in(picture):
    lines = {}
    for piece in ElementTree.parse(picture).iterfind(".//{*}text"):
        lines[piece.get("y")] = lines.get(piece.get("y"), "") + piece.text
    return re.sub(r"\[\d+\]", "[4242]", "".join(lines.values()).replace("\xa0", " "))


def steps(page):
    """The Files and Commands in the text of a page, in order."""
    if stray := _ANY_FENCE.search(_BLOCK.sub("", page)):
        raise PageError(f"a fence is indented, unclosed or unusual: {stray[0]!r}")
    found = []
    for block in _BLOCK.finditer(page):
        line, mark = page.count("\n", 0, block.start("kind")) + 1, block["mark"]
        if mark and mark.startswith(NOT_RUN_MARK):
            continue
        if mark not in (None, GUEST_MARK):
            raise PageError(f"line {line}: the marks are {GUEST_MARK!r} and '{NOT_RUN_MARK}WHY'")
        if block["file"]:
            found.append(File(block["file"], block["text"]))
            continue
        for language, text, output in _commands(block, line):
            if not mark and _WHOLE_SYSTEM.search(text):
                raise PageError(f"line {line}: put <!-- {GUEST_MARK} --> above this block")
            found.append(Command(line, language, text, output, in_guest=bool(mark)))
    for index, step in enumerate(found):
        if isinstance(step, File) and not any(step.name in use.text for use in found[index + 1 :]):
            raise PageError(f"no later block uses {step.name}")
    return found


def _commands(block, line):
    if block["kind"] == "console" and block["text"].startswith("$ "):
        entries = re.findall(r"^\$ ((?:.*\\\n)*.*)\n((?:(?!\$ ).*\n)*)", block["text"], re.M)
        return [("sh", command, output) for command, output in entries]
    if block["kind"] in ("sh", "python"):
        return [(block["kind"], block["text"], block["output"])]
    raise PageError(
        f"line {line}: nothing runs this block. Make it console, sh or python, name it as a file, "
        f"or put <!-- {NOT_RUN_MARK}WHY --> above it"
    )


def prepare(folder, app):
    """What every page may assume: examples/, as in a clone, and ./app."""
    (folder / "examples").symlink_to(CHECKOUT / "examples")
    (folder / "app").write_bytes(app.read_bytes())
    (folder / "app").chmod(0o755)


def run(command, folder):
    if command.language == "python":
        argv = [sys.executable, "-c", command.text]
    else:
        argv = ["bash", "-e", "-o", "pipefail", "-c", _SHELL_PRELUDE + command.text]
    environment = os.environ | {
        "PATH": os.path.dirname(sys.executable) + os.pathsep + os.environ["PATH"],
        "PYTHONUNBUFFERED": "1",
        "PERF_BUILDID_DIR": str(folder / ".debug"),
    }
    return subprocess.run(
        argv, cwd=folder, env=environment, text=True,
        stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
    )  # fmt: skip


def matches(shown, output):
    if re.search(f"{_DURATION}|{_SHARES}", shown):  # the widths of a table's columns vary with them
        shown, output = (re.sub(r"(?m)^ +| (?= )", "", text) for text in (shown, output))
    pattern = ""
    for index, part in enumerate(re.split(f"({'|'.join(_VARYING)})", shown)):
        varying = (meaning for look, meaning in _VARYING.items() if re.fullmatch(look, part))
        pattern += next(varying) if index % 2 else re.escape(part)
    return bool(re.fullmatch(pattern, output, re.S))


def went_as_shown(command, result):
    """A command may fail only where the page shows bpfload's error."""
    if result.returncode and not re.search(r"^bpfload: (?!warning)", command.output or "", re.M):
        return False
    return command.output is None or matches(command.output, result.stdout)


def refresh(page):
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        subprocess.run(["gcc", "-O2", "-g", APP, "-o", folder / "built"], check=True)
        prepare(folder, folder / "built")
        for step in steps(page.read_text()):
            if isinstance(step, File):
                (folder / step.name).write_text(step.text)
            elif not step.in_guest:
                output = run(step, folder).stdout
                if step.output is not None and not matches(step.output, output):
                    before, start, after = page.read_text().partition(step.text)
                    page.write_text(
                        before + start + after.replace("\n" + step.output, "\n" + output, 1)
                    )


if __name__ == "__main__":
    refresh(Path(sys.argv[1]))
