"""bpf(2). Each function packs one member of `union bpf_attr`; failures are OSErrors."""

from __future__ import annotations

import errno
import os
import re
import struct
from collections.abc import Iterator
from typing import Any

from bpfload import proc, text
from bpfload.formats.abi.bpf import BpfCommand
from bpfload.kernel.linux import syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.syscall import Argument
from bpfload.tuples import NamedTuple

_ATTR_SIZE = 192  # the kernel writes some results beyond the fields that we fill in
_VERIFIER_TRIES = 5
_TAKE_A_TOKEN = (BpfCommand.MAP_CREATE, BpfCommand.PROG_LOAD, BpfCommand.BTF_LOAD)
_PERF_LINK, _KPROBE_MULTI_LINK = 7, 8


class ObjectName(NamedTuple):
    """An object's name, which lies in the attr itself."""

    text: str

    def cleaned(self) -> bytes:
        return re.sub(r"[^A-Za-z0-9_.]", "_", self.text)[:15].encode()


class MapInfo(NamedTuple):
    type: int
    id: int
    key_size: int
    value_size: int
    max_entries: int
    flags: int
    name: str
    btf_id: int
    key_type_id: int
    value_type_id: int
    extra: int


class ProgramInfo(NamedTuple):
    type: int
    id: int
    tag: str
    btf_id: int
    recursion_misses: int


def call(
    command: BpfCommand, layout: str, *fields: Argument | ObjectName, tolerate: int = 0
) -> tuple[int, tuple[Any, ...]]:
    """Give the result (-errno if that is tolerated), and the fields as the kernel left them."""
    attr = bytearray(_ATTR_SIZE)
    words = (f.cleaned() if isinstance(f, ObjectName) else syscall.word(f) for f in fields)
    struct.pack_into("=" + layout, attr, 0, *words)
    delegation = None
    if command in _TAKE_A_TOKEN and proc.in_user_namespace():
        from bpfload.kernel.linux import token

        delegation = token.add_to(attr, command)
    try:
        result = syscall.invoke("bpf", command, attr, len(attr))
    except OSError as error:
        if error.errno != tolerate:
            raise
        result = -tolerate
    finally:
        if delegation:
            delegation.close()
    return result, struct.unpack_from("=" + layout, attr)


def create(what: str, command: BpfCommand, layout: str, *fields: Argument | ObjectName) -> Fd:
    """A command that gives a descriptor."""
    number = call(command, layout, *fields)[0]
    if number > 2:
        return Fd(number, what)
    # The kernel takes fd 0 for "none", and a closed stdout must not turn into a map.
    import fcntl

    with Fd(number, what):
        return Fd(fcntl.fcntl(number, fcntl.F_DUPFD_CLOEXEC, 3), what)


def load_btf(data: bytes, log: bytearray | None = None) -> Fd:
    fields = (data, log, len(data), len(log or b""), bool(log))
    return create("BTF", BpfCommand.BTF_LOAD, "QQIII", *fields)


def load_program(
    name: str,
    prog_type: int,
    code: bytes,
    *,
    license: str = "GPL",
    attach_type: int = 0,
    flags: int = 0,
    version: int = 0,
    btf_fd: int = 0,
    func_info: bytes = b"",
    line_info: bytes = b"",
    attach_btf_id: int = 0,
    attach_fd: int = 0,
    fd_array: bytes | None = None,
    log: Argument = None,
    log_size: int = 0,
    log_level: int = 0,
) -> Fd:
    fields: tuple[Argument | ObjectName, ...] = (
        *(prog_type, len(code) // 8, code, text.encode(license), log_level, log_size, log),
        *(version, flags, ObjectName(name), 0, attach_type, btf_fd),
        *(8, func_info or None, len(func_info) // 8, 16, line_info or None, len(line_info) // 16),
        *(attach_btf_id, attach_fd, 0, fd_array),
    )
    arguments = (f"program {name}", BpfCommand.PROG_LOAD, "IIQQIIQII16sIIIIQIIQIIIIQ")
    for _ in range(_VERIFIER_TRIES - 1):
        try:
            return create(*arguments, *fields)
        except BlockingIOError:  # a signal interrupted the verifier
            continue
    return create(*arguments, *fields)


def create_link(
    what: str, program: int, target: int, attach_type: int, layout: str = "", *extra: Argument
) -> Fd:
    fields = (program, target, attach_type, 0, *extra)
    return create(what, BpfCommand.LINK_CREATE, "IiII" + layout, *fields)


def open_raw_tracepoint(what: str, program: int, name: str | None) -> Fd:
    encoded = None if name is None else text.encode(name)
    return create(what, BpfCommand.RAW_TRACEPOINT_OPEN, "QI", encoded, program)


def element(command: BpfCommand, fd: int, key: Argument, value: Argument, flags: int = 0) -> bool:
    """Look up, update or delete one entry, or find the next key. False means ENOENT."""
    return call(command, "I4xQQQ", fd, key, value, flags, tolerate=errno.ENOENT)[0] >= 0


def pin(fd: int, path: str | os.PathLike[str]) -> None:
    call(BpfCommand.OBJ_PIN, "QI", os.fsencode(path), fd)


def open_pinned(path: str | os.PathLike[str]) -> Fd:
    return create(os.fspath(path), BpfCommand.OBJ_GET, "Q", os.fsencode(path))


def open_by_id(command: BpfCommand, object_id: int) -> Fd:
    return create(f"BPF object {object_id}", command, "I", object_id)


def ids(command: BpfCommand) -> Iterator[int]:
    last = 0
    while (answer := call(command, "II", last, 0, tolerate=errno.ENOENT))[0] >= 0:
        last = answer[1][1]
        yield last


def map_info(fd: int) -> MapInfo:
    found = _info(fd, "6I16s24x3I4xQ")
    return MapInfo._make((*found[:6], text.c_string(found[6]), *found[7:]))


def program_info(fd: int) -> ProgramInfo:
    found = _info(fd, "II8s112xI76xQ")
    return ProgramInfo._make((*found[:2], found[2].hex(), *found[3:]))


def link_id(link: int) -> int:
    return int(_info(link, "II")[1])


def kprobe_misses(link: int) -> int:
    """How many hits the kernel could not handle. It says from Linux 6.7; before, this gives 0."""
    kind, of_multi, of_event = _info(link, "I28xQ8xQ")
    return int({_KPROBE_MULTI_LINK: of_multi, _PERF_LINK: of_event}.get(kind, 0))


def btf_data(fd: int) -> bytes:
    data = bytearray(_info(fd, "QI4x")[1])
    _info(fd, "QI4x", data, len(data))
    return bytes(data)


def kernel_btf_name(fd: int) -> str | None:
    """The module whose BTF this is, or None for an object's."""
    name = bytearray(64)
    is_kernel = _info(fd, "QIIQII", None, 0, 0, name, len(name), 0)[5]
    return text.c_string(bytes(name)) if is_kernel else None


def _info(fd: int, layout: str, *fields: Argument) -> tuple[Any, ...]:
    shape = struct.Struct("=" + layout)
    info = bytearray(shape.pack(*map(syscall.word, fields)) if fields else shape.size)
    call(BpfCommand.OBJ_GET_INFO_BY_FD, "IIQ", fd, len(info), info)
    return shape.unpack(info)
