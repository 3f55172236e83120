"""Results go to stdout or a file, as text or JSON Lines. Diagnostics go to stderr."""

from __future__ import annotations

import argparse
import io
import sys
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from bpfload.cli.files import OutputFile
from bpfload.errors import BpfError, VerifierError
from bpfload.errors import CommandLineError as CommandLineError
from bpfload.text import printable

if TYPE_CHECKING:
    from bpfload.kernel.attach.gaps import Gap

_LONGEST_BAR = 40


class Output:
    """`json` says which the user asked for: `row`s, or `line`s and `table`s."""

    def __init__(
        self, stream: TextIO, as_json: bool = False, file: OutputFile | None = None
    ) -> None:
        self.stream, self.json, self._file = stream, as_json, file
        if as_json:
            import json

            self._encode = json.JSONEncoder().encode

    def begin(self) -> None:
        """Tracing has begun, so a file may lose what it held."""
        if self._file:
            self._file.begin()

    def row(self, kind: str, /, **fields: object) -> None:
        line = self._encode({"kind": kind, **fields})
        if "\\udc" in line:  # perhaps a byte that is not UTF-8, which JSON cannot hold
            from bpfload.lang.codec import to_json

            line = self._encode(to_json({"kind": kind, **fields}))
        self.stream.write(line + "\n")

    def line(self, text: str = "") -> None:
        self.stream.write(printable(text) + "\n")

    def table(
        self, heads: Sequence[str], rows: Iterable[Sequence[object]], indent: str = ""
    ) -> None:
        """A column of numbers is set to the right."""
        body = list(rows)
        cells = [
            [printable(str(cell)) for cell in row] for row in ([heads] if heads else []) + body
        ]
        widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
        numeric = [all(type(cell) is int for cell in column) for column in zip(*body, strict=True)]
        for row in cells if body else ():
            parts = zip(row, widths, numeric, strict=True)
            padded = (text.rjust(w) if right else text.ljust(w) for text, w, right in parts)
            self.stream.write((indent + "  ".join(padded)).rstrip() + "\n")

    def bars(self, rows: Sequence[tuple[str, int]], indent: str = "  ") -> None:
        most = max([1, *(count for _, count in rows)])
        width = max((len(label) for label, _ in rows), default=0)
        drawn = ([label.rjust(width), n, "#" * -(-_LONGEST_BAR * n // most)] for label, n in rows)
        self.table([], drawn, indent)

    def gaps(self, gaps: Iterable[Gap]) -> None:
        """Each has had its warning. Whoever reads the rows, or the file, needs to know as well."""
        for gap in gaps:
            if self.json:
                fields = {"reason": gap.kind, "message": gap.message, "count": gap.count}
                self.row("gap", **fields, **gap.details)
            else:
                self.remark(gap.message)
        self.flush()

    def remark(self, text: str) -> None:
        """Repeat a warning in a file of results, which is read without it."""
        if self._file:
            self.line(f"[{text}]")

    def flush(self) -> None:
        self.stream.flush()


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the results to FILE")


@contextmanager
def open_output(args: argparse.Namespace) -> Iterator[Output]:
    if args.output in (None, "-"):
        yield Output(sys.stdout, args.json)
        return
    with OutputFile(args.output, args) as file:
        stream = io.TextIOWrapper(file, "utf-8", "backslashreplace", line_buffering=file.isatty())
        try:
            yield Output(stream, args.json, file)
        finally:
            stream.detach()  # this flushes, and leaves the file to decide how it closes


def note(message: str) -> None:
    print("bpfload: " + printable(message, keep="\n\t"), file=sys.stderr)


def warn(message: str) -> None:
    note(f"warning: {message}")


def report_error(error: BpfError, *, verbose: bool = False) -> None:
    if verbose and isinstance(error, VerifierError):
        print(printable(error.log.rstrip(), keep="\n\t"), file=sys.stderr)
    note(str(error))


def show_progress() -> None:
    """Let long work, such as a search of all the kernel's debug info, show itself on a terminal."""
    if not sys.stderr.isatty():
        return
    import logging

    class Line(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            task, done, total = (vars(record)[key] for key in ("task", "done", "total"))
            text = f"{printable(task)}: {100 * done // total}%" if done < total else ""
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    logger = logging.getLogger("bpfload.progress")
    logger.setLevel(logging.INFO)
    logger.handlers = [Line()]
