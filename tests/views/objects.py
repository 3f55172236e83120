"""Passes objects to a C library, and prints what each probe must see, as matrix.c does."""

import collections
import ctypes
import enum
import json
import sys

library = ctypes.PyDLL(sys.argv[1])


class Colour(enum.IntEnum):
    RED = 1


def shown(value, is_item=False):
    """What CPython itself says of a value, in bpfload's JSON."""
    kind = type(value)
    if kind in (list, tuple):
        return [] if is_item else [shown(item, True) for item in value]
    if kind is bytes:
        return value.hex()
    if kind in (bool, int, float, str):
        return value
    return "None" if value is None else {"type": kind.__name__}


def call(function, value, *expected):
    for definition, *values in expected:
        print(json.dumps([definition, *values]))
    getattr(library, function)(ctypes.py_object(value))


NUMBERS = [0, 1, -1, 2**30, -(2**30) + 1, 2**60, 2**63 - 1, 2**63, -(2**63), 10**40, -(3**200)]
TEXTS = ["", "ascii", "a\0b", "café", "€ 5", "a 🐍", b"", b"\0\xff", "x" * 200]
OTHERS = [{}, set(), len, Colour.RED, type("int", (), {})(), collections.namedtuple("Pair", "a")(1)]
LISTS = [[], (), [1, "two", None, 2.5, b"3", True], ("a", ("b", 1), [{}]), list(range(8))]
for each in (None, True, False, -0.5, 1e300, *NUMBERS, *TEXTS, *OTHERS, *LISTS, int):
    call("show", each, ("show o", shown(each)), ("show ((u64)o):pyobject", shown(each)))

for each in (7, -(2**40), True, "café", "seven", b"seven", ["a", 7], ("a", 8, 9), None, 7.0):
    is_int, is_list = isinstance(each, int), isinstance(each, list | tuple)
    call(
        "ask",
        each,
        (
            "ask (o == 7) (o != 7)",
            *([int(each == 7), int(each != 7)] if type(each) is not float else [None, None]),
        ),
        ("ask (o + 1) (o > 0)", *([each + 1, int(each > 0)] if is_int else [None, None])),
        ("ask len(o)", len(each) if hasattr(each, "__len__") else None),
        ("ask o[1] o[2]", *([*each[1:], None][:2] if is_list else [None, None])),
        ('ask (o == "café") (o ~ "s*n")', int(each == "café"), int(each in ("seven", b"seven"))),
        ("ask (o == None) (o == list) (o != NULL)", int(each is None), int(each == ["a", 7]), 1),
        ("ask o.bytes:string", each.decode() if isinstance(each, bytes) else None),
        ("ask o->ob_type->tp_name", type(each).__name__),
        ("ask%return $retval", shown(each)),
    )

for number, what in enumerate(["NULL", None, None, None, None]):
    print(json.dumps(["show o", what]))
    if not number:
        print(json.dumps(["show if o == NULL && !o"]))
    print(json.dumps(["show ((u64)o):pyobject", what]))
    library.damage(ctypes.py_object([1, 2]), number)
