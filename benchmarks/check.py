"""Verify every program of Debian's libbpf-tools, and of one large object."""

import json

from benchmarks.harness import BPFLOAD, Contestant, Goal, Row, compile_bpf
from benchmarks.peers import linked_to_libbpf

HEAD = """
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>
char LICENSE[] SEC("license") = "GPL";
"""
# Each program has types, a map, a variable and a subprogram of its own.
PART = """
struct task_struct___N { int pid; } __attribute__((preserve_access_index));
struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 4);
         __type(key, int); __type(value, long); } map_N SEC(".maps");
long calls_N;
static __noinline int add_N(int key) { return bpf_map_update_elem(&map_N, &key, &calls_N, 0); }
SEC("raw_tp/sys_enter") int program_N(void *ctx) {
    struct task_struct___N *task = (void *)bpf_get_current_task();
    return add_N(BPF_CORE_READ(task, pid));
}
"""


def rows(scale, scratch):
    from support.libbpf_tools import libbpf_tools_objects

    objects = list(libbpf_tools_objects().values()) * scale
    yield _row(f"Check {len(objects)} libbpf-tools objects", objects, 150 * scale)._replace(
        goals=[Goal("wall", "libbpf", 1.0)]
    )
    count = 40 * scale
    large = compile_bpf(HEAD + "".join(PART.replace("_N", f"_{n}") for n in range(count)))
    yield _row(f"Check an object with {count} programs and maps", [large], count)


def _row(title, objects, least):
    libbpf = linked_to_libbpf("inputs/with_libbpf.c")
    counts = set()

    def agrees(count):
        counts.add(count)
        assert len(counts) == 1 and count >= least, counts

    def ours(outcome):
        agrees(sum(json.loads(line)["loaded"] for line in outcome.stdout.splitlines()))

    # Some programs cannot load on any one kernel, so `check` ends with status 1.
    check = ["sh", "-c", '"$@"; [ $? -le 1 ]', "sh", BPFLOAD, "check", "--json", *objects]
    return Row(
        title,
        [
            Contestant("bpfload", check, ours),
            Contestant("libbpf", [libbpf, "check", *objects], lambda o: agrees(int(o.stdout))),
        ],
        turns=3,
    )
