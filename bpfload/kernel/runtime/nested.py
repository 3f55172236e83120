"""Maps that hold programs or other maps, and the class for each kind of map."""

from __future__ import annotations

import os
from collections.abc import Callable
from typing import Any

from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import BpfCommand, MapType
from bpfload.formats.btf.table import Btf
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime import mapfile, maps, pins
from bpfload.kernel.runtime.drop_counters import DropCounters
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import Map, Unlisted
from bpfload.lang import codec, decoding
from bpfload.objects.spec import MapSpec


class _Holder(Map):
    """The kernel takes a descriptor for a value, and gives back an id."""

    def _encode_value(self, value: Any) -> bytes:
        if not hasattr(value, "fileno"):
            raise UsageError(f"cannot store {value!r} in {self!r}", remedy="a program or a map")
        return codec.encode(None, value.fileno(), 4)

    def _decode_values(self, data: bytes) -> list[Any]:
        return decoding.numbers("I", data)


class ProgramArray(_Holder):
    """Store a program or its name. Reading gives the program's id."""

    find_program: Callable[[str], object] | None = None

    def _encode_value(self, value: Any) -> bytes:
        if isinstance(value, str) and self.find_program:
            value = self.find_program(value)
        return super()._encode_value(value)


class SocketTable(Unlisted):
    """Store a socket or its descriptor. The kernel removes it when the socket is closed."""

    def _encode_value(self, value: Any) -> bytes:
        return super()._encode_value(value.fileno() if hasattr(value, "fileno") else value)


class RingMap(Unlisted):
    """A ring buffer, whose drops are counted by the programs that were loaded with it."""

    counters: DropCounters | None = None

    def dropped(self) -> int:
        return self.counters.count(self) if self.counters else 0


class MapOfMaps(_Holder):
    """Its values are maps, which stay open until this one is closed or lets go of them."""

    btf: Fd | None = None
    counters: DropCounters | None = None  # for the rings among its maps

    def __init__(self, file: MapFile) -> None:
        super().__init__(file)
        self._opened: dict[int, Map] = {}

    def create(self, key: Any) -> Map:
        """Make an empty inner map, store it under `key`, and give it."""
        if self.spec.inner is None:
            raise UsageError(f"the shape of the maps in {self!r} is not known")
        spec = mapfile.sized(self.spec.inner)
        inner = wrap(spec, mapfile.create(spec, self.btf))
        try:
            self[key] = inner
            self._keep(inner.id, inner)
        except BaseException:
            inner.close()
            raise
        return inner

    def ids(self) -> list[tuple[Any, int]]:
        """Each key, with the id of its map. Unlike opening those, this needs no CAP_SYS_ADMIN."""
        pairs = self.raw_items()
        return [(self._decode_keys(key)[0], codec.decode(None, value)) for key, value in pairs]

    def __delitem__(self, key: Any) -> None:
        inner_id = codec.decode(None, self._file.lookup(self._encode_key(key)) or bytes(4))
        super().__delitem__(key)
        if inner_id in self._opened:
            self._opened.pop(inner_id).close()

    def close(self) -> None:
        while self._opened:
            self._opened.popitem()[1].close()
        super().close()

    def _decode_values(self, data: bytes) -> list[Any]:
        return [self._inner(map_id) for map_id in super()._decode_values(data)]

    def _inner(self, map_id: int) -> Map:
        if map_id not in self._opened or self._opened[map_id]._file.fd.closed:
            with explained(f"cannot open a map inside {self.name!r}"):
                fd = bpf.open_by_id(BpfCommand.MAP_GET_FD_BY_ID, map_id)
            self._keep(map_id, _adopt(fd, self.spec.inner))
        return self._opened[map_id]

    def _keep(self, map_id: int, inner: Map) -> None:
        self._opened[map_id] = inner
        if isinstance(inner, RingMap):
            inner.counters = self.counters


_KINDS: dict[type[Map], tuple[MapType, ...]] = {
    Map: (
        *(MapType.HASH, MapType.PERCPU_HASH, MapType.LRU_HASH, MapType.LRU_PERCPU_HASH),
        *(MapType.LPM_TRIE, MapType.CGROUP_STORAGE, MapType.PERCPU_CGROUP_STORAGE),
        *(MapType.DEVMAP, MapType.DEVMAP_HASH, MapType.CPUMAP),
    ),
    maps.ArrayMap: (MapType.ARRAY, MapType.PERCPU_ARRAY),
    maps.QueueMap: (MapType.QUEUE, MapType.STACK),
    maps.BloomFilter: (MapType.BLOOM_FILTER,),
    maps.StackTraceMap: (MapType.STACK_TRACE,),
    ProgramArray: (MapType.PROG_ARRAY,),
    SocketTable: (MapType.SOCKMAP, MapType.SOCKHASH, MapType.REUSEPORT_SOCKARRAY, MapType.XSKMAP),
    RingMap: (MapType.RINGBUF,),
    MapOfMaps: (MapType.ARRAY_OF_MAPS, MapType.HASH_OF_MAPS),
}


def wrap(spec: MapSpec, fd: Fd) -> Map:
    """The map takes over `fd`."""
    try:
        kind = class_of(spec.type)
        return kind(kind._file_class(spec, fd))
    except BaseException:
        fd.close()
        raise


def class_of(map_type: int) -> type[Map]:
    """Few objects have the first three, so their modules are imported late."""
    if map_type == MapType.ARENA:
        from bpfload.kernel.runtime.arena import Arena

        return Arena
    if map_type == MapType.USER_RINGBUF:
        from bpfload.kernel.runtime.user_ring import UserRing

        return UserRing
    if map_type == MapType.STRUCT_OPS:
        from bpfload.kernel.runtime.struct_ops import StructOpsMap

        return StructOpsMap
    return next((cls for cls in _KINDS if map_type in _KINDS[cls]), Unlisted)


def open_map(path: str | os.PathLike[str]) -> Map:
    """Open a pinned map, typed by the BTF that the kernel keeps with it. Close it when done."""
    return _adopt(pins.open_map(path), None)


def _adopt(fd: Fd, like: MapSpec | None) -> Map:
    try:
        with explained(f"cannot ask about {fd.what}"):
            info = bpf.map_info(fd.fileno())
        shape = (info.key_size, info.value_size, info.max_entries, info.flags)
        spec = MapSpec(info.name, info.type, *shape, extra=info.extra)
        if like:
            spec = spec._replace(key_type=like.key_type, value_type=like.value_type)
        elif btf := _kernel_copy(info.btf_id):
            spec = spec._replace(key_type=btf[info.key_type_id], value_type=btf[info.value_type_id])
    except BaseException:
        fd.close()
        raise
    return wrap(spec, fd)


def _kernel_copy(btf_id: int) -> Btf | None:
    try:
        with bpf.open_by_id(BpfCommand.BTF_GET_FD_BY_ID, btf_id) as fd:
            return Btf(bpf.btf_data(fd.fileno()))
    except OSError:  # it has none, or we lack CAP_SYS_ADMIN
        return None
