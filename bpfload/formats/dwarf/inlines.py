"""Which functions are inlined at an address. Only the units that are asked about are read."""

from __future__ import annotations

from bisect import bisect_right

from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.units import Entry, Unit

_NESTED = ("inlined_subroutine", "lexical_block", "try_block", "catch_block")
_DEEPEST = 256
_Span = tuple[int, int, Entry]


class Inlines:
    def __init__(self, info: DebugInfo) -> None:
        self._info = info
        self._spans: dict[Unit | Entry, list[_Span]] = {}

    def at(self, address: int) -> list[str]:
        """Their linkage names, or else their plain names, innermost first."""
        scope: Unit | Entry | None = self._info.unit_at(address)
        names = []
        for _ in range(_DEEPEST):
            if scope is None:
                break
            if isinstance(scope, Entry) and scope.tag == "inlined_subroutine":
                names.append(scope.string("linkage_name") or scope.name)
            spans = self._inside(scope)
            index = bisect_right(spans, address, key=lambda span: span[0])
            scope = spans[index - 1][2] if index and address < spans[index - 1][1] else None
        return [name for name in reversed(names) if name]

    def _inside(self, scope: Unit | Entry) -> list[_Span]:
        """The address ranges of a unit's functions, or of the scopes directly within a scope."""
        if scope not in self._spans:
            if isinstance(scope, Unit):
                pending = list(scope.with_code("subprogram"))
            else:
                pending = list(scope.children(*_NESTED))
            spans = []
            for entry in pending:
                found = [
                    (start, end, entry) for start, end in lists.ranges(entry) if 0 < start < end
                ]
                spans += found
                if not found and entry.tag != "subprogram":
                    pending += entry.children(*_NESTED)
            self._spans[scope] = sorted(spans, key=lambda span: span[:2])
        return self._spans[scope]
