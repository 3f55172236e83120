"""What requests.c does, and scripts in files that probe it."""

import textwrap
from pathlib import Path

import support

SOURCE = Path(__file__).with_name("requests.c")
PATHS = ["/index.html", "/upload", "/\033[2Jgone\n", None]
SIZES = [1200, 9000, 0, 5000]
RESULTS = [200, 200, -2, -2]


def program():
    return support.compile_native(SOURCE, "-pthread", "-fno-omit-frame-pointer")


def script(folder, body, name="script.py"):
    """The body's first line is line 2. APP is the program."""
    path = folder / name
    header = f"from bpfload.script import *; APP = {str(program())!r}"
    path.write_text(header + textwrap.dedent(body))
    return path


def line_of(path, text):
    (number,) = (n for n, line in enumerate(path.read_text().splitlines(), 1) if text in line)
    return number


def entries(result, name):
    rows = (row for row in result.rows("entry") if row["map"] == name)
    return {tuple(r["key"]) if isinstance(r["key"], list) else r["key"]: r["value"] for r in rows}


def events(result):
    return [row["value"] for row in result.rows("event")]
