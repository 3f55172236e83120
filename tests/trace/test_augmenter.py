"""Users' objects in perf's convention."""

from pathlib import Path

import pytest

import bpfload
from bpfload.trace.augmenter import can_borrow
from support import CHECKOUT, kernel, require
from tests.trace.helpers import calls_in, only, trace

PERF_EXAMPLE = Path("/usr/share/doc/linux-perf/examples/bpf/augmented_raw_syscalls.c")
OF_EXITS = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
struct { __uint(type, BPF_MAP_TYPE_PERF_EVENT_ARRAY); __type(key, int); __type(value, int); }
    __augmented_syscalls__ SEC(".maps");
SEC("tp/syscalls/sys_exit_pread64") int censor(u64 *ctx)
{
    struct { u64 context[3]; u32 size, error; char value[8]; } payload =
        {{0, ctx[1], ctx[2]}, 8, 0, {'c', 'e', 'n', 's', 'o', 'r', 'e', 'd'}};
    return bpf_perf_event_output(ctx, &__augmented_syscalls__, BPF_F_CURRENT_CPU, &payload, 40);
}
char LICENSE[] SEC("license") = "GPL";
"""


@pytest.fixture
def perfs_object(compile_bpf):
    require(PERF_EXAMPLE)
    own, common = kernel("6.1").headers, kernel("6.1").common_headers
    folders = ["/usr/include/perf/bpf", "/usr/include/perf"]
    for tree in (common, own):
        for part in ("arch/x86/include", "include"):
            folders += [tree / part / rest for rest in ("", "uapi", "generated", "generated/uapi")]
    flags = ["-D__KERNEL__", "-D__NR_CPUS__=4096", "-DLINUX_VERSION_CODE=0x60100", "-w"]
    flags += ["-include", common / "include/linux/kconfig.h", *(f"-I{path}" for path in folders)]
    return compile_bpf(PERF_EXAMPLE, *flags)


@pytest.mark.root
@pytest.mark.also_guest("6.1")
def test_perfs_own_augmenter_works_unmodified(perfs_object, program, tmp_path):
    events = trace([program, "files", "sockets"], cwd=tmp_path, augmenter=perfs_object)
    opened = calls_in(events, "openat")[-1]
    assert (opened.args["filename"], opened.augmented) == ("made", ["filename"])
    renamed = only(events, "renameat")
    assert (renamed.args["oldname"], renamed.args["newname"]) == ("link", "moved")
    assert renamed.augmented == ["oldname", "newname"]
    connected = calls_in(events, "connect")[-1]
    assert (connected.args["uservaddr"]["addr"], connected.augmented) == ("2001::9", ["uservaddr"])
    # These borrow from openat, open and connect.
    assert calls_in(events, "unlinkat")[0].augmented == ["pathname"]
    assert only(events, "access").augmented == ["filename"]
    assert only(events, "bind").augmented == ["umyaddr"]
    # A buffer is not a path, and what a call writes cannot be known at its entry.
    assert only(events, "write").augmented == only(events, "accept4").augmented == ()


@pytest.mark.root
def test_the_example(cli, program):
    example = CHECKOUT / "examples" / "augmenter.bpf.c"
    lines = cli("trace", "--augmenter", example, "-e", "io_submit", "--", program, "aio").stderr
    assert 'nr: 1, iocbpp: "written later") = 1' in lines


@pytest.mark.root
@pytest.mark.parametrize("min_duration", [0, 1e-9])
def test_an_augmenter_of_exits(compile_bpf, program, tmp_path, min_duration):
    options = {"augmenter": compile_bpf(OF_EXITS), "min_duration": min_duration}
    call = calls_in(trace([program, "files"], cwd=tmp_path, **options), "pread64")[-1]
    assert (call.args["buf"], call.ret) == (b"censored", 4)


@pytest.mark.root
def test_an_object_without_augmenters_is_refused(compile_bpf):
    other = compile_bpf('__attribute__((section("raw_tp/sys_enter"))) int f(void *c) { return 0; }')
    with pytest.raises(bpfload.UsageError, match="has no augmenter"):
        bpfload.Tracer(augmenter=other)


NUMBER, PATH = ("int", "fd"), ("const char *", "filename")


@pytest.mark.parametrize(
    ("ours", "donors", "expected"),
    [
        ([PATH, ("struct stat *", "statbuf")], [PATH, NUMBER, NUMBER], True),
        ([NUMBER, PATH], [PATH, NUMBER], False),
        ([NUMBER, ("char *", "name")], [NUMBER, PATH], False),
        ([PATH], [PATH, PATH], False),
        ([NUMBER, ("const char *", "buf")], [NUMBER, PATH], False),
        ([PATH], [NUMBER], False),
    ],
)
def test_perfs_rule_for_reuse(ours, donors, expected):
    assert can_borrow(ours, donors) == expected
