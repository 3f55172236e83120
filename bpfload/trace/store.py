"""Keeps the tracer's tables and linked programs on disk: making them is most of its start."""

from __future__ import annotations

import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from typing import Any, TypeVar, cast

from bpfload import cache
from bpfload.btf.table import Btf
from bpfload.btf.types import Type
from bpfload.btf.writer import BtfWriter
from bpfload.target import Target

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_INPUTS = ("abi", "asm", "btf", "linker", "spec", "trace")


class Store:
    """An entry holds for one kernel and one copy of bpfload. The cache is this user's alone."""

    def __init__(self, target: Target, kernel_btf: Btf) -> None:
        self._target = target
        # Our files count by size and time, as they do for Python's own cache of bytecode.
        files = sorted(
            (entry.path, entry.stat().st_size, entry.stat().st_mtime_ns)
            for folder in _INPUTS
            for entry in os.scandir(os.path.join(_PACKAGE, folder))
            if entry.is_file()
        )
        facts = os.uname()[2:], zlib.crc32(kernel_btf.strings), sys.version, files
        self._stamp = ascii(facts).encode()
        self._owner = f"{zlib.crc32(ascii((os.uname().release, _PACKAGE)).encode()):08x}"

    def get(self, name: str, make: Callable[[], T]) -> T:
        stored = cache.read("trace", f"{self._owner}-{name}") or b""
        if stored.startswith(self._stamp):
            return cast(T, _Unpickler(stored[len(self._stamp) :], self._target).load())
        made, file = make(), io.BytesIO()
        _Pickler(file).dump(made)
        cache.write("trace", f"{self._owner}-{name}", self._stamp + file.getvalue())
        return made


class _Pickler(pickle.Pickler):
    def persistent_id(self, value: object) -> object:
        return "target" if isinstance(value, Target) else None

    def reducer_override(self, value: object) -> Any:
        if isinstance(value, Btf):
            return Btf, (BtfWriter(value).to_bytes(),)
        if isinstance(value, Type):
            return Btf.__getitem__, (value.btf, value.id)
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    def __init__(self, data: bytes, target: Target) -> None:
        super().__init__(io.BytesIO(data))
        self._target = target

    def persistent_load(self, name: object) -> Target:
        return self._target
