"""Find the benchmarks, run them, and say which goals are hit and which are missed."""

from __future__ import annotations

import argparse
import compileall
import importlib
import os
import pkgutil
import platform
import sys
import tempfile
from pathlib import Path
from types import ModuleType

from benchmarks import report
from benchmarks.harness import HERE
from benchmarks.measure import Figures, WrongAnswer, measure, medians


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the modules whose names contain one")
    parser.add_argument("--scale", type=int, default=1, help="run again with N times the work")
    parser.add_argument("--turns", type=int, help="runs of each contestant")
    parser.add_argument("--alone", action="store_true", help="leave out the peers and the goals")
    options = parser.parse_args()
    sys.path += [str(HERE.parent / "tests"), str(HERE.parent / "kernel-fixtures")]
    importlib.import_module("support.machine").keep_mounts_private()
    modules = _discover(options.names)
    if not modules:
        parser.error("no benchmark has such a name")

    # pip compiles a package as it installs it, so no contestant should pay for that here.
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
    compileall.compile_dir(HERE.parent / "bpfload", quiet=2)
    print(f"Linux {platform.release()}, {os.cpu_count()} x {_cpu_model()}, ", end="")
    print(f"Python {platform.python_version()}. Figures are medians.")

    hits: list[bool] = []
    failed = []
    for module in modules:
        try:
            _run_module(module, options, hits)
        except WrongAnswer as error:
            print(f"  FAILED: {error}")
            failed.append(module.__name__)
    print(f"\n{sum(hits)} hit, {len(hits) - sum(hits)} missed, {len(failed)} failed", *failed)
    return 1 if failed else 0


def _discover(wanted: list[str]) -> list[ModuleType]:
    names = [found.name for found in pkgutil.iter_modules([str(HERE)]) if found.name[0] != "_"]
    chosen = [name for name in names if not wanted or any(word in name for word in wanted)]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in chosen]
    return [module for module in modules if hasattr(module, "rows")]


def _run_module(module: ModuleType, options: argparse.Namespace, hits: list[bool]) -> None:
    unscaled: dict[int, Figures] = {}
    for scale in sorted({1, options.scale}):
        with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
            for number, row in enumerate(module.rows(scale, Path(scratch))):
                print(f"\n{row.title}  [{module.__name__.rpartition('.')[2]}]", flush=True)
                if options.alone:
                    row = row._replace(contestants=row.contestants[:1], goals=(), warm_up=False)
                runs = measure(row, Path(scratch), options.turns)
                print(report.table(runs))
                middle = {name: medians(figures) for name, figures in runs.items()}
                subject = row.contestants[0].name
                if scale == 1:
                    unscaled[number] = middle[subject]
                    verdicts = [report.verdict(goal, middle) for goal in row.goals]
                else:
                    verdicts = [report.growth(subject, unscaled[number], middle[subject], scale)]
                for hit, text in verdicts:
                    print(f"  {'hit ' if hit else 'MISS'}  {text}", flush=True)
                    hits.append(hit)


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


if __name__ == "__main__":
    sys.exit(main())
