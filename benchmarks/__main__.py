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
import time
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType

from benchmarks import peers, report
from benchmarks.harness import HERE, Row
from benchmarks.measure import WrongAnswer, measure


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", help="run only the modules whose names contain one")
    about = "compare bpfload with itself on N times the work, and not with its peers"
    parser.add_argument("--scale", type=int, metavar="N", help=about)
    about = "with --scale: hold the contest with the peers at that size, which takes long"
    parser.add_argument("--peers", action="store_true", help=about)
    parser.add_argument("--turns", type=int, help="runs of each contestant")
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
    print(f"Peers: {peers.versions()}.")

    tally, failed = Counter[str](), []
    compare = _growth if options.scale and not options.peers else _contest
    for module in modules:
        started = time.monotonic()
        try:
            for word, text in compare(module, options):
                print(f"  {word:4}  {text}", flush=True)
                tally[word] += 1
        except WrongAnswer as error:
            print(f"  FAILED: {error}")
            failed.append(module.__name__)
        print(f"  ({module.__name__} took {time.monotonic() - started:.0f} s)")
    print("", *(f"{count} {word}" for word, count in tally.items()), sep="\n")
    if failed:
        print("FAILED:", *failed)
    return 1 if failed else 0


def _discover(wanted: list[str]) -> list[ModuleType]:
    names = [found.name for found in pkgutil.iter_modules([str(HERE)]) if found.name[0] != "_"]
    chosen = [name for name in names if not wanted or any(word in name for word in wanted)]
    modules = [importlib.import_module(f"benchmarks.{name}") for name in chosen]
    return [module for module in modules if hasattr(module, "rows")]


def _contest(module: ModuleType, options: argparse.Namespace) -> Iterator[report.Verdict]:
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        for row in module.rows(options.scale or 1, Path(scratch)):
            _announce(row, module)
            [runs] = measure([(row, Path(scratch))], options.turns)
            print(report.table(runs))
            yield from (report.verdict(goal, runs) for goal in row.goals)
            yield from report.defeats(row, runs)


def _growth(module: ModuleType, options: argparse.Namespace) -> Iterator[report.Verdict]:
    with tempfile.TemporaryDirectory(prefix="bench-") as scratch:
        folders = [Path(tempfile.mkdtemp(dir=scratch)) for _ in range(2)]
        sizes = module.rows(1, folders[0]), module.rows(options.scale, folders[1])
        for pair in zip(*sizes, strict=True):
            _announce(pair[1], module)
            ours = [row._replace(contestants=row.ours) for row in pair]
            small, large = measure(list(zip(ours, folders, strict=True)), options.turns)
            print(report.table(small | {f"{n} x{options.scale}": r for n, r in large.items()}))
            yield from (report.growth(n, small[n], large[n], options.scale) for n in small)
            yield from (report.verdict(g, large) for g in pair[1].goals if g.is_of_none)


def _announce(row: Row, module: ModuleType) -> None:
    print(f"\n{row.title}  [{module.__name__.rpartition('.')[2]}]", flush=True)


def _cpu_model() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    return next(models, platform.machine())


if __name__ == "__main__":
    sys.exit(main())
