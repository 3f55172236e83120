"""Prints records through the extension once they come too fast for Python."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Generic, TypeVar

from bpfload._native import Form, write_rows
from bpfload.cli.output import Output
from bpfload.lang.values import Packed

if TYPE_CHECKING:
    from bpfload.lang.forms import Steps

P = TypeVar("P", bound=Packed)

FLOOD = 32  # records in a batch. For fewer, importing and making forms would not pay
_AT_ONCE = 4096  # rows, so that a long backlog is never all text at one time
_BEFORE_A_FORM = 8  # rows of one kind, which cost about as much as making its form
NO_NUMBER = -1


class FloodWriter(Generic[P]):
    """Records of one kind share a form. Its number is the u32 at `number_offset`, if there is one.

    `row_of` writes a record's row in Python. It gets the first records of each kind, and any that
    a form declines. `steps_of` gets the last of those first ones, and may have no steps for it.
    """

    def __init__(
        self,
        output: Output,
        row_of: Callable[[P], str],
        steps_of: Callable[[P], Steps | None],
        number_offset: int = NO_NUMBER,
    ) -> None:
        self._output, self._row_of, self._steps_of = output, row_of, steps_of
        self._number_offset = number_offset
        self._forms: dict[int, Form | None] = {}
        self._seen = Counter[int]()  # the rows that Python has written

    def write(self, records: Sequence[P | bytes], make: Callable[[bytes], P] | None = None) -> None:
        """`make` turns those that are only bytes into records, where Python needs them."""
        for start in range(0, len(records), _AT_ONCE):
            some = list(records[start : start + _AT_ONCE])
            rows = write_rows(some, self._forms, self._number_offset, self._row, make)
            self._output.stream.write(rows)

    def forget(self) -> None:
        """The rows are to look different from now on. `row_of` may call this."""
        self._forms.clear()
        self._seen.clear()

    def _row(self, record: P) -> str:
        row, at = self._row_of(record), self._number_offset
        number = 0 if at == NO_NUMBER else int.from_bytes(bytes(record)[at : at + 4], "little")
        self._seen[number] += 1
        if self._seen[number] == _BEFORE_A_FORM:
            steps = self._steps_of(record)
            self._forms[number] = Form(tuple(steps)) if steps else None
        return row
