"""Call frame information, judged by readelf's own table of it."""

import re
import subprocess

import pytest

from bpfload.formats.dwarf.cfi import FrameTable
from bpfload.formats.elf.file import ElfFile
from support import require

X86 = ["rax", "rdx", "rcx", "rbx", "rsi", "rdi", "rbp", "rsp", *(f"r{n}" for n in range(8, 16))]
NUMBERS = {name: n for n, name in enumerate(X86)} | {f"x{n}": n for n in range(31)} | {"sp": 31}
NUMBERS |= {f"v{n}": 64 + n for n in range(32)}
THROWER = """
struct Guard { ~Guard(); };
void use(char *, long, long, long, long, long, long, long);
int deep(int n) { Guard guard; char room[n]; use(room, 1, 2, 3, 4, 5, 6, 7); return n; }
int pushes(int n) { Guard guard; if (n) use(0, 1, 2, 3, 4, 5, 6, n); return n; }
Guard::~Guard() { use(0, 0, 0, 0, 0, 0, 0, 0); }
__attribute__((noinline, weak)) void use(char *, long, long, long, long, long, long, long) {}
int main(int n, char **) { return deep(n) + pushes(n); }
"""
# Each instruction that compilers seldom write, with nops to advance over.
RARE = r"""
int main(void) { return 0; }
asm(".text; rare: .cfi_startproc; .cfi_signal_frame; nop; .cfi_def_cfa 6, 16; .cfi_register 3, 1;"
    ".fill 70, 1, 0x90; .cfi_val_offset 12, -16; .cfi_val_offset 13, 16; .cfi_offset 14, 24;"
    ".cfi_remember_state; .fill 300, 1, 0x90; .cfi_same_value 3; .cfi_undefined 12;"
    ".cfi_escape 0x12, 7, 0x7c, 0x2e, 8, 0x05, 15, 3; .fill 70000, 1, 0x90; .cfi_restore 13;"
    ".cfi_escape 0x13, 0x7a, 0x06, 15, 0x2f, 1, 2, 0x10, 2, 1, 0x30, 0x16, 4, 1, 0x31; nop;"
    ".cfi_escape 0x0f, 2, 0x77, 8; nop; .cfi_restore_state; ret; .cfi_endproc");
"""


def spelt(rule):
    """As readelf spells a register's rule."""
    return {
        "offset": f"c{rule.offset:+}", "val_offset": f"v{rule.offset:+}", "same": "s",
        "register": f"r{rule.register}", "expression": "exp", "val_expression": "vexp",
        "undefined": "u",
    }[rule.kind]  # fmt: skip


def compare(path, every=1):
    """Give the number of rows that were compared."""
    command = [require("readelf"), "--debug-dump=frames-interp,no-follow-links", path]
    listing = subprocess.run(command, capture_output=True, text=True).stdout
    table, count = FrameTable(ElfFile.open(path)), 0
    for block in [each for each in listing.split("\n\n") if " FDE " in each][::every]:
        head, *lines = re.sub(r" \(\w+\)", "", block).strip().splitlines()
        start, end = (int(n, 16) for n in re.search(r"pc=(\w+)\.\.(\w+)", head).groups())
        rows = {int(line.split()[0], 16): line.split()[1:] for line in lines[1:]}
        for address, (cfa, *cells) in rows.items() if start else ():
            if address >= end:
                continue
            row = table.row(address)
            name, _, offset = cfa.partition("+")
            if cfa == "exp":
                assert row.cfa.kind == "val_expression"
            else:
                assert row.cfa[:3] == ("register", NUMBERS[name], int(offset)), hex(address)
            numbers = [NUMBERS.get(n, row.return_register) for n in lines[0].split()[2:]]
            theirs = {n: cell for n, cell in zip(numbers, cells, strict=True) if cell != "u"}
            ours = {n: spelt(rule) for n, rule in row.registers.items() if spelt(rule) != "u"}
            assert ours == theirs, hex(address)
            count += 1
    return count


@pytest.mark.parametrize(
    "flags", ["", "-Wl,--no-eh-frame-hdr", "-fno-asynchronous-unwind-tables -fno-exceptions"]
)
def test_a_compilers_entries(compile_native, flags):
    assert compare(compile_native(THROWER, *flags.split(), compiler="g++", suffix=".cc")) > 10


def test_arm64_with_signed_addresses(compile_native):
    program = compile_native("../record/busy.c", "-mbranch-protection=standard", machine="aarch64")
    assert compare(program) > 10


def test_rare_instructions(compile_native):
    assert compare(compile_native(RARE, machine="x86_64")) >= 7


@pytest.mark.parametrize("every", [20, pytest.param(1, marks=pytest.mark.slow)])
def test_the_c_library(every):
    command = ["gcc", "-print-file-name=libc.so.6"]
    assert compare(subprocess.check_output(command, text=True).strip(), every) > 500
