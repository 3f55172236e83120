"""Maps as Python mappings, typed from BTF."""

from __future__ import annotations

import errno
import os
import sys
from collections.abc import ItemsView, Iterator, Mapping, MutableMapping, ValuesView
from functools import cached_property
from itertools import chain
from typing import Any

from bpfload.errors import KernelError, UsageError, within
from bpfload.formats.abi.bpf import BpfCommand
from bpfload.formats.abi.flags import BPF_NOEXIST
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind, Type
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime import pins
from bpfload.kernel.runtime.mapfile import MapFile, kind_name
from bpfload.lang import codec, decoding
from bpfload.lang.btf_types import from_btf
from bpfload.lang.values import Record


class Map(MutableMapping[Any, Any]):
    """A live view: each operation asks the kernel. A per-CPU value is a list, one for each CPU."""

    listable = True  # can its entries be listed?
    _file_class = MapFile

    def __init__(self, file: MapFile) -> None:
        self._file = file
        self.spec, self.name = file.spec, file.spec.name
        self.per_cpu = bool(file.cpus)
        self._key_type = fitting(file.spec.key_type, file.spec.key_size)
        self._value_type = fitting(file.spec.value_type, file.spec.value_size)

    def fileno(self) -> int:
        return self._file.fd.fileno()

    @property
    def id(self) -> int:
        """The number by which the kernel, and bpftool, know it."""
        with explained(f"cannot ask about map {self.name!r}"):
            return bpf.map_info(self.fileno()).id

    def __getitem__(self, key: Any) -> Any:
        value = self._file.lookup(self._encode_key(key))
        if value is None:
            raise KeyError(key)
        return self._decode_values(value)[0]

    def __contains__(self, key: object) -> bool:
        return self._file.lookup(self._encode_key(key)) is not None

    def __setitem__(self, key: Any, value: Any) -> None:
        self._file.update(self._encode_key(key), self._encode_value(value))

    def __delitem__(self, key: Any) -> None:
        if not self._file.delete(self._encode_key(key)):
            raise KeyError(key)

    def __iter__(self) -> Iterator[Any]:
        return chain.from_iterable(self._decode_keys(keys) for keys, _ in self._batches())

    def __len__(self) -> int:
        return sum(len(keys) for keys, _ in self._batches()) // self.spec.key_size

    def __bool__(self) -> bool:
        return not self.listable or any(keys for keys, _ in self._batches())

    def items(self) -> ItemsView[Any, Any]:
        return _Items(self)

    def values(self) -> ValuesView[Any]:
        return _Values(self)

    def raw_items(self) -> Iterator[tuple[bytes, bytes]]:
        """Entries as the kernel gives them: a per-CPU value has each CPU's padded to 8 bytes."""
        for keys, data in self._batches():
            sizes = self.spec.key_size, self._file.value_size
            yield from zip(_split(keys, sizes[0]), _split(data, sizes[1]), strict=True)

    def nonzero_items(self) -> Iterator[tuple[Any, Any]]:
        """The entries whose value is not all zero."""
        zero = bytes(self._file.value_size)
        for key, value in self.raw_items():
            if value != zero:
                yield self._decode_keys(key)[0], self._decode_values(value)[0]

    def update(self, entries: Any = (), /, **more: Any) -> None:
        """Store many entries with one system call."""
        pairs = [*(entries.items() if isinstance(entries, Mapping) else entries), *more.items()]
        keys = [self._encode_key(key) for key, _ in pairs]
        self._file.update_all(keys, [self._encode_value(value) for _, value in pairs])

    def insert(self, key: Any, value: Any) -> bool:
        """Store an entry unless the key is there already, in one atomic step."""
        try:
            return self._file.update(self._encode_key(key), self._encode_value(value), BPF_NOEXIST)
        except KernelError as error:
            if error.errno != errno.EEXIST:
                raise
            return False

    def drain(self) -> list[tuple[Any, Any]]:
        """Remove every entry, and give them."""
        return list(self._entries(delete=True))

    def clear(self) -> None:
        for _ in self._batches(delete=True):
            pass

    def pin(self, path: str | os.PathLike[str]) -> None:
        """Keep the map at a path in a BPF file system, until that file is removed."""
        pins.pin(self.fileno(), path)

    def close(self) -> None:
        self._file.close()

    def __enter__(self) -> Map:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def __repr__(self) -> str:
        return f"<{kind_name(self.spec.type)} map {self.name!r}>"

    def _batches(self, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
        if not self.listable:
            raise UsageError(f"the entries of {self!r} cannot be listed")
        return self._file.batches(delete=delete)

    def _entries(self, *, delete: bool = False) -> Iterator[tuple[Any, Any]]:
        return chain.from_iterable(
            zip(self._decode_keys(keys), self._decode_values(data), strict=True)
            for keys, data in self._batches(delete=delete)
        )

    def _encode_key(self, key: Any) -> bytes:
        with within(f"key of map {self.name!r}"):
            return codec.encode(self._key_type, key, self.spec.key_size)

    def _encode_value(self, value: Any) -> bytes:
        with within(f"value of map {self.name!r}"):
            if not self.per_cpu:
                return codec.encode(self._value_type, value, self.spec.value_size)
            if not isinstance(value, (list, tuple)) or len(value) != self._file.cpus:
                remedy = f"a list of {self._file.cpus} values, one for each possible CPU"
                raise UsageError("the map is per-CPU", remedy=remedy)
            each = (codec.encode(self._value_type, one, self.spec.value_size) for one in value)
            return b"".join(one.ljust(self._file.stride, b"\0") for one in each)

    def _decode_keys(self, data: bytes) -> list[Any]:
        return _decode(self._key_type, data, self.spec.key_size, self.spec.key_size)

    def _decode_values(self, data: bytes) -> list[Any]:
        found = _decode(self._value_type, data, self.spec.value_size, self._file.stride)
        return _split(found, self._file.cpus) if self.per_cpu else found


class ArrayMap(Map):
    """Every index exists, so removing an entry sets it to zero."""

    def __len__(self) -> int:
        return self.spec.max_entries

    def __delitem__(self, key: Any) -> None:
        self._file.update(self._encode_key(key), bytes(self._file.value_size))

    def _batches(self, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
        for keys, data in self._file.batches():
            if delete and keys:
                indexes = _split(keys, self.spec.key_size)
                self._file.update_all(indexes, [bytes(self._file.value_size)] * len(indexes))
            yield keys, data


class Unlisted(Map):
    """Buffers, storage and tables of descriptors, whose entries the kernel does not list."""

    listable = False


class SharedMemory(Unlisted):
    """A map that has no type of its own, so that the caller names one of the object's."""

    types: Btf | None = None

    def _type(self, type_: str | Type) -> Type:
        if not isinstance(type_, str):
            return type_
        if type_ not in self._named:
            from bpfload.lang.named_types import named_type

            self._named[type_] = named_type(self.types, type_)
        return self._named[type_]

    @cached_property
    def _named(self) -> dict[str, Type]:
        return {}

    def _bytes_of(self, value: Any, type_: str | Type | None) -> bytes:
        if type_ is not None:
            return codec.encode(self._type(type_), value)
        try:
            return bytes(value if isinstance(value, Record) else memoryview(value))
        except TypeError:
            remedy = 'bytes, or the name of its C type, as in type="struct request"'
            raise UsageError(f"cannot put {value!r} in {self!r}", remedy=remedy) from None


class QueueMap(Unlisted):
    """A queue or a stack. It has no keys."""

    def push(self, value: Any) -> None:
        self._file.update(None, self._encode_value(value))

    def pop(self) -> Any:  # type: ignore[override]
        return self._next(BpfCommand.MAP_LOOKUP_AND_DELETE_ELEM)

    def peek(self) -> Any:
        return self._next(BpfCommand.MAP_LOOKUP_ELEM)

    def drain(self) -> list[Any]:
        command = BpfCommand.MAP_LOOKUP_AND_DELETE_ELEM
        taken = iter(lambda: self._file.lookup(None, command), None)
        bounded = zip(range(self.spec.max_entries), taken, strict=False)
        return self._decode_values(b"".join(value for _, value in bounded))

    def clear(self) -> None:
        self.drain()

    def __bool__(self) -> bool:
        return self._file.lookup(None) is not None

    def _next(self, command: BpfCommand) -> Any:
        value = self._file.lookup(None, command)
        if value is None:
            raise IndexError(f"map {self.name!r} is empty")
        return self._decode_values(value)[0]


class BloomFilter(Unlisted):
    def add(self, value: Any) -> None:
        self._file.update(None, self._encode_value(value))

    def __contains__(self, value: object) -> bool:
        data = bytearray(self._encode_value(value))
        with explained(f"cannot read map {self.name!r}"):
            return bpf.element(BpfCommand.MAP_LOOKUP_ELEM, self.fileno(), None, data)


class StackTraceMap(Map):
    """From a stack id to its addresses, innermost first; or to (build id, offset) pairs."""

    _BUILD_IDS, _FRAME_SIZE, _HAS_BUILD_ID = 1 << 5, 32, 1

    def _encode_key(self, key: Any) -> bytes:
        # A negative id is get_stackid's error code, and so is simply absent.
        return codec.encode(None, key, self.spec.key_size)

    def _decode_values(self, data: bytes) -> list[Any]:
        return [self._frames(stack) for stack in _split(data, self.spec.value_size)]

    def _frames(self, stack: bytes) -> list[Any]:
        if not self.spec.flags & self._BUILD_IDS:
            addresses = [*decoding.numbers("Q", stack), 0]
            return addresses[: addresses.index(0)]
        frames = [frame for frame in _split(stack, self._FRAME_SIZE) if any(frame[:4])]
        return [
            (f[4:24] if f[0] == self._HAS_BUILD_ID else None, int.from_bytes(f[24:], sys.byteorder))
            for f in frames
        ]


class _Items(ItemsView[Any, Any]):
    _mapping: Map

    def __iter__(self) -> Iterator[tuple[Any, Any]]:
        return self._mapping._entries()


class _Values(ValuesView[Any]):
    _mapping: Map

    def __iter__(self) -> Iterator[Any]:
        decode = self._mapping._decode_values
        return chain.from_iterable(decode(data) for _, data in self._mapping._batches())


def fitting(type_: Type | None, size: int) -> Type | None:
    """A type that does not match the size, as after a resize, would mislead."""
    return type_ if type_ and type_.kind != Kind.VOID and type_.size == size else None


def _split(data: Any, size: int) -> list[Any]:
    return [data[at : at + size] for at in range(0, len(data), size)]


def _decode(declared: Type | None, data: bytes, size: int, stride: int) -> list[Any]:
    type_ = from_btf(declared) if declared else decoding.untyped(size)
    return decoding.decode_packed(type_, data, stride)
