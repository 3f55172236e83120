"""Abbreviations, and the forms in which attributes keep their values."""

from __future__ import annotations

import re
import struct
from collections.abc import Callable
from functools import lru_cache, partial
from itertools import groupby
from typing import Any

from bpfload.formats.dwarf.cursor import Cursor, damaged
from bpfload.formats.dwarf.names import ATTRIBUTES, FORMS, TAGS
from bpfload.tuples import NamedTuple

LEB = rb"[\x80-\xff]*[\x00-\x7f]"
_NONZERO = rb"(?:[\x01-\x7f]|[\x80-\xff]+[\x00-\x7f])"
_SPEC = _NONZERO + rb"(?:\x21" + LEB + rb"|(?!\x21)" + LEB + rb")"
ABBREVIATION = re.compile(rb"(%s)(%s[\0\1](?:%s)*\0\0)" % (_NONZERO, LEB, _SPEC))

# These hold bytes, as "string" does too. All other forms hold numbers.
BLOCKS = frozenset(("block", "block1", "block2", "block4", "exprloc", "data16"))

_OFFSETS = ("strp", "strp_sup", "line_strp", "sec_offset", "GNU_strp_alt", "GNU_ref_alt")
_ULEBS = ("udata", "ref_udata", "strx", "addrx", "loclistx", "rnglistx")
_NUMBER_SIZES = {
    **dict.fromkeys(("data1", "ref1", "strx1", "addrx1", "flag"), 1),
    **dict.fromkeys(("data2", "ref2", "strx2", "addrx2"), 2),
    **dict.fromkeys(("strx3", "addrx3"), 3),
    **dict.fromkeys(("data4", "ref4", "strx4", "addrx4", "ref_sup4"), 4),
    **dict.fromkeys(("data8", "ref8", "ref_sig8", "ref_sup8"), 8),
}
_READERS: dict[str, Callable[[Cursor], int | bytes]] = {
    **dict.fromkeys((*_ULEBS, "GNU_addr_index", "GNU_str_index"), Cursor.uleb),
    **dict.fromkeys(("block", "exprloc"), lambda cursor: cursor.take(cursor.uleb())),
    "block1": lambda cursor: cursor.take(cursor.number(1)),
    "block2": lambda cursor: cursor.take(cursor.number(2)),
    "block4": lambda cursor: cursor.take(cursor.number(4)),
    "data16": lambda cursor: cursor.take(16),
    "sdata": Cursor.sleb,
    "string": Cursor.raw_string,
    "flag_present": lambda _: 1,
}
_STRUCT_CODES = {1: "B", 2: "H", 4: "I", 8: "Q"}


class Attribute(NamedTuple):
    form: str
    value: Any


class FormSizes(NamedTuple):
    """The sizes that each unit chooses for itself."""

    address: int
    offset: int
    reference: int  # to an entry of another unit

    def of(self, form: str) -> int:
        """Give the size of a number in this form, or 0 if it has no fixed size or is no number."""
        own = {"addr": self.address, "ref_addr": self.reference}
        return self.offset if form in _OFFSETS else own.get(form) or _NUMBER_SIZES.get(form, 0)


_attribute_of_pair = partial(tuple.__new__, Attribute)


class Abbreviation:
    """The tag and the list of attributes that several entries share."""

    def __init__(self, declaration: bytes, sizes: FormSizes) -> None:
        cursor = Cursor(declaration)
        self.tag = TAGS.get(tag := cursor.uleb()) or str(tag)
        self.has_children = bool(cursor.number(1))
        self._sizes, self._constants, stored = sizes, dict[str, Attribute](), []
        while number := cursor.uleb():
            # Before DWARF 4, the linkage name was an extension.
            name = ATTRIBUTES.get(number, str(number)).removeprefix("MIPS_")
            form = form_name(cursor.uleb())
            if form in ("implicit_const", "flag_present"):
                self._constants[name] = Attribute(form, 1 if "flag" in form else cursor.sleb())
            else:
                stored.append((name, form))
        # Each run of numbers with fixed sizes is unpacked in one step.
        self._runs: list[tuple[struct.Struct | None, tuple[str, ...], tuple[str, ...]]] = []
        for is_fixed, run in groupby(stored, lambda spec: sizes.of(spec[1]) in _STRUCT_CODES):
            names, forms = zip(*run, strict=True)
            codes = "".join(_STRUCT_CODES[sizes.of(form)] for form in forms) if is_fixed else ""
            self._runs.append((struct.Struct(f"<{codes}") if codes else None, names, forms))

    def read(self, cursor: Cursor) -> dict[str, Attribute]:
        """Give the attributes of the entry whose code the cursor has just passed."""
        attributes = self._constants.copy()
        for layout, names, forms in self._runs:
            if layout:
                pairs = zip(forms, layout.unpack(cursor.take(layout.size)))  # noqa: B905
                attributes.update(zip(names, map(_attribute_of_pair, pairs)))  # noqa: B905
            else:
                for name, form in zip(names, forms):  # noqa: B905
                    attributes[name] = read_attribute(cursor, form, self._sizes)
        return attributes


# Most units declare the same ones, under other codes.
abbreviation_of = lru_cache(maxsize=4096)(Abbreviation)


def read_attribute(cursor: Cursor, form: str, sizes: FormSizes) -> Attribute:
    if form == "indirect":
        form = form_name(cursor.uleb())
    if reader := _READERS.get(form):
        return Attribute(form, reader(cursor))
    if not (size := sizes.of(form)):
        raise damaged(f"a value has the form {form}")
    return Attribute(form, cursor.number(size))


def form_name(number: int) -> str:
    if number not in FORMS:
        raise damaged(f"a value has the unknown form {number:#x}")
    return FORMS[number]
