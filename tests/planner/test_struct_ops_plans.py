"""Reading and planning struct_ops. Nothing here is loaded."""

import struct

import pytest

import bpfload
from bpfload.formats.abi import arch
from bpfload.formats.btf.table import Btf
from bpfload.formats.elf.file import ElfFile
from bpfload.testing import Sandbox
from support import CHECKOUT

SCHEDULER = """
#include <linux/types.h>
#include <bpf/bpf_helpers.h>
struct sched_ext_ops___mine {
    char name[8];
    __u32 timeout_ms, of_a_later_kernel;
    void (*dispatch)(int), (*enqueue)(void *), (*later)(void);
};
void scx_bpf_consume(__u64 queue) __ksym;
SEC("struct_ops/since v6.12") int on_enqueue(__u64 *ctx) { return ctx[0] + 1; }
SEC("?struct_ops.s") static int on_dispatch(void *ctx) { scx_bpf_consume(0); return 0; }
SEC("struct_ops") int on_later(void *ctx) { return 0; }
SEC(".struct_ops") struct sched_ext_ops___mine first = {
    "first", 5, .enqueue = (void *)on_enqueue, .dispatch = (void *)on_dispatch,
};
SEC("?.struct_ops.link") struct sched_ext_ops___mine second = {
    "second", .enqueue = (void *)on_enqueue, .dispatch = (void *)on_enqueue,
    .later = (void *)on_later,
};
SEC("raw_tp/sys_enter") int watch(void *ctx) { return 0; }
"""
KERNEL = """
struct sched_ext_ops {
    void (*tick)(void), (*enqueue)(void *), (*dispatch)(int);
    unsigned timeout_ms;
    char name[8];
};
struct bpf_struct_ops_sched_ext_ops { long common[2]; struct sched_ext_ops data; } value;
struct bpf_struct_ops_link { int id; } link;
void scx_bpf_consume(unsigned long long queue) {}
"""


@pytest.fixture(scope="module")
def scheduler(compile_bpf):
    return compile_bpf(SCHEDULER)


@pytest.fixture(scope="module")
def kernel_of(compile_bpf):
    def target(source):
        elf = ElfFile.open(compile_bpf(source))
        return bpfload.Target(arch.by_name(), btf=Btf(elf.contents(elf.section(".BTF"))))

    return target


@pytest.fixture(scope="module")
def plan(scheduler, kernel_of):
    return lambda **options: bpfload.plan(scheduler, kernel_of(KERNEL), **options)


def members(plan):
    """Each function of a struct_ops, with its program and the member's index in the kernel."""
    programs = {str(a.point): plan.programs[a.program] for a in plan.attachments}
    return {
        point.removeprefix("struct_ops/"): (program.name, program.member_index)
        for point, program in programs.items()
        if point.startswith("struct_ops/")
    }


def test_members_go_where_the_kernel_has_them(plan):
    planned = plan(constants={"first.timeout_ms": "9"})
    assert members(planned) == {
        "first.enqueue": ("on_enqueue", 1),
        "first.dispatch": ("on_dispatch", 2),
    }
    assert {getattr(a.point, "offset", None) for a in planned.attachments} == {24, 32, None}
    assert planned.maps["first"].kernel_value.data == struct.pack("40xI8s4x", 9, b"first")
    assert "second" not in planned.maps
    assert "on_later" not in [program.name for program in planned.programs]


def test_maps_and_members_can_be_chosen(plan):
    assert members(plan(only="second", skip="on_later")) == {
        "second.enqueue": ("on_enqueue", 1),
        "second.dispatch": ("on_enqueue", 2),
    }
    assert [program.name for program in plan(skip="first").programs] == ["watch"]
    assert "first" not in plan(only="watch").maps
    assert members(plan(attach={"on_later": "first.enqueue"})) == {
        "first.enqueue": ("on_later", 1),
        "first.dispatch": ("on_dispatch", 2),
    }


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"only": "second"}, r"(?s)has no function later.*--skip on_later"),
        ({"only": "on_enqueue"}, "--only first"),
        ({"only": "secnod"}, "try: second"),
        ({"attach": {"on_later": "first.enqeue"}}, "try: enqueue"),
        ({"constants": {"first.of_a_later_kernel": 1}}, "has no such member"),
        ({"constants": {"first.name": "far too long"}}, "too long"),
        ({"map_sizes": {"first": 2}}, "cannot resize"),
    ],
)
def test_refusals(plan, options, message):
    with pytest.raises(bpfload.BpfError, match=message):
        plan(**options)


@pytest.mark.guest("6.12")
def test_a_scheduler_is_never_loaded_for_one_process(scheduler, kernel_of):
    planned = bpfload.plan(scheduler, kernel_of(KERNEL))
    with pytest.raises(bpfload.UsageError, match="cannot be limited to one process"):
        bpfload.load(planned)


@pytest.mark.guest("6.12")
def test_a_kernel_without_sched_ext_gets_a_plan_that_does_not_load(scheduler):
    planned = bpfload.plan(scheduler)
    assert set(members(planned)) == {"first.enqueue", "first.dispatch"}
    assert "struct_ops sched_ext_ops, which this one lacks" in planned.assumptions[0]
    with pytest.raises(bpfload.UnsupportedError, match="CONFIG_SCHED_CLASS_EXT"):
        bpfload.load(planned)


def test_it_can_be_inspected_explained_and_interpreted(scheduler, cli, compile_bpf):
    variables = cli("inspect", "--json", scheduler).rows("variable")
    assert {"first.name": "first", "first.timeout_ms": 5}.items() <= {
        row["name"]: row["value"] for row in variables
    }.items()
    listing = cli("explain", "--only", "second", "--skip", "on_later", scheduler).stdout
    assert "site     struct_ops/second.dispatch" in listing
    example = compile_bpf(CHECKOUT / "examples/fixed_window.bpf.c")
    sandbox = Sandbox(example, constants={"window": 7})
    assert sandbox.run("on_loss", bytes(8)) == 7
