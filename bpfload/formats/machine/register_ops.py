"""Recognises the instructions that only compute in registers, and says which one each changes.

Such an instruction stores nothing, cannot trap, and goes on to the next. A disassembler knows all
instructions but does not promise that of any, so these are listed here, and all others are refused.
"""

from __future__ import annotations

from bpfload.tuples import NamedTuple

X86_REGISTERS = ("ax", "cx", "dx", "bx", "sp", "bp", "si", "di", *(f"r{n}" for n in range(8, 16)))
_ENDBR64 = b"\xf3\x0f\x1e\xfa"
_OPERAND_SIZE, _CS, _FS = 0x66, 0x2E, 0x64
_WIDE, _REX_R, _REX_X, _REX_B = 8, 4, 2, 1
_TWO_BYTES = 0x100  # added to an opcode that follows 0x0f


class RegisterOp(NamedTuple):
    """It may also change the flags and the vector registers."""

    size: int
    written: str = ""
    source: str = ""  # if it is known, `written` becomes all 64 bits of this, plus `addend`
    addend: int = 0
    low_half: str = ""  # or else, if it is known, the low 32 bits of this plus `addend`
    load: tuple[str, int] | None = None  # the base, which may be "ip" or "fs", and the offset


class _Form(NamedTuple):
    """An x86 opcode that has a ModRM byte."""

    writes: str  # "reg" or "rm" for that field's operand, or "" for neither
    is_byte: bool = False  # what it writes is a byte
    immediate: int = 0  # its size; 4 shrinks to 2 with 16-bit operands
    may_load: bool = True  # otherwise its `rm` must be a register


def _x86_forms() -> dict[tuple[int, int | None], _Form]:
    """By opcode, and by the `reg` field if that selects the operation."""
    forms: dict[tuple[int, int | None], _Form] = {}
    for kind in range(8):  # add, or, adc, sbb, and, sub, xor, cmp; and the shifts
        rm, reg = ("", "") if kind == 7 else ("rm", "reg")
        for low, writes in enumerate((rm, rm, reg, reg)):
            forms[8 * kind + low, None] = _Form(writes, low % 2 == 0)
        forms[0x80, kind] = _Form(rm, True, 1)
        forms[0x81, kind], forms[0x83, kind] = _Form(rm, immediate=4), _Form(rm, immediate=1)
        for opcode in (0xC0, 0xC1, 0xD0, 0xD1, 0xD2, 0xD3) if kind != 6 else ():
            forms[opcode, kind] = _Form("rm", opcode % 2 == 0, int(opcode < 0xD0))
    for condition in range(16):  # cmov, set
        forms[_TWO_BYTES + 0x40 + condition, None] = _Form("reg")
        forms[_TWO_BYTES + 0x90 + condition, 0] = _Form("rm", True)
    for opcode in (0xAF, 0xB6, 0xB7, 0xBE, 0xBF):  # imul, movzx, movsx
        forms[_TWO_BYTES + opcode, None] = _Form("reg")
    for opcode in (0x28, 0x57):  # movaps, xorps
        forms[_TWO_BYTES + opcode, None] = _Form("", may_load=False)
    for opcode, kind in ((0xF6, 2), (0xF6, 3), (0xF7, 2), (0xF7, 3), (0xFF, 0), (0xFF, 1)):
        forms[opcode, kind] = _Form("rm", opcode == 0xF6)  # not, neg, inc, dec
    return forms | {
        (0x63, None): _Form("reg"),  # movsxd
        (0x69, None): _Form("reg", immediate=4),  # imul
        (0x6B, None): _Form("reg", immediate=1),
        (0x84, None): _Form(""),  # test
        (0x85, None): _Form(""),
        (0xF6, 0): _Form("", immediate=1),
        (0xF7, 0): _Form("", immediate=4),
        (0x88, None): _Form("rm", True),  # mov
        (0x89, None): _Form("rm"),
        (0x8A, None): _Form("reg", True),
        (0x8B, None): _Form("reg"),
        (0xC7, 0): _Form("rm", immediate=4),
        (0x8D, None): _Form("reg"),  # lea
        (_TWO_BYTES + 0x1F, 0): _Form(""),  # nop
        (_TWO_BYTES + 0xA3, None): _Form("", may_load=False),  # bt
        (_TWO_BYTES + 0xBA, 4): _Form("", immediate=1),
    }


_FORMS = _x86_forms()
# After 0x66: movd to a vector register, movdqa and pxor. Without it they would switch to MMX.
_SSE2 = {_TWO_BYTES + opcode: _Form("", may_load=False) for opcode in (0x6E, 0x6F, 0xEF)}


def register_op(arch: str, code: bytes) -> RegisterOp | None:
    """The instruction that `code` starts with, if it is of this kind."""
    found = _arm64(int.from_bytes(code[:4], "little")) if arch == "arm64" else _x86(code[:15])
    return found if found and found.size <= min(len(code), 15) else None


def _x86(code: bytes) -> RegisterOp | None:
    if code.startswith(_ENDBR64):
        return RegisterOp(len(_ENDBR64))
    code, at = code + bytes(16), 0
    while code[at] in (_OPERAND_SIZE, _CS, _FS):
        at += 1
    prefixes, rex = code[:at], code[at] if code[at] >> 4 == 4 else 0
    at += bool(rex)
    opcode = _TWO_BYTES + code[at + 1] if code[at] == 0x0F else code[at]
    at += 1 + (opcode >= _TWO_BYTES)
    full = 2 if _OPERAND_SIZE in prefixes and not rex & _WIDE else 4  # of an immediate
    if (found := _x86_without_operands(opcode, rex, full)) is not None:
        return found._replace(size=at + found.size)

    field = code[at] >> 3 & 7
    form = _FORMS.get((opcode, None)) or _FORMS.get((opcode, field))
    if not (form := form or (_SSE2.get(opcode) if _OPERAND_SIZE in prefixes else None)):
        return None
    reg, rm = field | 8 * bool(rex & _REX_R), code[at] & 7 | 8 * bool(rex & _REX_B)
    at, address = (at + 1, None) if code[at] >> 6 == 3 else _x86_address(code, at, rex)
    size = at + (full if form.immediate == 4 else form.immediate)
    written = _x86_register(rm if form.writes == "rm" else reg, form.is_byte, rex)
    found = RegisterOp(size, written if form.writes else "")
    if address is None:
        number = int.from_bytes(code[at:size], "little", signed=True)
        if opcode == 0x8D:
            return None
        if opcode in (0x89, 0x8B) and full == 4:
            source = X86_REGISTERS[reg if opcode == 0x89 else rm]
            return found._replace(source=source) if rex & _WIDE else found._replace(low_half=source)
        if rex & _WIDE and opcode in (0x81, 0x83) and field in (0, 5):
            return found._replace(source=written, addend=-number if field else number)
        return found
    base, offset = address
    if opcode == 0x8D:
        if base not in X86_REGISTERS or full != 4:
            return found
        found = found._replace(addend=offset)
        return found._replace(source=base) if rex & _WIDE else found._replace(low_half=base)
    if opcode == _TWO_BYTES + 0x1F:
        return found
    if form.writes == "rm" or not form.may_load:
        return None
    if _FS in prefixes:
        base = "fs" if base == "" else "unknown"
    return found._replace(load=(base, offset))


def _x86_without_operands(opcode: int, rex: int, full: int) -> RegisterOp | None:
    """The opcodes without a ModRM byte. Only the size of the immediate is counted."""
    number = opcode & 7 | 8 * bool(rex & _REX_B)
    if opcode < 0x40 and opcode & 6 == 4:  # arithmetic on the accumulator
        return RegisterOp(full if opcode & 1 else 1, "" if opcode >> 3 == 7 else "ax")
    if opcode in (0xA8, 0xA9):  # test
        return RegisterOp(full if opcode & 1 else 1)
    if opcode >> 3 == 0xB0 >> 3:  # mov
        return RegisterOp(1, _x86_register(number, True, rex))
    if opcode >> 3 == 0xB8 >> 3:
        return RegisterOp(8 if rex & _WIDE else full, X86_REGISTERS[number])
    if opcode in (0x98, 0x99):  # cdqe, cqo
        return RegisterOp(0, "dx" if opcode & 1 else "ax")
    return RegisterOp(0) if opcode == 0x90 and not rex else None


def _x86_register(number: int, is_byte: bool, rex: int) -> str:
    """Without a REX prefix, bytes 4 to 7 are ah, ch, dh and bh."""
    return X86_REGISTERS[number & 3 if is_byte and not rex else number]


def _x86_address(code: bytes, at: int, rex: int) -> tuple[int, tuple[str, int]]:
    """Where a memory operand ends, with its base and offset. With an index, the base is unknown."""
    mode, number, is_indexed = code[at] >> 6, code[at] & 7, False
    if has_sib := number == 4:
        at += 1
        number, is_indexed = code[at] & 7, code[at] >> 3 & 7 != 4 or bool(rex & _REX_X)
    base, size = X86_REGISTERS[number | 8 * bool(rex & _REX_B)], (0, 1, 4)[mode]
    if (mode, number) == (0, 5):
        base, size = "" if has_sib else "ip", 4
    offset = int.from_bytes(code[at + 1 : at + 1 + size], "little", signed=True)
    return at + 1 + size, ("unknown" if is_indexed else base, offset)


def _arm64(word: int) -> RegisterOp | None:
    if word == 0xD503_201F or word & 0xFFFF_FF3F == 0xD503_241F:  # nop, bti
        return RegisterOp(4)
    number, kind = word & 31, word >> 24 & 0x1F
    written, first = (f"x{n}" if n < 31 else "sp" for n in (number, word >> 5 & 31))
    if word & 0xBF80_0000 == 0x9100_0000:  # add and sub of a constant, in 64 bits
        addend = (word >> 10 & 0xFFF) << 12 * (word >> 22 & 1)
        return RegisterOp(4, written, first, -addend if word >> 30 & 1 else addend)
    if word & 0xFFE0_FFE0 == 0xAA00_03E0 and 31 not in (number, word >> 16 & 31):  # mov
        return RegisterOp(4, written, f"x{word >> 16 & 31}")
    if word & 0x3FE0_0410 == 0x3A40_0000:  # ccmp, ccmn
        return RegisterOp(4)
    is_known = (
        word >> 23 & 0x3F in (0x22, 0x24, 0x25, 0x26)  # add, logic, move, bit field: of a constant
        or kind in (0x0A, 0x0B, 0x1B)  # logic, add and multiply: of registers
        or word & 0x3FE0_0800 == 0x1A80_0000  # csel and its kin
    )
    if not is_known:
        return None
    # Register 31 is the stack pointer to some of these, but to none that sets the flags.
    is_logic = kind == 0x0A or word >> 23 & 0x3F == 0x24
    sets_flags = word >> 29 & 3 == 3 if is_logic else kind in (0x0B, 0x11) and word >> 29 & 1
    return RegisterOp(4, "" if number == 31 and sets_flags else written)
