"""Keeps other people's bytes as text, so that they can never drive a terminal."""

from __future__ import annotations

import codecs
import sys
from collections.abc import Iterator
from itertools import accumulate, takewhile

# As os.fsdecode does, so that a path inside an object or debug info names its file in any locale.
_ENCODING = sys.getfilesystemencoding()
_SHORT = {"\n": "\\n", "\t": "\\t", "\r": "\\r"}
_CUT = "..."
_RAW_BYTES = range(0xDC80, 0xDD00)


def decode(data: bytes) -> str:
    """Text that `encode` turns back into the same bytes, whatever they are."""
    return data.decode(_ENCODING, "surrogateescape")


def encode(text: str) -> bytes:
    return text.encode(_ENCODING, "surrogateescape")


def decode_file(data: bytes) -> str:
    """The text of a file, without the byte order mark that an editor may have put first."""
    return decode(data.removeprefix(codecs.BOM_UTF8))


def c_string(data: bytes) -> str:
    """The text before the first NUL."""
    return decode(data.partition(b"\0")[0])


def occurrences(data: bytes, needle: bytes) -> Iterator[int]:
    at = -1
    while (at := data.find(needle, at + 1)) >= 0:
        yield at


def printable(text: str, keep: str = "") -> str:
    """Escape whatever a terminal would act on, except for the characters in `keep`."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() or c in keep else _escape(c) for c in text)


def width(text: str) -> int:
    """The columns that printable text takes on a terminal: 2 for 日, and none for an accent."""
    if text.isascii():
        return len(text)
    from unicodedata import category, east_asian_width

    return sum(
        1 + (east_asian_width(c) in ("W", "F")) for c in text if category(c) not in ("Mn", "Me")
    )


def fitted(text: str, columns: int) -> str:
    """Cut printable text to so many columns. A cut shows, so that no number passes for another."""
    if width(text) <= columns:
        return text
    ends = accumulate(map(width, text))
    kept = sum(1 for _ in takewhile(lambda end: end <= columns - len(_CUT), ends))
    return text[:kept] + _CUT[:columns]


def shortened(text: str, most: int) -> str:
    """Cut text to about so many characters, and never within a word."""
    ends = (at for at in range(most, len(text)) if not (text[at].isalnum() or text[at] in "_."))
    end = next(ends, len(text))
    return text if len(text) - end <= len(" ...") else f"{text[:end].rstrip()} ..."


def _escape(character: str) -> str:
    if character in _SHORT:
        return _SHORT[character]
    code = ord(character)
    if code < 0x80 or code in _RAW_BYTES:
        return f"\\x{code & 0xFF:02x}"
    return f"\\u{code:04x}" if code <= 0xFFFF else f"\\U{code:08x}"
