"""The fields of an opcode (RFC 9669)."""

# Class: the low three bits.
LD, LDX, ST, STX, ALU, JMP, JMP32, ALU64 = range(8)
CLASS_MASK = 0x07

# Arithmetic and jumps: the operation, and whether the operand is the immediate or a register.
OPERATION_MASK = 0xF0
K, X = 0x00, 0x08
ADD, SUB, MUL, DIV, OR, AND, LSH, RSH, NEG, MOD, XOR, MOV, ARSH, END = range(0, 0xE0, 0x10)
JA, JEQ, JGT, JGE, JSET, JNE, JSGT, JSGE, CALL, EXIT = range(0, 0xA0, 0x10)
JLT, JLE, JSLT, JSLE, JCOND = range(0xA0, 0xF0, 0x10)

# Loads and stores: the mode and the size.
MODE_MASK, SIZE_MASK = 0xE0, 0x18
IMM, ABS, IND, MEM, MEMSX, ATOMIC = 0x00, 0x20, 0x40, 0x60, 0x80, 0xC0
SIZE_CODES = {4: 0x00, 2: 0x08, 1: 0x10, 8: 0x18}
SIZES = {code: size for size, code in SIZE_CODES.items()}

# The immediate of an atomic: ADD, OR, AND or XOR, perhaps with FETCH, or one of the exchanges.
FETCH, XCHG, CMPXCHG = 0x01, 0xE1, 0xF1

LOAD_WIDE = LD | IMM | SIZE_CODES[8]
JUMP_LONG = JMP32 | JA

# What `src` says about the immediate of a wide load, and of a call.
PSEUDO_MAP_FD, PSEUDO_MAP_VALUE, PSEUDO_BTF_ID, PSEUDO_FUNC = 1, 2, 3, 4
PSEUDO_CALL, PSEUDO_KFUNC_CALL = 1, 2

SLOT = 8  # bytes in an instruction; a wide load takes two
STACK_SIZE = 512
