"""Which programs become fentry or fexit ones, on the types and symbols of a real kernel."""

import subprocess

import pytest

import bpfload
import support
from bpfload.formats.abi.arch import X86_64
from bpfload.formats.kallsyms import Kallsyms
from bpfload.kernel.host.target import read_btf
from bpfload.lang.definitions import parse_definition
from bpfload.planner.fexit import reasons_against
from bpfload.query.preview import Preview
from bpfload.sites.resolve import resolve
from bpfload.target import Target
from tests.kernel.helpers import HEADER


class Willing(Target):
    def fexit_frames(self):
        return 3


@pytest.fixture(scope="module")
def target():
    vmlinux = support.kernel("6.1").vmlinux
    symbols = Kallsyms(subprocess.check_output([support.require("nm"), "-p", vmlinux]))
    return Willing(X86_64, release="6.1.0", btf=read_btf(vmlinux), kallsyms=symbols)


@pytest.mark.parametrize(
    ("definition", "reason"),
    [
        ("vfs_read%return $retval", ""),
        ("__x64_sys_pause%return", ""),
        ("from_kuid%return $retval", ""),  # it takes a struct
        ("schedule%return", ""),
        ("schedule%return %ax", "cannot read %ax"),
        ("vfs_read%return %ip", "cannot read %ip"),
        ("type_show%return", "several functions"),
        ("seq_printf%return", "arguments"),
        ("__get_user_pages%return", "arguments"),
        ("current_time%return", "returns struct timespec64"),
        ("__rcu_read_lock%return", "BPF programs call it"),
        ("_raw_spin_lock_irqsave%return", "BPF programs call it"),
        ("do_exit%return", "never returns"),
        ("force=yes;vfs_read%return", "force=yes"),
        ("do_sys_openat2%return dfd", ""),
        ("do_sys_openat2%return entry(%di)", "only a part of %di"),
        ("do_sys_openat2 dfd filename:ustring how->flags %si %di:s32", ""),
        ("do_sys_openat2 dfd %di", "fentry has only a part of %di"),
        ("do_exit code", ""),
        ("vfs_read %ip", "fentry cannot read %ip"),
        ("vfs_read+5", "first instruction"),
        ("seq_printf", "arguments"),
        ("force=yes;vfs_read", "force=yes"),
    ],
)
def test_functions(target, definition, reason):
    sites = resolve(parse_definition(definition), target, attaching=False).sites
    (found,) = set(reasons_against(sites, target))
    assert reason in found if reason else not found


PRELUDE = """
long seen;
struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1);
         __type(key, int); __type(value, int); } next SEC(".maps");
struct { __uint(type, BPF_MAP_TYPE_PERCPU_ARRAY); __uint(max_entries, 1);
         __type(key, int); __type(value, char[64]); } scratch SEC(".maps");
__noinline int shared(struct pt_regs *regs) { return regs->ax; }
__noinline int twice(int number) { return 2 * number; }
"""
PROGRAMS = {
    "seen = ctx->ax;": "fexit",
    "seen = twice(ctx->ax);": "fexit",
    "seen = ctx->sp;": "kretprobe",
    "seen = shared(ctx);": "kretprobe",
    "bpf_tail_call(ctx, &next, 0);": "kretprobe",
    "bpf_override_return(ctx, 0);": "kretprobe",
    "int key = 0; seen = !bpf_map_lookup_elem(&scratch, &key);": "kretprobe",
    "int key = 0; seen = !!bpf_map_lookup_elem(&scratch, &key);": "kretprobe",
}


def test_programs(target, compile_bpf):
    source = "".join(
        f'SEC("kretprobe/vfs_read") int f{n}(struct pt_regs *ctx) {{ {body} return 0; }}\n'
        for n, body in enumerate(PROGRAMS)
    )
    plan = bpfload.plan(compile_bpf(HEADER + PRELUDE + source), target)
    ways = {plan.programs[a.program].name: str(a.point).partition("/")[0] for a in plan.attachments}
    assert {body: ways[f"f{n}"] for n, body in enumerate(PROGRAMS)} == PROGRAMS


@pytest.mark.parametrize(
    ("options", "kinds"),
    [
        ({}, ["fentry", "fentry", "fexit", "kprobe", "kprobe"]),
        ({"by": "$comm,%di"}, ["fentry", "kprobe", "kprobe", "kprobe", "kretprobe"]),
        ({"by": "arg1:string"}, ["fentry", "fentry", "fentry", "fexit", "kprobe", "kprobe"]),
        ({"stacks": True}, ["fexit", "kprobe", "kprobe", "kprobe", "kprobe"]),
    ],
)
def test_each_site_of_a_query_takes_what_can_serve_it(target, options, kinds):
    definitions = "do_sys_openat2", "vfs_read", "vfs_write%return", "seq_printf", "vfs_open %ip"
    plan = Preview(definitions, target, **options).plan("all")
    assert sorted(str(a.point).partition("/")[0] for a in plan.attachments) == kinds
