"""The sections that follow the data: build ids, event names, and facts about the machine."""

from __future__ import annotations

import json
import struct
from collections.abc import Iterable, Iterator, Mapping, Sequence

from bpfload import text
from bpfload.perfdata import attr, records
from bpfload.perfdata.attr import Event
from bpfload.tuples import NamedTuple

TRACING_DATA, BUILD_IDS, CPUS, COMMAND_LINE, EVENT_NAMES, DIRECTORY = 1, 2, 7, 11, 12, 24
STRINGS = {"hostname": 3, "release": 4, "version": 5, "arch": 6}
# bpfload's own, far above those of perf, which passes over them.
JIT_MAPS, GAPS = 240, 241
MOST_BYTES = 1 << 28

_BUILD_ID_ENTRY = "IHHi20sB3x"
_ALIGNMENT = 64


class FileId(NamedTuple):
    path: str
    build_id: bytes
    is_kernel: bool = False


def read_string(data: bytes, order: str, at: int = 0) -> tuple[str, int]:
    """The string at `at`, and where it ends."""
    end = at + 4 + struct.unpack_from(order + "I", data, at)[0]
    return text.c_string(data[at + 4 : end]), end


def read_build_ids(data: bytes, order: str) -> Iterator[FileId]:
    at, entry = 0, struct.Struct(order + _BUILD_ID_ENTRY)
    while at < len(data):
        _, misc, size, _, build_id, length = entry.unpack_from(data, at)
        if size < entry.size:
            raise struct.error(f"a build id's entry has {size} bytes")
        if misc & records.MISC_BUILD_ID_SIZE:
            build_id = build_id[:length]
        path = text.c_string(data[at + entry.size : at + size])
        if any(build_id):
            yield FileId(path, build_id, misc & records.MODE_MASK == records.MODE_KERNEL)
        at += size


def read_event_names(data: bytes, order: str) -> Iterator[tuple[str, int | None]]:
    """Each event's name, and its first id."""
    count, attr_size = struct.unpack_from(order + "II", data)
    at = 8
    for _ in range(count):
        (ids,) = struct.unpack_from(order + "I", data, at + attr_size)
        name, at = read_string(data, order, at + attr_size + 4)
        yield name, struct.unpack_from(order + "Q", data, at)[0] if ids else None
        at += 8 * ids


def read_jit_maps(data: bytes, order: str) -> Iterator[tuple[int, bytes]]:
    at = 0
    while at < len(data):
        pid, size = struct.unpack_from(order + "iI", data, at)
        at += 8 + size
        yield pid, data[at - size : at]


def read_gaps(data: bytes) -> list[tuple[str, str, int | None]]:
    try:
        rows = [(row["reason"], row["message"], row["count"]) for row in json.loads(data)]
        return [(str(kind), str(why), None if n is None else int(n)) for kind, why, n in rows]
    except (ValueError, TypeError, KeyError, OverflowError, RecursionError) as error:
        raise struct.error("it is not a list of gaps") from error


def jit_maps(maps: Mapping[int, bytes]) -> bytes:
    """Together they are cut to what a reader accepts, the longest most."""
    parts, room = [], MOST_BYTES - 8 * len(maps)
    for pid, lines in sorted(maps.items(), key=lambda item: len(item[1])):
        kept = lines if len(lines) <= room else lines[: lines.rfind(b"\n", 0, room) + 1]
        parts += [struct.pack("=iI", pid, len(kept)), kept]
        room -= len(kept)
    return b"".join(parts)


def gaps(found: Iterable[tuple[str, str, int | None]]) -> bytes:
    rows = [{"reason": kind, "message": why, "count": count} for kind, why, count in found]
    return json.dumps(rows).encode()


def string(value: str) -> bytes:
    data = records.padded(value, _ALIGNMENT)
    return struct.pack("=I", len(data)) + data


def strings(values: Sequence[str]) -> bytes:
    return struct.pack("=I", len(values)) + b"".join(map(string, values))


def build_ids(files: Iterable[FileId]) -> bytes:
    entry, table = struct.Struct("=" + _BUILD_ID_ENTRY), []
    for path, build_id, is_kernel in files:
        name = records.padded(path, _ALIGNMENT)
        mode = records.MODE_KERNEL if is_kernel else records.MODE_USER
        length = min(len(build_id), records.BUILD_ID_SIZE)
        misc = mode | records.MISC_BUILD_ID_SIZE
        table += [entry.pack(0, misc, entry.size + len(name), -1, build_id, length), name]
    return b"".join(table)


def event_names(events: Sequence[Event]) -> bytes:
    parts = [struct.pack("=II", len(events), attr.SIZE)]
    for event in events:
        parts += [event.attr.pack(), struct.pack("=I", len(event.ids))]
        parts += [string(event.name), struct.pack(f"={len(event.ids)}Q", *event.ids)]
    return b"".join(parts)
