"""On arm64, a uprobe moves to a branch or an `adrp`, and nobody can tell."""

import pytest

from support import compile_native
from tests.planner.calls.test_instructions import assembly, function
from tests.planner.test_moves import probed, steps

# Each body, and how far a probe that reads x0, x1 and sp moves in it.
BODIES = {
    "tests": ("hint 34; cmp x0, #1; b.eq 1f; 1:", 8),
    "copies": ("mov x2, x0; add x0, x1, #7; sub x1, x1, #1, lsl #12; b 1f; 1:", 12),
    "lowers": ("sub sp, sp, #48; adrp x3, main; add sp, sp, #48", 4),
    "returns": ("mul x2, x0, x1", 4),
    "clears": ("mov w0, #0", 0),
    "loads": ("ldr x2, [sp]; b 1f; 1:", 0),
    "loops": ("mov x2, #3; 1: subs x2, x2, #1; b.ne 1b", 0),
}
MAIN = r"""
#include <stdio.h>
#define CALL(f, a, b) { long sp; void f(long, long); asm volatile("mov %0, sp" : "=r"(sp)); \
	f(a, b); fprintf(stderr, "called " #f " %d %d %ld %ld\n", a, b, sp, (long)f); }
"""


@pytest.mark.guest("arm64")
def test_a_moved_probe_sees_what_the_program_knows(tmp_path):
    functions = assembly("".join(function(name, body) for name, (body, _) in BODIES.items()))
    calls = "".join(f"CALL({name}, {n + 3}, {n - 9})" for n, name in enumerate(BODIES))
    program = compile_native(f"{MAIN}{functions}int main(void) {{ {calls} return 0; }}\n")
    definitions = [f"{name} a=%x0:s64 b=%x1:s64 sp=%sp:s64 pc=%pc:s64" for name in BODIES]
    assert sorted(steps(program, *definitions)) == sorted(step for _, step in BODIES.values())

    hits, result = probed(tmp_path, program, *definitions)
    seen = [" ".join(map(str, ("called", hit["function"], *hit["args"].values()))) for hit in hits]
    assert seen == [line for line in result.stderr.splitlines() if line.startswith("called ")]
