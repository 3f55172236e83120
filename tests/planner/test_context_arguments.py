"""`__arg_ctx` works on every kernel, though only Linux 6.8 and later know the tag."""

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import GUEST

SOURCE = """
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
char LICENSE[] SEC("license") = "GPL";
struct {
    __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(key, int); __type(value, int);
} events SEC(".maps");
#define CONTEXT __attribute__((btf_decl_tag("arg:ctx")))

__noinline long send(long value, void *ctx CONTEXT) {
    bpf_perf_event_output(ctx, &events, BPF_F_CURRENT_CPU, &value, sizeof value);
    return value + 1;
}
SEC("xdp") int packet(void *ctx) { return send(1, ctx); }
SEC("raw_tp") int raw(void *ctx) { return send(2, ctx); }
SEC("kprobe") int probe(void *ctx) { return send(3, ctx); }
SEC("tp") int plain(void *ctx) { return send(4, ctx); }
SEC("tp_btf/sys_enter") int typed(void *ctx) { return send(5, ctx); }
"""


@pytest.mark.root
@pytest.mark.also_guest("6.1")
def test_one_function_takes_the_contexts_of_five_types_of_program(compile_bpf):
    assert live_target().has("arg_ctx") is (GUEST != "6.1")
    with bpfload.load(compile_bpf(SOURCE), system_wide=True) as session:
        assert len(session.programs) == 5
        assert session.programs["packet"].test_run(bytes(14)).value == 2
        assert session.programs["raw"].test_run().value == 3
