"""What is said of an instruction that only computes in registers, against capstone."""

import random
import re

import capstone
import pytest

from bpfload.formats.machine.emulation import is_emulated
from bpfload.formats.machine.register_ops import register_op

X86_NAMES = {
    part: name
    for name in ("ax", "bx", "cx", "dx", "si", "di", "bp", "sp")
    for part in (name, f"r{name}", f"e{name}", f"{name}l", *(name.replace("x", h) for h in "lh"))
}
X86_COMPUTING = (
    r"add|or|adc|sbb|and|sub|xor|cmp|test|mov(abs|[sz]x|sxd|aps|dqa|apd|[dq])?|lea|nop|not|neg|inc"
    r"|dec|r[oc][lr]|s[ah][lr]|imul|bt|cmov\w+|set\w+|c(bw|wde?|dqe?|qo)|p?xor(p[sd])?|endbr64"
)


def x86_name(name):
    return X86_NAMES.get(name) or name.rstrip("dwb")


def test_x86():
    reader, rng, known = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64), random.Random(1), 0
    reader.detail = True
    for _ in range(10_000):
        prefix = rng.choice([b"", b"", b"", b"\x66", b"\x64", b"\x2e", b"\xf3", b"\x67"])
        rex = rng.choice([b"", bytes([0x40 + rng.randrange(16)])])
        code = prefix + rex + rng.choice([b"", b"", b"\x0f"]) + rng.randbytes(12)
        if not (found := register_op("x86_64", code)):
            continue
        known += 1
        real = next(reader.disasm(code, 0))
        said = code.hex(), real.mnemonic, real.op_str
        assert found.size == real.size and re.fullmatch(X86_COMPUTING, real.mnemonic), said
        written = {x86_name(reader.reg_name(n)) for n in real.regs_access()[1]}
        # capstone has cqo write both of its registers, and test its accumulator.
        written -= {"ax"} if real.mnemonic in ("cqo", "cdq", "cwd", "test") else set()
        assert {n for n in written if not n.startswith(("xmm", "rflags"))} <= {found.written}, said
        has_access = "[" in real.op_str and real.mnemonic not in ("lea", "nop")
        assert has_access == bool(found.load), said
        if has_access and real.mnemonic not in ("cmp", "test", "bt"):
            assert "[" not in real.op_str.partition(",")[0], said
        if has_access and found.load[0] not in ("unknown", "", "fs"):
            (memory,) = (each.mem for each in real.operands if each.type == capstone.CS_OP_MEM)
            base = x86_name(reader.reg_name(memory.base).replace("rip", "ip"))
            assert (base, memory.disp) == found.load and "fs:" not in real.op_str, said
    assert known > 1000


@pytest.fixture(scope="module")
def arm64_words():
    reader, rng = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM), random.Random(1)
    codes = [rng.randbytes(4) for _ in range(10_000)]
    codes += map(bytes.fromhex, ("e30301aa", "fd030091", "5f2403d5", "c0035fd6", "20003fd6"))
    return [(code, *each[2:]) for code in codes for each in reader.disasm_lite(code, 0)]


def test_arm64(arm64_words):
    found = [(op, *text) for code, *text in arm64_words if (op := register_op("arm64", code))]
    assert len(found) > 500
    for op, name, operands in found:
        assert "[" not in operands and not name.startswith(("b.", "pac", "aut")), name
        first = operands.partition(",")[0].replace("wsp", "sp").replace("w", "x")
        if name not in ("cmp", "cmn", "tst", "ccmp", "ccmn", "bti") and first != "xzr":
            assert op.written == first, (name, operands)
        if op.source:
            _, source, *rest = operands.split(", ")
            number = int(rest[0][1:], 0) << 12 * (len(rest) > 1) if rest else 0
            assert (op.source, op.addend) == (source, -number if name == "sub" else number)


def test_what_arm64_emulates(arm64_words):
    for code, name, operands in arm64_words:
        is_listed = re.fullmatch(r"b(\.\w+|l?r?)|[ct]bn?z|ret|adrp?", name)
        assert is_emulated("arm64", code, 0x060C00) == bool(is_listed and "[" not in operands)
