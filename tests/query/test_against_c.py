"""One text is both a probe's expression and part of the probed program, so gcc is the judge."""

import re

import pytest

pytestmark = pytest.mark.root

PROGRAM = r"""
#include <stdio.h>
struct values {
    signed char s8; unsigned char u8; char c; short s16; unsigned short u16;
    int s32; unsigned u32; long s64; unsigned long u64; int field : 5; unsigned flag : 3;
    int *pointer;
};
__attribute__((noipa)) void look(int row, int k, struct values *v, short in_register) {}
int main(void)
{
    long rows[] = {0, 1, -1, 7, -10, 0x80, 0x8000, 0x80000000, 0x7fffffff, -4095, -1UL << 63 | 9};
    for (int row = 0, k; row < sizeof rows / sizeof *rows; row++) {
        long n = rows[row];
        short in_register = n;
        struct values *v = &(struct values){n, n, n, n, n, n, n, n, n, n, n, &row};
        k = 0;
        BODY
    }
}
"""
CONDITIONS = [
    "v->u32 == -1", "-10 != v->u32", "v->s32 == 0xffffffff", "v->u32 == ~0u", "v->u64 == -1",
    "v->s64 == 0xffffffffffffffff", r"v->c == '\xff'", "v->u8 == -1", "v->s16 == 0xffff",
    "v->u64 < ~0UL", "v->u64 >= 1UL << 63", "v->u64 >= -4095UL", "v->u32 < -1u",
    "v->s8 < v->u8", "v->s16 <= v->u16", "v->s64 < v->u32", "v->field < 0", "v->flag > 3",
    "in_register < 0", "*v->pointer == 3", "!(v->u64 & ~0x8000000000000000)",
]  # fmt: skip
NUMBERS = [
    "v->s64 / (v->u64 | 1)", "v->s64 % 10UL", "v->u64 / -3", "v->s32 / 4", "v->s32 % -3",
    "v->s64 >> 3", "v->u64 >> 3", "v->s8 * v->u16", "v->u8 - v->s16", "-v->u64", "~v->s32",
    "v->u32 & ~1u", "v->field - v->flag", "in_register * 2", "v->u64 + v->s32",
]  # fmt: skip
ENUMS = """
enum class Door { open, shut };
enum class Lid { shut, open };
__attribute__((noipa)) void look(Door door, Lid lid) {}
int main() { look(Door::open, Lid::open); look(Door::open, Lid::shut); }
"""


@pytest.fixture
def probe(cli, compile_native):
    def run(statements, *arguments):
        program = compile_native(PROGRAM.replace("BODY", "\n".join(statements)), "-w")
        result = cli("probe", "--json", "-x", program, *arguments, "--", program)
        said = re.findall(r"^C (.*)", result.stdout, re.MULTILINE)
        return result, [tuple(map(int, line.split())) for line in said]

    return run


def test_conditions(probe):
    statements = [
        f'if ({condition}) printf("C %d %d\\n", row, k); look(row, k++, v, in_register);'
        for condition in CONDITIONS
    ]
    flags = [f"--if=k != {k} || {condition}" for k, condition in enumerate(CONDITIONS)]
    result, expected = probe(statements, "look row k", *flags)
    found = [tuple(hit["args"].values()) for hit in result.rows("hit")]
    assert len(expected) > 50
    assert [(row, CONDITIONS[k]) for row, k in set(found) ^ set(expected)] == []


def test_numbers(probe):
    show = 'printf(_Generic({0}, unsigned long: " %lu", default: " %ld"), (long)({0}));'
    statements = ['printf("C %d", row);', *map(show.format, NUMBERS), 'puts("");']
    statements.append("look(row, 0, v, in_register);")
    result, expected = probe(statements, "look", "--count-by", ",".join(["row", *NUMBERS]))
    assert len(expected) == 11
    assert sorted(tuple(row["key"].values()) for row in result.rows("count")) == expected


def test_a_comparison_that_the_type_decides_is_pointed_out(probe):
    conditions = [
        "v->u64 > -1",
        "v->u64 > -4096",
        "0 > v->u32",
        "v->s8 == 200",
        "v->s32 < 0",
        "v->u32 == -1",
    ]
    result, _ = probe(["look(row, 0, v, 0);"], "look", "--if", " || ".join(conditions))
    assert re.findall(r"'(.*)' is (\w+) true", result.stderr) == [
        ("v->u64 > -1", "never"),
        ("v->u32 < 0", "never"),
        ("v->s8 == 200", "never"),
    ]


def test_an_enumerator_is_that_of_the_enum_beside_it(cli, compile_native):
    program = compile_native(ENUMS, compiler="g++", suffix=".cc")

    condition = "door == open && lid == open && lid == Lid::open"
    hits = cli("probe", "--json", "-x", program, "look lid", "--if", condition, "--", program).rows(
        "hit"
    )
    assert [hit["args"] for hit in hits] == [{"lid": "open"}]
