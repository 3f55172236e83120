"""Ways to damage an input while keeping enough of its shape to get past the first check."""

import re
import struct

_EDGES = [
    0,
    1,
    2,
    3,
    4,
    7,
    8,
    16,
    64,
    *(2**n - d for n in (7, 8, 15, 16, 29, 31, 32, 63) for d in (0, 1)),
]
_WORDS = [
    *(str(edge).encode() for edge in (*_EDGES, 2**64, -1, -(2**63))),
    *(bytes([mark]) for mark in b"\0\t\n\r\x1b\xff !\"#$%&'()*+,-./:;<=>?@[\\]{}~"),
    *(word.encode() for word in ("é", "²", "٣", "\ufeff", "\u2028", "0x", "1e999", "NaN", "null")),
    b"9" * 5000,
    b"0x" + b"f" * 5000,
    b"\\ud800",
]


def binary(data, random, start=0, end=None):
    """Overwrite a field or two: with an edge value, a near one, or a neighbour's."""
    data, end = bytearray(data), len(data) if end is None else end
    if end - start < 8:
        return bytes(data) + random.randbytes(8)
    for _ in range(random.choice((1, 1, 2, 4))):
        width = random.choice((1, 1, 2, 4, 4, 8))
        alignment = random.choice((width, width, 1))
        at, other = (random.randrange(start, end - width + 1, alignment) for _ in range(2))
        value = random.choice(
            (
                random.choice(_EDGES),
                random.randrange(48),
                random.getrandbits(64),
                random.randrange(end - start),
                at - start - random.randrange(12),  # a reference to the entry that holds it
                -random.randrange(1, 9),
                int.from_bytes(data[at : at + width], "little") + random.randint(-8, 8),
                int.from_bytes(data[other : other + width], "little"),
            )
        )
        data[at : at + width] = (value % 256**width).to_bytes(width, "little")
    return bytes(data[: random.randrange(len(data))] if random.random() < 0.02 else data)


def elf(data, random):
    """Damage one section, or the table of them, so that the small ones get their share."""
    try:
        table, count = struct.unpack_from("<40xQ12xH", data)
        spans = [struct.unpack_from("<24xQQ", data, table + 64 * n) for n in range(min(count, 99))]
    except (struct.error, OverflowError):
        return binary(data, random)
    spans = [(0, 64), *[(table, 64 * count)] * 2, *spans]
    spans = [(start, start + size) for start, size in spans if 8 <= size <= len(data) - start]
    weights = [(end - start) ** 0.5 for start, end in spans]
    return binary(data, random, *random.choices(spans, weights)[0])


def opcodes(data, random):
    """Insert, replace or repeat a few bytes."""
    at = random.randint(0, len(data))
    new = random.choice((random.randbytes(1), bytes([random.randrange(0x30)]), data[at:][:4] * 3))
    return data[:at] + new + data[at + random.randrange(2) :]


def words(data, random):
    """Drop, replace, insert or repeat a word or a mark."""
    parts = re.findall(rb"\w+|.", data, re.DOTALL) or [b""]
    for _ in range(random.choice((1, 1, 2, 3))):
        at = random.randrange(len(parts))
        new = random.choice(random.choice((parts, _WORDS)))
        repeated = b"".join(parts[at : at + random.randint(1, 3)])[:40] * random.choice(
            (2, 40, 1200)
        )
        parts[at] = random.choice((b"", new, new, new + parts[at], repeated))
    return b"".join(parts)
