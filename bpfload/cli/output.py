"""Results go to stdout or a file, as text or JSON Lines. Diagnostics go to stderr."""

from __future__ import annotations

import argparse
import io
import os
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, TextIO

from bpfload.errors import BpfError, VerifierError
from bpfload.text import fitted, printable

if TYPE_CHECKING:
    from bpfload.kernel.attach.gaps import Gap
    from bpfload.kernel.output_file import OutputFile

_HOME, _ERASE_LINE, _ERASE_BELOW = "\x1b[H", "\x1b[K", "\x1b[J"
_USUAL_SCREEN = 80, 24  # for a terminal that does not know its size

Row = Mapping[str, object]  # a line of JSON, whose first field is its "kind"


class Output:
    """The sink of a command's results. A printer hands each over once, in both of its forms.

    Only one form is read, so pass generators where making the other would cost time.
    """

    def __init__(
        self, stream: TextIO, as_json: bool = False, file: OutputFile | None = None
    ) -> None:
        self.stream, self.is_json, self._file = stream, as_json, file
        # Whether results can be drawn over earlier ones.
        self.is_screen = not as_json and stream.isatty() and os.environ.get("TERM") != "dumb"
        self._has_drawn = False
        if as_json:
            import json

            self._encode = json.JSONEncoder(check_circular=False).encode

    def results(self, rows: Iterable[Row], lines: Iterable[str], keep: str = "") -> None:
        """Write a batch. Text is made safe for a terminal, but for the characters in `keep`."""
        self.stream.writelines(self._chosen(rows, lines, keep))

    def text_of(self, rows: Iterable[Row], lines: Iterable[str]) -> str:
        """Give what `results` would write."""
        return "".join(self._chosen(rows, lines, ""))

    def result(self, kind: str, fields: Row, *lines: str) -> None:
        self.results([{"kind": kind, **fields}], lines)

    def lines(self, lines: Iterable[str]) -> None:
        """Write text that has no rows, such as a heading."""
        self.results((), lines)

    def aside(self, lines: Iterable[str]) -> None:
        """Write text that is no result, such as the answer to a prompt. It avoids JSON's stream."""
        (Output(sys.stderr) if self.is_json else self).lines(lines)

    def screen_size(self) -> tuple[int, int]:
        """Give a screen's columns and rows, as they are now."""
        columns, rows = os.get_terminal_size(self.stream.fileno())
        return columns or _USUAL_SCREEN[0], max(rows or _USUAL_SCREEN[1], 3)

    def redraw(self, lines: Sequence[str]) -> None:
        """Replace all that a screen shows, with as much as fits."""
        columns, rows = self.screen_size()
        if len(lines) >= rows:
            lines = [*lines[: rows - 2], f"[{len(lines) - rows + 2} more lines]"]
        # What was there before, such as a warning, is scrolled away and not erased.
        start = _HOME if self._has_drawn else "\n" * (rows - 1) + _HOME
        self._has_drawn = True
        drawn = "".join(f"{_ERASE_LINE}{fitted(printable(line), columns)}\n" for line in lines)
        self.stream.write(start + drawn + _ERASE_BELOW)

    def warn_of_text(self, message: str) -> None:
        """Warn of what text leaves out, and what JSON has a row for."""
        if not self.is_json:
            self.flush()
            warn(message)

    def line(self, text: str = "") -> None:
        self.lines([text])

    def gaps(self, gaps: Iterable[Gap]) -> None:
        """Each gets a warning too. Whoever reads the rows, or the file, needs to know as well."""
        for gap in gaps:
            self.result("gap", gap_fields(gap), *self.remark(gap.message))
        self.flush()

    def remark(self, warning: str) -> list[str]:
        """The lines that repeat a warning in a file of results, which is read without it."""
        return [f"[{warning}]"] if self._file else []

    def begin(self) -> None:
        """Tracing has begun, so a file may lose what it held."""
        if self._file:
            self._file.begin()

    def flush(self) -> None:
        self.stream.flush()

    def _chosen(self, rows: Iterable[Row], lines: Iterable[str], keep: str) -> Iterator[str]:
        if self.is_json:
            return map(self._json_line, rows)
        return (printable(line, keep) + "\n" for line in lines)

    def _json_line(self, row: Row) -> str:
        line = self._encode(row)
        if "\\udc" in line:  # perhaps a byte that is not UTF-8, which JSON cannot hold
            from bpfload.lang.render import to_json

            line = self._encode(to_json(row))
        return line + "\n"


def gap_fields(gap: Gap) -> Row:
    return {"reason": gap.kind, "message": gap.message, "count": gap.count, **gap.details}


def add_output_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print JSON Lines")
    parser.add_argument("-o", "--output", metavar="FILE", help="write the results to FILE")


@contextmanager
def open_output(args: argparse.Namespace) -> Iterator[Output]:
    if args.output in (None, "-"):
        yield Output(sys.stdout, args.json)
        return
    from bpfload.cli.files import create_file

    with create_file(args.output, args) as file:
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
    if sys.stderr.isatty():
        from bpfload.progress import before_logging

        before_logging.append(_log_progress_to_terminal)


def _log_progress_to_terminal() -> None:
    import logging

    class Line(logging.Handler):
        def emit(self, record: logging.LogRecord) -> None:
            task, done, total = (vars(record)[key] for key in ("task", "done", "total"))
            text = f"{printable(task)}: {100 * done // total}%" if done < total else ""
            print(f"\r\x1b[K{text}", end="", file=sys.stderr, flush=True)

    logger = logging.getLogger("bpfload.progress")
    logger.setLevel(logging.INFO)
    logger.handlers = [Line()]
