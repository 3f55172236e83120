"""Splits a DWARF expression into its operations, which go by their names without `DW_OP_`."""

from __future__ import annotations

from functools import lru_cache
from typing import Any

from bpfload.formats.dwarf.cursor import Cursor
from bpfload.formats.dwarf.forms import FormSizes
from bpfload.formats.dwarf.names import numbered
from bpfload.tuples import NamedTuple

# After a name's colon come its operands: an unsigned or a signed LEB128 (u, s), an unsigned number
# of that many bytes (1, 2, 4, 8), a signed one (b, h, i, q), an Address, an Offset, and an
# Expression or a Block behind its LEB128 length, or a block behind a byte of length (k).
_OPERATIONS = numbered(
    {
        0x03: "addr:A - - deref - const1u:1 const1s:b const2u:2 const2s:h const4u:4 const4s:i",
        0x0E: """const8u:8 const8s:q constu:u consts:s dup drop over pick:1 swap rot xderef abs and
            div minus mod mul neg not or plus plus_uconst:u shl shr shra xor bra:h eq ge gt le lt ne
            skip:h""",
        0x30: " ".join(f"lit{number}" for number in range(32)),
        0x50: " ".join(f"reg{number}" for number in range(32)),
        0x70: " ".join(f"breg{number}:s" for number in range(32)),
        0x90: """regx:u fbreg:s bregx:us piece:u deref_size:1 xderef_size:1 nop push_object_address
            call2:2 call4:4 call_ref:O form_tls_address call_frame_cfa bit_piece:uu implicit_value:B
            stack_value""",
        0xA0: """implicit_pointer:Os addrx:u constx:u entry_value:E const_type:uk regval_type:uu
            deref_type:1u xderef_type:1u convert:u reinterpret:u""",
        0xE0: "GNU_push_tls_address",
        0xF0: """GNU_uninit - GNU_implicit_pointer:Os GNU_entry_value:E GNU_const_type:uk
            GNU_regval_type:uu GNU_deref_type:1u GNU_convert:u - GNU_reinterpret:u
            GNU_parameter_ref:4 GNU_addr_index:u GNU_const_index:u GNU_variable_value:O""",
    }
)
_SIGNED_SIZES = {"b": 1, "h": 2, "i": 4, "q": 8}


class DwarfOperation(NamedTuple):
    name: str
    operands: tuple[Any, ...]
    offset: int  # within its expression


@lru_cache(maxsize=4096)
def operations_of(expression: bytes, sizes: FormSizes) -> tuple[DwarfOperation, ...]:
    """Raises KeyError, with the opcode, for an unknown operation."""
    cursor, found = Cursor(expression), []
    while (offset := cursor.at) < len(expression):
        name, _, kinds = _OPERATIONS[cursor.number(1)].partition(":")
        operands = tuple(_operand(cursor, kind, sizes) for kind in kinds)
        found.append(DwarfOperation(name, operands, offset))
    return tuple(found)


def _operand(cursor: Cursor, kind: str, sizes: FormSizes) -> object:
    match kind:
        case "u":
            return cursor.uleb()
        case "s":
            return cursor.sleb()
        case "A":
            return cursor.number(sizes.address)
        case "O":
            return cursor.number(sizes.reference)
        case "E":
            return operations_of(cursor.take(cursor.uleb()), sizes)
        case "B":
            return cursor.take(cursor.uleb())
        case "k":
            return cursor.take(cursor.number(1))
    return cursor.number(_SIGNED_SIZES.get(kind) or int(kind), signed=kind in _SIGNED_SIZES)
