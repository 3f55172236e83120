"""The annotation for each C type: what `lang/decoding.py` gives, and what `lang/codec.py` takes."""

from __future__ import annotations

import builtins
import keyword
import re
from collections.abc import Collection

from bpfload.lang import decoding
from bpfload.lang.types import SourceType
from bpfload.text import printable

_RECORDS_OWN = ("_data", "_readers")
_SHADOWED = re.compile(r"\b(int|str|bytes|bool|float|list|property)\b")


class Annotations:
    """`classes` gains the lines that define each struct, as it is first mentioned."""

    def __init__(self, reserved: Collection[str]) -> None:
        self.classes: list[str] = []
        self._taken = {*reserved, *keyword.kwlist, *vars(builtins)}
        self._records: dict[object, str] = {}
        self._fields: dict[str, str] = {}

    def read(self, type_: SourceType, hint: str) -> str:
        """`hint` names a struct that has no name."""
        decoding.decoder(type_)  # refuses types that contain themselves
        if type_.is_composite:
            return self._record(type_, hint)
        if type_.kind == "array":
            element = type_.target
            if element.is_char:
                return "str"
            is_octet = (element.kind, element.size, element.signed) == ("int", 1, False)
            return "bytes" if is_octet else f"list[{self.read(element, hint)}]"
        if type_.kind in ("int", "enum", "pointer"):
            return "int" if type_.size else "str"
        if decoding.float_layout(type_):
            return "float"
        return "bool" if type_.kind == "bool" else "bytes"

    def written(self, type_: SourceType, hint: str) -> str:
        plain = self.read(type_, hint)
        if type_.is_composite:
            return f"{plain} | {self._fields_of(type_, plain)} | tuple[Any, ...] | bytes"
        if type_.kind == "array":
            text = "str | " if type_.target.size == 1 else ""
            items = "int" if text else self.written(type_.target, hint)
            return f"{text}bytes | Sequence[{items}]"
        if type_.kind == "enum" and type_.constants:
            return f"int | Literal[{', '.join(map(quoted, type_.constants))}]"
        if type_.kind == "opaque":
            return "int | str | bytes"
        if type_.is_char:
            return "int | str"
        return "int" if type_.kind == "bool" else plain

    def _record(self, type_: SourceType, hint: str) -> str:
        members = list(decoding.members(type_))
        # A typedef or a qualifier leads to another SourceType, which has the same members' types.
        key = (type_.tag, *((member.name, id(member.type)) for member in members))
        if key in self._records:
            return self._records[key]
        alias = str(type_).removeprefix("const ")
        words = type_.tag or (alias if alias.isidentifier() else hint)
        name = self._records[key] = self._new_name(words)
        shadows = {member.name for member in members}

        def plain(code: str) -> str:
            return _SHADOWED.sub(lambda m: "builtins." * (m[0] in shadows) + m[0], code)

        lines = [f"class {name}(typed.TypedRecord, Protocol):  # {printable(alias)}"]
        for member in members:
            annotation = plain(self.read(member.type, f"{name}_{member.name}"))
            note = printable(str(member.type)) + (f":{member.bit_size}" if member.bit_size else "")
            if _is_attribute(member.name):
                lines += [
                    plain("    @property"),
                    f"    def {member.name}(self) -> {annotation}: ...  # {note}",
                ]
            else:
                lines.append(f"    # [{quoted(member.name)}] is {annotation}")
        has_body = any(_is_attribute(member.name) for member in members)
        self.classes += [*lines, *([] if has_body else ["    pass"]), "", ""]
        return name

    def _fields_of(self, type_: SourceType, record: str) -> str:
        """A dict that can be stored as the struct."""
        if record not in self._fields:
            name = self._fields[record] = self._new_name(f"{record}Fields")
            rows = {
                m.name: self.written(m.type, f"{record}_{m.name}") for m in decoding.members(type_)
            }
            self.classes += typed_dict(name, rows)
        return self._fields[record]

    def _new_name(self, words: str) -> str:
        parts = re.findall(r"[A-Za-z0-9]+", words.removesuffix("_t"))
        base = "".join(part[0].upper() + part[1:] for part in parts)
        name = base = base if base.isidentifier() else f"Struct{base}"
        number = 1
        while name in self._taken:
            number += 1
            name = f"{base}{number}"
        self._taken.add(name)
        return name


def typed_dict(name: str, rows: dict[str, str]) -> list[str]:
    """In the form of a call, as a key may be a keyword, or have a dot."""
    entries = (f"    {quoted(key)}: {annotation}," for key, annotation in rows.items())
    return [f'{name} = TypedDict("{name}", {{', *entries, "}, total=False)", "", ""]


def quoted(name: str) -> str:
    """A Python literal. Names come from a file that anyone may have made."""
    literal = ascii(name)
    return f'"{literal[1:-1]}"' if '"' not in name and "'" not in name else literal


def _is_attribute(name: str) -> bool:
    """In a class, Python would rename one that starts with two underscores."""
    is_plain = name.isascii() and name.isidentifier() and not keyword.iskeyword(name)
    return is_plain and not name.startswith("__") and name not in (*_RECORDS_OWN, "builtins")
