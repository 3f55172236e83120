"""Finding the place to probe in a program: the faults that other tools are known for."""

import os
import re
import shutil
import subprocess

import pytest

from bpfload.errors import ResolveError, UsageError
from bpfload.formats.abi import arch
from bpfload.kernel.host.target import live_target
from bpfload.lang.definitions import parse_definition
from bpfload.sites import survey
from bpfload.sites.binaries import find_binary
from bpfload.sites.functions import function_offsets
from bpfload.target import Target
from support import require
from tests.sites.helpers import build, locations, observe, resolution, sites

LIBC = f"/usr/lib/{os.uname().machine}-linux-gnu/libc.so.6"
WORK = "volatile long total; __attribute__((noipa)) void work(int n) { total += n; }\n"
CALLER = "void work(int); int main(void) { for (int i = 0; i < 3; i++) work(-i); }\n"
WAITER = """#include <unistd.h>
void work(int); int main(void) { char c = 0; work(1); write(1, &c, 1); read(0, &c, 1); }"""
THREE_CALLS = {"work n": [[0], [-1], [-2]]}


def symbols(binary):
    return subprocess.check_output(["nm", binary], text=True)


@pytest.mark.root
def test_clones_are_found_by_the_source_name_and_cold_parts_are_not():
    program = build("""
        #include <stdlib.h>
        struct point { long x, y; }; volatile long total, seed = 5;
        __attribute__((cold, noipa)) void complain(void) { total--; }
        static __attribute__((noinline)) void f(int times, struct point *at, long last) {
            for (int i = 0; i < times; i++) total += at->y + last;
            if (last < 0) { complain(); total *= 3; complain(); }
        }
        int main(void) {
            struct point at = {seed, seed};
            f(40, &at, seed + 1); at.y++; f(40, &at, -seed);
        }""")
    assert re.search(r"f\.constprop\.0\.cold", symbols(program))
    assert observe(program, ["f times last"]) == {"f times last": [[40, 6], [40, -5]]}
    assert [name for name, _ in function_offsets(str(program), "f")] == ["f.constprop.0"]


@pytest.mark.root
def test_a_function_that_was_split_counts_once():
    program = build("matrix.c", "gcc -O2", "-fno-inline-functions-called-once")
    assert "split.part.0" in symbols(program)
    assert len(observe(program, ["split"])["split"]) == 6


@pytest.mark.root
@pytest.mark.parametrize("flag", ["-pie", "-no-pie", "-static"])
def test_addresses_become_file_offsets(flag):
    assert observe(build([WORK, CALLER], "gcc -O2", flag), ["work n"]) == THREE_CALLS


@pytest.mark.root
def test_a_library_whose_addresses_are_not_its_offsets():
    library = build(WORK, "gcc -O2 -shared -fPIC", "-Wl,-Ttext-segment=0x7000000", name="libw.so")
    (site,) = sites(library, "work")
    assert site.address - site.file_offset == 0x7000000
    assert observe(library, ["work n"], [build(CALLER, "gcc -O2", library)]) == THREE_CALLS


@pytest.mark.root
def test_a_library_variable_that_the_program_has_copied():
    library = build(WORK, "gcc -O2 -shared -fPIC", name="libw.so")
    caller = "extern long total; void work(int); int main(void) { total = 77; work(1); }"
    program = build(caller, "gcc -O2 -no-pie -fno-pie", library)
    assert re.search(" B total", symbols(program))
    assert observe(library, ["work total"], [program]) == {"work total": [[77]]}


@pytest.mark.parametrize("find", [sites, function_offsets])
def test_an_import_names_its_library(find):
    program = build('#include <stdio.h>\nint main(void) { puts("x"); }')
    with pytest.raises(ResolveError, match=r"imports it from .*libc\.so\.6"):
        find(str(program), "puts")


@pytest.mark.parametrize("find", [sites, function_offsets])
def test_an_ifunc_is_refused(find):
    with pytest.raises(ResolveError, match="IFUNC"):
        find(str(require(LIBC)), "strlen")


def test_symbol_versions(tmp_path):
    (script := tmp_path / "map").write_text("V1 { global: f; local: *; }; V2 { global: f; } V1;")
    source = """
        __attribute__((symver("f@V1"))) int old(int a) { return a + 1; }
        __attribute__((symver("f@@V2"))) int new(long b) { return b * 3; }"""
    library = build(source, "gcc -O2 -shared -fPIC", f"-Wl,--version-script={script}")
    first = {"x86_64": "%di", "aarch64": "%x0"}[os.uname().machine]
    assert locations(library, "f b") == [[first]]
    for name, real in (("f", "new"), ("f@V2", "new"), ("f@V1", "old")):
        offset = sites(library, real)[0].file_offset
        assert [site.file_offset for site in sites(library, name)] == [offset]
        assert function_offsets(str(library), name) == [("f", offset)]
    with pytest.raises(ResolveError, match="no version V3"):
        sites(library, "f@V3")


def test_a_short_library_name(tmp_path, monkeypatch):
    for version in (1, 2):
        library = build(WORK, "gcc -shared -fPIC", f"-Wl,-soname,libx.so.{version}")
        shutil.copy(library, tmp_path / f"libx.so.{version}")
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    with pytest.raises(ResolveError, match=r"(?s)ambiguous.*libx.so.1 and .*libx.so.2"):
        find_binary("x", live_target())
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([build(WAITER, "gcc", library)], **pipes) as process:
        process.stdout.read(1)
        for name in ("x", "libx", "libx.so"):
            assert find_binary(name, live_target(pid=process.pid)) == str(tmp_path / "libx.so.2")
    assert os.path.samefile(find_binary("c", live_target()), require(LIBC))


@pytest.mark.root
def test_a_binary_and_its_debug_file_inside_a_container(tmp_path):
    require("unshare", "objcopy")
    for folder in ("opt", "bin", "usr/lib/debug/opt"):
        (tmp_path / folder).mkdir(parents=True)
    program, debug = tmp_path / "opt/app", tmp_path / "usr/lib/debug/opt/app.debug"
    shutil.copy(build(WORK + WAITER, "gcc -O2 -static"), program)
    subprocess.run(["objcopy", "--only-keep-debug", program, debug], check=True)
    subprocess.run(["objcopy", "-S", f"--add-gnu-debuglink={debug}", program], check=True)
    (tmp_path / "bin/service").symlink_to("/opt/app")
    command = ["unshare", "-m", f"--root={tmp_path}", "/opt/app"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as process:
        process.stdout.read(1)
        for name in ("/opt/app", "/bin/service", "service", "app"):
            (site,) = sites(name, "work n", live_target(pid=process.pid))
            assert os.path.samefile(site.binary, program)
            assert site.fetches[0].location


@pytest.mark.root
def test_a_symbol_without_size_or_type():
    source = (
        '__asm__(".text; .globl bare; bare: nop; ret"); void bare(void); int main(void) { bare(); }'
    )
    program = build(source)
    assert observe(program, ["bare", "bare+0"]) == {"bare": [[]], "bare+0": [[]]}
    assert function_offsets(str(program), "bare") == [
        ("bare", sites(program, "bare")[0].file_offset)
    ]


@pytest.mark.root
def test_a_probe_moves_to_where_its_values_are():
    program = build(
        """
        volatile long total, seed = 3;
        __attribute__((noinline)) void sink(long value) { total += value; }
        static inline __attribute__((always_inline)) void f(long early, long late) {
            sink(early * 1000 + 1);
            sink(late);
        }
        __attribute__((noinline)) void a(long n, long *p) { f(n, *p); }
        __attribute__((noinline)) void b(long n) { f(n, 9); }
        __attribute__((noinline)) void c(long n, long m) { f(m, n); }
        __attribute__((noinline)) void d(long n, long m) { f(n, m * 77); }
        __attribute__((noinline)) void e(long n, long *p) { f(n, p[1] + n); }
        int main(void) {
            long p[] = {seed + 1, seed + 5, seed};
            a(seed, p); b(seed); c(seed, 2); d(1, seed); e(seed, p);
        }""",
        "clang -O2",
    )
    assert observe(program, ["f late"]) == {"f late": [[4], [9], [3], [231], [11]]}
    plain, moved = (sites(program, definition) for definition in ("f", "f late"))
    assert any(first.address < second.address for first, second in zip(plain, moved, strict=True))


@pytest.mark.root
def test_units_of_both_compilers_and_versions_in_one_binary():
    ways = [f"{compiler} -O2 -gdwarf-{v}" for compiler in ("gcc", "clang") for v in (4, 5)]
    unit = """void work(int); static inline void step(int n) { work(0); work(n); }
              void unit%d(int n) { work(0); step(n); work(0); }"""
    objects = [build(unit % number, how, "-c") for number, how in enumerate(ways)]
    calls = "".join(f"void unit{n}(int); unit{n}(-{n} - 1);" for n in range(4))
    program = build(WORK + "int main(void) {" + calls + "}", "gcc -O2", *objects)
    assert observe(program, ["step n"]) == {"step n": [[-1], [-2], [-3], [-4]]}


def test_only_the_start_of_an_instruction_is_probed():
    require("objdump")
    program = build("matrix.c")
    listing = subprocess.check_output(
        ["objdump", "--no-show-raw-insn", "--disassemble=by_value", program], text=True
    )
    starts = [int(address, 16) for address in re.findall(r"(?m)^ +([0-9a-f]+):", listing)]
    target, accepted = Target(arch.X86_64), []
    for address in range(starts[0], starts[-1] + 1):
        for point in (f"by_value+{address - starts[0]}", hex(address)):
            try:
                accepted += [site.address for site in sites(program, point, target)]
            except ResolveError as error:
                assert "not the start of an instruction" in str(error)
    assert accepted == sorted(2 * starts)
    with pytest.raises(ResolveError, match="beyond the function"):
        sites(program, "by_value+4000")


@pytest.mark.parametrize(
    ("definition", "message"),
    [
        ("scalers", "no function 'scalers'.*try: scalars"),
        ("members rr", "no variable 'rr'.*try: r"),
        ("members r->prot", "no member 'prot'.*try: port"),
        ("members r.id", "try: r->id"),
        ("by_value p->lo", "try: p.lo"),
        ("members r->points[3]", "has 3 elements"),
        ("members r->id:string", "not a pointer"),
        ("members %foo", "no register %foo"),
        ("members @nothing", "no global 'nothing'"),
        ("members%return $retval", "returns nothing"),
        ("inlined%return", "inlined everywhere"),
        ("inlines=no;inlined", "inlines=no"),
        ("after_floats d", "floating-point register.*live variable .n, at"),
        ("members@other.c", "not defined in other.c.*matrix.c"),
        ("matrix.c:3", "no code starts on that line.*try: matrix.c:"),
        ("matrx.c:50", "try: matrix.c"),
        ("members:100", "try: members:"),
        ("0x10", "in no function"),
    ],
)
def test_errors_say_what_to_try(definition, message):
    with pytest.raises(ResolveError, match=f"(?s){message}"):
        sites(build("matrix.c"), definition)


def test_a_debug_file_can_be_read_but_not_attached_to(tmp_path):
    subprocess.run(
        [require("objcopy"), "--only-keep-debug", build("matrix.c"), tmp_path / "d"], check=True
    )
    assert locations(tmp_path / "d", "members r->id") == locations(
        build("matrix.c"), "members r->id"
    )
    with pytest.raises(UsageError, match="only debug info"):
        sites(tmp_path / "d", "members", attaching=True)


def test_globs_params_and_vars():
    program = build("matrix.c")
    found = resolution(program, "returns_* $params")
    assert [fetch.name for fetch in found.sites[0].fetches] in (["n", "r"], ["r", "n"])
    assert len(found.sites) == 4
    assert any(w.startswith("r is missing at") for w in found.warnings)
    names = [fetch.name for fetch in sites(program, "locals:10 $vars")[0].fetches]
    assert set(names) == {"n", "gone", "doubled", "divided", "table", "i"}


@pytest.mark.root
def test_a_function_that_starts_with_a_loop_fires_once():
    program = build(
        "__attribute__((noipa)) void spin(volatile int *p) { while (--*p); }"
        " int main(void) { int n = 3; spin(&n); }"
    )
    assert observe(program, ["spin", "spin+0"]) == {"spin": [[]], "spin+0": [[]] * 3}
    assert not resolution(program, "spin").warnings


@pytest.mark.parametrize("how", ["gcc -O0", "gcc -O2", "clang -O2"])
def test_every_line_that_is_listed_can_be_probed(how):
    program, target = build("matrix.c", how), Target(arch.X86_64)
    (listed,) = survey.lines(parse_definition("locals", binary=str(program)), target)
    assert len(listed.lines) >= 6
    for line in listed.lines:
        assert {s.line for s in sites(program, f"locals:{line - listed.declared}", target)} == {
            line
        }


@pytest.mark.root
def test_a_location_that_holds_for_one_path_is_not_used_for_another():
    program = build("""
        volatile long total, seed;
        __attribute__((noipa)) long next(void) { return total += 10; }
        static inline void note(long value) { long unused = value + 1; (void)unused; }
        __attribute__((noipa)) void f(long c) {
            if (__builtin_expect(c, 1)) note(next());
            total++;
        }
        int main(void) { f(seed + 1); f(seed); }""")
    assert observe(program, ["note value"], allow_missing=True) == {"note value": [[None], [None]]}
    assert "other paths" in resolution(program, "note").warnings[0]


@pytest.mark.parametrize("how", ["gcc -O2", "clang -O2", "clang -O2 -fuse-ld=lld"])
def test_discarded_code_does_not_overlap_the_rest(how):
    source = WORK + "static inline void step(int n) { total ^= n; work(n); }\n"
    source += (
        "void dead(int n) {"
        + "step(n);" * 600
        + "}\nint main(int n, char **v) { step(n); return 0; }"
    )
    flags = "-ffunction-sections", "-Wl,--gc-sections"
    program = build(source, how, *flags)
    assert [site.caller for site in sites(program, "step")] == ["main"]
    assert [site.symbol for site in sites(program, "source.c:2")] == ["main"]
    with pytest.raises(ResolveError, match="left no code"):
        sites(program, "dead")


@pytest.mark.root
@pytest.mark.parametrize("how", ["gcc -O2", "gcc -O2 -flto", "clang -O2"])
def test_a_name_never_means_another_files_variable(how):
    unit = """static volatile int level = %d, %s = 5;
              __attribute__((noinline, used)) int %s(int %s) { return level++ + %s++; }"""
    sources = [
        unit % (1, "only_a", "get_a", "shared", "only_a"),
        unit % (2, "only_b", "get_b", "other", "only_b"),
        """volatile int shared = 9; int get_a(int), get_b(int);
           int main(void) { return get_a(shared + 1) + get_b(shared) - 13; }""",
    ]
    program = build(sources, how)
    wanted = {"get_? level": [[1], [2]], "get_a @only_b": [[5]], "get_b shared": [[9]]}
    seen = observe(program, wanted)
    assert {definition: sorted(hits) for definition, hits in seen.items()} == wanted
    with pytest.raises(ResolveError, match="@only_b"):
        sites(program, "get_a only_b")
    (site,) = (s for s in sites(program, "get_? $params") if s.function == "get_b")
    assert [fetch.location for fetch in site.fetches if fetch.name == "shared"] == [None]
