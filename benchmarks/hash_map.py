"""Reading every entry of a large hash map."""

import ctypes

from benchmarks.harness import SYSTEM_PYTHON, Contestant, Goal, Row, call, compile_bpf, timed
from benchmarks.peers import bcc_environment

SOURCE = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 1);
         __type(key, __u32); __type(value, __u64); } table SEC(".maps");
__u32 filled;
SEC("tc") int add(void *ctx) {
    __u32 key = filled++;
    __u64 value = 2ull * key;
    return bpf_map_update_elem(&table, &key, &value, BPF_ANY);
}
"""


def with_bpfload(path, count):
    import bpfload

    with bpfload.load(path, map_sizes={"table": count}) as session:
        table = session.maps["table"]
        session.programs["add"].test_run(bytes(64), repeat=count)
        with timed():
            return sum(key + value for key, value in table.items())


def with_bcc(count, batched):
    from bcc import BPF

    module = BPF(text=f"BPF_HASH(table, u32, u64, {count});")
    table = module["table"]
    keys = (ctypes.c_uint32 * count)(*range(count))
    table.items_update_batch(keys, (ctypes.c_uint64 * count)(*range(0, 2 * count, 2)))
    with timed():
        if batched:
            return sum(key + value for key, value in table.items_lookup_batch())
        return sum(key.value + value.value for key, value in table.items())


def rows(scale, scratch):
    headers = bcc_environment(scratch)
    count = 1_000_000 * scale

    def summed_all(outcome):
        assert outcome.answer == 3 * count * (count - 1) // 2

    yield Row(
        f"Read a hash map of {count:,} entries",
        [
            Contestant("bpfload", call(with_bpfload, compile_bpf(SOURCE), count), summed_all),
            Contestant(
                "bcc",
                call(with_bcc, count, False, python=SYSTEM_PYTHON),
                summed_all,
                environment=headers,
                turns=1,
            ),
            Contestant(
                "bcc, batch",
                call(with_bcc, count, True, python=SYSTEM_PYTHON),
                summed_all,
                environment=headers,
            ),
        ],
        [Goal("cpu", "bcc", 1 / 10)],
        turns=3,
        warm_up=False,
    )
