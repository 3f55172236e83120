"""Seeded random listings. The forms are spelled out here, apart from the table under test."""

OPERATORS = [
    "=",
    "+=",
    "-=",
    "*=",
    "/=",
    "%=",
    "s/=",
    "s%=",
    "&=",
    "|=",
    "^=",
    "<<=",
    ">>=",
    "s>>=",
]
TESTS = ["==", "!=", "&", ">", ">=", "<", "<=", "s>", "s>=", "s<", "s<="]
EDGES = [0, 1, 2, 31, 32, 63, 64, 0x80, 0xFFFF, 2**31 - 1, 2**31, 2**32 - 1, 2**63, 2**64 - 1]


def _immediate(rng):
    return rng.choice([1, -1, 2, -7, 2**31 - 1, -(2**31), rng.randrange(-(2**31), 2**31) or 1])


def _statement(rng, label):
    r, d, s = rng.choice("rw"), rng.randrange(10), rng.randrange(10)
    bits, size = (64 if r == "r" else 32), rng.choice([8, 16, 32, 64])
    slot = f"r10 - {size // 8 * rng.randrange(1, 256 // size + 1)}"
    word, operator = f"r10 - {8 * rng.randrange(1, 5)}", rng.choice(OPERATORS)
    constant = rng.randrange(bits) if operator[-3:] in ("<<=", ">>=") else _immediate(rng)
    suffix = "_64" if r == "r" else "32_32"
    return rng.choice([
        f"{r}{d} {operator} {r}{s}",
        f"{r}{d} {operator} {r}{s}",
        f"{r}{d} {operator} {constant}",
        f"{r}{d} = -{r}{d}",
        f"{r}{d} = (s{rng.choice([8, 16, 32][: 2 + (r == 'r')])}){r}{s}",
        f"r{d} = {rng.choice(['be', 'le', 'bswap'])}{rng.choice([16, 32, 64])} r{d}",
        f"r{d} = {rng.choice(EDGES):#x} ll",
        f"r{d} = *({rng.choice('us') if size < 64 else 'u'}{size} *)({slot})",
        f"*(u{size} *)({slot}) = {rng.choice([f'r{s}', _immediate(rng)])}",
        f"lock *(u{bits} *)({word}) {rng.choice('+&|^')}= {r}{s}",
        f"{r}{s} = atomic_fetch_{rng.choice(['add', 'and', 'or', 'xor'])}"
        f"((u{bits} *)({word}), {r}{s})",
        f"{r}{s} = xchg{suffix}({word}, {r}{s})",
        f"{r}0 = cmpxchg{suffix}({word}, {r}0, {r}{s})",
        f"if {r}{d} {rng.choice(TESTS)} {rng.choice([f'{r}{s}', _immediate(rng)])} goto {label}\n"
        f"r{s} += 77\n{label}:",
        f"if r{d} > r{s} goto +1\n{rng.choice(['goto', 'gotol'])} {label}\nr{d} ^= 5\n{label}:",
    ])  # fmt: skip


def program(rng, length=30, prefix="L"):
    """The verifier accepts it, and its result depends on every register and on the stack."""
    lines = [f"r{n} = {rng.choice([*EDGES, rng.getrandbits(64)])} ll" for n in range(10)]
    lines += [f"*(u64 *)(r10 - {8 * n}) = r{n}" for n in range(1, 5)]
    lines += [_statement(rng, f"{prefix}_{n}") for n in range(length)]
    lines += [f"r0 *= 31; r0 += r{n}" for n in range(1, 10)]
    lines += [f"r1 = *(u64 *)(r10 - {8 * n}); r0 *= 31; r0 += r1" for n in range(1, 5)]
    # A test run reports only 32 bits.
    return "\n".join([*lines, "r1 = r0; r1 >>= 32; r1 *= 31; w0 += w1; exit", ""])
