"""Where clang's debug info misleads a probe, the source can tell more than the code does."""

import pytest

from bpfload.sites.spots import source_text
from tests.sites.helpers import OUT_OF_REACH, build, observe, resolution

SOURCE = """\
volatile long total, seed = 5, limit = 3;
static inline __attribute__((always_inline)) void scale(long by, long *to)
{
    by = 6; /* to = 0; */
    *to = total + by;
    total = "to = 0"[0];
}
__attribute__((noinline)) void twice(long step)
{
    for (int i = 0; i < 2; i++)
        total = step;
}
__attribute__((noinline)) int search(long wanted)
{
    while (limit--) {
        if (limit == wanted) {
            total = 77;
            return 1;
        }
        total = seed;
    }
    return 0;
}
int main(void) { long result; scale(seed, &result); twice(result); return !search(seed - 4); }
"""


@pytest.fixture(scope="module")
def program():
    return build(SOURCE, "clang-19 -O2")


@pytest.mark.root
@pytest.mark.parametrize(
    ("definition", "truth", "warning"),
    [
        ("scale by", [[5]], "an assignment that has yet to run"),
        ("source.c:17", [[]], ""),
        ("source.c:20", [[]], ""),
        ("twice step", [[6]], ""),
    ],
)
def test_just_the_probes_that_are_misled_warn(program, definition, truth, warning):
    said = "".join(resolution(program, definition).warnings)
    assert (observe(program, [definition])[definition] != truth) == bool(warning) == bool(said)
    assert warning in said


@pytest.mark.root
def test_without_the_source_a_constant_is_given_only_if_no_line_could_have_assigned_it():
    source = """volatile long total;
        static inline void first(long by) {
            total = by; }
        static inline void later(long by) {
            /* nothing happens here */
            total = by; }
        int main(void) { first(5); later(6); }"""
    at_hand, gone = build(source, "clang-19 -O2"), build(source, "clang-19 -O2", OUT_OF_REACH)
    probes = ["first by", "later by"]
    assert observe(at_hand, probes) == {"first by": [[5]], "later by": [[6]]}
    assert observe(gone, probes) == {"first by": [[5]], "later by": [[None]]}


@pytest.mark.parametrize(
    ("body", "names"),
    [
        ("a = 1; b <<= 2; c++; --d; *e++ = 0;", "abcde"),
        ("a == 1; b <= 2; *c = 0; s.d = 0; p->e++; ++f->n; g != h;", ""),
        ('/* a = 1; \r\n } */ puts("b = \\"}"); c = \'}\'; // d = 1\r\n e = 2;', "ce"),
    ],
)
def test_what_counts_as_an_assignment(tmp_path, body, names):
    (path := tmp_path / "x.c").write_text(f"\ufeffvoid f(int z = 0)\n{{ {body} }}\nint y = 1;")
    assert {name for name in "abcdefghsyz" if source_text.assignments(str(path), 1, name)} == set(
        names
    )


def test_a_variable_that_is_lent_out_is_not_cleared(tmp_path):
    (path := tmp_path / "x.c").write_text("""#define bump(x) \\
            x += 1
        #define SHOW(x) puts(x)
        void f(int a, int b, int c, int d, int e)
        { bump(a); g(&b); OTHER(c); SHOW(d); g(e); }""")
    found = [source_text.assignments(str(path), 4, name) for name in "abcdez"]
    assert found == [None, None, None, set(), set(), None]
