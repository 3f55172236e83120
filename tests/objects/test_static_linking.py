"""Linking objects. bpftool's link and libbpf's loader are the oracles."""

import subprocess

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import require
from tests.planner.helpers import HEAD, result_of
from tests.planner.libbpf import load_programs
from tests.planner.test_libbpf_tools import compare_with_libbpf
from tests.planner.test_ordinary_objects import linked as linked_by_bpftool


def types_of(path):
    command = ["unshare", "-m", require("bpftool"), "btf", "dump", "file", path]
    types, *tables = subprocess.check_output(command, text=True).split(" DATASEC ")
    # Ours lists a section's variables by offset, and libbpf's as they come.
    return types, [sorted(table.splitlines()) for table in tables]


def compare_with_bpftool(parts, folder):
    """Give the number of programs that libbpf loads from both links, with the same code."""
    # Its first pass gives a wrong offset to a variable that was first seen as an extern.
    once = linked_by_bpftool(folder, *parts).rename(folder / "once.o")
    theirs, ours = linked_by_bpftool(folder, once), folder / "ours.o"
    ours.write_bytes(bpfload.link(parts))
    assert types_of(ours) == types_of(theirs)
    assert bpfload.read(ours).variables.keys() == bpfload.read(theirs).variables.keys()
    assert load_programs(ours) == load_programs(theirs)
    return compare_with_libbpf(ours, live_target())


@pytest.mark.root
@pytest.mark.parametrize("order", [1, -1])
def test_the_tags_and_types_are_bpftools(compile_bpf, order, tmp_path):
    parts = [compile_bpf(f"{name}.bpf.c", compiler="clang-19") for name in ("first", "second")]
    assert compare_with_bpftool(parts[::order], tmp_path) == 4


@pytest.mark.root
@pytest.mark.filterwarnings("error")
def test_each_name_means_the_right_definition(compile_bpf, tmp_path):
    parts = [compile_bpf(f"{name}.bpf.c", "-DWITH_JUMPS") for name in ("first", "second")]
    (tmp_path / "ours.o").write_bytes(bpfload.link(parts))
    assert compare_with_libbpf(tmp_path / "ours.o", live_target()) == 5
    with bpfload.load(parts, constants={"step": 4}) as session:
        result = {name: program.test_run().value for name, program in session.programs.items()}
        assert result["first"] == (20 + 1) + (200 + 7) + 11 * 4 + 2000 + 1
        assert result["second"] == 51 + 5 + 1
        assert result["jump"] == result["first_tail"] == result["second_tail"] != 0
        assert session.variables["zeroed"][::3] == [4, 8]
        assert session.maps["totals"][1].second == 207
        assert session.maps["jumps"][0] == session.programs["first_tail"].id
    # A listing has to rename one of two statics that share a name.
    listing = "\n".join(bpfload.disassemble(tmp_path / "ours.o", btf=True))
    assert result_of(bpfload.assemble(listing), "second") == result["second"]
    assert bpfload.read(parts).functions["scaled"].insns[0].source.file.endswith("second.bpf.c")


@pytest.mark.root
def test_the_commands(cli, compile_bpf, tmp_path):
    main, listing, out = tmp_path / "main.c", tmp_path / "seven.s", tmp_path / "out.o"
    main.write_text(
        HEAD + "extern long seen; int seven(void);"
        'SEC("raw_tp/sched_process_exit") int leave(void *ctx) { seen = seven(); return 0; }'
    )
    listing.write_text(".text\n.globl seven\nseven:\nr0 = 7\nexit\n")
    data = compile_bpf("long seen;")
    [row] = cli("run", "--json", main, listing, data, "--", "true").rows("variable")
    assert (row["name"], row["value"]) == ("seen", 7)
    assert "r0 = 7" in cli("explain", main, listing, data).stdout
    # A link may leave names open for a later one.
    cli("link", main, data, "-o", out)
    assert "link the object that defines it" in cli("check", out, status=1).stderr
    cli("link", out, listing, "-o", tmp_path / "whole.o")
    cli("check", tmp_path / "whole.o")
    assert "an object" in cli("link", out, listing, "-o", out, status=2).stderr
    assert "-- true, to trace it" in cli("run", out, "true", status=2).stderr


@pytest.mark.root
def test_a_strong_program_replaces_a_weak_one_of_another_section(compile_bpf):
    weak = compile_bpf(HEAD + 'SEC("xdp") __weak int test(void *ctx) { return 1; }')
    strong = compile_bpf(HEAD + 'SEC("raw_tp") int test(void *ctx) { return 2; }')
    assert result_of([bpfload.link([weak]), strong]) == 2


@pytest.mark.root
def test_a_function_stays_whole_when_its_weak_alias_is_overridden(compile_bpf):
    first = "int n = 5; int usual(void) { return n; }"
    first += 'int hook(void) __attribute__((weak, alias("usual")));'
    second = "int usual(void); __noinline int hook(void) { return 30; }"
    second += 'SEC("raw_tp") int test(void *ctx) { return usual() + hook(); }'
    assert result_of([compile_bpf(first), compile_bpf(HEAD + second)]) == 35


MAP = 'struct {{ __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, {}); }} x SEC(".maps");'


@pytest.mark.parametrize(
    ("second", "message"),
    [
        ("int n;", "n is defined twice"),
        ("__weak long n;", "the first has int where the second has long"),
        ("int n(void); int g(void) { return n(); }", "a function in one"),
        ("extern int n __kconfig; int g(void) { return n; }", "is __kconfig in the second"),
        ("__weak int f(int a, int b) { return a; }", r"int \(int\) where .* int \(int, int\)"),
        ("__weak struct s { int b, a; } s;", "definitions of struct s differ"),
        ("__weak " + MAP.format(2), "max_entries is 1 in the first, and 2 in the second"),
        ('char LICENSE[] SEC("license") = "MIT";', "'MIT' here, and 'GPL' in"),
    ],
)
def test_what_cannot_be_linked(compile_bpf, second, message):
    first = "int n; struct s { int a, b; } s; int f(int a) { return a; }" + MAP.format(1)
    headers = HEAD.partition("char LICENSE")[0]
    with pytest.raises(bpfload.RelocationError, match=message):
        bpfload.link([compile_bpf(HEAD + first), compile_bpf(headers + second)])


def test_byte_orders(compile_bpf):
    sources = "extern int n; int f(void) { return n; }", "static volatile int m = 2; int n = 1;"
    big = [compile_bpf(source, "-target", "bpfeb") for source in sources]
    spec = bpfload.read(big)
    assert (spec.byte_order, spec.maps[".data"].data) == ("big", b"\0\0\0\1")
    assert spec.functions["f"].insns[0].ref.variable == "n"
    with pytest.raises(bpfload.FormatError, match="little-endian, and"):
        bpfload.link([big[0], compile_bpf(sources[1])])


NAMESAKES = """
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
STATIC struct inner {
    __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, NUMBER);
    __type(key, int); __type(value, int);
} held SEC(".maps");
STATIC SEC("raw_tp") __attribute__((used)) int step(void *ctx) { return NUMBER; }
struct {
    __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 1); __uint(key_size, 4);
    __array(values, struct inner);
} maps_NUMBER SEC(".maps") = { .values = { &held } };
struct {
    __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1); __uint(key_size, 4);
    __array(values, int(void *));
} steps_NUMBER SEC(".maps") = { .values = { (void *)step } };
"""


def test_a_slot_holds_its_own_objects_static_and_a_global_keeps_its_name(compile_bpf):
    kinds = {1: "static", 2: "static", 3: ""}
    sources = (NAMESAKES.replace("NUMBER", str(n)).replace("STATIC", s) for n, s in kinds.items())
    spec = bpfload.read(bpfload.link([*map(compile_bpf, sources)]))
    for number in kinds:
        assert spec.maps[spec.maps[f"maps_{number}"].slots[0]].max_entries == number
        assert spec.functions[spec.maps[f"steps_{number}"].slots[0]].insns[0].imm == number
    assert spec.maps["held"].max_entries == 3
