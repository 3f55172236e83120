"""Run a row's contestants in turn, and check every answer."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import tempfile
import traceback
from collections.abc import Sequence
from pathlib import Path

from benchmarks.harness import SECTION_VARIABLE, Contestant, Outcome, Row, compile_native

Figures = dict[str, float]
Runs = dict[str, list[Figures]]  # each contestant's figures at each turn
_SHOWN_CHARACTERS = 2000


class WrongAnswer(Exception):
    pass


def measure(rows: Sequence[tuple[Row, Path]], turns: int | None = None) -> list[Runs]:
    """Each row runs in its folder. Alternating spreads the machine's noise evenly."""
    runs: list[Runs] = [{contestant.name: [] for contestant in row.contestants} for row, _ in rows]
    for row, scratch in rows:
        for contestant in row.contestants:
            if row.warm_up and contestant.turns is None:
                _run(contestant, scratch)
    for turn in range(turns or rows[0][0].turns):
        for (row, scratch), own in zip(rows, runs, strict=True):
            for contestant in row.contestants:
                if contestant.turns is None or turn < contestant.turns:
                    own[contestant.name].append(_run(contestant, scratch))
    return runs


def medians(runs: list[Figures]) -> Figures:
    return {name: statistics.median(run[name] for run in runs) for name in runs[0]}


def _run(contestant: Contestant, scratch: Path) -> Figures:
    if contestant.prepare:
        contestant.prepare()
    with tempfile.TemporaryDirectory() as folder:
        whole, section, out, err = (Path(folder, n) for n in ("whole", "section", "out", "err"))
        # Files, since a pipe would have this process compete for a CPU.
        with open(out, "wb") as stdout, open(err, "wb") as stderr:
            status = subprocess.call(
                [compile_native("launcher.c"), whole, *map(str, contestant.command)],
                stdin=subprocess.DEVNULL,
                stdout=stdout,
                stderr=stderr,
                cwd=scratch,
                env={**os.environ, **contestant.environment, SECTION_VARIABLE: str(section)},
            )
        outcome = Outcome(out.read_text(errors="replace"), err.read_text(errors="replace"))
        complaint = outcome.stderr[-_SHOWN_CHARACTERS:]
        if status:
            raise WrongAnswer(f"{contestant.name} ended with status {status}\n{complaint}")
        figures: Figures = json.loads(whole.read_text())
        if section.exists():
            spans = [float(word) for word in section.read_text().split()]
            figures.update(wall=sum(spans[::2]), cpu=sum(spans[1::2]))
    try:
        return {**figures, **(contestant.check(outcome) or {})}
    except Exception as error:
        where = traceback.format_exc(limit=-1)
        raise WrongAnswer(f"{contestant.name} gave a wrong answer\n{where}{complaint}") from error
