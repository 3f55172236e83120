"""Which registers a program reads, as its C source says."""

import pytest

import bpfload
from bpfload.formats.abi.arch import X86_64
from bpfload.planner.context import registers_read
from bpfload.target import Target

HEAD = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_core_read.h>
char LICENSE[] SEC("license") = "GPL";
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); } out SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1);
         __type(key, int); __type(value, int); } next SEC(".maps");
long seen, which;
struct box { struct pt_regs *regs; };
static __noinline long second(long first, struct pt_regs *regs) { return first + regs->si; }
static __noinline long unbox(volatile struct box *box) { return box->regs->dx; }
static __noinline void fill(volatile long *word) { *word = which; }
static long each(u32 index, struct box *box) { seen += box->regs->dx; return 0; }
"""
ALL = set(X86_64.pt_regs)
CASES = {
    "seen = 1;": set(),
    "seen = (int)ctx->ax;": {"ax"},
    "seen = ctx->ax; if (which) seen += ctx->ip;": {"ax", "ip"},
    "seen = BPF_CORE_READ(ctx, ax);": {"ax"},
    "long two[2]; bpf_probe_read_kernel(two, 16, &ctx->si); seen = two[1];": {"si", "di"},
    "seen = second(which, ctx);": {"si"},
    "struct pt_regs *volatile kept = ctx; bpf_ktime_get_ns(); seen = kept->bx;": {"bx"},
    "long word; fill(&word); seen = word + ctx->ax;": {"ax"},
    "bpf_perf_event_output(ctx, &out, 0, &seen, 8); seen = bpf_get_func_ip(ctx);": set(),
    "bpf_probe_read_kernel(&seen, 8, (void *)ctx->di);": {"di"},
    "bpf_probe_read_kernel(&seen, 8, (long *)ctx + which);": ALL,
    "bpf_probe_read_kernel(&seen, 8, which ? (void *)ctx : &which);": ALL,
    "seen = (long)ctx;": ALL,
    "struct box box = {ctx}; seen = unbox(&box);": ALL,
    "struct box box = {ctx}; bpf_loop(2, each, &box, 0);": ALL,
    "bpf_tail_call(ctx, &next, 0);": ALL,
}


@pytest.mark.parametrize("compiler", ["clang", "clang-19"])
def test_registers_read(compile_bpf, compiler):
    source = HEAD + "".join(
        f'SEC("kprobe") int f{n}(struct pt_regs *ctx) {{ {body} return 0; }}\n'
        for n, body in enumerate(CASES)
    )
    spec = bpfload.read(compile_bpf(source, compiler=compiler))
    plan = bpfload.plan(spec, Target(X86_64, btf=spec.btf))
    found = {program.name: registers_read(program.functions, X86_64) for program in plan.programs}
    assert {body: found[f"f{n}"] for n, body in enumerate(CASES)} == CASES
