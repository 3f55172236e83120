"""What a benchmark is made of. Each module here that defines `rows` is one:

    def rows(scale: int, scratch: Path) -> Iterator[Row]:
        calls = 1000 * scale
        program = compile_native("inputs/caller.c")

        def counted_all(outcome):
            assert int(outcome.stdout) == calls

        yield Row(
            f"Count {calls:,} calls",
            [
                Contestant("bpfload", call(count_with_bpfload, program, calls), counted_all),
                Contestant("bcc", call(count_with_bcc, program, calls, python=SYSTEM_PYTHON), ...),
            ],
            [Goal("cpu", "bcc", at_most=0.1)],
        )

Every run is a process of its own, started in `scratch`. Only the standard library is imported
here, so that the system's Python, which has bcc, can import a benchmark too.
"""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
BPFLOAD = str(Path(sys.executable).with_name("bpfload"))
SYSTEM_PYTHON = "/usr/bin/python3"
SECTION_VARIABLE = "BENCHMARK_SECTION"

_CALL = (
    "import sys; sys.path.insert(0, {root!r}); from {module} import {name}\n"
    "answer = {name}(*{arguments!r})\n"
    "if answer is not None: import json; print(json.dumps(answer))"
)


class Outcome(NamedTuple):
    stdout: str
    stderr: str

    @property
    def answer(self) -> Any:
        """What the function given to `call` returned: the last line printed, as JSON."""
        return json.loads(self.stdout.splitlines()[-1])


class Contestant(NamedTuple):
    name: str
    command: Sequence[str | Path]
    # Asserts that the answer is right. It may return further figures, such as {"ns/hit": 80}.
    check: Callable[[Outcome], Mapping[str, float] | None]
    # Runs before each turn, off the clock: to empty a cache, say.
    prepare: Callable[[], object] | None = None
    environment: Mapping[str, str] = {}
    # For a peer so slow that the row's number of turns would take minutes.
    turns: int | None = None


class Goal(NamedTuple):
    """`subject`'s figure, divided by `peer`'s if there is one, is to be `at_most` this."""

    figure: str  # "wall" or "cpu" in seconds, "memory" in bytes, or one that a check returns
    peer: str | None
    at_most: float
    subject: str | None = None  # by default the row's first contestant

    @property
    def is_of_none(self) -> bool:
        """Such a goal, as of losses, must hold in every turn and at any size."""
        return self.peer is None and self.at_most == 0


class Row(NamedTuple):
    title: str
    contestants: Sequence[Contestant]
    goals: Sequence[Goal] = ()
    turns: int = 5
    # One run of each that is not counted, to fill the page cache and bpfload's own.
    warm_up: bool = True

    @property
    def ours(self) -> list[Contestant]:
        return [found for found in self.contestants if found.name.startswith("bpfload")]


def call(function: Callable[..., Any], *arguments: Any, python: str = sys.executable) -> list[str]:
    """A command that calls a benchmark's top-level `function`, and prints the result as JSON."""
    plain = json.loads(json.dumps(arguments, default=str))
    names = {"module": function.__module__, "name": function.__name__}
    return [python, "-c", _CALL.format(root=str(HERE.parent), arguments=plain, **names)]


@contextmanager
def timed() -> Iterator[None]:
    """In a function given to `call`: count only the time spent, by this process, in such blocks."""
    wall, cpu = time.perf_counter(), time.process_time()
    yield
    spent = time.perf_counter() - wall, time.process_time() - cpu
    with open(os.environ[SECTION_VARIABLE], "a") as file:
        print(*spent, file=file)


def compile_bpf(source: str | Path, *flags: str | Path, **options: Any) -> Path:
    """As in the tests; a relative path starts at this folder."""
    import support

    return Path(support.compile_bpf(source, *flags, base=HERE, **options))


def compile_native(source: Any, *flags: str | Path, **options: Any) -> Path:
    import support

    return Path(support.compile_native(source, *flags, base=HERE, **options))
