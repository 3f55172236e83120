"""Seeded x86-64 programs whose functions start with random instructions.

Each calls its functions with random registers, and prints them. Some calls enter a function half
way, and those print nothing, as they are no calls of it.
"""

import random

REGISTERS = {
    "di": "rdi edi di dil", "si": "rsi esi si sil", "dx": "rdx edx dx dl", "cx": "rcx ecx cx cl",
    "r8": "r8 r8d r8w r8b", "r9": "r9 r9d r9w r9b", "ax": "rax eax ax al",
    "r10": "r10 r10d r10w r10b",
}  # fmt: skip
_COMPUTING = [
    "endbr64", "nopl 8(%rax)", "mov {Q}, {q}", "mov {Q}, {q}", "mov {D}, {d}", "mov {W}, {w}",
    "mov {B}, {b}", "mov %ch, %dh", "add ${n}, {q}", "sub ${n}, {q}", "add ${n}, {d}",
    "lea {n}({Q}), {q}", "lea {n}({Q}), {d}", "lea ({Q},{q},2), {q}", "xor {d}, {d}", "not {q}",
    "test {Q}, {q}", "cmp ${n}, {q}", "cmp {D}, {d}", "shl $3, {q}", "sete {b}", "cmove {Q}, {q}",
    "mov ${n}, {d}", "movabs $0x123456789a, {q}", "movslq {D}, {q}", "movzbl {B}, {d}", "cltq",
    "cqto", "imul ${n}, {Q}, {q}", "inc {q}", "neg {d}", "add $1000, %eax", "pxor %xmm1, %xmm1",
    "sub $24, %rsp", "add $-128, %rsp", "lea -8(%rsp), %rsp", "mov %rsp, {q}", "mov (%rsp), {q}",
    "mov %fs:0x28, {q}", "mov cell(%rip), {q}", "cmpb $0, cell(%rip)", "lea cell(%rip), {q}",
]  # fmt: skip
_BARRIERS = ["incq cell(%rip)", "mov {Q}, -8(%rsp)", "xchg %rdi, %rsi", "mul {q}", "pushq $1"]
_ENDS = [
    "push %rbp",
    "push %r12",
    "je 1f\n1:",
    "jmp 1f\n1:",
    "call 1f\n1:",
    "nop",
    "{{disp32}} js 1f\n1:",
]
# How another function reaches the label `inside`.
_WAYS_IN = [
    "jmp {inside}",
    "{{disp32}} jmp {inside}",
    "xor %eax, %eax\n{{disp32}} jz {inside}",
    "lea {inside}(%rip), %rax\njmp *%rax",
    "jmp *2f(%rip)\n.pushsection .data\n.p2align 3\n2: .quad {inside}\n.popsection",
    "lea 2f(%rip), %rdx\nmovslq 4(%rdx), %rax\nadd %rdx, %rax\njmp *%rax\n"
    ".pushsection .rodata\n.p2align 2\n2: .long enter - 2b, {inside} - 2b\n.popsection",
]
_LOADS = "\n".join(f"mov {8 * n}(%r11), %{r.split()[0]}" for n, r in enumerate(REGISTERS.values()))
_HARNESS = f"""
    push %rbx
    lea -8(%rsp), %rbx
    mov %rbx, entry_sp(%rip)
    mov %rdi, callee(%rip)
    mov %rsi, %r11
    {_LOADS}
    call *callee(%rip)
    pop %rbx
    ret
"""
_MAIN = r"""
#include <stdio.h>
#include <stdlib.h>
unsigned long cell, entry_sp, callee;
void enter(void (*function)(void), unsigned long *registers);
static void call(const char *name, void (*function)(void))
{
	unsigned long registers[8], before = cell;
	for (int i = 0; i < 8; i++)
		registers[i] = (unsigned long)rand() << 33 ^ rand();
	enter(function, registers);
	if (!name)
		return;
	fprintf(stderr, "called %s %lu %lu %lu", name, (unsigned long)function, entry_sp, before);
	for (int i = 0; i < 8; i++)
		fprintf(stderr, " %lu", registers[i]);
	fprintf(stderr, "\n");
}
"""


def _function(name, body):
    lines = f".globl {name}\n.type {name}, @function\n{name}:\n{body}\n.size {name}, . - {name}"
    return "void {}(void);\nasm({});\n".format(
        name, "\n".join(f'"{line.strip()}\\n"' for line in f".text\n{lines}".splitlines())
    )


def _instruction(rng, pool):
    source, target = (rng.choice([*REGISTERS.values()]).split() for _ in range(2))
    names = zip("QDWBqdwb", (f"%{name}" for name in (*source, *target)), strict=True)
    return rng.choice(pool).format(n=rng.choice([1, -7, 300, -70000]), **dict(names))


def program(seed, count):
    """Its source. The functions are f0, f1 and so on."""
    rng = random.Random(seed)
    parts, calls = [_MAIN, _function("enter", _HARNESS).replace("void enter(void);", "")], []
    for number in range(count):
        pools = (_BARRIERS if rng.random() < 0.06 else _COMPUTING for _ in range(rng.randint(1, 5)))
        lines = [_instruction(rng, pool) for pool in pools]
        has_way_in = number % 4 == 0
        if has_way_in:
            lines.insert(rng.randint(1, len(lines)), f".Linside{number}:")
        lines += [_instruction(rng, _ENDS), "mov %rbx, %rsp", "ret"]
        parts.append(_function(f"f{number}", "\n".join(lines)))
        calls += [f'call("f{number}", f{number});'] * 2
        if has_way_in:
            way = _WAYS_IN[number // 4 % len(_WAYS_IN)].format(inside=f".Linside{number}")
            parts.append(_function(f"side{number}", way))
            calls.append(f"call(0, side{number});")
    rng.shuffle(calls)
    return "".join(parts) + "int main(void)\n{\n" + "\n".join(calls) + "\n}\n"


def calls_in(printed):
    """Each call's function and values, as the program has printed them."""
    names = "ip", "sp", "cell", *REGISTERS
    rows = (line.split()[1:] for line in printed.splitlines() if line.startswith("called "))
    return [(name, dict(zip(names, map(int, rest), strict=True))) for name, *rest in rows]
