"""Many uprobe sites: the whole command, from start-up through attaching to detaching."""

import json
import re

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_bpf, compile_native
from benchmarks.peers import linked_to_libbpf

SUM = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>
char LICENSE[] SEC("license") = "GPL";
long total;
SEC("%s") int %s { total += n; return 0; }
"""


def rows(scale, scratch):
    sites = 200 * scale
    names = [f"site_{number}" for number in range(sites)]
    program = compile_native(
        "volatile long sink;\n"
        + "".join(f"__attribute__((noipa)) void {name}(long n) {{ sink = n; }}\n" for name in names)
        + "int main(void) {\n"
        + "".join(f"{name}({number});\n" for number, name in enumerate(names))
        + "}\n"
    )
    ours = compile_bpf(SUM % (f"exec={program};s=site_* n", "sum(void *ctx, int err, long n)"))
    theirs = compile_bpf(SUM % ("uprobe", "BPF_KPROBE(sum, long n)"))
    libbpf = linked_to_libbpf("inputs/libbpf_uprobes.c")
    expected = sum(range(sites))

    def summed(outcome):
        assert re.findall(r"\d+", outcome.stdout)[-1] == str(expected)

    def printed(outcome):
        hits = map(json.loads, outcome.stdout.splitlines())
        assert [(hit["function"], hit["args"]["n"]) for hit in hits] == [
            (name, number) for number, name in enumerate(names)
        ]

    probe = [BPFLOAD, "probe", "--json", "-x", program, "site_* n", "--", program]
    script = f"uprobe:{program}:site_* /pid == cpid/ {{ @total = sum(arg0); }}"
    limits = dict.fromkeys(("BPFTRACE_MAX_PROBES", "BPFTRACE_MAX_BPF_PROGS"), str(sites))
    contestants = [
        Contestant("bpfload run", [BPFLOAD, "run", "--json", ours, "--", program], summed),
        Contestant("bpfload probe", probe, printed),
        Contestant("libbpf", [libbpf, theirs, program, *names], summed),
        Contestant("bpftrace", ["bpftrace", "-e", script, "-c", program], summed, None, limits, 1),
    ]
    yield Row(
        f"{sites:,} uprobe sites, attach and detach",
        contestants,
        [Goal("wall", None, 2.0 * scale, subject) for subject in ("bpfload run", "bpfload probe")],
    )
