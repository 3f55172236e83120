"""Verify every program of Debian's libbpf-tools."""

import json

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_native


def rows(scale, scratch):
    from support.libbpf_tools import libbpf_tools_objects

    objects = list(libbpf_tools_objects().values()) * scale
    libbpf = compile_native("inputs/with_libbpf.c", "-lbpf")
    counts = set()

    def agrees(count):
        counts.add(count)
        assert len(counts) == 1 and count >= 150 * scale, counts

    def ours(outcome):
        agrees(sum(json.loads(line)["loaded"] for line in outcome.stdout.splitlines()))

    # Some programs cannot load on any one kernel, so `check` ends with status 1.
    check = ["sh", "-c", '"$@"; [ $? -le 1 ]', "sh", BPFLOAD, "check", "--json", *objects]
    yield Row(
        f"Check {len(objects)} libbpf-tools objects",
        [
            Contestant("bpfload", check, ours),
            Contestant("libbpf", [libbpf, "check", *objects], lambda o: agrees(int(o.stdout))),
        ],
        [Goal("wall", "libbpf", 1.0)],
        turns=3,
    )
