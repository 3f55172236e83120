"""The records that say what was mapped, named and running when the samples were taken."""

from __future__ import annotations

import struct
from collections.abc import Callable

from bpfload import text
from bpfload.tuples import NamedTuple

MMAP, LOST, COMM, EXIT, FORK, SAMPLE, MMAP2, LOST_SAMPLES = 1, 2, 3, 4, 7, 9, 10, 13
THROTTLE, KSYMBOL, BPF_EVENT, AUX_OUTPUT_HW_ID, CALLCHAIN_DEFERRED = 5, 17, 18, 21, 22
# From here on, records are perf's own and have no trailer.
HEADER_ATTR, TRACING_DATA, BUILD_ID, FINISHED_ROUND, AUXTRACE = 64, 66, 67, 68, 71
EVENT_UPDATE, HEADER_FEATURE, COMPRESSED, COMPRESSED2 = 78, 80, 81, 83

_KERNEL_TYPES = """MMAP LOST COMM EXIT THROTTLE UNTHROTTLE FORK READ SAMPLE MMAP2 AUX ITRACE_START
    LOST_SAMPLES SWITCH SWITCH_CPU_WIDE NAMESPACES KSYMBOL BPF_EVENT CGROUP TEXT_POKE
    AUX_OUTPUT_HW_ID CALLCHAIN_DEFERRED"""
_PERF_TYPES = """ATTR EVENT_TYPE TRACING_DATA BUILD_ID FINISHED_ROUND ID_INDEX AUXTRACE_INFO
    AUXTRACE AUXTRACE_ERROR THREAD_MAP CPU_MAP STAT_CONFIG STAT STAT_ROUND EVENT_UPDATE TIME_CONV
    FEATURE COMPRESSED FINISHED_INIT COMPRESSED2"""
NAMES = dict(enumerate(_KERNEL_TYPES.split(), 1)) | dict(enumerate(_PERF_TYPES.split(), 64))

MODE_MASK, MODE_KERNEL, MODE_USER = 7, 1, 2
MISC_DATA = MISC_EXEC = 0x2000
MISC_BUILD_ID, MISC_BUILD_ID_SIZE = 0x4000, 0x8000
PROT_EXEC = 4
BUILD_ID_SIZE = 20
KERNEL_PID = -1
KERNEL_DSO = "[kernel.kallsyms]"
# No code can be here. In bpfload's call chains, each stands for a line of a Python function.
PYTHON_ADDRESSES = range(0xF0 << 56, 0xF1 << 56, 16)

# A report repeats names for each frame, so those that no kernel would write are cut.
LONGEST_NAME, LONGEST_PATH = 512, 4200

_MMAP3_LEAST = 104
_EVENT_UPDATE_NAME = 2


class Mmap(NamedTuple):
    """An MMAP, MMAP2 or MMAP3 record, as `version` says."""

    pid: int
    tid: int
    address: int
    length: int
    offset: int
    path: str
    build_id: bytes | None = None
    prot: int = 5
    flags: int = 2
    device: tuple[int, int] = (0, 0)
    inode: int = 0
    generation: int = 0
    version: int = 2
    time_ns: int = 0


class Comm(NamedTuple):
    pid: int
    tid: int
    name: str
    is_exec: bool = False
    time_ns: int = 0


class Task(NamedTuple):
    """A FORK or an EXIT."""

    pid: int
    parent_pid: int
    tid: int
    parent_tid: int
    is_exit: bool = False
    time_ns: int = 0


class Lost(NamedTuple):
    lost: int
    id: int = 0
    type: int = LOST  # or LOST_SAMPLES
    time_ns: int = 0


class Ksymbol(NamedTuple):
    address: int
    length: int
    name: str
    kind: int = 1  # BPF
    removed: bool = False
    time_ns: int = 0


class BpfEvent(NamedTuple):
    program_id: int
    tag: bytes
    kind: int = 1  # 1 is a load, 2 an unload
    time_ns: int = 0


class Other(NamedTuple):
    """A record that is not decoded. `data` is all of it, header included."""

    type: int
    data: bytes
    time_ns: int = 0


Sideband = Mmap | Comm | Task | Lost | Ksymbol | BpfEvent | Other


def decode(data: bytes, order: str, trailer: int, time_ns: int) -> Sideband:
    """Any record but a sample; `trailer` is the size of its sample id. Raises struct.error."""
    kind, misc = struct.unpack_from(order + "IH", data)
    decoder = _DECODERS.get(kind)
    # Type 21 was proposed for MMAP3 and then given to a record of 16 bytes.
    if decoder is None or (kind == AUX_OUTPUT_HW_ID and len(data) - trailer < _MMAP3_LEAST):
        return Other(kind, data, time_ns)
    return decoder(data[8 : max(8, len(data) - trailer)], order, misc)._replace(time_ns=time_ns)


def _mmap(body: bytes, order: str, misc: int) -> Mmap:
    pid, tid, address, length, offset = struct.unpack_from(order + "iiQQQ", body)
    prot = 1 if misc & MISC_DATA else 5
    return Mmap(pid, tid, address, length, offset, _path(body, 32), prot=prot, version=1)


def _mmap2(body: bytes, order: str, misc: int) -> Mmap:
    major, minor, inode, generation, prot, flags = struct.unpack_from(order + "IIQQII", body, 32)
    path = _path(body, 64)
    base = _mmap(body[:32], order, misc)._replace(path=path, prot=prot, flags=flags, version=2)
    if misc & MISC_BUILD_ID:
        return base._replace(build_id=_present(body[36 : 36 + min(body[32], BUILD_ID_SIZE)]))
    return base._replace(device=(major, minor), inode=inode, generation=generation)


def _mmap3(body: bytes, order: str, misc: int) -> Mmap:
    base = _mmap2(body[:64], order, misc & ~MISC_BUILD_ID)
    return base._replace(build_id=_present(body[68:88]), path=_path(body, 88), version=3)


def _comm(body: bytes, order: str, misc: int) -> Comm:
    pid, tid = struct.unpack_from(order + "ii", body)
    return Comm(pid, tid, _name(body, 8), bool(misc & MISC_EXEC))


def _ksymbol(body: bytes, order: str, misc: int) -> Ksymbol:
    address, length, kind, flags = struct.unpack_from(order + "QIHH", body)
    name = _path(body, 16) if address in PYTHON_ADDRESSES else _name(body, 16)
    return Ksymbol(address, length, name, kind, bool(flags & 1))


_DECODERS: dict[int, Callable[[bytes, str, int], Sideband]] = {
    MMAP: _mmap,
    MMAP2: _mmap2,
    AUX_OUTPUT_HW_ID: _mmap3,
    COMM: _comm,
    KSYMBOL: _ksymbol,
    FORK: lambda body, order, _: Task(*struct.unpack_from(order + "4i", body)),
    EXIT: lambda body, order, _: Task(*struct.unpack_from(order + "4i", body))._replace(
        is_exit=True
    ),
    LOST: lambda body, order, _: Lost(*struct.unpack_from(order + "QQ", body)[::-1]),
    LOST_SAMPLES: lambda body, order, _: Lost(
        struct.unpack_from(order + "Q", body)[0], 0, LOST_SAMPLES
    ),
    BPF_EVENT: lambda body, order, _: BpfEvent(
        *struct.unpack_from(order + "4xI8s", body), *struct.unpack_from(order + "H", body)
    ),
}


def _name(body: bytes, at: int) -> str:
    return text.c_string(body[at : at + LONGEST_NAME])


def _path(body: bytes, at: int) -> str:
    return text.c_string(body[at : at + LONGEST_PATH])


def _present(build_id: bytes) -> bytes | None:
    return build_id if any(build_id) else None


def same_build_id(one: bytes | None, other: bytes | None) -> bool:
    """Some records have no length for an id: they pad a short one, and all cut a long one."""
    if not one or not other:
        return False
    return one[:BUILD_ID_SIZE].rstrip(b"\0") == other[:BUILD_ID_SIZE].rstrip(b"\0")


def encode(record: Mmap | Comm | Task | Ksymbol | BpfEvent, trailer: bytes) -> bytes:
    if isinstance(record, Mmap):
        kind, misc = MMAP2, MODE_KERNEL if record.pid == KERNEL_PID else MODE_USER
        if record.build_id:
            misc |= MISC_BUILD_ID
            file = struct.pack("=B3x20s", len(record.build_id[:BUILD_ID_SIZE]), record.build_id)
        else:
            file = struct.pack("=IIQQ", *record.device, record.inode, record.generation)
        body = struct.pack("=iiQQQ24sII", *record[:5], file, record.prot, record.flags)
        body += padded(record.path)
    elif isinstance(record, Comm):
        kind, misc = COMM, MISC_EXEC if record.is_exec else 0
        body = struct.pack("=ii", record.pid, record.tid) + padded(record.name)
    elif isinstance(record, Task):
        # The flag tells perf not to copy the parent's mappings.
        kind, misc = (EXIT, 0) if record.is_exit else (FORK, MISC_EXEC)
        body = struct.pack("=4iQ", *record[:4], record.time_ns)
    elif isinstance(record, Ksymbol):
        kind, misc = KSYMBOL, 0
        body = struct.pack("=QIHH", record.address, record.length, record.kind, record.removed)
        body += padded(record.name)
    else:
        kind, misc = BPF_EVENT, 0
        body = struct.pack("=H2xI8s", record.kind, record.program_id, record.tag)
    return framed(kind, misc, body + trailer)


def event_name_record(event_id: int, name: str) -> bytes:
    return framed(EVENT_UPDATE, 0, struct.pack("=QQ", _EVENT_UPDATE_NAME, event_id) + padded(name))


def updated_name(data: bytes, order: str) -> tuple[int, str] | None:
    """The event id and the name in an EVENT_UPDATE record, if a name is what it updates."""
    what, event_id = struct.unpack_from(order + "QQ", data, 8)
    return (event_id, text.c_string(data[24:])) if what == _EVENT_UPDATE_NAME else None


def framed(kind: int, misc: int, body: bytes) -> bytes:
    return struct.pack("=IHH", kind, misc, 8 + len(body)) + body


def padded(string: str, multiple: int = 8) -> bytes:
    data = text.encode(string)
    return data + bytes(multiple - len(data) % multiple)
