"""What recording costs: the time taken from the recorded program, and the recorder's own.

A program's running time varies by far more than sampling adds to it. So the program measures the
gaps in its own running, and three copies take turns of 2 ms on one CPU: one recorded by bpfload,
one by perf, and one by neither. Whatever else slows the machine then slows all three alike.
"""

from __future__ import annotations

import os
import subprocess
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from statistics import mean, median

from benchmarks.harness import BPFLOAD, Contestant, Goal, Outcome, Row, call, compile_native

RATE, SLICES = 10_000, 250
SAMPLES_IN_SLICE = RATE // 500
SETTINGS = ("", "--call-graph fp", "--call-graph dwarf,8192")
RECORDERS = {"bpfload": [BPFLOAD], "perf": ["perf", "--buildid-dir", "cache"]}
RATIO = "ratio"


def rows(scale: int, scratch: Path) -> Iterator[Row]:
    slices = SLICES * scale
    program = [str(compile_native("inputs/interrupted.c", "-fno-omit-frame-pointer")), str(slices)]
    cache = {"PERF_BUILDID_DIR": str(scratch / "cache")}

    def check_samples(name: str) -> None:
        script = [*RECORDERS["perf"], "script", "-i", name, "-G", "-F", "ip,sym"]
        leaves = subprocess.check_output(script, cwd=scratch, text=True).splitlines()
        assert len(leaves) > 0.5 * SAMPLES_IN_SLICE * slices, f"{name} has {len(leaves)} samples"
        assert any("watch_slice" in leaf for leaf in leaves), f"{name} lacks the program's names"

    def compared(outcome: Outcome) -> dict[str, float]:
        for name in RECORDERS:
            check_samples(f"{name}.data")
        ours, theirs = outcome.answer
        return {"bpfload ns/sample": ours, "perf ns/sample": theirs, RATIO: ours / theirs}

    def alone(name: str, settings: str) -> Contestant:
        file = scratch / f"{name}.data"

        def sampled(_: Outcome) -> dict[str, float]:
            check_samples(file.name)
            return {"file MB": file.stat().st_size / 1e6}

        command = [*record_command(name, settings), *program]
        return Contestant(name, command, sampled, lambda: file.unlink(missing_ok=True), cache)

    for settings in SETTINGS:
        work = f"{SAMPLES_IN_SLICE * slices:,} samples {settings}".strip()
        together = call(compare, program, settings)
        yield Row(
            f"Time taken from a program by {work}",
            [Contestant("bpfload and perf", together, compared, environment=cache)],
            [Goal(RATIO, None, at_most=1.0)],
            turns=2,
            warm_up=False,
        )
        yield Row(
            f"Record {work}, from start to finish",
            [alone(name, settings) for name in RECORDERS],
            [Goal(figure, "perf", at_most=1.0) for figure in ("wall", "cpu")],
            turns=3,
            warm_up=False,
        )


def record_command(name: str, settings: str) -> list[str]:
    flags = f"record -q -o {name}.data -e cpu-clock -F {RATE} {settings} --"
    return [*RECORDERS[name], *flags.split()]


def compare(program: list[str], settings: str) -> list[float]:
    """For each recorder, the nanoseconds that a sample takes from the program."""
    # The copy that follows the unrecorded one loses about 3% more, so each goes there once.
    commands = [record_command(name, settings) for name in RECORDERS]
    forward, backward = take_turns(program, commands), take_turns(program, commands[::-1])
    return list(map(mean, zip(forward, backward[::-1], strict=True)))


def take_turns(program: list[str], recorders: list[list[str]]) -> list[float]:
    prefixes = [[], *recorders]
    fifos = [f"turn{number}" for number in range(len(prefixes))]
    outputs = [Path(f"{fifo}.txt") for fifo in fifos]
    with ExitStack() as stack:
        for fifo in fifos:
            os.mkfifo(fifo)
            stack.callback(os.unlink, fifo)
        # While they are open here, a byte waits in them for a copy that has yet to start.
        ends = [stack.enter_context(open(fifo, "r+b", buffering=0)) for fifo in fifos]
        ends[0].write(b"!")
        copies = []
        for number, prefix in enumerate(prefixes):
            command = [*prefix, *program, fifos[number - 1], fifos[number]]
            stdout = stack.enter_context(outputs[number].open("w"))
            copies.append(stack.enter_context(subprocess.Popen(command, stdout=stdout)))
        # If a recorder fails, the other copies would wait for their turns for ever.
        if any(os.wait()[1] for _ in copies):
            for copy in copies:
                copy.terminate()
    bare, *recorded = (list(map(int, path.read_text().split())) for path in outputs)
    return [
        median(more - less for more, less in zip(taken, bare, strict=True)) / SAMPLES_IN_SLICE
        for taken in recorded
    ]
