"""How often optimised code's debug info misleads a probe. Run with -s to see the figures.

The source is out of reach, and every probe counts, whether it gave a warning or not.
RANDOM_SEEDS=60:120 takes other programs, to which the bounds do not apply.
"""

import os
import re
import subprocess
from collections import Counter

import pytest

from bpfload.errors import ResolveError
from bpfload.kernel.host.target import live_target
from support import require
from tests.differential.figures import report
from tests.differential.random_program import Program
from tests.sites.helpers import OUT_OF_REACH, build, expected, observe, sites

pytestmark = pytest.mark.root

OTHER_SEEDS = os.environ.get("RANDOM_SEEDS")
MOST_HITS = 4000  # of one program
WRONG, MISCOUNTED = "a wrong value", "a wrong count that is not marked"
# What the first release gave for these programs, right or wrong.
RELEASED = {"gcc -O2": 31_479, "clang-19 -O2": 15_917}

# What clang states falsely in the random programs, reduced: the code, line, variable and truth.
CLANG_FAULTS = {
    "an assignment that nothing reads is left out": (
        """volatile long total, seed = 5;
        __attribute__((noinline)) void sink(long n) { total += n; }
        __attribute__((noinline)) long f(long a, long b, int n) {
            if (seed > 9) { if ((a ^ b) > 5) sink((signed char)((a == n) ^ n) << 1); } else {
                n = (short)b << 1;
                short other = a ^ 74;
                sink(other); }
            return total; }
        int main(void) { f(seed, seed + 2, seed); }""",
        7, "n", 14,
    ),
    "a variable is given the register of its own product": (
        """volatile long total, seed = 5;
        __attribute__((noinline)) long f(long a, long sum) {
            long n = 41; if (a > 0 && (unsigned)sum == 0) n ^= n >> 5;
            for (int i = 0; i < seed; i++) {
                sum += (signed char)(n * 57); }
            total = sum; return n & 28; }
        int main(void) { f(-seed, seed); }""",
        5, "n", 41,
    ),
    "the bits that nothing reads are not computed": (
        """volatile long total; volatile int seed = -2000000000;
        __attribute__((noinline)) void f(int a, long b) {
            int fifth = a / 5;
            total = b;
            total = (short)(fifth * seed); }
        int main(void) { f(seed, seed); }""",
        4, "fifth", -400_000_000,
    ),
}  # fmt: skip


def programs(seed, how):
    """One that is to be probed, and what each probe in it must see."""
    source = Program(seed).text
    wanted = expected(build(source, "gcc -O0 -w -fwrapv -DORACLE"))
    return build(source, how, "-w", "-fwrapv", OUT_OF_REACH), wanted


def has_wrong_value(hits, truth):
    """The optimiser may reorder hits. One that should not be there must have no values."""
    known = set(map(tuple, truth))
    return not all(
        any(all(a in (None, b) for a, b in zip(hit, right, strict=True)) for right in known)
        for hit in set(map(tuple, hits))
    )


def verdict(hits, truth, found):
    if has_wrong_value(hits, truth):
        return WRONG
    is_short, is_over = any(s.may_be_short for s in found), any(s.may_be_over for s in found)
    if len(hits) == len(truth):
        return "right, though marked" if is_short or is_over else "right"
    is_marked = is_short if len(hits) < len(truth) else is_over
    return "a wrong count that is marked" if is_marked else MISCOUNTED


@pytest.mark.slow
@pytest.mark.timeout(1800)
@pytest.mark.parametrize(
    ("how", "most_wrong", "most_miscounted"), [("gcc -O2", 0, 1), ("clang-19 -O2", 3, 10)]
)
def test_few_probes_are_misled(how, most_wrong, most_miscounted):
    tally, values, target = Counter(), Counter(), live_target()
    for seed in range(*map(int, (OTHER_SEEDS or "0:60").split(":"))):
        (program, wanted), found = programs(seed, how), {}
        if sum(map(len, wanted.values())) > MOST_HITS:
            continue
        for definition in wanted:
            try:
                found[definition] = sites(program, definition, target, allow_missing=True)
            except ResolveError:
                tally["refused"] += 1
        for name, hits in observe(program, found, target=target, allow_missing=True).items():
            tally[outcome := verdict(hits, wanted[name], found[name])] += 1
            values.update("missing" if v is None else "given" for hit in hits for v in hit)
            if outcome == WRONG:
                print(f"seed {seed}: {name}")
    report(f"{how}: {tally.total()} probes", tally)
    report("values", values)
    assert values["given"] > values["missing"] / 2
    if not OTHER_SEEDS:
        assert tally[WRONG] <= most_wrong
        assert tally[MISCOUNTED] <= most_miscounted
        assert values["given"] >= 0.85 * RELEASED[how]


@pytest.mark.parametrize(
    ("how", "seed", "point", "reason"),
    [
        ("gcc -O2", 29, "f0", "register is reused"),
        ("gcc -O2", 22, "source.c:91", "may also fire"),
        ("gcc -O2", 515, "source.c:50", "was deleted"),
        ("gcc -O2", 529, "source.c:50", "was deleted"),
        ("clang-19 -O2", 0, "f3", "yet to run"),
        ("clang-19 -O2", 6, "source.c:13", "yet to run"),
        ("clang-19 -O2", 513, "source.c:32", "yet to run"),
        ("clang-19 -O2", 538, "source.c:33", "yet to run"),
        ("clang-19 -O2", 550, "source.c:76", "yet to assign"),
        ("clang-19 -O2", 9, "f3", "left no code"),
        ("clang-19 -O2", 18, "source.c:51", "left no code"),
        ("clang-19 -O2", 30, "source.c:117", "only 32 bits"),
        ("clang-19 -O2", 169, "source.c:78", "several passes"),
        ("clang-19 -O2", 535, "source.c:68", "first pass"),
        ("clang-19 -O2", 541, "source.c:15", "loop's counter"),
        ("clang-19 -O2", 554, "source.c:16", "loop's counter"),
    ],
)
def test_each_doubt_withholds_a_value_that_is_wrong(how, seed, point, reason):
    program, wanted = programs(seed, how)
    (name,) = (definition for definition in wanted if definition.split()[0] == point)
    fetches = [fetch for site in sites(program, name, allow_missing=True) for fetch in site.fetches]
    assert any(reason in fetch.doubt for fetch in fetches)
    seen = observe(program, [name, f"doubtful=yes;{name}"], allow_missing=True)
    assert has_wrong_value(seen[f"doubtful=yes;{name}"], wanted[name])
    assert seen[name] and not has_wrong_value(seen[name], wanted[name])


@pytest.mark.parametrize(("seed", "point"), [(412, "source.c:33"), (420, "source.c:34")])
def test_gcc_writes_an_unsigned_division_as_a_signed_one(seed, point):
    program, wanted = programs(seed, "gcc -O2")
    (name,) = (definition for definition in wanted if definition.split()[0] == point)
    hits = observe(program, [name], allow_missing=True)[name]
    assert any(hit[-1] is not None for hit in hits) and not has_wrong_value(hits, wanted[name])


def test_the_source_tells_which_constant_a_deleted_branch_assigned_to():
    source = """volatile long total, seed = 5;
        __attribute__((noinline)) void f(long a) {
            long kept = 3, changed = 4;
            if (a > 1)
                changed += a;
            total = a; }
        int main(void) { f(seed); }"""
    probe = "source.c:6 kept changed"
    assert observe(build(source), [probe])[probe] == [[3, None]]


@pytest.mark.parametrize("fault", CLANG_FAULTS)
def test_gdb_is_misled_alike_by_what_remains(fault):
    source, line, name, truth = CLANG_FAULTS[fault]
    program, definition = (
        build(source, "clang-19 -O2 -fwrapv", OUT_OF_REACH),
        f"source.c:{line} {name}",
    )
    (site,) = sites(program, definition)
    commands = [f"break *{site.symbol}+{site.symbol_offset}", "run", f"print {name}"]
    gdb = [require("gdb"), "-batch", "-nx", *(f"-ex={command}" for command in commands), program]
    shown = re.search(r"\$1 = (-?[0-9]+)", subprocess.check_output(gdb, text=True))
    assert observe(program, [definition])[definition][0] == [int(shown[1])] != [truth]
