"""The cost of a hit with a generated prologue, against the same reads written by hand."""

import json
import re

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_bpf, compile_native
from benchmarks.peers import linked_to_libbpf


def rows(scale, scratch):
    hits = 200_000 * scale
    program = compile_native("inputs/hit_loop.c", f"-DHITS={hits}")
    section = f"exec={program};hit=handle r->id r->owner->uid delta"
    generated = compile_bpf("inputs/hit_cost.bpf.c", f'-DSECTION="{section}"')
    by_hand = compile_bpf("inputs/hit_cost.bpf.c")
    libbpf = linked_to_libbpf("inputs/libbpf_uprobes.c")

    def check(outcome):
        last = outcome.stdout.splitlines()[-1]
        total = json.loads(last)["value"] if last.startswith("{") else int(last.split()[1])
        assert total == hits * (20 + 100 - 3)
        return {"ns/hit": float(re.search(r"^ns (\S+)", outcome.stdout, re.MULTILINE)[1])}

    run, attach = [BPFLOAD, "run", "--json"], ["--attach", f"sum={program}:handle"]
    yield Row(
        f"{hits:,} uprobe hits, each with three reads of memory",
        [
            Contestant("bpfload, generated", [*run, generated, "--", program], check),
            Contestant("by hand", [*run, by_hand, *attach, "--", program], check),
            Contestant("by hand, libbpf", [libbpf, by_hand, program, "handle"], check),
        ],
        [Goal("ns/hit", "by hand", at_most=1.1), Goal("ns/hit", "by hand, libbpf", at_most=1.1)],
    )
