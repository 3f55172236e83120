"""Runs bcc's compiler in a process of its own: a request on stdin, and JSON on stdout.

It calls libbcc directly, so any Python will do, whether or not it can import the distribution's
`bcc` package. The process takes LLVM's memory, and the maps that bcc makes, with it.
"""

from __future__ import annotations

import ctypes
import json
import os
import struct
import sys
from typing import Any

LIBRARY = "libbcc.so.0"
NO_LIBRARY, NOT_COMPILED = 3, 4  # exit statuses

_MAP_INFO = struct.Struct("=6I40x3I4x")  # of struct bpf_map_info, up to its BTF ids
_BTF_INFO = struct.Struct("=QI20x")
_MOST_BTF = 1 << 24
_TRACEFS = b"/sys/kernel/tracing"
_CLONE_NEWNS, _ALL_PRIVATE = 0x20000, ctypes.c_ulong(0x44000)  # MS_REC | MS_PRIVATE


def _info(library: Any, fd: int, request: bytes) -> bytes:
    buffer = ctypes.create_string_buffer(request, len(request))
    failed = library.bpf_obj_get_info(fd, buffer, ctypes.byref(ctypes.c_uint(len(request))))
    if failed:
        sys.exit(f"cannot ask the kernel about fd {fd}, which bcc opened")
    return buffer.raw


def _btf(library: Any, btf_id: int) -> bytes:
    data = ctypes.create_string_buffer(_MOST_BTF)
    request = _BTF_INFO.pack(ctypes.addressof(data), _MOST_BTF)
    _, size = _BTF_INFO.unpack(_info(library, library.bpf_btf_get_fd_by_id(btf_id), request))
    return data.raw[:size]


def _describe(library: Any, module: ctypes.c_void_p) -> dict[str, Any]:
    functions, tables, btf_id = {}, [], 0
    for index in map(ctypes.c_size_t, range(library.bpf_num_functions(module))):
        start = library.bpf_function_start_id(module, index)
        code = ctypes.string_at(start, library.bpf_function_size_id(module, index))
        functions[library.bpf_function_name(module, index).decode()] = code.hex()
    for index in map(ctypes.c_size_t, range(library.bpf_num_tables(module))):
        name, fd = library.bpf_table_name(module, index), library.bpf_table_fd_id(module, index)
        info = _MAP_INFO.unpack(_info(library, fd, bytes(_MAP_INFO.size)))
        btf_id = btf_id or info[6]
        places = map(ctypes.c_size_t, range(library.bpf_perf_event_fields(module, name)))
        fields = [library.bpf_perf_event_field(module, name, place) for place in places]
        tables.append(
            {
                "name": name.decode(),
                "fd": fd,
                "shape": [info[0], *info[2:6]],
                "types": info[7:] if info[6] == btf_id else [0, 0],
                "fields": [field.decode().partition("#")[0] for field in fields],
            }
        )
    return {
        "functions": functions,
        "tables": tables,
        "license": (library.bpf_module_license(module) or b"GPL").decode(),
        "btf": _btf(library, btf_id).hex() if btf_id else "",
    }


def _provide_tracefs() -> None:
    """bcc reads a tracepoint's fields there. A mount of our own is seen by nobody else."""
    if os.path.exists(_TRACEFS + b"/events"):
        return
    libc = ctypes.CDLL(None)
    if not libc.unshare(_CLONE_NEWNS) and not libc.mount(None, b"/", None, _ALL_PRIVATE, None):
        libc.mount(b"tracefs", _TRACEFS, b"tracefs", ctypes.c_ulong(0), None)


def main() -> int:
    request = json.load(sys.stdin)
    answer = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)  # whatever bcc prints is a diagnostic
    try:
        library: Any = ctypes.CDLL(request["library"])
    except OSError as error:
        print(error, file=sys.stderr)
        return NO_LIBRARY
    for name in ("bpf_module_create_c_from_string", "bpf_function_start_id"):
        getattr(library, name).restype = ctypes.c_void_p
    for name in ("function_name", "table_name", "perf_event_field", "module_license"):
        getattr(library, f"bpf_{name}").restype = ctypes.c_char_p
    _provide_tracefs()
    flags = (ctypes.c_char_p * len(request["cflags"]))(*map(os.fsencode, request["cflags"]))
    source = request["source"].encode("utf-8", "surrogateescape")
    module = library.bpf_module_create_c_from_string(source, 0, flags, len(flags), True, None)
    if not module:
        return NOT_COMPILED
    with answer:
        json.dump(_describe(library, ctypes.c_void_p(module)), answer)
    return 0


if __name__ == "__main__":
    sys.exit(main())
