"""Compares a value with a string in quotes, which may be text, an address or a number's name."""

from __future__ import annotations

from bpfload import text
from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.lang import access, buffers, builtins, ir, matching, named_numbers, network
from bpfload.lang.access import Object
from bpfload.lang.c_types import INT
from bpfload.lang.missing import Unavailable


def with_text(symbol: str, found: Object, literal: bytes) -> Object:
    found = builtins.cgroup_text(found) if found.type.reading == "cgroup" else found
    type_ = found.type
    if symbol not in ("==", "!=", "~"):
        raise bad_text_test()
    if symbol != "~" and (known := named_numbers.constants_of(type_)):
        name = text.decode(literal)
        if not (member := named_numbers.member(type_, name)):
            raise ResolveError(f"{type_} has no value {name!r}", remedy=suggest(name, known))
        return named_numbers.equals(symbol, found, member)
    if not (buffers.is_text(type_) or type_.is_counted or network.is_address(type_)):
        remedy = "NAME:string, which reads the text at a pointer; NAME:ip; or NAME:bytes[LENGTH]"
        if type_.reading == "symbol":
            remedy = "the function's name, without quotes"
        if type_.language == "go" and type_.kind == "opaque":
            remedy = "== or !=, with a type's whole name"
        raise UsageError(f"cannot compare {type_} with a string", remedy=remedy)
    test = matching.matches if symbol == "~" else matching.equals
    try:
        if network.is_address(type_):
            holds = network.is_within(found, literal)
        else:
            literal = literal if type_.is_counted else literal.partition(b"\0")[0]
            holds = test(access.whole(buffers.as_text(found)), literal)
    except Unavailable as lack:
        return found.at(INT, lack.absent)
    return found.computed(INT, ir.binary("==", holds, 0) if symbol == "!=" else holds)


def bad_text_test() -> UsageError:
    return UsageError(
        "text can only be compared with a string in quotes, by ==, != or ~",
        remedy="""a form such as 'name == "x"' or 'path ~ "*.so"'""",
    )
