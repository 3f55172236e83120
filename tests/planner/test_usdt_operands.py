"""Every form of USDT operand gives the value that the program knows, or fails that one read."""

import platform
import re
import shutil
import subprocess
import warnings
from pathlib import Path

import pytest

import bpfload
from support import SHARED, require

pytestmark = pytest.mark.root

SOURCE = Path(__file__).with_name("operands.c")
LINES = SOURCE.read_text().splitlines()
IS_X86 = platform.machine() == "x86_64"
HEAD = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
#include <bpf/bpf_tracing.h>
#include <bpf/usdt.bpf.h>
char LICENSE[] SEC("license") = "GPL";
"""
BODY = """
struct seen { long value, known, line, error; } seen[64];
unsigned hits;
SEC("usdt") int on_mark(struct pt_regs *ctx) {
    struct seen *row = &seen[hits++ & 63];
    row->error = bpf_usdt_arg(ctx, 0, &row->value);
    bpf_usdt_arg(ctx, 1, &row->known);
    bpf_usdt_arg(ctx, 2, &row->line);
    return 0;
}
"""
# The members that libbpf 1.7 has in place of `arg_type`. They make an argument 24 bytes, not 16.
NEWER_MEMBERS = """
    enum __bpf_usdt_arg_type arg_type: 8;
    __u16 idx_reg_off: 12; __u16 scale_bitshift: 4; __u8 __reserved: 8;
"""
# The host compiles for a guest, and its cross-compiler does not look where sdt.h is.
SDT = () if IS_X86 else ("-idirafter", "/usr/include/x86_64-linux-gnu")


def marks(path, binary):
    """The rows that the object saw, and bpfload's warnings."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        with bpfload.load(path, attach={"on_mark": f"{binary}:forms:mark"}) as session:
            assert session.spawn([binary]).wait() == 0
            rows = session.variables["seen"][: session.variables["hits"]]
    return rows, [str(warning.message) for warning in caught]


def failures(rows):
    """The cases whose read failed. Every other read must give the right value."""
    for row in rows:
        assert row.value == (0 if row.error else row.known), LINES[row.line - 1]
    return {re.split("[(,]", LINES[row.line - 1])[1] for row in rows if row.error}


def count(word):
    return sum(line.strip().startswith(word + "(") for line in LINES)


G = "-DSTAP_SDT_ARG_CONSTRAINT=g"
LABELLED = {"real_constant"}  # it lies at a label such as .LC0, which is in no symbol table


def check_build(compile_bpf, compile_native, build, missing):
    compiler, *flags = build.split()
    binary = compile_native(SOURCE, *flags, *SDT, compiler=compiler)
    rows, told = marks(compile_bpf(HEAD + BODY), binary)
    assert len(rows) == count("CASE")
    assert failures(rows) == missing
    assert len(told) == len(missing)


@pytest.mark.skipif(not IS_X86, reason="x86-64's forms")
@pytest.mark.parametrize(
    ("build", "missing"),
    [
        pytest.param("gcc", LABELLED, marks=pytest.mark.also_guest("6.12")),
        ("gcc -O0", set()),
        ("gcc -fno-pie -no-pie", LABELLED),
        (f"gcc -fno-pie -static {G}", set()),
        ("gcc -fPIC -fuse-ld=lld", LABELLED),
        ("gcc -fPIC -ftls-model=initial-exec", LABELLED),
        ("gcc -masm=intel", LABELLED),
        ("gcc -masm=intel -fno-pie -no-pie", LABELLED),
        ("gcc -mcmodel=large", set()),
        ("gcc -Wa,-L -Wl,--discard-none", set()),
        ("clang", LABELLED),
        (f"clang-19 -fno-pie -no-pie {G}", LABELLED),
        (f"clang-19 -masm=intel -fno-pie -no-pie {G}", LABELLED),
    ],
)
def test_x86_operands(compile_bpf, compile_native, build, missing):
    check_build(compile_bpf, compile_native, build, missing)


@pytest.mark.guest("arm64")
@pytest.mark.parametrize("build", ["gcc", f"gcc {G} -fno-pie -no-pie -fno-section-anchors"])
def test_arm64_operands(compile_bpf, compile_native, build):
    check_build(compile_bpf, compile_native, build, set())


@pytest.mark.skipif(not IS_X86, reason="x86-64's forms")
def test_rare_operands_and_those_that_cannot_be_had(compile_bpf, compile_native):
    rows, told = marks(compile_bpf(HEAD + BODY), compile_native(SOURCE, "-DBY_HAND", G))
    assert len(rows) == count("CASE") + count("NOTE")
    failures(rows)
    failed = [LINES[row.line - 1].split(", ")[-2] for row in rows if row.error]
    assert failed == ["8f@%%xmm0", "-16@%%rax", "8@%%gs:8", "8@(%%rax)"]
    assert len(told) == 3  # the last is a null pointer, which only the read can find


def test_the_layout_of_a_newer_header(compile_bpf, compile_native):
    header = require(Path("/usr/include/bpf/usdt.bpf.h")).read_text()
    header, changes = re.subn(r"enum __bpf_usdt_arg_type arg_type;", NEWER_MEMBERS, header)
    path = compile_bpf(HEAD.replace("#include <bpf/usdt.bpf.h>", header) + BODY)
    assert (changes, bpfload.read(path).maps["__bpf_usdt_specs"].value_size) == (1, 12 * 24 + 16)
    rows, _ = marks(path, compile_native(SOURCE, G))
    assert (len(rows), failures(rows)) == (count("CASE"), set())


def test_a_small_table_grows_and_a_tail_call_reads_too(compile_bpf, compile_native):
    source = """
    struct {
        __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 1); __type(key, int);
        __array(values, int (void *));
    } next SEC(".maps") = { .values = { (void *)reader } };
    SEC("usdt") int on_mark(void *ctx) { bpf_tail_call(ctx, &next, 0); return 0; }
    """
    body = BODY.replace('SEC("usdt") int on_mark', 'SEC("!usdt") int reader')
    path = compile_bpf(HEAD + body + source, "-DBPF_USDT_MAX_SPEC_CNT=2")
    rows, _ = marks(path, compile_native(SOURCE, G))
    assert len(rows) == count("CASE")
    assert failures(rows) == set()  # it cannot sleep, so another program pages `far` in


NAMESAKE = """
#include <sys/sdt.h>
{scope} long shared = {value};
long *escape_{value}(void) {{ return &shared; }}
__attribute__((constructor)) void mark_{value}(void) {{
    STAP_PROBE2(forms, mark, shared, {value});
}}
"""


@pytest.mark.parametrize("linker", ["bfd", "lld"])
def test_variables_of_one_name_are_told_apart_or_missing(
    compile_bpf, compile_native, tmp_path, linker
):
    sources = [NAMESAKE.format(scope=s, value=n) for n, s in enumerate(["static", "", "static"], 1)]
    binary = compile_native([*sources, "int main(void) {}"], "-rdynamic", f"-fuse-ld={linker}")
    rows, _ = marks(compile_bpf(HEAD + BODY), binary)
    assert [(row.value, row.known) for row in rows] == [(1, 1), (2, 2), (3, 3)]
    for stripping in ("--strip-debug", "--strip-all"):
        copy = shutil.copy(binary, tmp_path / stripping.strip("-"))
        subprocess.run([require("strip"), stripping, copy], check=True)
        rows, told = marks(compile_bpf(HEAD + BODY), copy)
        assert [(row.known, row.error < 0) for row in rows] == [(1, True), (2, True), (3, True)]
        assert "shared(%rip)" in told[0]


def test_the_note_of_a_discarded_function_is_no_site(compile_bpf, compile_native):
    source = """
    #include <sys/sdt.h>
    void unused(void) { STAP_PROBE2(forms, mark, 1, 1); }
    int main(void) { STAP_PROBE2(forms, mark, 2, 2); }
    """
    binary = compile_native(source, "-ffunction-sections", "-Wl,--gc-sections", "-fuse-ld=lld")
    planned = bpfload.plan(compile_bpf(HEAD + BODY), attach={"on_mark": f"{binary}:forms:mark"})
    assert len(planned.attachments) == 1


@pytest.mark.also_guest("6.1", "arm64")
def test_an_indexed_and_a_global_operand(compile_bpf, compile_native):
    binary = compile_native(require(SHARED / "faults/marks.c"), *SDT)
    for name, values in (("indexed", [30, 2]), ("global", [1234, 5])):
        attach = {"on_mark": f"{binary}:app:{name}"}
        with bpfload.load(compile_bpf(SHARED / "faults/usdt.bpf.c"), attach=attach) as session:
            session.spawn([binary]).wait()
            assert [session.variables[name] for name in ("first", "second")] == values
