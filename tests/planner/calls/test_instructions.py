"""A uprobe moves off an instruction that a kernel gets wrong, or is refused."""

import platform
import re
import shutil
import subprocess
from pathlib import Path

import capstone
import pytest

from bpfload.errors import ResolveError
from bpfload.formats.abi.arch import X86_64
from bpfload.formats.machine.vex import vector_instruction
from bpfload.lang.definitions import parse_definition
from bpfload.sites.resolve import resolve
from bpfload.target import Target
from support import require
from tests.planner.calls.helpers import build, traced

X86 = pytest.mark.skipif(platform.machine() != "x86_64", reason="these instructions are x86's")
# Runs each function on the same registers, and prints what it leaves in them.
HARNESS = r"""
#include <stdio.h>
extern void (*const functions[])(void);
int main(void)
{
	for (int n = 0; functions[n]; n++) {
		unsigned long r[16], sum = 0;
		for (int i = 0; i < 16; i++)
			r[i] = 0x3ff1234540012345 + 0x0001020300040506 * i * i;
		asm volatile(
			"vmovdqu (%0), %%ymm0; vmovdqu 32(%0), %%ymm1; vmovdqu 64(%0), %%ymm2\n"
			"mov 96(%0), %%rax; mov 104(%0), %%rcx; mov 112(%0), %%r8; xor %%edx, %%edx\n"
			"sub $128, %%rsp; call *%1; add $128, %%rsp\n"
			"vmovdqu %%ymm0, (%0); vmovdqu %%ymm1, 32(%0); vmovdqu %%ymm2, 64(%0)\n"
			"mov %%rax, 96(%0); mov %%rcx, 104(%0); mov %%r8, 112(%0)"
			:: "b"(r), "S"(functions[n]) : "rax", "rcx", "rdx", "r8", "memory", "cc");
		for (int i = 0; i < 16; i++)
			sum = sum * 1000003 + r[i];
		printf("%d %lx\n", n, sum);
	}
}
"""
OTHERS = [
    "xchg %rax, %r8",
    "pushf; pop %rax; and $0x100, %eax",  # the trap flag
    "lock incq -8(%rsp)",
    "xchg %ax, %ax",
]
COUNTER = """
#include "vmlinux.h"
#include <bpf/bpf_helpers.h>
char LICENSE[] SEC("license") = "GPL";
long hits;
SEC("?uprobe") int count(void *ctx) { hits++; return 0; }
"""


def function(name, body):
    return f".globl {name}; .type {name}, %function; {name}: {body}; ret; .size {name}, .-{name}\n"


def assembly(text):
    quoted = "".join(f'"{line}\\n"\n' for line in text.splitlines())
    return f'asm(".pushsection .text\\n"\n{quoted}".popsection");\n'


def vector_instructions():
    """An AVX, AVX2 or FMA instruction for each opcode that has one on registers."""
    decoder, found = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), {}
    for opcode_map in (1, 2, 3):
        for opcode in range(256):
            # The second source is register 2, or there is none.
            for rest in (0x69, 0x79, 0x6D, 0x7D, 0x68, 0x78, 0x7A):
                code = bytes([0xC4, 0xE0 | opcode_map, rest, opcode, 0xC1, 1])
                for _, size, name, operands in decoder.disasm_lite(code, 0, 1):
                    is_newer = re.match(r"vgf|vaes|vpclmul|vmaskmov|vpermil2", name)
                    is_amd = opcode_map == 3 and name.startswith("vf")
                    if name[0] == "v" and "[" not in operands and not (is_newer or is_amd):
                        found.setdefault((opcode_map, opcode), code[:size])
    return list(found.values())


@X86
@pytest.mark.root
@pytest.mark.also_guest
@pytest.mark.slow_on("6.1")
def test_every_vector_opcode_computes_the_same_under_a_probe(tmp_path, compile_bpf):
    bodies = [f".byte {', '.join(map(str, code))}" for code in vector_instructions()] + OTHERS
    assert len(bodies) > 200
    names = [f"op_{number}" for number in range(len(bodies))]
    table = f".pushsection .data; functions: .quad {', '.join(names)}, 0; .popsection\n"
    program = build(assembly("".join(map(function, names, bodies)) + table) + HARNESS)
    run = traced(tmp_path, ["probe", "-x", program, "op_*"], [program])
    assert [hit["function"] for hit in run.of("hit")] == names
    words = ["run", compile_bpf(COUNTER), "--only", "count", "--attach", f"count={program}:op_*"]
    assert traced(tmp_path, words, [program]).variables()["hits"] == len(names)


@X86
@pytest.mark.root
@pytest.mark.also_guest
@pytest.mark.slow_on("6.12")
def test_a_moved_probe_reads_the_same_values(tmp_path):
    program = build(
        """#include <stdio.h>
        long scale = 3;
        __attribute__((noipa)) long bits(double x, long n)
        {
            union { double d; long l; } u = {x};
            return u.l ^ n;
        }
        int main(void) { printf("%lx", bits(1.5, 77)); }""",
        "-march=x86-64-v3",
    )
    points = ["entry=bits n scale", "offset=bits+0 n scale", "end=bits%return $retval"]
    run = traced(tmp_path, ["probe", "-x", program, *points], [program])
    entry, result = {"n": 77, "scale": 3}, {"retval": int(run.printed, 16)}
    assert [hit["args"] for hit in run.of("hit")] == [entry, entry, result]


@X86
@pytest.mark.parametrize(
    ("body", "point", "cause"),
    [
        ("vmovq %xmm0, %rax", "f %ax", "would skip this vector instruction"),
        ("vzeroupper; 1: dec %edi; jg 1b", "f", "would skip this vector instruction"),
        ("1: syscall; jmp 1b", "f", "it is a system call"),
        ("1: rep stosb; 2: jz 1b; jc 2b", "f", "each round"),
        ("jz 1f; 1: .byte 15, 31, 68, 0, 0; 2: jc 2b", "f+2", "overwrites locals"),
    ],
)
def test_a_probe_that_cannot_move_is_refused(body, point, cause):
    program = build(assembly(function("f", body)) + "int main(void) {}")
    probe = parse_definition(point, binary=str(program))
    with pytest.raises(ResolveError) as refusal:
        resolve(probe, Target(X86_64, release="6.18.0"))
    assert cause in refusal.value.cause


@X86
@pytest.mark.root
@pytest.mark.also_guest
@pytest.mark.slow_on("6.1")
def test_no_probe_is_on_a_five_byte_nop(tmp_path):
    program = build(
        """#include <stdio.h>
        extern unsigned char nop[];
        __attribute__((noipa)) long kept(long n)
        {
            volatile long in_red_zone = n;
            asm volatile("nop: .byte 15, 31, 68, 0, 0");
            return in_red_zone;
        }
        int main(void) { for (int n = 0; n < 3; n++) printf("%ld %x ", kept(n), nop[0]); }""",
        name="nop",
    )
    run = traced(tmp_path, ["probe", "-x", program, "source.c:6 in_red_zone"], [program])
    assert [hit["args"]["in_red_zone"] for hit in run.of("hit")] == [0, 1, 2]


@X86
@pytest.mark.parametrize(
    ("place", "cause"),
    [("f+2", "not the start of an instruction"), ("0x10", "there is no code there")],
)
def test_an_objects_offset_is_checked(cli, compile_bpf, place, cause):
    program = build(assembly(function("f", "mov $0x11223344, %eax")) + "int main(void) {}")
    hook = f"count={program}:{place}"
    said = cli("explain", compile_bpf(COUNTER), "--only", "count", "--attach", hook, status=1)
    assert cause in said.stderr


def test_a_probe_never_stays_inside_an_atomic_sequence(cli):
    body = "1: ldxr w1, [x0]; add w1, w1, 1; stxr w2, w1, [x0]; cbnz w2, 1b; mov w0, w1"
    program = build(assembly(function("f", body)) + "int main(void) {}", machine="aarch64")
    assert "atomic sequence" in cli("sites", "-x", program, "f+4 %x1", status=1).stderr
    assert cli("sites", "--json", "-x", program, "f+4").rows("site")[0]["symbol_offset"] == 12


@X86
def test_a_probe_inside_a_restartable_sequence_is_refused(cli):
    body = "nop; 1: mov (%rdi), %rax; cmp %rax, %rsi; jne 2f; mov %rdx, (%rdi); 2: nop"
    table = r".pushsection __rseq_cs, \"aw\"; .quad 0, 1b, 2b - 1b, 2b; .popsection"
    program = build(assembly(function("f", body) + table) + "int main(void) {}")
    assert "restartable sequence" in cli("sites", "-x", program, "f+9", status=1).stderr


@X86
def test_vector_instructions_have_the_lengths_that_objdump_gives(tmp_path):
    library = shutil.copy(require(Path("/lib/x86_64-linux-gnu/libc.so.6")), tmp_path)
    listing = subprocess.check_output([require("objdump"), "-dw", library], text=True)
    found = set(re.findall(r":\t((?:c4|c5|62) [0-9a-f ]+)\t[kv]", listing))
    assert len(found) > 500
    for code in map(bytes.fromhex, found):
        assert vector_instruction(code + bytes(8)).size == len(code), code.hex()


@X86
@pytest.mark.parametrize(
    ("other", "offset"),
    [("nop", 5), ("jmp 2f", 0), ("jmp 1f", 5), ("jz 1f; jmp 2f", None)],
)
def test_a_probe_passes_no_place_that_another_function_jumps_to(other, offset):
    body = "inc %edx; 1: vzeroupper; 2: inc %ecx"
    program = build(assembly(function("g", other) + function("f", body)) + "int main(void) {}")
    probe, target = parse_definition("f+2", binary=str(program)), Target(X86_64, release="6.18.0")
    if offset is None:
        with pytest.raises(ResolveError, match="would skip this vector instruction"):
            resolve(probe, target)
    else:
        assert [site.symbol_offset for site in resolve(probe, target).sites] == [offset]


def offsets_with_shadow_stacks(point, *, marked=True, release="6.8.0", **features):
    """f+2 and f+7 are direct calls, f+12 one by a register, and f+14 one with a prefix."""
    body = "inc %edx; call g; call g; call *%rax; addr32 call g"
    source = assembly(function("g", "nop") + function("f", body)) + "int main(void) {}"
    flags = ("-fcf-protection=full", "-Wl,-z,shstk") if marked else ("-fcf-protection=branch",)
    probe = parse_definition(point, binary=str(build(source, *flags)))
    target = Target(X86_64, release=release, features={"shadow_stacks": True} | features)
    return [site.symbol_offset for site in resolve(probe, target).sites]


@X86
def test_a_probe_keeps_off_a_call_where_there_may_be_a_shadow_stack():
    assert offsets_with_shadow_stacks("f+2 %di") == [0]
    assert offsets_with_shadow_stacks("f+2", marked=False, forced_shadow_stacks=True) == [0]
    for point in ("f+2 %dx", "f+7", "f+12", "f+14"):
        with pytest.raises(ResolveError, match="has a shadow stack"):
            offsets_with_shadow_stacks(point)


@X86
def test_a_probe_stays_on_a_call_where_that_does_no_harm():
    for case in (
        {"marked": False},
        {"shadow_stacks": False},
        {"release": "6.5"},
        {"release": "7.2"},
    ):
        assert offsets_with_shadow_stacks("f+7", **case) == [7], case
    assert offsets_with_shadow_stacks("force=yes; f+7") == [7]
