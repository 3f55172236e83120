"""Objects that libbpf takes: linked ones, optional sections, exceptions, open sizes and externs."""

import os
import subprocess
from pathlib import Path

import pytest

import bpfload
from bpfload.formats.abi.arch import X86_64
from bpfload.formats.kallsyms import Kallsyms
from bpfload.kernel.host.target import live_target
from bpfload.target import Target
from support import SHARED, require
from tests.planner.helpers import HEAD, result_of
from tests.planner.libbpf import load_programs
from tests.planner.test_libbpf_tools import compare_with_libbpf

FAULTS = SHARED / "faults"
PACKET = bytes(64)


def linked(folder, *objects):
    path = folder / "linked.o"
    subprocess.run(
        ["unshare", "-m", require("bpftool"), "gen", "object", path, *objects], check=True
    )
    return path


@pytest.mark.root
@pytest.mark.filterwarnings("error")
def test_linked_objects_keep_two_statics_of_one_name(compile_bpf, tmp_path):
    parts = [compile_bpf(require(FAULTS / f"linked_{part}.bpf.c")) for part in "ab"]
    path = linked(tmp_path, *parts)
    assert compare_with_libbpf(path, live_target()) == 2
    with bpfload.load(path) as session:
        for name in "aab":
            session.programs[name].test_run(PACKET)
        assert sorted(session.variables.values()) == [1, 6]


@pytest.mark.root
def test_a_global_keeps_its_name_beside_statics_of_other_types(compile_bpf, tmp_path):
    sources = [
        "static volatile short n = -2; short a(void) { return n; }",
        "static volatile char n; char b(void) { return n; }",
        HEAD + "long n = 40; short a(void); char b(void);"
        'SEC("raw_tp") int test(void *ctx) { return n + a() + b(); }',
    ]
    path = linked(tmp_path, *map(compile_bpf, sources))
    with bpfload.load(path, constants={"n": 50}) as session:
        assert session.programs["test"].test_run().value == 48
        assert sorted(session.variables.values()) == [-2, 0, 50]


@pytest.mark.root
def test_an_optional_section_of_unknown_type_leaves_the_rest(compile_bpf, cli):
    source = require(FAULTS / "optional.bpf.c").read_text()
    path = compile_bpf(source.replace("uprobe.session", "uprobe.future"))
    with bpfload.load(path) as session:
        assert list(session.programs) == ["older"]
    rows = cli("check", "--json", path).rows("program")
    assert {row["name"]: row["loaded"] for row in rows} == {"newer": False, "older": True}
    with pytest.raises(bpfload.FormatError, match=r"uprobe\.future"):
        bpfload.plan(path, only=["newer"])


UNLOADABLE = """
int elsewhere SEC(".addr_space.1");
SEC("struct_ops/init") int init(void *ctx) { return 1; }
SEC("no such kind") int odd(void *ctx) { return 2; }
SEC("e=f a b ->") int garbled(void *ctx) { return 3; }
SEC("raw_tp") int far(void *ctx) { return elsewhere; }
SEC("raw_tp") int test(void *ctx) { return 4; }
"""


def test_inspect_reads_programs_that_cannot_be_loaded(compile_bpf, cli):
    path = compile_bpf(HEAD + UNLOADABLE)
    rows = cli("inspect", "--json", path).rows("program")
    assert {row["name"] for row in rows if row["type"]} == {"init", "far", "test"}
    assert {row["name"] for row in rows if row["error"]} == {"odd", "garbled"}
    assert "odd cannot be loaded" in cli("inspect", path).stderr


@pytest.mark.root
def test_such_programs_are_refused_unless_skipped(compile_bpf):
    path, names = compile_bpf(HEAD + UNLOADABLE), {"init", "odd", "garbled", "far"}
    assert result_of(path, skip=names) == 4
    for name in names:
        with pytest.raises(bpfload.BpfError):
            bpfload.plan(path, skip=names - {name})


@pytest.mark.root
@pytest.mark.also_guest("6.12")
def test_a_throw_ends_in_the_tagged_callback(compile_bpf):
    source = """
    extern void bpf_throw(__u64) __ksym;
    static __noinline int twice(__u64 n) { return 2 * n; }
    __noinline int caught(__u64 cookie) { return twice(cookie) + 1; }
    SEC("tc") __attribute__((btf_decl_tag("exception_callback:caught")))
    int test(struct __sk_buff *packet) { if (packet->len > 5) bpf_throw(20); return 0; }
    SEC("tc") int plain(struct __sk_buff *packet) { if (packet->len > 5) bpf_throw(20); return 0; }
    """
    with bpfload.load(compile_bpf(HEAD + source, compiler="clang-19")) as session:
        assert [session.programs[n].test_run(PACKET).value for n in ("test", "plain")] == [41, 20]
    with bpfload.load(compile_bpf(FAULTS / "exception.bpf.c", compiler="clang-19")) as session:
        assert session.programs["f"].test_run(PACKET).value == 0


OPEN_SIZES = """
struct { __uint(type, BPF_MAP_TYPE_STACK_TRACE); __uint(key_size, 4); } stacks SEC(".maps");
struct {
    __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 1); __type(key, int); __type(value, int);
} table SEC(".maps");
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 1); __type(key, int);
    __array(values, struct {
        __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1);
        __type(key, int); __type(value, int);
    });
} outer SEC(".maps");
int tail[1] = {7};
SEC("raw_tp") int test(void *ctx) { return bpf_get_stackid(ctx, &stacks, 0) + tail[0]; }
"""


def sizes_in_kernel(found):
    lines = Path(f"/proc/self/fdinfo/{found.fileno()}").read_text().splitlines()
    fields = dict(line.split(":\t") for line in lines)
    return [int(fields[name]) for name in ("key_size", "value_size", "max_entries")]


@pytest.mark.root
@pytest.mark.also_guest("6.1")
def test_any_size_of_a_map_can_be_set(compile_bpf):
    path = compile_bpf(HEAD + OPEN_SIZES)
    with bpfload.load(path) as session:
        assert sizes_in_kernel(session.maps["stacks"]) == [4, 127 * 8, 16384]
    sizes = {"stacks.value_size": 80, "stacks": 64, ".data.value_size": 400}
    sizes |= {"table.key_size": 12, "table.value_size": 3, "table.max_entries": 9}
    with bpfload.load(path, map_sizes=sizes | {"outer.inner.value_size": 16}) as session:
        assert sizes_in_kernel(session.maps["stacks"]) == [4, 80, 64]
        assert sizes_in_kernel(session.maps["table"]) == [12, 3, 9]
        assert sizes_in_kernel(session.maps[".data"]) == [4, 400, 1]
        assert session.variables["tail"] == [7]
        assert session.plan.maps["outer"].inner.value_size == 16
        session.maps["table"][b"twelve bytes"] = b"abc"
        assert dict(session.maps["table"]) == {b"twelve bytes": b"abc"}


@pytest.mark.root
def test_sizes_from_the_command_line(compile_bpf, cli):
    source = """
    struct { __uint(type, BPF_MAP_TYPE_HASH); } open SEC(".maps");
    SEC("raw_tp/sys_enter") int test(void *ctx) {
        short key = 300; long value = 1L << 40;
        return bpf_map_update_elem(&open, &key, &value, 0);
    }
    """
    path = compile_bpf(HEAD + source)
    assert "--map-size" in cli("run", path, "--", "true", status=1).stderr
    sizes = [f"--map-size=open{size}" for size in ("=4", ".key_size=2", ".value_size=8")]
    (row,) = cli("run", "--json", *sizes, path, "--", "true").rows("entry")
    assert (row["key"], row["value"]) == (300, 1 << 40)


@pytest.mark.parametrize("name", [".data", ".data.value_size", "table.inner", "table.size"])
def test_sizes_that_cannot_be_set(compile_bpf, name):
    with pytest.raises(bpfload.UsageError):
        bpfload.plan(compile_bpf(HEAD + OPEN_SIZES), map_sizes={name: 2})


@pytest.mark.guest
@pytest.mark.slow_on("6.12")
def test_a_ksym_at_address_zero(compile_bpf):
    assert "0000000000000000 A fixed_percpu_data\n" in Path("/proc/kallsyms").read_text()
    source = """
    extern const void fixed_percpu_data __ksym;
    SEC("raw_tp") int test(void *ctx) {
        volatile long address = (long)&fixed_percpu_data;
        return address + 5;
    }
    """
    assert result_of(compile_bpf(HEAD + source)) == 5
    assert compare_with_libbpf(compile_bpf(HEAD + source), live_target())


def test_hidden_addresses_are_not_taken_for_zero(compile_bpf):
    source = 'extern const void a __ksym; SEC("raw_tp") long test(void *c) { return (long)&a; }'
    for other, is_hidden in (("0000", True), ("f000", False)):
        target = Target(X86_64, kallsyms=Kallsyms(f"0000 A a\n{other} T b\n".encode()))
        assert bool(bpfload.plan(compile_bpf(HEAD + source), target).assumptions) == is_hidden


@pytest.mark.guest
def test_a_long_kconfig_with_its_top_bit_set(compile_bpf):
    config = Path(f"/boot/config-{os.uname().release}").read_text()
    assert "CONFIG_ILLEGAL_POINTER_VALUE=0xdead000000000000\n" in config
    source = """
    extern long CONFIG_ILLEGAL_POINTER_VALUE __kconfig;
    SEC("raw_tp") int test(void *ctx) { return (unsigned long)CONFIG_ILLEGAL_POINTER_VALUE >> 48; }
    """
    assert result_of(compile_bpf(HEAD + source)) == 0xDEAD
    assert load_programs(compile_bpf(HEAD + source))


@pytest.mark.parametrize(
    ("declared", "value", "stored"),
    [
        ("long", "0xffffffffffffffff", "ff" * 8),
        ("unsigned long", "-2", "fe" + "ff" * 7),
        ("int", "010", "08000000"),
        ("int", "0x80000000", None),
        ("unsigned", "-1", None),
        ("long", "0x10000000000000000", None),
    ],
)
def test_kconfig_numbers_fit_as_in_libbpf(compile_bpf, declared, value, stored):
    source = f'extern {declared} CONFIG_N __kconfig; SEC("raw_tp") int f() {{ return CONFIG_N; }}'
    path, target = compile_bpf(HEAD + source), Target(X86_64, config={"CONFIG_N": value})
    if stored:
        assert bpfload.plan(path, target).maps[".kconfig"].data.hex() == stored
    else:
        with pytest.raises(bpfload.RelocationError, match="does not fit"):
            bpfload.plan(path, target)


@pytest.mark.root
@pytest.mark.parametrize(
    ("ours", "theirs", "offset"),
    [
        ("int a[4];", "long pad; int a[0];", 12),
        ("int a[4];", "long pad; struct { char c; int a[0]; }; int after;", 16),
        ("int a[4];", "long pad; int a[0]; int after;", None),
        ("int a[0]; int after;", "long pad; int a[0]; int after;", None),
        ("int a[0]; int after;", "long pad; int a[4];", None),
    ],
)
def test_only_an_empty_array_at_the_end_is_flexible(compile_bpf, ours, theirs, offset):
    kernel = compile_bpf(f"struct thing {{ {theirs} }} thing;")
    source = f"""
    struct thing {{ {ours} }} KERNEL_TYPE;
    SEC("raw_tp") int test(struct thing *it) {{
        return __builtin_preserve_field_info(it->a[1], BPF_FIELD_BYTE_OFFSET);
    }}
    """
    path = compile_bpf(HEAD + source)
    assert bool(load_programs(path, btf=kernel)) == (offset is not None)
    if offset is None:
        with pytest.raises(bpfload.BpfError, match="cannot relocate"):
            result_of(path, btf=kernel)
    else:
        assert result_of(path, btf=kernel) == offset
