"""Lets a test call a handler: each parameter then lies in memory that ctx has the address of."""

from __future__ import annotations

import ast
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from bpfload import text
from bpfload.errors import UsageError, suggest, within
from bpfload.lang import c_types, codec, decoding, ir
from bpfload.lang.access import Object
from bpfload.lang.check import Checker
from bpfload.lang.locations import InMemory
from bpfload.lang.model import Site
from bpfload.lang.syntax import Name, Node
from bpfload.lang.types import CHAR, SourceType, pointer_to
from bpfload.script.compiler.points import HandlerPoint
from bpfload.script.compiler.scope import Known, Setting
from bpfload.script.source import FunctionSource
from bpfload.sites.providers.candidate import Candidate
from bpfload.target import Target

Put = Callable[[bytes], int]  # makes up memory, and gives its address


def made_up_setting(
    source: FunctionSource, point: HandlerPoint, real: Setting | None, target: Target
) -> tuple[Setting, dict[str, SourceType]]:
    """The types are those of a `real` site; without one, those of the parameters' annotations."""
    site = real.site if real else Site(str(point.probe.point), 0, binary=point.probe.binary)
    checker = real.checker if real else Checker(Candidate(target, site), target, strings=True)
    types, objects = dict[str, SourceType](), dict[Node, Object]()
    parameters: dict[str, Node | Known] = {}
    for parameter in source.parameters:
        name = parameter.arg
        tree = real.parameters[name] if real else None
        if isinstance(tree, Known):
            parameters[name] = tree
            continue
        found = checker.check(tree) if tree is not None else None
        type_, user = (
            (found.type, found.user) if found else (_annotated(parameter), bool(site.binary))
        )
        address = ir.DirectLoad(ir.binary("+", ir.CONTEXT, 8 * len(types)))
        type_ = pointer_to(CHAR) if type_.kind == "string" and not type_.reading else type_
        types[name], parameters[name] = type_, Name(name)
        objects[Name(name)] = Object(type_, InMemory(address, user), user=user)
    bare = site._replace(fetches=(), condition=None, kept=(), symbol=None)
    return Setting(
        bare, checker.given(objects), parameters, target, point.options.string_size, True
    ), types


def context_for(
    types: Mapping[str, SourceType], values: Sequence[object], named: Mapping[str, object], put: Put
) -> bytes:
    """A parameter that is left out is zeros, and one that is None cannot be read."""
    given = dict(zip(types, values, strict=False))
    if len(values) > len(types) or given.keys() & named:
        raise UsageError(
            "there are too many arguments", f"the handler takes {', '.join(types) or 'none'}"
        )
    for name in named.keys() - types.keys():
        raise UsageError(f"the handler has no parameter {name!r}", remedy=suggest(name, types))
    given |= named
    addresses = []
    for name, type_ in types.items():
        with within(name):
            data = (
                _encoded(type_, given[name], put)
                if given.get(name) is not None
                else bytes(type_.size)
            )
        addresses.append(0 if given.get(name, 0) is None else put(data))
    return b"".join(address.to_bytes(8, "little") for address in addresses)


def _annotated(parameter: ast.arg) -> SourceType:
    is_text = (
        parameter.annotation is not None and "str" in ast.unparse(parameter.annotation).split()
    )
    return pointer_to(CHAR) if is_text else c_types.LONG


def _encoded(type_: SourceType, value: Any, put: Put) -> bytes:
    """What is given in place of a pointer is what it points to."""
    if type_.kind == "pointer" and not isinstance(value, int):
        if value is None:
            return bytes(type_.size)
        if isinstance(value, str | bytes):
            data = text.encode(value) + b"\0" if isinstance(value, str) else value
        else:
            items = value if isinstance(value, list) else [value]
            data = b"".join(_encoded(type_.target, item, put) for item in items)
        return codec.encode_as(type_, put(data))
    if type_.kind == "array" and isinstance(value, list) and len(value) <= (type_.length or 0):
        return b"".join(_encoded(type_.target, item, put) for item in value).ljust(
            type_.size, b"\0"
        )
    if type_.is_composite and not isinstance(value, bytes):
        members = {member.name: member for member in decoding.members(type_)}
        given = value if isinstance(value, Mapping) else getattr(value, "__dict__", None)
        if given is not None:
            value = {
                name: item
                if name not in members or members[name].bit_size
                else _encoded(members[name].type, item, put)
                for name, item in given.items()
            }
    if isinstance(value, str) and type_.kind == "int" and type_.size == 8:
        remedy = "the annotation `: str`, which says so where the point's own types cannot be read"
        raise UsageError(f"{value!r} is not a valid {type_}", remedy=remedy)
    return codec.encode_as(type_, value)
