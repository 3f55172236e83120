"""Keeps other people's bytes as text, so that they can never drive a terminal."""

from __future__ import annotations

_SHORT = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}
_RAW_BYTES = range(0xDC80, 0xDD00)


def decode(data: bytes) -> str:
    """Text that `encode` turns back into the same bytes, whether or not they are UTF-8."""
    return data.decode("utf-8", "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")


def c_string(data: bytes) -> str:
    """The text before the first NUL."""
    return decode(data.partition(b"\0")[0])


def printable(text: str, keep: str = "") -> str:
    """Escape whatever a terminal would act on, except for the characters in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else _escape(c) for c in text)


def _escape(character: str) -> str:
    if character in _SHORT:
        return _SHORT[character]
    code = ord(character)
    if code < 0x80 or code in _RAW_BYTES:
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
