import random
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfload.asm.encoding import decode, encode
from bpfload.asm.insn import Insn
from bpfload.asm.printer import format_insn
from bpfload.asm.table import FORMS
from bpfload.errors import BpfError
from bpfload.formats.elf.file import SHF_ALLOC, ElfFile
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.objects.listing.disassembler import disassemble_file
from bpfload.objects.listing.tokens import AssemblyError
from support import require
from tests.asm.random_programs import program


def ours(source, byte_order="little"):
    return ElfFile(assemble_unit(source, "x.s", byte_order).to_elf())


def llvm(source, byte_order="little"):
    triple = "bpfel" if byte_order == "little" else "bpfeb"
    command = [require("llvm-mc-19"), f"-triple={triple}", "-mcpu=v4", "-filetype=obj"]
    done = subprocess.run(command, input=source.encode(), stdout=subprocess.PIPE, check=True)
    return ElfFile(done.stdout)


def loadable(file):
    """Each section's bytes, and where its relocations lead."""

    def target(index):
        symbol = file.symbols()[index]
        return symbol.name or file.sections[symbol.section].name

    return {
        section.name: (
            section.size,
            file.contents(section),
            sorted((r.offset, r.type, target(r.symbol)) for r in file.relocations(section)),
        )
        for section in file.sections
        if section.flags & SHF_ALLOC and section.size
    }


@pytest.mark.parametrize("byte_order", ["little", "big"])
def test_random_programs_give_llvms_bytes(byte_order):
    rng = random.Random(byte_order)
    source = "".join(program(rng, prefix=f"p{n}") for n in range(100))
    assert loadable(ours(source, byte_order)) == loadable(llvm(source, byte_order))


def test_rare_forms_and_directives_give_llvms_bytes():
    source = """
        .set SIZE, 4 * (1 + 2) - 1 << 1
        .section "kprobe/x","ax",@progbits
        .globl entry, outside
    entry:  r0 = *(u8 *)skb[4]; r0 = *(u16 *)skb[r2]  // two on a line
        w1 = *(u8 *)(r2 - 3); *(u16 *)(r1 + 0) = w2; lock *(u32 *)(r1 + 4) += r2
        may_goto entry_end; callx r2; ld_pseudo r1, 1, 4
        r1 = addr_space_cast(r2, 1, 0); r1 = 0xffffffff; w1 = 017; r2 = SIZE
        call helper; call shared; call outside; call near
        /* one local,
        one global */
        r1 = text ll; r1 = table ll
    entry_end: exit
    near: exit
        .text
        r0 = 0
        .globl shared
    shared: exit
    helper: exit
        .section .rodata,"a",@progbits
        .byte 1, -1, 'a'; .short 0x1234; .p2align 3
    text: .asciz "a\\n\\"\\101;#"; .zero 3; .long end - text
    end:
        .data
        .globl table
    table: .quad text + 2, table, ~5
    """
    assert loadable(ours(source)) == loadable(llvm(source))


def test_assembles_what_clang_writes():
    c = """
        static volatile int hits; const char hello[] = "hello"; long zeroed;
        static __attribute__((noinline)) int twice(int x) { return 2 * x + hits; }
        __attribute__((section("tp/a/b"))) int f(int *c) { return twice(*c) + hello[*c] + zeroed; }
    """
    command = [require("clang-19"), "-target", "bpf", "-mcpu=v4", "-O2", "-S", "-xc", "-", "-o-"]
    source = subprocess.run(command, input=c, text=True, capture_output=True, check=True).stdout
    assert loadable(ours(source)) == loadable(llvm(source))


def test_libbpf_tools_survive_a_round_trip(libbpf_tools):
    assert len(libbpf_tools) > 30
    for name, path in libbpf_tools.items():
        original = ElfFile.open(path)
        listing = "\n".join(disassemble_file(original))
        assert ".byte" not in listing, name
        assert loadable(ours(listing)) == loadable(original), name


def test_llvm_reads_our_listing(libbpf_tools):
    original = ElfFile.open(libbpf_tools["opensnoop"])
    assert loadable(llvm("\n".join(disassemble_file(original)))) == loadable(original)


def test_any_bits_survive_a_round_trip():
    rng = random.Random(1)
    insns = [
        Insn(rng.randrange(256), 1, rng.randrange(3), rng.randrange(2), 16) for _ in range(999)
    ]
    for form in FORMS:
        insns += [form.bits._replace(**{field: 3}) for field in ("dst", "src", "offset", "imm")]
    lines = (format_insn(i, "3" if i[:5] == (0x85, 0, 0, 0, 3) else "") for i in insns)
    assert decode(assemble_unit("\n".join(lines)).sections[".text"].data) == decode(encode(insns))


def test_takes_a_bom_and_any_line_ending():
    assert ours("\ufeffr0 = 1 # one\r\nr0 += 1\rexit").data == ours("r0 = 1; r0 += 1; exit").data


@pytest.mark.parametrize(
    ("line", "column", "expected"),
    [
        ("r11 = 1", 1, "an instruction, a label or a directive, found 'r11'"),
        ("r1 += w2", 7, "a number or a register (r0 to r10), found 'w2'"),
        ("r1 = 0x123456789", 6, "to 4294967295, found 4886718345"),
        ("r1 = *(u7 *)(r2 + 0)", 8, "'u8', 's8', 'u16'"),
        ("r1 = *(u8 *)(r2 + 40000)", 17, "from -32768 to 32767"),
        ("r1 = *(u8 *)(r2 + 4", 20, "')', found the end of the statement"),
        ("r1 = -r2", 7, "'r1' again"),
        ("if r1 > 2 done", 11, "'goto', found 'done'"),
        ("goto nowhere", 6, "a defined name, found 'nowhere'"),
        ("call bpf_map_lookup_elm", 6, "try: bpf_map_lookup_elem"),
        ("start:", 1, "already defined"),
        (".sektion x", 1, "try: .section"),
        (".byte 256", 7, "fits in 8 bits"),
        (".zero 1 << 40", 7, "a size from 0"),
        (".map m, hsh", 9, "try: hash"),
        ("exit now", 6, "the end of the statement, found 'now'"),
        ("/* open", 1, "'*/'"),
    ],
)
def test_an_error_gives_the_line_the_column_and_what_was_expected(line, column, expected):
    with pytest.raises(AssemblyError) as caught:
        ours(f"start: r0 = 0\n\n{line}\n")
    assert str(caught.value).startswith(f"x.s:3:{column}: expected ")
    assert expected in str(caught.value)


WORDS = """
    r1 w2 r10 = += * ( ) u32 + - 5 0x ll goto if > a a: . , ; " "s"
    call exit .set .quad .byte .size .section .map hash .comm .globl .type @ function .bss
    .uleb128 / << 99999999999999999999"""


@settings(max_examples=300, derandomize=True, deadline=None, database=None)
@given(st.lists(st.sampled_from(WORDS.split()), max_size=8))
def test_nonsense_gives_an_object_or_a_message(words):
    try:
        assert ours(" ".join(words)).sections
    except BpfError as error:
        assert "expected" in str(error)
