"""Source types as the format of a tracepoint describes them."""

from __future__ import annotations

import re
import sys
from collections.abc import Sequence
from typing import Any

from bpfload.formats.tracepoints import TracepointField
from bpfload.lang import decoding
from bpfload.lang.types import CHAR, ByteOrder, SourceType, array_of, integer

_TEXT = re.compile(r"(__\w+_loc )?(const )?char\[")


def field_type(field: TracepointField, byte_order: ByteOrder = sys.byteorder) -> SourceType:
    """Return a number, text or plain bytes. For a dynamic field, it is the type of the array."""
    if _TEXT.match(field.type):
        return array_of(CHAR, None if field.is_dynamic else field.size)
    if field.is_dynamic or "[" in field.type or field.size not in decoding.NUMBER_CODES:
        return SourceType("opaque", field.type, 0 if field.is_dynamic else field.size)
    return integer(field.size, field.signed, name=field.type, byte_order=byte_order)


def read_sample(
    fields: Sequence[TracepointField], raw: bytes, byte_order: ByteOrder
) -> dict[str, Any]:
    """Decode a tracepoint's record. A field that lies beyond its end is None."""
    values = dict.fromkeys(field.name for field in fields)
    for field in fields:
        data = raw[field.offset : field.offset + field.size]
        if len(data) == field.size:
            if field.is_dynamic:
                data = raw[field.span(int.from_bytes(data, byte_order))]
            values[field.name] = decoding.decoder(field_type(field, byte_order))(data)
    return values
