"""Reads calls.txt and constants.txt, whose first lines give their grammar."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from functools import cache
from typing import NamedTuple

from bpfload.formats.abi import syscalls

FOLDER = os.path.dirname(__file__)
ALL_BITS = (1 << 64) - 1
_ABIS = ("x86_64", "i386", "arm64")
_FD_TYPES = {"fd", "dirfd"}


class Constant(NamedTuple):
    """It applies to a number if number & mask == value."""

    name: str
    mask: int
    value: int
    prefix: str = ""


class ConstantSet(NamedTuple):
    format: str
    constants: tuple[Constant, ...]


class CallVariant(NamedTuple):
    selector: str
    choices: tuple[str, ...]  # empty where none of the bits in `lacks` may be set
    lacks: int
    changes: Mapping[str, str]
    result: str


class Signature(NamedTuple):
    arguments: Mapping[str, str]  # name -> type, which may be ""
    result: str = ""
    classes: frozenset[str] = frozenset()
    variants: tuple[CallVariant, ...] = ()


class Struct(NamedTuple):
    btf_name: str
    btf_name_32: str
    members: Mapping[str, str]


class Descriptions(NamedTuple):
    signatures: Mapping[tuple[str, str], Signature]  # by ABI ("" for any) and name
    structs: Mapping[str, Struct]

    def signature(self, abi: str, name: str) -> Signature | None:
        for candidate in (name, re.sub(r"(_time64|32|64)$", "", name)):
            for key in ((abi, candidate), ("", candidate)):
                if key in self.signatures:
                    return self.signatures[key]
        return None


def _entries(file_name: str) -> Iterator[str]:
    """An indented line continues the entry above it."""
    with open(os.path.join(FOLDER, file_name), encoding="ascii") as file:
        text = re.sub(r"(?m)^#.*\n", "", file.read())
    return (" ".join(entry.split()) for entry in re.split(r"\n(?! )", text) if entry)


@cache
def constants(abi: str) -> Mapping[str, ConstantSet]:
    sets = {}
    for entry in _entries("constants.txt"):
        head, _, items = entry.partition(": ")
        *only, name, number_format = head.split()
        if not only or abi in only:
            sets[name] = ConstantSet(number_format, tuple(_constants(items.split())))
    return sets


def _constants(items: list[str]) -> Iterator[Constant]:
    prefix, following = "", 0
    mask: int | None = ALL_BITS  # None among flags
    for item in items:
        if item.endswith("_"):
            prefix = item.lstrip("_")
        elif item == "|":
            mask, following = None, 1
        elif item.startswith("&"):
            mask, following = int(item[1:], 0), 0
        else:
            name, _, given = item.partition("=")
            value = int(given, 0) if given else following
            following = value + 1 if mask else value << 1
            yield Constant(name, mask or value, value & ALL_BITS, prefix)


def _fields(text: str) -> dict[str, str]:
    pairs = (field.partition(": ") for field in text.split(", ") if field)
    return {name: type_name for name, _, type_name in pairs}


@cache
def descriptions() -> Descriptions:
    signatures: dict[tuple[str, str], Signature] = {}
    structs = {}
    for entry in _entries("calls.txt"):
        if entry.startswith("struct "):
            head, _, members = entry.rstrip("}").partition(" {")
            _, name, *btf_names = head.split()
            structs[name] = Struct(btf_names[0], btf_names[-1], _fields(members))
            continue
        (head, listed, result, tags), *variants = re.findall(
            r"([^(]+)\(([^)]*)\)(?: -> (\w+))?((?: %\w+)*)", entry
        )
        arguments = _fields(listed)
        types = {type_name or name for name, type_name in arguments.items()}
        classes = {tag[1:] for tag in tags.split()}
        classes |= {"file"} if "path" in types else set()
        classes |= {"string"} if types & {"path", "string"} else set()
        classes |= {"desc"} if _FD_TYPES & {*types, result} and "network" not in classes else set()
        signature = Signature(
            arguments, result, frozenset(classes), tuple(_variant(*v[:3]) for v in variants)
        )
        words = head.split()
        for abi in [word for word in words if word in _ABIS] or [""]:
            signatures.update(((abi, word), signature) for word in words if word not in _ABIS)
    return Descriptions(signatures, structs)


def _variant(head: str, changes: str, result: str) -> CallVariant:
    selector, test, *rest = head.split()
    if test == "lacks":
        return CallVariant(selector, (), int(rest[0], 0), _fields(changes), result)
    return CallVariant(selector, tuple(rest), 0, _fields(changes), result)


def classes(abis: tuple[str, ...]) -> dict[str, set[str]]:
    """The calls in each class, such as "file"."""
    members: dict[str, set[str]] = {}
    for abi in abis:
        for name in syscalls.numbers(abi):
            signature = descriptions().signature(abi, name)
            for class_name in signature.classes if signature else ():
                members.setdefault(class_name, set()).add(name)
    return members
