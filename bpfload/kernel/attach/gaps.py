"""Gaps: what a session knows that it has not seen, which its user must be told."""

from __future__ import annotations

from collections.abc import Mapping

from bpfload.tuples import NamedTuple


class Gap(NamedTuple):
    """One reason why results may be short."""

    kind: str  # a word for programs to tell gaps apart, such as "missed_hits"
    message: str  # a whole sentence for people
    count: int | None = None  # type: ignore[assignment]  # how many hits, where that is known
    details: Mapping[str, object] = {}  # further fields of its JSON row
    times: int = 1  # how often it has happened, where the hits are not known
    seconds: float = 0  # for how long at most, in all, where that is known
    lasts: bool = False  # it will go on until somebody acts

    def __str__(self) -> str:
        return self.message
