"""Random expressions have gcc's values and types, in the interpreter and in the kernel."""

import json
import platform
import re
import subprocess

import pytest

from bpfload.errors import UsageError
from bpfload.formats.abi import arch
from bpfload.lang.definitions import parse_definition
from bpfload.sites.resolve import resolve
from bpfload.target import Target
from tests.lang.helpers import interpret
from tests.lang.random_expressions import ROWS, Expressions


def is_within_limits(expression):
    try:
        return len(expression) < 300 and parse_definition(f"f {expression}")
    except UsageError as error:
        assert "at most" in error.what
        return False


@pytest.fixture
def sample(compile_native):
    def make(seed, count):
        source = Expressions(seed)
        candidates = (source.number(1 + n % 4) for n in range(10 * count))
        expressions = [*filter(is_within_limits, candidates)][:count]
        return expressions, compile_native(source.program(expressions), "-w", "-fwrapv", "-no-pie")

    return make


def answers(output):
    """The data's address and bytes; and for each row, the arguments and then each answer."""
    data, *rows = (line.split() for line in re.findall(r"^C (.*)", output, re.MULTILINE))
    assert len(rows) == ROWS
    numbers = [[tuple(map(int, word.split(","))) for word in row] for row in rows]
    return {int(data[0]): bytes.fromhex(data[1])}, numbers


@pytest.mark.parametrize(
    "seed", [*range(2), *(pytest.param(n, marks=pytest.mark.slow) for n in range(2, 60))]
)
def test_in_the_interpreter(sample, seed):
    expressions, program = sample(seed, 200)
    memory, rows = answers(subprocess.check_output([program], text=True))
    target = Target(arch.by_name(platform.machine()))
    for number, expression in enumerate(expressions, 1):
        probe = parse_definition(f"look e={expression} (+{expression})", binary=str(program))
        [site] = resolve(probe, target, attaching=False).sites
        fetch, promoted = site.fetches
        arguments = [dict(zip(target.arch.arguments, row[0], strict=False)) for row in rows]
        values = interpret(fetch.source, target.arch, arguments, memory)
        found = [(value, promoted.type.size, promoted.type.signed) for value in values]
        assert found == [row[number] for row in rows], expression


@pytest.mark.root
@pytest.mark.also_guest("6.1")
@pytest.mark.slow_on("6.1")
def test_in_the_kernel(sample, cli, tmp_path):
    expressions, program = sample(1000, 48)
    batches = [range(start, start + 12) for start in range(0, len(expressions), 12)]
    definitions = [
        " ".join(["look", *(f"e{n}=(long){expressions[n]}" for n in b)]) for b in batches
    ]
    result = cli(
        "probe", "--json", "-o", tmp_path / "hits", "-x", program, *definitions, "--", program
    )
    _, rows = answers(result.stdout)
    hits = [json.loads(line)["args"] for line in (tmp_path / "hits").read_text().splitlines()]
    for number, expression in enumerate(expressions):
        found = [hit[f"e{number}"] % 2**64 for hit in hits if f"e{number}" in hit]
        assert found == [row[number + 1][0] for row in rows], expression
