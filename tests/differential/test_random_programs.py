"""How often optimised code's debug info misleads a probe. Run with -s to see the figures.

The compilers' own faults remain, so these bound the rate. tests/dwarf has each fault of ours.
"""

from collections import Counter

import pytest

from bpfload.errors import ResolveError
from bpfload.host.target import live_target
from tests.differential.figures import report
from tests.differential.random_program import Program
from tests.dwarf.helpers import build, expected, observe, resolution

pytestmark = [pytest.mark.root, pytest.mark.slow]

PROGRAMS = 60
MOST_HITS = 4000  # of one program
WRONG, MISCOUNTED = "a wrong value, in silence", "a wrong number of hits, in silence"


def verdict(hits, truth):
    if len(hits) != len(truth):
        return MISCOUNTED
    # The optimiser may reorder hits.
    for hit in hits:
        if not any(all(a in (None, b) for a, b in zip(hit, t, strict=True)) for t in truth):
            return WRONG
    return "right"


@pytest.mark.timeout(1800)
@pytest.mark.parametrize(("how", "most"), [("gcc -O2", 0.01), ("clang-19 -O2", 0.02)])
def test_few_probes_are_misled(how, most):
    tally, values, target = Counter(), Counter(), live_target()
    for seed in range(PROGRAMS):
        source = Program(seed).text
        wanted = expected(build(source, "gcc -O0 -w -fwrapv -DORACLE"))
        if sum(map(len, wanted.values())) > MOST_HITS:
            continue
        program, is_warned = build(source, how, "-w", "-fwrapv"), {}
        for definition in wanted:
            try:
                warnings = resolution(program, definition, target, allow_missing=True).warnings
                is_warned[definition] = any("is missing at" not in text for text in warnings)
            except ResolveError:
                tally["refused"] += 1
        for name, hits in observe(program, is_warned, target=target, allow_missing=True).items():
            found = verdict(hits, wanted[name])
            if is_warned[name]:
                found = "right, despite a warning" if found == "right" else "misled, with a warning"
            tally[found] += 1
            values.update("missing" if v is None else "given" for hit in hits for v in hit)
    report(f"{how}: {tally.total()} probes", tally)
    report("values", values)
    assert tally[WRONG] + tally[MISCOUNTED] <= most * tally.total()
    assert values["given"] > values["missing"]
