"""Reads calls.txt, whose first lines give its grammar."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping
from functools import cache

from bpfload.formats.abi import syscalls
from bpfload.formats.abi.constants import entries
from bpfload.tuples import NamedTuple

FOLDER = os.path.dirname(__file__)
_ABIS = ("x86_64", "i386", "arm64")
_FD_TYPES = {"fd", "dirfd"}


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


def _fields(text: str) -> dict[str, str]:
    pairs = (field.partition(": ") for field in text.split(", ") if field)
    return {name: type_name for name, _, type_name in pairs}


@cache
def descriptions() -> Descriptions:
    signatures: dict[tuple[str, str], Signature] = {}
    structs = {}
    for entry in entries(os.path.join(FOLDER, "calls.txt")):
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
