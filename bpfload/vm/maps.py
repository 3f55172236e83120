"""The interpreter's maps. It has one CPU, so a per-CPU map is an ordinary one."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, MutableMapping
from errno import E2BIG, EEXIST, EINVAL, ENOENT
from typing import Any

from bpfload.errors import UsageError
from bpfload.formats.abi.bpf import MapType
from bpfload.lang import codec
from bpfload.objects.spec import BPF_F_RDONLY_PROG, MapSpec, VariableSpec
from bpfload.vm.memory import BYTE_ORDER, Fault, Memory, Region

ANY, NOEXIST, EXIST = range(3)
ARRAYS = (MapType.ARRAY, MapType.PERCPU_ARRAY)
_LRU = (MapType.LRU_HASH, MapType.LRU_PERCPU_HASH)
_REPLACED = (MapType.HASH, MapType.LRU_HASH)
_KEYED = (*ARRAYS, *_LRU, MapType.HASH, MapType.PERCPU_HASH, MapType.STACK_TRACE)


class SimulatedMap:
    """Methods that stand for helpers return 0 or a negative errno, as those do."""

    def __init__(self, spec: MapSpec, memory: Memory) -> None:
        self.spec, self._memory = spec, memory
        self.values: dict[bytes, Region] = {}  # an array has only the entries used so far
        self.queue: list[bytes] = []  # of a queue or a stack; or the events sent
        handle = memory.allocate(f"map {spec.name}", b"")
        handle.gone = "that is the map itself, which only helpers can use"
        self.address = handle.start

    def lookup(self, key: bytes) -> Region | None:
        self._insist_on_keys()
        if key not in self.values and self.spec.type in ARRAYS and self._has_index(key):
            return self._create(key)
        if key in self.values and self.spec.type in _LRU:
            self.values[key] = self.values.pop(key)
        return self.values.get(key)

    def update(self, key: bytes, value: bytes, flags: int = ANY) -> int:
        region = self.lookup(key)
        if flags > EXIST:
            return -EINVAL
        if region is None and self.spec.type in ARRAYS:
            return -E2BIG
        if flags == (EXIST if region is None else NOEXIST):
            return -ENOENT if region is None else -EEXIST
        if region is None and len(self.values) >= self.spec.max_entries:
            if self.spec.type not in _LRU or not self.values:
                return -E2BIG
            self.delete(next(iter(self.values)))
        # A hash map gets a new element, so an earlier look-up still sees the old value.
        if region and self.spec.type in _REPLACED:
            self._memory.free_later(region)
        if region is None or self.spec.type in _REPLACED:
            region = self._create(key)
        region.data[:] = value
        self._memory.writes.append((region.start, value))
        return 0

    def delete(self, key: bytes) -> int:
        self._insist_on_keys()
        if self.spec.type in ARRAYS:
            return -EINVAL
        if key not in self.values:
            return -ENOENT
        self._memory.free_later(self.values.pop(key))
        return 0

    def raw_items(self) -> Iterator[tuple[bytes, bytes]]:
        return ((key, bytes(region.data)) for key, region in self.values.items())

    def _has_index(self, key: bytes) -> bool:
        return int.from_bytes(key, BYTE_ORDER) < self.spec.max_entries

    def _create(self, key: bytes) -> Region:
        spec, data = self.spec, self._memory.zeros(self.spec.value_size)
        data[: len(spec.data or b"")] = spec.data or b""
        shown = int.from_bytes(key, BYTE_ORDER) if len(key) <= 8 else key.hex()
        name = spec.name if spec.data is not None else f"{spec.name}[{shown}]"
        writable = not spec.flags & BPF_F_RDONLY_PROG
        self.values[key] = self._memory.allocate(name, data, writable)
        return self.values[key]

    def _insist_on_keys(self) -> None:
        if self.spec.type not in _KEYED:
            known = {kind.value: kind.name.lower() for kind in MapType}
            kind = known.get(self.spec.type, str(self.spec.type))
            raise Fault(
                f"cannot look up, update or delete in {self.spec.name}",
                f"the interpreter has no keys for a map of type {kind}",
            )


class SimulatedVariables(MutableMapping[str, Any]):
    def __init__(
        self, variables: Mapping[str, VariableSpec], maps: Mapping[str, SimulatedMap]
    ) -> None:
        self._variables, self._maps = variables, maps

    def _place(self, name: str) -> tuple[VariableSpec, Region, slice]:
        variable = self._variables[name]
        region = self._maps[variable.map].lookup(bytes(4))
        assert region
        return variable, region, slice(variable.offset, variable.offset + variable.size)

    def __getitem__(self, name: str) -> Any:
        variable, region, place = self._place(name)
        return codec.decode(variable.type, bytes(region.data[place]))

    def __setitem__(self, name: str, value: object) -> None:
        variable, region, place = self._place(name)
        if variable.constant:
            raise UsageError(f"{name} is a constant", remedy="Sandbox(..., constants={...})")
        region.data[place] = codec.encode(variable.type, value, variable.size)

    def __delitem__(self, name: str) -> None:
        raise TypeError("a variable cannot be deleted")

    def __iter__(self) -> Iterator[str]:
        return iter(self._variables)

    def __len__(self) -> int:
        return len(self._variables)
