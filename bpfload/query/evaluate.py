"""Goes with its last caller."""

from bpfload.lang.matching import PATTERN_TEXT
from bpfload.query.aggregates import UNDECIDED

__all__ = ["PATTERN_TEXT", "UNDECIDED"]
