"""Texts that a handler cannot hold as they are: not UTF-8, too long, or with a NUL inside."""

import random

import pytest

import bpfload
from bpfload import text
from bpfload.lang.values import is_cut
from bpfload.script import Counter, Hash, Stats, emit, formatted, on, string
from bpfload.testing import Sandbox
from tests.script.workload import program

# The bytes at which the rules of UTF-8 change.
EDGES = bytes.fromhex("417f808f909fa0bfc0c1c2dfe0e1ecedeeeff0f1f3f4f5f8ff")


def test_len_counts_any_bytes_as_python_does():
    @on("handle", binary=program(), string_size=32)
    def measure(r):
        emit(length=len(r.path), path=r.path)

    r, box = random.Random(0), Sandbox(measure)
    pieces = [bytes([lead, next_]) for lead in EDGES[8:] for next_ in EDGES[:9]]
    pieces = [piece + b"\x80" * more for piece in pieces for more in (0, 1, 2)]
    r.shuffle(pieces)
    paths = [b"a" * r.randrange(4) + b"".join(pieces[at : at + 6]) for at in range(0, 459, 6)]
    for path in (paths := [*paths, "é日😀".encode() * 3 + b"abcd", b"\x80" * 31, b""]):
        box.call("measure", r={"path": path + b"\0"})
    expected = [(len(path), path) for path in map(text.decode, paths)]
    assert [(event.length, event.path) for event in box.events("events")] == expected


PATHS = ["/short", "/fifteen/bytes.", "/fifteen/bytes.a", "/fifteen/bytes.b"]


def called(handler):
    box = Sandbox(handler)
    for path in PATHS:
        box.call(handler.__name__, r={"path": path, "size": len(path)})
    return box, sum(gap.count for gap in box.gaps if "string_size=" in gap.message)


@pytest.mark.parametrize("way", ["count", "store", "measure", "bytes"])
def test_a_text_that_was_cut_becomes_no_key(way):
    found = Stats() if way == "measure" else Hash() if way == "store" else Counter()

    @on("handle", binary=program(), string_size=16)
    def keep(r):
        if way == "count":
            found[1, r.path] += 1
        elif way == "store":
            found[1, r.path] = 1
        elif way == "measure":
            found[1, r.path].add(1)
        else:
            found[1, formatted(r.path, "bytes", r.size + (r.size > 15))] += 1

    box, ended = called(keep)
    keys = [text.encode(path) if way == "bytes" else path for path in PATHS[:2]]
    assert (sorted(key for _, key in box.maps["found"]), ended) == (sorted(keys), 2)


def test_bytes_are_whole_or_marked_as_cut():
    @on("handle", binary=program(), string_size=16)
    def send(r):
        emit(data=formatted(r.path, "bytes", r.size))

    box, data = Sandbox(send), bytes(range(1, 31))
    for size in range(30):
        box.call("send", r={"path": data, "size": size})
    found = [(event.data, is_cut(event.data)) for event in box.events("events")]
    assert found == [(data[: min(size, 16)], size > 16) for size in range(30)]


def test_what_was_cut_is_marked_wherever_it_is_formatted():
    @on("handle", binary=program(), string_size=8)
    def show(r):
        print(f"{r.path} {r.path!r}", (1, r.path), formatted(r.path, "bytes", r.size))
        emit(line=f"<{r.path}>", letter=chr(r.size << 20))

    box = Sandbox(show)
    box.call("show", r={"path": "/abcdefghij", "size": 9})
    assert box.printed == ["""/abcdef... '/abcdef'... (1, "/abcdef"...) <2f61626364656667>..."""]
    with pytest.warns(bpfload.BpfWarning, match="a field has no value: chr"):
        assert [*map(dict, box.events("events"))] == [{"line": "</abcdef...>", "letter": None}]


def test_a_long_text_can_be_looked_for_or_counted_by_its_start():
    watched, starts = Hash({PATHS[1]: 1}), Counter()

    @on("handle", binary=program(), string_size=16)
    def look(r):
        print(r.path in watched)
        starts[string(r.path, 4)] += 1

    box, ended = called(look)
    assert box.printed == [str(path in watched) for path in PATHS]
    assert (box.maps["starts"], ended) == ({"/sho": 1, "/fif": 3}, 0)


def test_a_cut_text_is_not_looked_for_among_longer_ones():
    watched = Hash({PATHS[2]: 1})

    @on("handle", binary=program(), string_size=16)
    def look(r):
        print(r.path in watched)

    box, ended = called(look)
    assert (box.printed, ended) == (["False", "False"], 2)


@pytest.mark.root
def test_a_string_with_a_nul_does_not_pass_for_its_start(compile_native):
    source = r"""
        #include <string>
        using namespace std::literals;
        __attribute__((noipa)) void take(std::string s) {}
        int main() { for (auto s : {"ab"s, "ab\0cd"s, "ab\0"s, "\0"s, ""s, "a"s}) take(s); }
    """
    app = compile_native(source, compiler="g++", suffix=".cc")

    @on("take", "take%return", binary=app)
    def see(s):
        emit(text=s if s is not None else None)

    with bpfload.load(see) as session:
        session.spawn([app])
        seen = [event.text for event in session.events()]
    assert seen[::2] == seen[1::2] == ["ab", None, None, None, "", "a"]
