"""Lays text out in columns. Every table that bpfload prints goes through here."""

from __future__ import annotations

from collections.abc import Container, Iterable, Iterator, Sequence

from bpfload.text import printable, width


class Columns:
    """The widths and alignment of a table's columns. `right` has the indexes of some of them."""

    def __init__(
        self, widths: Iterable[int], right: Container[int] = (), indent: str = "", gap: str = "  "
    ) -> None:
        self.widths, self._right, self._indent, self._gap = list(widths), right, indent, gap

    def widen(self, cells: Iterable[str]) -> None:
        """Make room for a row."""
        self.widths = list(map(max, self.widths, map(width, cells)))

    def line(self, cells: Iterable[str]) -> str:
        """A cell that is too wide is shown whole, and pushes the later ones aside."""
        padded = []
        for index, (cell, columns) in enumerate(zip(cells, self.widths, strict=True)):
            size = columns if cell.isascii() else columns + len(cell) - width(cell)
            padded.append(cell.rjust(size) if index in self._right else cell.ljust(size))
        return (self._indent + self._gap.join(padded)).rstrip()


def table(
    heads: Sequence[str],
    rows: Iterable[Sequence[object]],
    indent: str = "",
    right: Container[int] | None = None,
) -> Iterator[str]:
    """The lines of a table, or none if it has no rows. By default, integers go to the right."""
    if not (body := list(rows)):
        return
    if right is None:
        numeric = (all(type(cell) is int for cell in cells) for cells in zip(*body, strict=True))
        right = {index for index, is_numeric in enumerate(numeric) if is_numeric}
    texts = [[printable(str(cell)) for cell in row] for row in ([heads, *body] if heads else body)]
    columns = Columns((max(map(width, cells)) for cells in zip(*texts, strict=True)), right, indent)
    yield from map(columns.line, texts)
