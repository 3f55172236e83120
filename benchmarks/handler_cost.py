"""The cost of a hit of a handler in Python, against the same one in C under clang -O2."""

import json
import re

from benchmarks.harness import BPFLOAD, HERE, Contestant, Goal, Row, compile_bpf, compile_native

PATH = "/usr/share/zoneinfo/Europe/Amsterdam"
BATCH = [(call % 16, 1000 + call * 37) for call in range(500)]  # dfd and mode, as the program has
MOST_EVENTS = 25_000  # they fit in the buffer, so none is lost however slow the reader is


def rows(scale, scratch):
    hits = 200_000 * scale
    in_c = compile_bpf("inputs/handlers.bpf.c")

    def row(title, handlers, result_in, expected, hits=hits):
        program = compile_native("inputs/refused_calls.c", f"-DHITS={hits}")

        def check(outcome):
            assert result_in([json.loads(line) for line in outcome.stdout.splitlines()]) == expected
            return {"ns/hit": float(re.search(r"^ns (\S+)", outcome.stderr, re.MULTILINE)[1])}

        options = ["--json", *(f"--only={name}" for name in handlers), "--", program]
        return Row(
            f"{hits:,} hits of a tracepoint: {title}",
            [
                Contestant(name, [BPFLOAD, "run", source, *options], check)
                for name, source in (("bpfload", HERE / "inputs/handlers.py"), ("C", in_c))
            ],
            [Goal("ns/hit", "C", at_most=1.15)],
            turns=13,
        )

    def summed(function):
        return sum(function(*call) for call in BATCH) * hits // len(BATCH)

    yield row("nothing", ["nothing"], _counted, 0)._replace(goals=[])
    yield row("a count by a number", ["count_number"], _counted, hits)
    yield row("a count by a path", ["count_text"], _counted, hits)
    yield row("a histogram of latency, through a Hash", ["start", "finish"], _timed, hits)
    yield row("a test of a path, and an event with it", ["event"], _sent, MOST_EVENTS, MOST_EVENTS)
    yield row("arithmetic in a loop", ["checksum"], _total, summed(_checksum))
    yield row("a branch in a loop", ["weigh"], _total, summed(_weight))


def _values(lines, *names):
    return [line["value"] for line in lines if line.get("map", line.get("name")) in names]


def _counted(lines):
    return sum(_values(lines, "by_number", "by_text"))


def _timed(lines):
    [buckets] = _values(lines, "latency")
    return sum(each["count"] if isinstance(each, dict) else each for each in buckets)


def _sent(lines):
    return sum(event["path"] == PATH for event in _values(lines, "events"))


def _total(lines):
    return sum(_values(lines, "total"))


def _checksum(dfd, mode):
    digest = 2166136261
    for byte in mode.to_bytes(4, "little"):
        digest = (digest ^ byte) * 16777619 % 2**32
    return digest % 1000 + dfd * 3


def _weight(dfd, mode):
    return sum(bit for bit in range(16) if mode >> bit & 1)
