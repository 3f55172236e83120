"""The formatter, on records that no kernel would send. Needs no root."""

import json
import random
import struct
import tracemalloc
from contextlib import suppress
from unicodedata import category

import pytest

from bpfload._native import TraceFormatter
from bpfload.formats.btf.table import Btf
from bpfload.trace.tables import compile_tables
from support import require

TEXT, JSON, PYTHON = 1, 2, 3
ENTER, EXIT, THREAD, SIGNAL, GONE, AUGMENTED = range(6)
CHDIR = 80


@pytest.fixture(scope="module")
def tables():
    btf = Btf(require("/sys/kernel/btf/vmlinux").read_bytes())
    return compile_tables(("x86_64", "i386"), btf, fd_paths=True)


def header(kind, slot=0, thread=1, lost=0, number=0, time=0):
    return struct.pack("<BBHIIiQ", kind, 0, slot, thread, lost, number, time)


def capture(step, data, state=0, total=None):
    head = struct.pack("<BBHI", step, state, len(data), len(data) if total is None else total)
    return head + data + bytes(-len(data) % 8)


def chdir(path, thread=1):
    entry = header(ENTER, CHDIR, thread) + struct.pack("<6Q", *[1] * 6) + capture(0, path)
    return [entry, header(EXIT, CHDIR, thread) + bytes(8)]


def noise(rng, size):
    return bytes(rng.choices(rng.choice([range(256), b"\0\0\0\1\2\x0a\x10\xff"]), k=size))


def random_records(rng, slot):
    def captures():
        steps = sorted(rng.choices(range(12), [8, 6, 4, 2, 1, 1, 1, 1, 1, 2, 2, 1], k=6))
        return b"".join(
            capture(step, noise(rng, rng.choice([0, 1, 4, 8, 16, 30, 150])),
                    rng.choice([0, 0, 0, 1, 2, 9]), rng.choice([None, 500]))
            for step in steps
        )  # fmt: skip

    args, thread = noise(rng, 48), rng.randrange(3)
    kind = rng.choice([THREAD, SIGNAL, GONE])
    records = [
        header(AUGMENTED, thread=thread)[:8] + bytes(8) + args + noise(rng, 40),
        header(ENTER, slot, thread) + args + captures(),
        header(EXIT, slot, thread, rng.randrange(3)) + noise(rng, 8) + captures(),
        header(kind, 0, thread, 0, rng.randrange(-5, 300)) + noise(rng, 32),
    ]
    return [r[: rng.randrange(len(r))] if rng.random() < 0.05 else r for r in records]


@pytest.mark.parametrize("style", [TEXT, JSON, PYTHON])
def test_any_records_give_safe_text_or_valid_json(tables, style):
    rng, calls = random.Random(style), bytearray(tables.calls)
    calls[12::16] = b"\x3f" * (len(calls) // 16)  # every argument may be augmented
    own = tables._replace(calls=bytes(calls)).for_formatter()
    formatter, rows, events = TraceFormatter(own, style, utf8=True, timeline=True), b"", b""
    for slot in range(len(calls) // 16 + 1):
        with suppress(ValueError):
            more = formatter.feed(random_records(rng, slot))
            rows, events = rows + more[0], events + more[1]
    lines = rows.decode().split("\n")[:-1]
    assert len(lines) > 1000
    assert len(json.loads(b"[{}" + events + b"]")) > 1000
    if style == TEXT:
        # Python also counts unassigned characters as unprintable. They are harmless.
        assert not [c for c in {*"".join(lines)} if category(c) in ("Cc", "Cf", "Zl", "Zp")]
    else:
        assert all(json.loads(line)["kind"] for line in lines)


def test_json_decodes_bytes_as_python_does(tables):
    rng, formatter = random.Random(0), TraceFormatter(tables.for_formatter(), JSON)
    odd = b'\xc0\xc2\xe0\xed\xef\xf0\xf4\xf5\x80\x8f\x90\x9f\xa0\xbf\x7f\x01a\\"'
    for _ in range(3000):
        path = bytes(rng.choices(odd, k=8))
        row = json.loads(formatter.feed(chdir(path))[0])
        assert row["args"]["filename"] == path.decode("utf-8", "surrogateescape")


def test_no_control_or_format_character_reaches_a_terminal(tables):
    formatter = TraceFormatter(tables.for_formatter(), TEXT, utf8=True)
    risky = "".join(
        c for c in map(chr, range(1, 0x110000)) if category(c) in ("Cc", "Cf", "Zl", "Zp")
    )
    assert formatter.feed(chdir(risky.encode()))[0][:-1].decode("ascii").isprintable()
    assert "日本語" in formatter.feed(chdir("日本語".encode()))[0].decode()
    assert TraceFormatter(tables.for_formatter(), TEXT).feed(chdir("é".encode()))[0].isascii()


def test_damaged_tables_are_refused_or_harmless(tables):
    rng, refused = random.Random(1), 0
    for _ in range(200):
        nodes = bytearray(tables.nodes)
        nodes[rng.randrange(len(nodes))] ^= 1 << rng.randrange(8)
        try:
            formatter = TraceFormatter(tables._replace(nodes=bytes(nodes)).for_formatter(), JSON)
        except ValueError:
            refused += 1
        else:
            with suppress(ValueError):
                formatter.feed(random_records(rng, rng.randrange(330)))
    assert 0 < refused < 200


def test_memory_stays_flat_as_threads_come_and_go(tables):
    formatter, used = TraceFormatter(tables.for_formatter(), TEXT), []
    tracemalloc.start()
    for thread in range(20000):
        formatter.feed([*chdir(b"x", thread), chdir(b"y", thread)[0], header(GONE, thread=thread)])
        if thread in (100, 19999):
            used.append(tracemalloc.get_traced_memory()[0])
    tracemalloc.stop()
    assert used[1] - used[0] < 4096
