"""Prints made-up records twice: as Python does, and as the extension does in a flood."""

import io
import struct
from itertools import cycle, islice

from bpfload.cli.flood import FLOOD
from bpfload.cli.hits import HitPrinter
from bpfload.cli.output import Output
from bpfload.cli.results import RunResults
from bpfload.formats.abi.constants import constants
from bpfload.lang import decoding, ir, types
from bpfload.lang.captured import text_ended_by_nul
from bpfload.lang.model import Fetch, Site
from bpfload.lang.types import Member, SourceType, array_of, integer, read_as, struct_of
from bpfload.query.hits import HitDecoder
from bpfload.query.layout import HEADER, PAYLOAD, lay_out
from bpfload.query.request import BoundSite, Request

PIECES = [
    *(each.encode() for each in "\"\\'/ \t\n\r\b\f\x1b\x7f\x80\x9b\xa0\xadé日\u0301\u202e\u2028"),
    *(each.encode() for each in "\ufeff\uffff😀\U000e0001\U0010ffff\U0001f480"),
    *(b"\x1b[2J", b"\\udc80", b"\xff", b"\xc3", b"\xc0\x80", b"\xed\xa0\x80", b"\xed\xb2\x80"),
    *(b"\xf4\x90\x80\x80", b"\xe6\x97", b"\xf0\x9f\x98", b"plain", b"/usr/lib"),
]
AWKWARD = b"".join(PIECES)
NAMES = ["x", "r->id", 'a"b\\', "größe", "\x1b[m", "\udcff", "items"]
FLOATS = [0.0, -0.0, 0.1, 1e-4, 1e15, 1e16, 2.0**50 + 0.25, 5e-324, float("inf"), float("nan")]
STRING_SIZE = 22


def enum(signed, **members):
    made = SourceType("enum", "e", 4, signed)
    made.constants = members
    return made


def captured(decode):
    """As the text in a std::string or the like."""
    made = SourceType("opaque", "string", 24)
    made.decode = decode
    return made


NUMBERS = [
    integer(size, signed, is_hex=is_hex)
    for size in (1, 2, 4, 8)
    for signed in (False, True)
    for is_hex in (False, True)
]
# The extension writes these without asking Python, but for a rare value.
DIRECT = [
    *NUMBERS,
    *[SourceType("float", "float", 4), SourceType("float", "double", 8), types.DURATION] * 3,
    *[types.pointer_to(types.VOID), array_of(types.CHAR, 16)] * 3,
]
STRINGS = [
    types.STRING,
    types.COUNTED_STRING,
    captured(text_ended_by_nul),
    captured(decoding.decoder(types.COUNTED_STRING)),
]
OTHER_STRINGS = [types.BYTES, types.STRINGS, types.counted_text("utf-16-le")]
OTHERS = [
    SourceType("bool", "bool", 1),
    SourceType("float", "half", 2),
    SourceType("float", "long double", 16),
    SourceType("int", "()", 0),
    integer(16, True),
    integer(2, byte_order="big"),
    enum(True, A=0, B=1, MINUS=-1),
    enum(False, R=1, W=2, X=4, S=16),
    read_as(integer(4), "ip"),
    read_as(array_of(integer(1), 4), "ip", is_asked=False),
    read_as(integer(4), "names", constants("x86_64")["open_flags"]),
    types.pointer_to(types.FUNCTION),
    array_of(integer(4), None),
]


def a_type(chance, depth=0):
    kind = chance.random()
    if kind < 0.75 or depth > 2:
        return chance.choice(DIRECT if kind < 0.55 else OTHERS)
    if kind < 0.85:
        return array_of(a_type(chance, depth + 1), chance.randint(1, 3))
    return a_struct(chance, depth + 1)


def a_struct(chance, depth=0):
    members, size, is_union = [], 0, chance.random() < 0.1
    for number in range(chance.randint(1, 5)):
        type_, start = a_type(chance, depth), 0 if is_union else size
        member = Member(f"{chance.choice(NAMES)}{number % 4}", type_, 8 * start)
        if type_.is_integer and chance.random() < 0.1:
            member = member._replace(bit_offset=8 * start + 3, bit_size=4)
        elif type_.is_composite and chance.random() < 0.3:
            member = member._replace(name="")
        members.append(member)
        size = max(size, start + type_.size)
    made = struct_of("s", members, size)
    made.tag = "in_addr" if depth and chance.random() < 0.3 else "s"  # that of 4 bytes is labelled
    return made


def a_number(chance):
    near = 10 ** chance.randrange(19) * chance.choice((1, 5, 9995, 12345)) // 10
    number = chance.choice((chance.getrandbits(chance.randint(0, 64)), near, 1 << 63))
    return ((number + chance.choice((0, 0, 1, -1))) * chance.choice((1, 1, 1, -1))) % 2**64


def a_float(chance):
    size = chance.choice((10, 2)) ** chance.randint(-15, 17)
    rounded = round(chance.uniform(-1, 1), chance.randint(0, 17))
    return chance.choice((chance.choice(FLOATS), float(size), rounded * size, rounded))


def some_text(chance, size):
    most = chance.choice((2, 4, size))
    pieces = chance.choices(chance.choice((PIECES, PIECES[-2:])), k=chance.randint(0, most))
    return (b"".join(pieces) + b"\0" + AWKWARD * 2)[:size]


def a_value(chance, type_, size):
    """Bytes that are likely to try the edges of a type."""
    if type_.is_counted or type_ is STRINGS[-1]:
        count = chance.randint(0, size) | chance.choice((0, types.IS_CUT))
        return struct.pack("=H", count) + some_text(chance, size - 2)
    if type_.is_text or type_.decode:
        return some_text(chance, size)
    if type_.kind == "float" and type_.size in (4, 8):
        data = struct.pack("=f" if type_.size == 4 else "=d", a_float(chance))
    elif type_.kind == "array":
        item = type_.target
        data = b"".join(a_value(chance, item, item.size) for _ in range(type_.length or 0))
    elif type_.members:
        parts = [a_value(chance, each.type, each.type.size) for each in type_.members]
        data = b"".join(parts)
    else:
        data = struct.pack("=Q", a_number(chance))
    return data.ljust(size, b"\0")[:size]


def a_place(chance, request, choose):
    sources = [ir.Const(1), ir.Const(1), ir.Binary("/", ir.Const(1), ir.Local("n")), None]
    fetches = [
        Fetch(f"{chance.choice(NAMES)}{number}", "", choose(chance), chance.choice(sources))
        for number in range(chance.randint(0, 5))
    ]
    name, reasons = chance.choice(NAMES), [(), (), ("why",)]
    site = Site(
        name, chance.getrandbits(64), fetches=tuple(fetches), symbol="s", symbol_offset=3,
        caller=chance.choice((None, "c")), may_be_short=chance.choice(reasons),
        may_be_over=chance.choice(reasons),
    )  # fmt: skip
    return BoundSite(name, site, request, name, (), {}, None)


def an_argument(chance):
    return chance.choice(STRINGS * 3 + OTHER_STRINGS) if chance.random() < 0.3 else a_type(chance)


class NamesByProcess:
    changed_at = 0

    def named(self, value, pid, time_ns, is_asked):
        return f"function of {pid}" if isinstance(value, int) else value


def hits_of(chance, given=b"", choose=an_argument, count=2 * FLOOD):
    """Give a request, its sites, and hits of those. `given` is bytes for the values, if any."""
    request = Request([], string_size=STRING_SIZE)
    places = [a_place(chance, request, choose) for _ in range(chance.randint(1, 3))]
    layouts, records, time, supply = list(map(lay_out, places)), [], 1 << 40, cycle(given)
    for _ in range(count):
        number = chance.randrange(len(places))
        time += chance.choice((500, 1000, -700, a_number(chance) % 2**50))
        pid = chance.choice((1, 7, 2**32 - 1))
        head = HEADER.pack(time, pid, chance.choice((pid, 8)), some_text(chance, 16))
        missing = chance.choice((0, 0, chance.getrandbits(64)))
        record = bytearray(PAYLOAD.pack(number, 0, missing).ljust(layouts[number].size, b"\0"))
        for _, type_, at, size, _ in layouts[number].fields:
            value = bytes(islice(supply, size)) if given else a_value(chance, type_, size)
            record[at : at + size] = value
        records.append(head + record)
    return request, places, HitDecoder(places, layouts, None, NamesByProcess()).hits(records)


def compare_hits(chance, as_json, given=b"", **options):
    request, places, hits = hits_of(chance, given, **options)

    def printed(batches):
        printer = HitPrinter(output := Output(io.StringIO(), as_json), request, places)
        for batch in batches:
            printer.hits(batch, 0)
        printer.finish(list, 0, 0)
        return output.stream.getvalue().split("\n")

    assert_same(printed([[*hits][:2], hits, hits]), printed([[*hits][:2], [*hits], [*hits]]))


def compare_events(chance, as_json, given=b""):
    buffers, batches = {name: a_struct(chance) for name in chance.sample(NAMES, 2)}, []
    supply = cycle(given)
    for name, count in zip(chance.choices(list(buffers), k=4), (FLOOD, 2, FLOOD, 50), strict=True):
        type_ = buffers[name]
        records = [
            bytes(islice(supply, type_.size)) if given else a_value(chance, type_, type_.size)
            for _ in range(count)
        ]
        records = [record + chance.randbytes(chance.choice((0, 0, 8))) for record in records]
        batches.append((name, list(decoding.decode_each(type_, records))))

    def printed(batches):
        results = RunResults(output := Output(io.StringIO(), as_json), None, None, buffers)
        for name, batch in batches:
            results.events(name, batch)
        return output.stream.getvalue().split("\n")

    singly = ((name, [event]) for name, batch in batches for event in batch)
    assert_same(printed(batches), printed(singly))


def assert_same(lines, expected):
    for line, wanted in zip(lines, expected, strict=True):
        assert line == wanted, f"the extension wrote\n{line!a}\nand Python\n{wanted!a}"
