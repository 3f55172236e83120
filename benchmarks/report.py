"""Figures and verdicts as text."""

from __future__ import annotations

import statistics
from collections.abc import Iterator

from benchmarks import peers
from benchmarks.harness import Goal, Row
from benchmarks.measure import Figures, Runs, medians

Verdict = tuple[str, str]  # "hit", "tie", "MISS" or "lose", and why

_GROWING = ("wall", "cpu", "memory")
_CLEARLY_MORE = 1.05


def table(runs: Runs) -> str:
    middle = {name: medians(turns) for name, turns in runs.items()}
    columns = list(dict.fromkeys(figure for figures in middle.values() for figure in figures))
    lines = [["", *columns, "wall, least to most", "turns"]]
    for name, figures in middle.items():
        walls = [turn["wall"] for turn in runs[name]]
        cells = [_amount(c, figures[c]) if c in figures else "" for c in columns]
        spread = f"{_amount('wall', min(walls))} to {_amount('wall', max(walls))}"
        lines.append([name, *cells, spread, str(len(walls))])
    first, *widths = (max(map(len, column)) for column in zip(*lines, strict=True))
    return "\n".join(
        "  " + "   ".join([name.ljust(first), *map(str.rjust, cells, widths)])
        for name, *cells in lines
    )


def verdict(goal: Goal, runs: Runs) -> Verdict:
    subject = goal.subject or next(iter(runs))
    values = [turn[goal.figure] for turn in runs[subject]]
    value = max(values) if goal.is_of_none else statistics.median(values)
    if goal.peer is None:
        found, limit = _amount(goal.figure, value), _amount(goal.figure, goal.at_most)
    else:
        value /= medians(runs[goal.peer])[goal.figure]
        found, limit = f"{_ratio(value)} of {goal.peer}'s", _ratio(goal.at_most)
    word = "hit" if value <= goal.at_most else "MISS"
    return word, f"{subject}'s {goal.figure} is {found}; at most {limit}"


def defeats(row: Row, runs: Runs) -> Iterator[Verdict]:
    """Each peer that is ahead of the row's first contestant in anything, with or without a goal."""
    middle = {name: medians(turns) for name, turns in runs.items()}
    ours, *others = middle
    # Where the goals are about something else, the command's own cost is that of its scaffolding.
    figures = dict.fromkeys(goal.figure for goal in row.goals)
    if not figures or not figures.keys().isdisjoint(_GROWING):
        figures |= dict.fromkeys(_GROWING)
    for peer in (name for name in others if any(word in name for word in peers.NAMES)):
        if behind := [
            f"{figure} {_amount(figure, own)} to {_amount(figure, theirs)}"
            for figure in figures
            if (own := middle[ours].get(figure, 0))
            > _CLEARLY_MORE * (theirs := middle[peer].get(figure, own))
            >= 0
        ]:
            yield "lose", f"{ours} is behind {peer}: {', '.join(behind)}"


def growth(name: str, small: list[Figures], large: list[Figures], scale: int) -> Verdict:
    """Work without a fixed cost grows by just `scale`, so that noise alone would decide.

    It is a tie where the median grows by more, but the turns of the two sizes overlap.
    """
    factors = {figure: medians(large)[figure] / medians(small)[figure] for figure in _GROWING}
    found = ", ".join(f"{figure} x{factor:.1f}" for figure, factor in factors.items())
    overlap = all(
        min(turn[figure] for turn in large) <= scale * max(turn[figure] for turn in small)
        for figure in _GROWING
    )
    word = "hit" if max(factors.values()) <= scale else "tie" if overlap else "MISS"
    return word, f"{name} grows by {found}; at most x{scale}"


def _ratio(value: float) -> str:
    return f"1/{1 / value:.1f}" if 0 < value < 0.25 else f"{value:.2f}"


def _amount(figure: str, value: float) -> str:
    if figure == "memory":
        return f"{value / 1e6:,.1f} MB"
    if figure in ("wall", "cpu"):
        return f"{value:,.2f} s" if value >= 1 else f"{value * 1e3:.1f} ms"
    return f"{value:,.0f}" if abs(value) >= 1000 else f"{value:.4g}"
