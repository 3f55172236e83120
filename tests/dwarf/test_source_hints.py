"""Where clang's debug info misleads a probe, and only the source can tell: there is a warning."""

import pytest

from bpfload.probe import sources
from tests.dwarf.helpers import build, observe, resolution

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
        ("scale by", [[5]], "scale assigns to by"),
        ("source.c:11", [[], []], "a loop seems unrolled"),
        ("source.c:17", [[]], ""),
        ("source.c:20", [[]], ""),
        ("twice step", [[6]], ""),
    ],
)
def test_just_the_probes_that_are_misled_warn(program, definition, truth, warning):
    said = "".join(resolution(program, definition).warnings)
    assert (observe(program, [definition])[definition] != truth) == bool(warning) == bool(said)
    assert warning in said


def test_a_source_that_is_gone_costs_only_the_warning():
    program = build(SOURCE, "clang-19 -O2", "-ffile-prefix-map=/=/nowhere/")
    assert not resolution(program, "scale by").warnings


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
    assert sources.assigned(str(path), 1) == set(names)
