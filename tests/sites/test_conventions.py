"""Parameters and results that calling conventions treat specially: right, or else missing."""

import platform

import pytest

from tests.sites.helpers import build, observe

pytestmark = pytest.mark.root

# For each kind: its declaration, a value, the path to a part of it, and that part's value.
KINDS = {
    "lanes8": ("struct { int __attribute__((vector_size(8))) v; }", "{{n, 2}}", ".v[0]", 5),
    "lanes16": ("struct { int __attribute__((vector_size(16))) v; }", "{{n, 2}}", ".v[0]", 5),
    "lanes32": ("struct { int __attribute__((vector_size(32))) v; }", "{{n, 2}}", ".v[0]", 5),
    "nested32": ("union { int __attribute__((vector_size(32))) v[1]; }", "{{{n}}}", ".v[0][0]", 5),
    "pair32": ("struct { int __attribute__((vector_size(16))) v, w; }", "{{1}, {n}}", ".w[0]", 5),
    "bare": ("int __attribute__((vector_size(16)))", "{n, 2}", "[0]", 5),
    "extended": ("struct { long double x; int k; }", "{1, n}", ".k", 5),
    "overlaid": ("union { long double x; int k; }", "{.k = n}", ".k", 5),
    "complex": ("struct { _Complex float z; int k; }", "{1, n}", ".k", 5),
    "aligned": ("struct __attribute__((aligned(16))) { long k; }", "{n}", ".k", 5),
    "member": ("struct { long a, b, c; _Alignas(32) long k; }", "{1, 2, 3, n}", ".k", 5),
    "packed": ("struct __attribute__((packed)) { char c; long k; }", "{1, n}", ".k", 5),
    "wide": ("struct { __int128 big; long k; }", "{1, n}", ".k", 5),
    "floats": ("struct { float x, y, z; }", "{1, 2, n}", ".z", 5.0),
    "mixed": ("struct { double x; long k; }", "{1, n}", ".k", 5),
    "plain": ("struct { long a, k; }", "{1, n}", ".k", 5),
}
# Types without parts to name, which still decide where the next parameter is.
WHOLE = {"real": "long double", "number": "_Complex double", "long_number": "_Complex long double"}


def conventions_program():
    text = ["#define KEPT __attribute__((noinline))", "volatile long seed = 5, total;"]
    text += ['#define USE(x) __asm__ volatile("" : : "r"(&x) : "memory")']
    kinds = {name: kind[:2] for name, kind in KINDS.items()}
    kinds |= {name: (type_, "{n}") for name, type_ in WHOLE.items()}
    calls = []
    for name, (declaration, value) in kinds.items():
        seven = "long a, long b, long c, long d, long e, long f, long g"
        text += [
            f"typedef {declaration} t_{name};",
            f"KEPT t_{name} make_{name}(long n) {{ total = n; return (t_{name}){value}; }}",
            f"KEPT void take_{name}(int a, t_{name} x, long after) {{ USE(x); USE(after); }}",
            f"KEPT void last_{name}({seven}, t_{name} x, long after) {{ USE(x); USE(after); }}",
        ]
        calls += [
            f"{{ t_{name} x = make_{name}(seed); take_{name}(1, x, seed + 4);"
            f" last_{name}(1, 2, 3, 4, 6, 7, 8, x, seed + 4); }}"
        ]
    return "\n".join([*text, "int main(void) {", *calls, "}"])


def check_conventions(how):
    wanted = {}
    for name in (*KINDS, *WHOLE):
        wanted |= {f"make_{name} n": 5, f"take_{name} after": 9, f"last_{name} after": 9}
    for name, (_, _, path, value) in KINDS.items():
        roots = (f"make_{name}%return $retval", f"take_{name} x", f"last_{name} x")
        wanted |= {root + path: value for root in roots}
    seen = observe(
        build(conventions_program(), how, "-w", "-Wno-psabi"), wanted, allow_missing=True
    )
    wrong = {d: hits for d, hits in seen.items() if hits not in ([[None]], [[wanted[d]]])}
    assert not wrong
    assert seen["make_plain%return $retval.k"] == [[5]]
    assert sum(hits != [[None]] for hits in seen.values()) > len(seen) // 4


@pytest.mark.parametrize("how", ["gcc -O0", "gcc -O2", "clang -O0", "clang-19 -O2"])
def test_c(how):
    has_avx = platform.machine() == "x86_64" and "-O2" in how
    check_conventions(f"{how} -mavx" if has_avx else how)


@pytest.mark.guest("arm64")
@pytest.mark.parametrize("how", ["gcc -O0", "gcc -O2", "clang -O2"])
def test_c_on_arm64(how):
    check_conventions(how)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 has ms_abi")
def test_a_struct_from_a_function_with_the_convention_of_windows():
    program = build("""struct pair { long a, b; };
        __attribute__((noipa, ms_abi)) struct pair make(long n) { return (struct pair){n, n + 1}; }
        int main(void) { return make(4).b - 5; }""")
    (hit,) = observe(program, ["make%return $retval.a"], allow_missing=True).values()
    assert hit in ([[None]], [[4]])
