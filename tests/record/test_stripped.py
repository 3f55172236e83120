"""Names that are only in .gnu_debugdata, .gopclntab or PT_DYNAMIC, or only there when mangled."""

import re
from pathlib import Path

import pytest

from bpfload.errors import ResolveError
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.image import Image
from bpfload.sites.functions import function_offsets
from tests.record.helpers import names, observations, under
from tests.record.stripping import (
    functions,
    go_program,
    run,
    with_mini_debug_info,
    without_section_headers,
)

LAYERS = """
volatile long total;
__attribute__((noipa)) void inner(long n) { while (n--) total += n; }
__attribute__((noipa)) void outer(long n) { inner(n); total++; }
int main(int argc, char **argv) { for (int i = 0; i < 3; i++) outer((argc - 1) * 30000000); }
"""
COUNTER = """
#define SEC(name) __attribute__((section(name), used))
long hits;
SEC("uprobe") int count(void *ctx) { __sync_fetch_and_add(&hits, 1); return 0; }
char LICENSE[] SEC("license") = "GPL";
"""
CPP_CALLS = {
    "app::fs::Open": 3,
    "::app::fs::Open": 3,
    "fs::Open*": 7,
    "Open": 11,
    "app::*::Open": 11,
    "Name": 1,
    "Read": 2,
    "fs::Read<double>": 1,
    "hidden": 1,
    "File::File": 2,
    "File::~File": 2,
    "File::operator()": 1,
}


@pytest.fixture(params=["debugdata", "gnu-hash", "sysv-hash", "cut-off"])
def stripped(request, compile_native):
    """The whole program, and a copy that has its names in one place only."""
    if request.param == "debugdata":
        whole = compile_native(LAYERS)
        return whole, with_mini_debug_info(whole)
    style = "sysv" if request.param == "sysv-hash" else "gnu"
    whole = compile_native(LAYERS, "-rdynamic", f"-Wl,--hash-style={style}")
    if request.param != "cut-off":
        return whole, without_section_headers(whole)
    end = max(s.offset + s.file_size for s in ElfFile.open(whole).segments)
    (cut := Path("cut").absolute()).write_bytes(whole.read_bytes()[:end])
    cut.chmod(0o755)
    return whole, cut


def known(program):
    found = Image(ElfFile.open(program)).symbols.named("*")
    return {(s.name, s.address, s.size) for s in found if s.may_be_code and s.size}


def hits(cli, program, point):
    return cli("probe", "--json", "-x", program, point, "--", program).rows("hit")


def object_hits(cli, compile_bpf, program, name):
    counter = compile_bpf(COUNTER.replace('"uprobe"', f'"uprobe/{program}:{name}"'))
    (row,) = cli("run", "--json", counter, "--", program).rows("variable")
    return row["value"]


def test_an_image_has_the_symbols_code_and_frames_of_the_whole_program(stripped):
    whole, program = stripped
    assert known(program) == functions(whole)
    image = Image(ElfFile.open(program))
    frames = run("readelf", "--debug-dump=frames", whole)
    for _, start, size in functions(whole):
        listing = run("objdump", "-s", f"--start-address={start}", "-j.text", whole)
        assert image.is_code(start)
        assert image.read(start, start + 4).hex() == re.search(r"\n \w+ (\w+)", listing)[1]
        rows = image.frames.rows(start + size - 1)
        assert f"pc={rows[0].start:016x}..{rows[-1].end:016x}" in frames
    assert not image.is_code(image.symbols.named("total")[0].address)


@pytest.mark.root
def test_a_stripped_program_is_probed_and_has_whole_stacks(cli, compile_bpf, stripped):
    _, program = stripped
    assert len(hits(cli, program, "inner")) == 3
    assert object_hits(cli, compile_bpf, program, "inner") == 3
    cli("record", "-g", "--", program, "spin")
    inside = [seen for seen in observations() if "inner" in names(seen)]
    assert inside
    assert under(inside, "inner", "outer", "main") == inside
    assert {names(seen)[-1] for seen in inside} == {"_start"}


def test_versions_and_imports_need_no_section_headers(compile_native):
    Path("map").write_text("V1 { global: f; local: *; }; V2 { global: f; } V1;")
    source = """int puts(const char *);
        __attribute__((symver("f@V1"))) int old(int a) { return puts("x") + a; }
        __attribute__((symver("f@@V2"))) int new(long b) { return b * 3; }"""
    whole = compile_native(source, "-shared", "-fPIC", f"-Wl,--version-script={Path.cwd()}/map")
    library = str(without_section_headers(whole))
    offsets = {name: address for name, address, _ in functions(whole)}
    assert function_offsets(library, "f") == [("f", offsets["new"])]
    assert function_offsets(library, "f@V1") == [("f", offsets["old"])]
    with pytest.raises(ResolveError, match=r"imports it from .*libc\.so"):
        function_offsets(library, "puts")


def test_a_damaged_table_leaves_the_other_names(compile_native):
    Path("junk").write_text("not compressed")
    whole = compile_native(LAYERS, "-rdynamic")
    run("objcopy", "--strip-all", "--add-section", ".gnu_debugdata=junk", whole, "damaged")
    with pytest.warns(UserWarning, match="gnu_debugdata"):
        assert known("damaged") == functions(whole)


def test_constants_beside_the_code_are_not_functions(compile_native):
    label = '__asm__(".section .rodata; .globl inner_table; inner_table: .quad 1; .text");'
    whole = compile_native(label + LAYERS, "-rdynamic", "-Wl,-z,noseparate-code")
    found = function_offsets(str(without_section_headers(whole)), "inner*")
    assert [name for name, _ in found] == ["inner"]


@pytest.mark.parametrize(
    ("flags", "link", "machine"),
    [
        ((), "", "amd64"),
        pytest.param((), "", "arm64", marks=pytest.mark.slow),  # Go compiles its library anew
        (("-buildmode=pie",), "-linkmode=external -extldflags=-fuse-ld=lld", "amd64"),
    ],
)
def test_go_functions_are_those_that_nm_showed_before_stripping(flags, link, machine):
    whole = go_program("whole", *flags, link=link, GOARCH=machine)
    run("strip" if machine == "amd64" else "aarch64-linux-gnu-strip", whole, "-o", "stripped")
    expected = {f for f in functions(whole) if f[0].startswith(("main.", "fmt.", "os."))}
    assert len(expected) > 50
    reference = Image(ElfFile.open(whole)).frames
    for program in ("stripped", without_section_headers(whole)):
        found, frames = known(program), Image(ElfFile.open(program)).frames
        assert expected <= found
        for _, start, size in expected:
            for address in (start, start + size // 2, start + size - 1):
                assert frames.row(address).cfa == reference.row(address).cfa


@pytest.mark.root
def test_a_stripped_go_program_is_probed_and_has_whole_stacks(cli, compile_bpf):
    program = go_program("shop", link="-s -w")
    assert len(hits(cli, program, "main.(*Cart).Add")) == 3
    assert len(function_offsets(str(program), "runtime.args")) == 1, "its wrapper is left out"
    assert object_hits(cli, compile_bpf, program, "main.checkout") == 1
    cli("record", "-g", "--", program, "spin")
    inside = [seen for seen in observations() if "main.spin" in names(seen)]
    assert inside
    callers = "main.checkout", "main.main", "runtime.main", "runtime.goexit"
    assert under(inside, "main.spin", *callers) == inside
    # This runs on the thread's own stack, where nothing above the switch is a caller.
    rows = cli("probe", "-x", program, "runtime.newproc1", "--stack", "--json", "--", program)
    stacks = [[frame["symbol"] for frame in row["stack"]] for row in rows.rows("hit")]
    switched = {tuple(stack) for stack in stacks if "runtime.systemstack" in stack}
    assert switched == {("runtime.newproc1", "runtime.newproc.func1", "runtime.systemstack")}


@pytest.mark.root
def test_an_object_attaches_to_a_cpp_name(cli, compile_bpf, compile_native):
    program = compile_native("files.cc", "-g0", "-std=c++17", compiler="g++")
    assert object_hits(cli, compile_bpf, program, "app::fs::Open") == 3


@pytest.mark.root
@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_cpp_names_need_no_debug_info(cli, compile_native, compiler):
    program = compile_native("files.cc", "-g0", "-O0", "-std=c++17", compiler=compiler)
    probes = [f"p{number}={point}" for number, point in enumerate(CPP_CALLS)]
    rows = cli("probe", "--json", "-x", program, *probes, "--", program).rows("hit")
    counts = [sum(row["probe"] == f"p{n}" for row in rows) for n in range(len(probes))]
    assert dict(zip(CPP_CALLS, counts, strict=True)) == CPP_CALLS
    failure = cli("probe", "-x", program, "app::fs::Opne", "--", program, status=None)
    assert "app::fs::Open" in failure.stderr
