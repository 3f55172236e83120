"""DWARF expressions that compilers rarely write, compiled to BPF and run, against gdb's reading."""

import re
import subprocess

import pytest

from support import require
from tests.sites.helpers import build, observe, sites

A, B = "0x75,0", "0x74,0"  # breg5 and breg4: the first two arguments on x86-64
VALUE = "0x9f"
BINARY = {
    "and": 0x1A, "div": 0x1B, "minus": 0x1C, "mod": 0x1D, "mul": 0x1E, "or": 0x21, "plus": 0x22,
    "xor": 0x27, "eq": 0x29, "ge": 0x2A, "gt": 0x2B, "le": 0x2C, "lt": 0x2D, "ne": 0x2E,
}  # fmt: skip
EXPRESSIONS = {
    **{f"{name}_": f"{A},{B},{code},{VALUE}" for name, code in BINARY.items()},
    **{f"{name}_constant": f"{A},0x09,0xfd,{code},{VALUE}" for name, code in BINARY.items()},
    **{f"shift{code}": f"{A},{B},0x3f,0x1a,{code},{VALUE}" for code in (0x24, 0x25, 0x26)},
    **{f"unary{code}": f"{A},{code},{VALUE}" for code in (0x19, 0x1F, 0x20)},
    "rot": f"{A},{B},0x33,0x17,0x1c,0x1e,{VALUE}",
    "over_swap": f"{A},{B},0x14,0x16,0x1c,0x1e,{VALUE}",
    "pick_drop": f"{A},{B},0x31,0x15,2,0x16,0x13,0x1c,{VALUE}",
    "minimum": f"{A},{B},0x14,0x14,0x2d,0x28,1,0,0x16,0x13,{VALUE}",
    "skip": f"{A},0x2f,1,0,0x1f,{VALUE}",
    "wide_constant": f"{A},0x0e,1,2,3,4,5,6,7,0x88,0x27,{VALUE}",
    "memory": "0x71,8",
    "three_bytes": f"0x71,1,0x94,3,{VALUE}",
    "two_loads": f"0x71,0,0x06,0x71,8,0x06,0x1c,{VALUE}",
    "pieces": "0x55,0x93,3,0x71,8,0x93,1,0x54,0x93,4",
    "bit_pieces": "0x55,0x9d,5,2,0x54,0x9d,59,0",
    "literal": "0x9e,8,1,2,3,4,5,6,7,0xf8",
}
REFUSED = {
    "thread": ("0x30,0xe0", "thread-local"),
    "called": ("0x98,0,0", "DW_OP_call2"),
    "unknown": ("0xee", "0xee"),
    "endless": ("0x2f,0xfd,0xff", "loops"),
    "empty_stack": ("0x22", "malformed"),
    "explosive": (A + ",0x12,0x1e" * 60, "operations"),
    "vector": ("0x61", "floating-point"),
}
MAIN = """
void subject(long, long, long *);
int main(void) {
    long memory[] = {0x0123456789abcdef, -77};
    long pairs[][2] = {{17, 5}, {-17, 5}, {17, -5}, {-17, -5}, {-3, -3}, {1L << 62, 1L << 33}};
    for (int i = 0; i < 6; i++) subject(pairs[i][0], pairs[i][1], memory);
}"""


@pytest.fixture(scope="module")
def program():
    every = EXPRESSIONS | {name: code for name, (code, _) in REFUSED.items()}
    variables = "".join(
        f'.byte 4; .asciz "{name}"; .long .Llong - .Lunit\n'
        f".uleb128 {code.count(',') + 1}; .byte {code}\n"
        for name, code in every.items()
    )
    subject = f"""
        .text; .globl subject; .type subject, @function
        subject: nop; ret; .size subject, 2
        .section .note.GNU-stack, "", @progbits
        .section .debug_abbrev
        .byte 1, 0x11, 1, 0x03, 0x08, 0x13, 0x0b, 0x11, 0x01, 0x12, 0x0b, 0, 0
        .byte 2, 0x24, 0, 0x03, 0x08, 0x0b, 0x0b, 0x3e, 0x0b, 0, 0
        .byte 3, 0x2e, 1, 0x03, 0x08, 0x11, 0x01, 0x12, 0x0b, 0, 0
        .byte 4, 0x34, 0, 0x03, 0x08, 0x49, 0x13, 0x02, 0x18, 0, 0, 0
        .section .debug_info
        .Lunit: .long .Lend - .Lunit - 4; .short 4; .long .debug_abbrev; .byte 8
        .byte 1; .asciz "subject.c"; .byte 12; .quad subject; .byte 2
        .Llong: .byte 2; .asciz "long"; .byte 8, 5
        .byte 3; .asciz "subject"; .quad subject; .byte 2
        {variables}
        .byte 0, 0
        .Lend:
    """
    return build(MAIN, "gcc -g0", build(subject, "gcc -g0 -c", suffix=".s"))


@pytest.mark.root
def test_values_agree_with_gdb(program, tmp_path):
    prints = "".join(f"print/d {name}\n" for name in EXPRESSIONS)
    (script := tmp_path / "script").write_text(
        f"break *subject\ncommands\n{prints}continue\nend\nrun\n"
    )
    output = subprocess.check_output(
        [require("gdb"), "-nx", "-batch", "-x", script, program], text=True
    )
    theirs = [int(value) for value in re.findall(r"(?m)^\$\d+ = (\S+)", output)]
    assert len(theirs) == 6 * len(EXPRESSIONS)
    (ours,) = observe(program, ["subject " + " ".join(EXPRESSIONS)]).values()
    for hit, values in enumerate(ours):
        wanted = theirs[hit * len(EXPRESSIONS) :]
        assert dict(zip(EXPRESSIONS, values, strict=True)) == dict(
            zip(EXPRESSIONS, wanted, strict=False)
        )
    assert len(ours) == 6


@pytest.mark.parametrize("name", REFUSED)
def test_what_cannot_be_compiled_is_named(program, name):
    (fetch,) = sites(program, f"subject {name}", allow_missing=True)[0].fetches
    assert fetch.source is None
    assert REFUSED[name][1] in fetch.reason


@pytest.mark.root
@pytest.mark.parametrize("compiler", ["gcc", "clang"])
def test_an_overwritten_parameter_comes_from_its_caller_or_is_missing(compiler):
    source = """
        volatile long total, seed = 5;
        __attribute__((noinline)) void sink(long value) {
            total += value;
            __asm__ volatile("" ::: "rdi", "rsi");
        }
        __attribute__((noinline)) void f(long gone) {
            sink(gone);
            sink(1);
            total++;
        }
        void (*volatile indirect)(long) = f;
        int main(void) { long kept = seed; f(42); f(kept); indirect(kept); total += kept; }"""
    assert observe(build(source, f"{compiler} -O2"), ["f:3 gone"]) == {
        "f:3 gone": [[42], [5], [None]]
    }
