"""Values that a plain reading of optimised code's debug info gets wrong, and miscounted hits.

The oracle is the same program, built to print what each probe must see.
"""

import subprocess

import pytest

from bpfload.errors import ResolveError
from support import require
from tests.sites.helpers import build, expected, observe, resolution

pytestmark = pytest.mark.root

EQUAL_CODE = """
    volatile long total, seed = 5;
    static __attribute__((noinline)) long f(long a, long b) { total += a; return a * 7 - b; }
    static __attribute__((noinline)) long g(long b, long a) { total += b; return b * 7 - a; }
    __attribute__((noinline)) long h(long a) { return total += a; }
    long also_h(long) __attribute__((alias("h")));
    int main(void) { total = f(seed, 1 + seed) + g(2 + seed, 3 + seed) + also_h(seed); }"""


@pytest.fixture(scope="module")
def truth():
    return expected(build("optimised.c", "gcc -O0 -DORACLE"))


@pytest.mark.parametrize("how", ["gcc -O2", "clang -O2", "clang-19 -O2"])
def test_no_value_is_wrong(how, truth):
    # clang describes an inlined function only from after the assignments that start it.
    # And it keeps no mark of a statement without code.
    left_out = ("clear", "overwrites", "optimised.c") if "clang" in how else "clear"
    wanted = {name: hits for name, hits in truth.items() if not name.startswith(left_out)}
    seen = observe(build("optimised.c", how), wanted, allow_missing=True)
    for definition, hits in seen.items():
        for hit, right in zip(hits, wanted[definition], strict=True):
            assert hit in ([None], right), definition
    if how != "clang -O2":  # which keeps next to none of these
        assert sum(hit != [None] for hits in seen.values() for hit in hits) > 20


def test_an_inlined_call_whose_mark_gcc_dropped(truth):
    program = build("optimised.c", "gcc -O2")
    (warning,) = resolution(program, "clear").warnings
    assert "left no mark" in warning
    # Its first statement is a loop's test, which one copy runs on every pass and the other once.
    calls = [is_list for (is_list,) in truth["clear at"]]
    assert len(observe(program, ["clear"])["clear"]) == len(calls) + sum(calls[::2])


@pytest.mark.parametrize("how", ["gcc -O2", "clang -O2 -ffunction-sections -fuse-ld=lld"])
def test_functions_that_share_their_code(how):
    program = build(EQUAL_CODE, how, *["-Wl,--icf=all"] * ("lld" in how))
    assert len(observe(program, ["f"])["f"]) == 2
    for name in ("f", "g"):
        assert "f, g share their code" in resolution(program, name).warnings[0]
    with pytest.raises(ResolveError, match="no variable 'a' in g"):
        resolution(program, "g a")
    assert not resolution(program, "h a").warnings + resolution(program, "also_h a").warnings


def test_a_line_that_a_copy_lacks():
    program = build("""volatile int total; static inline int f(int n) { total++;
        if (n > 3)
            total = 9;
        return n; }
        __attribute__((noipa)) int small(void) { return f(1); }
        int main(int n, char **v) { return f(n) - small(); }""")
    (warning,) = resolution(program, "source.c:3").warnings
    assert "not marked in the copies in small" in warning
    assert not resolution(program, "source.c:2").warnings


def test_a_result_that_the_convention_or_the_compiler_leaves_in_doubt():
    source = """
        volatile int total, seed = 5;
        struct lanes { int __attribute__((vector_size(8))) both; };
        __attribute__((noinline)) struct lanes vector(int n) { return (struct lanes){{n, n}}; }
        static __attribute__((noinline)) int zero(int n) { total += n; return 0; }
        int main(void) { total = vector(seed).both[1]; return zero(seed); }"""
    with pytest.raises(ResolveError, match="does not say for certain"):
        resolution(build(source), "vector%return $retval")
    for how in ("clang -O2", "clang-19 -O2"):
        found = resolution(build(source, how), "zero%return $retval", allow_missing=True)
        assert "drop" in found.warnings[0]


@pytest.mark.parametrize("compiler", ["g++", "clang++"])
def test_operators_destructors_and_packs(compiler, tmp_path):
    (source := tmp_path / "k.cc").write_text("""
        #define KEPT __attribute__((noinline))
        volatile long total, seed = 5;
        struct Base { long n; };
        struct K : virtual Base {
            KEPT ~K() { total++; }
            KEPT void operator<(long o) { total += o; }
            KEPT void operator<<(long o) { total -= o; }
        };
        template <class... A> KEPT void f(A... rest, long last) { total = (rest + ...) + last; }
        int main() { K k; k < seed; k << 1; f<long, long>(seed, 1 + seed, 2 + seed); }""")
    packed = [5, 6] if compiler == "clang++" else []
    wanted = {"operator< o": [[5]], "K::~K": [[]], "f $params": [[*packed, 7]]}
    assert observe(build(source, f"{compiler} -O2 -std=c++17"), wanted) == wanted


def test_a_line_keeps_its_function_where_link_time_optimisation_respells_paths(tmp_path):
    (tmp_path / "inner.c").write_text("volatile long total; void inner(long n) { total += n; }")
    (tmp_path / "outer.c").write_text("""void inner(long); extern volatile long total;
        __attribute__((noinline)) void outer(long n) { total++;
            long twice = 2 * n;
            inner(twice); }
        int main(int count, char **names) { outer(count + 20); }""")
    gcc = [require("gcc"), "-g", "-O2", "-flto"]
    mapped = f"-ffile-prefix-map={tmp_path}=."
    subprocess.run([*gcc, mapped, "-c", "inner.c", "outer.c"], cwd=tmp_path, check=True)
    subprocess.run([*gcc, "inner.o", "outer.o"], cwd=tmp_path, check=True)
    assert observe(tmp_path / "a.out", ["outer.c:4 n"]) == {"outer.c:4 n": [[21]]}


def test_a_line_without_code_at_the_end_of_a_branch():
    program = build("""volatile int total; __attribute__((noipa)) void f(int n, int unused) {
        if (__builtin_expect(n, 1)) { total = 1;
            unused = 44; }
        total = 2; }
        int main(void) { f(0, 0); }""")
    assert observe(program, ["source.c:3"]) == {"source.c:3": [[]]}  # though it never runs
    assert "may fire on other paths" in resolution(program, "source.c:3").warnings[0]
    assert not resolution(program, "source.c:4").warnings
