"""Looking up a probe in Debian's vmlinux, beside `perf probe -D`."""

from __future__ import annotations

import json
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row

# A definition, the fewest sites that it has, and our share of perf's time with no cache.
_CASES = (
    ("null_lseek file->f_mode offset", 1, 0.6),
    ("new_sync_read len", 1, 0.6),
    ("file_inode", 400, 1.0),
)


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    import support

    vmlinux, cache = support.kernel("6.1").vmlinux, scratch / "cache"
    environment = {"XDG_CACHE_HOME": str(cache)}

    def forget() -> None:
        shutil.rmtree(cache, ignore_errors=True)

    for definition, fewest, share in _CASES:
        ours = [BPFLOAD, "sites", "--json", "--vmlinux", vmlinux, definition]
        perf = ["perf", "probe", "-k", vmlinux, "--max-probes", "1000", "-D", definition]
        found = _lists(fewest, lambda line: json.loads(line)["kind"] == "site")
        goals = [Goal("wall", "perf probe", share), Goal("memory", "perf probe", 1.0)]
        if share < 1:
            goals.append(Goal("wall", "perf probe", 0.3, subject="bpfload, again"))
        yield Row(
            f"Look up `{definition}` in vmlinux",
            [
                Contestant("bpfload", ours, found, forget, environment),
                Contestant("bpfload, again", ours, found, None, environment),
                Contestant("perf probe", perf, _lists(fewest, lambda line: line.startswith("p:"))),
            ],
            goals,
        )


def _lists(fewest: int, is_site: Callable[[str], bool]) -> Callable[[Outcome], None]:
    def check(outcome: Outcome) -> None:
        assert sum(map(is_site, outcome.stdout.splitlines())) >= fewest

    return check
