"""Goes with its last caller."""

from bpfload.lang.nodes import walk
from bpfload.lang.parser import parse_expression
from bpfload.lang.syntax import Name, Operation

__all__ = ["Name", "Operation", "parse_expression", "walk"]
