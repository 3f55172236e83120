"""Goes once its callers use lang.captured, lang.render and the type's own properties."""

from __future__ import annotations

from bpfload import text
from bpfload.lang import decoding
from bpfload.lang.render import render as render
from bpfload.lang.types import SourceType
from bpfload.lang.values import Cut as Cut


def is_integer(type_: SourceType) -> bool:
    return type_.is_integer


def is_text(type_: SourceType) -> bool:
    return type_.is_text


def decoder(type_: SourceType) -> decoding.Decoder:
    if type_.kind == "string":
        return _string
    return lambda data: decoding.decoder(type_)(data[: type_.size])


def _string(room: bytes) -> str:
    data = room.partition(b"\0")[0]
    return text.decode(data) if len(data) < len(room) - 1 else Cut(text.decode(data[:-1]))
