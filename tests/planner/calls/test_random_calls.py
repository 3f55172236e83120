"""Random calls, tail calls and exceptions, against a model of what the program does."""

import random
from collections import Counter

import pytest

from tests.planner.calls.helpers import STRIPPED, build, probed

pytestmark = pytest.mark.root
FUNCTIONS, ROUNDS = 8, 300
WAYS = ("return", "throw", "call", "catch", "tail", "pointer")


class ThrownError(Exception):
    pass


class Model:
    """Each call takes its next step from a script, which this writes as it runs."""

    def __init__(self, seed, ways):
        self.random, self.ways = random.Random(seed), ways
        self.callees = [
            {way: (n + self.random.randrange(1, FUNCTIONS)) % FUNCTIONS for way in WAYS}
            for n in range(FUNCTIONS)
        ]
        self.script, self.returns, self.calls = [], [], Counter()
        for _ in range(ROUNDS):
            first = self.random.randrange(FUNCTIONS)
            self.script.append(first)
            self.caught(first, 0)

    def caught(self, function, depth):
        try:
            return self.call(function, depth)
        except ThrownError:
            return -1

    def call(self, function, depth):
        way = self.random.choice(self.ways if depth < 6 else WAYS[:2])
        self.script.append(WAYS.index(way))
        self.calls[f"f{function}"] += 1
        if way == "throw":
            raise ThrownError
        result = len(self.script)
        if way != "return":
            go = self.caught if way == "catch" else self.call
            result = go(self.callees[function][way], depth + 1) + (way in ("call", "catch"))
        self.returns.append((f"f{function}", result))
        return result

    def source(self):
        names = [f"f{n}" for n in range(FUNCTIONS)]
        functions = [
            f"""int f{n}() {{ switch (script[at++]) {{
                case 0: return at;
                case 1: throw 0;
                case 2: return f{to["call"]}() + 1;
                case 3: try {{ return f{to["catch"]}() + 1; }} catch (int) {{ return 0; }}
                case 4: return f{to["tail"]}();
                default: return table[{to["pointer"]}](); }} }}"""
            for n, to in enumerate(self.callees)
        ]
        # One instruction makes every first call, so that frames and return addresses repeat.
        return f"""
            extern "C" {{ __attribute__((noipa)) int {"(), ".join(names)}(); }}
            int at, script[] = {{{", ".join(map(str, self.script))}}};
            int (*volatile table[])() = {{{", ".join(names)}}};
            {" ".join(functions)}
            int main() {{
                for (int n = 0; n < {ROUNDS}; n++)
                    try {{ table[script[at++]](); }} catch (int) {{}}
            }}"""


@pytest.mark.parametrize("ways", [WAYS[:-1], WAYS], ids=["by_name", "with_pointers"])
@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=pytest.mark.slow) for n in range(3, 40))]
)
def test_hits_are_true_and_the_rest_is_counted(tmp_path, seed, ways):
    model = Model(seed, ways)
    chosen = [f"f{n}" for n in model.random.sample(range(FUNCTIONS), (1, 4, 8)[seed % 3])]
    program = build(model.source(), *(STRIPPED if seed % 2 else ()), compiler="g++")
    run = probed(tmp_path, program, chosen)
    expected = [each for each in model.returns if each[0] in chosen]
    remaining = iter(expected)
    assert all(hit in remaining for hit in run.returns())
    if "pointer" not in ways:
        assert run.returns() == expected
    counted = Counter(name for name, _ in run.returns())
    counted.update({name: sum(counts) for name, counts in run.unreturned().items()})
    assert counted == {name: model.calls[name] for name in chosen}
