"""Keeps a tool's own tables and linked programs on disk: making them is much of its start."""

from __future__ import annotations

import io
import os
import pickle
import sys
import zlib
from collections.abc import Callable
from operator import attrgetter
from typing import Any, TypeVar, cast

from bpfload import cache
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.target import Target

T = TypeVar("T")
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
# The packages that decide what an entry holds, besides the tool's.
_INPUTS = "formats/abi formats/btf formats/cpython asm lang objects planner kernel/host"


class PlanCache:
    """An entry holds for one kernel and one copy of bpfload. The cache is this user's alone."""

    def __init__(self, target: Target, tool: str) -> None:
        """`tool` is the name of its package."""
        self._target, self._tool = target, tool
        facts = os.uname()[2:], target.build_id(), sys.version, _checksum_of_sources(tool)
        self._stamp = ascii(facts).encode()
        self._owner = f"{zlib.crc32(ascii((os.uname().release, _PACKAGE)).encode()):08x}"

    def get(self, name: str, make: Callable[[], T]) -> T:
        stored = cache.read(self._tool, f"{self._owner}-{name}") or b""
        if stored.startswith(self._stamp):
            return cast(T, _Unpickler(stored[len(self._stamp) :], self._target).load())
        made, file = make(), io.BytesIO()
        _Pickler(file).dump(made)
        cache.write(self._tool, f"{self._owner}-{name}", self._stamp + file.getvalue())
        return made


def _checksum_of_sources(tool: str) -> int:
    checksum = 0
    for folder in (*_INPUTS.split(), tool):
        for entry in sorted(os.scandir(os.path.join(_PACKAGE, folder)), key=attrgetter("name")):
            if entry.is_file():
                with open(entry, "rb", buffering=0) as file:
                    checksum = zlib.crc32(file.read(), checksum)
    return checksum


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
