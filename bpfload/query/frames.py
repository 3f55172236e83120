"""A query's results as tables of pandas, which is optional."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from bpfload.errors import UnsupportedError
from bpfload.query.counts import STATISTICS, Count
from bpfload.query.hits import Hit
from bpfload.query.request import STACK_KEYS, BoundSite, Request
from bpfload.query.rows import count_row, hit_row

try:
    import pandas
except ImportError as error:
    _REMEDY = "pip install 'bpfload[pandas]'"
    raise UnsupportedError("to_pandas() needs pandas", str(error), _REMEDY) from None

_OF_HIT = ("time_ns", "pid", "tid", "comm", "probe", "function")
_FIGURES = {
    "count": ("count",),
    "sum": ("count", "sum", "missing"),
    "stats": ("count", "sum", *STATISTICS, "missing"),
    "hist": ("low", "high", "count"),
}
# These are columns only if some row has them.
_MARKS = ("stack", "stack_complete", "truncated", "may_be_short", "may_be_over")

_Row = Mapping[str, Any]


def of_hits(places: Sequence[BoundSite], hits: Iterable[Hit]) -> pandas.DataFrame:
    """Make a row for each hit, with a column for each argument."""
    rows = list(map(hit_row, hits))
    names = (fetch.name for place in places for fetch in place.site.fetches)
    values = _values(rows, "args", names, _OF_HIT)
    return _table(_fields(rows, _OF_HIT) | values | _marks(rows))


def of_counts(request: Request, counts: Iterable[Count]) -> pandas.DataFrame:
    """Make a row for each key, or for each bucket of each key's histogram."""
    rows = list(map(count_row, counts))
    if request.aggregate == "hist":
        rows = [row | bucket for row in rows for bucket in _buckets(row)]
    figures = _FIGURES[request.aggregate]
    labels = (label for label, key in request.keys.items() if str(key) not in STACK_KEYS)
    return _table(_values(rows, "key", labels, figures) | _fields(rows, figures) | _marks(rows))


def _buckets(row: _Row) -> list[dict[str, Any]]:
    """The hits that had no value get a row without bounds."""
    missing = [{"low": None, "high": None, "count": row["missing"]}] if row["missing"] else []
    return [*row["buckets"], *missing]


def _fields(rows: Sequence[_Row], names: Iterable[str]) -> dict[str, list[Any]]:
    return {name: [row.get(name) for row in rows] for name in names}


def _values(
    rows: Sequence[_Row], field: str, names: Iterable[str], taken: Sequence[str]
) -> dict[str, list[Any]]:
    """One whose name another column has is called as in JSON, such as args.pid."""
    columns = _fields([row[field] for row in rows], dict.fromkeys(names))
    return {
        f"{field}.{name}" if name in (*taken, *_MARKS) else name: column
        for name, column in columns.items()
    }


def _marks(rows: Sequence[_Row]) -> dict[str, list[Any]]:
    return _fields(rows, (name for name in _MARKS if any(name in row for row in rows)))


def _table(columns: Mapping[str, list[Any]]) -> pandas.DataFrame:
    return pandas.DataFrame({name: _column(values) for name, values in columns.items()})


def _column(values: list[Any]) -> Any:
    """Left to itself, pandas would round integers to floats as soon as one is missing."""
    known = [value for value in values if value is not None]
    if not known or len(known) == len(values) or any(type(value) is not int for value in known):
        return pandas.Series(values)
    if min(known) >= -(1 << 63) and max(known) < 1 << 63:
        return pandas.Series(values, dtype="Int64")
    is_unsigned = min(known) >= 0 and max(known) < 1 << 64
    exact = pandas.Series(values, dtype=object)
    return exact.astype("UInt64") if is_unsigned else exact
