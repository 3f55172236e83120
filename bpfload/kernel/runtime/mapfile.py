"""A map as the kernel has it: a descriptor, and entries that are bytes."""

from __future__ import annotations

import errno
import mmap
import os
import sys
from collections.abc import Iterator, Sequence

from bpfload.errors import KernelError, UsageError
from bpfload.formats.abi.bpf import BpfCommand, MapType
from bpfload.formats.abi.flags import BPF_ANY, BPF_F_VTYPE_BTF_OBJ_FD
from bpfload.formats.btf.types import Type
from bpfload.kernel.host import cpus
from bpfload.kernel.linux import bpf, syscall
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import ENOTSUPP, Hints, explained
from bpfload.objects.spec import MapSpec

PER_CPU = (
    *(MapType.PERCPU_HASH, MapType.PERCPU_ARRAY),
    *(MapType.LRU_PERCPU_HASH, MapType.PERCPU_CGROUP_STORAGE),
)
# The kernel refuses BTF for these.
_UNTYPED = (
    *(MapType.PERF_EVENT_ARRAY, MapType.CGROUP_ARRAY, MapType.STACK_TRACE, MapType.ARRAY_OF_MAPS),
    *(MapType.HASH_OF_MAPS, MapType.DEVMAP, MapType.DEVMAP_HASH, MapType.CPUMAP, MapType.XSKMAP),
    *(MapType.SOCKMAP, MapType.SOCKHASH, MapType.QUEUE, MapType.STACK, MapType.ARENA),
)
_NO_BATCHES = (errno.EINVAL, errno.EOPNOTSUPP, ENOTSUPP)
_MEMORY_HINTS = {
    ENOTSUPP: (
        "the section holds a lock, timer or kernel pointer",
        'give that a section of its own, such as SEC(".data.locks")',
    )
}
_BATCH_BYTES = 1 << 20
_BATCH = "QQQQIIQQ"


def kind_name(map_type: int) -> str:
    return next((kind.name for kind in MapType if kind == map_type), f"type {map_type}")


def sized(spec: MapSpec) -> MapSpec:
    """With the sizes that libbpf chooses at load time."""
    if spec.type == MapType.PERF_EVENT_ARRAY and not spec.max_entries:
        return spec._replace(max_entries=max(cpus.possible()) + 1)
    if spec.type in (MapType.RINGBUF, MapType.USER_RINGBUF) and spec.max_entries:
        size = max(mmap.PAGESIZE, 1 << (spec.max_entries - 1).bit_length())
        return spec._replace(max_entries=size)
    return spec


def create(spec: MapSpec, btf: Fd | None, module: int = 0) -> Fd:
    """`btf` is the loaded BTF that holds the spec's types, and `module` that of its struct_ops."""
    if spec.inner:
        with create(sized(spec.inner), btf) as template:
            return _create(spec, btf, template.fileno())
    return _create(spec, btf, 0, module)


def _create(spec: MapSpec, btf: Fd | None, inner: int, module: int = 0) -> Fd:
    flags = spec.flags | (BPF_F_VTYPE_BTF_OBJ_FD if module else 0)
    shape = (spec.key_size, spec.value_size, spec.max_entries, flags)
    if not all(0 <= number < 1 << 32 for number in (spec.type, spec.numa_node, *shape)):
        raise UsageError(f"map {spec.name!r} is too large", "its sizes must fit in 32 bits")
    described = "{} with key size {}, value size {}, {} entries and flags {:#x}".format(
        kind_name(spec.type), *shape
    )
    resize = f"--map-size {spec.name}=ENTRIES, {spec.name}.key_size=N or {spec.name}.value_size=N"
    hints = {
        errno.EINVAL: (f"the kernel accepts no {described}", f"check its definition, or {resize}"),
        errno.E2BIG: (f"a {described} is too large", "fewer entries, or smaller values"),
    }
    if spec.type == MapType.ARENA:
        remedy = "Linux 6.9 or later, BPF_F_MMAPABLE, and a size in pages"
        hints[errno.EINVAL] = (hints[errno.EINVAL][0], remedy)
    in_kernel = spec.kernel_value.type.id if spec.kernel_value else 0

    def attempt(btf_fd: int, key: Type | None, value: Type | None) -> Fd:
        types = (btf_fd, key.id if key else 0, value.id if value else 0, in_kernel)
        name = bpf.ObjectName(spec.name)
        fields = (spec.type, *shape, inner, spec.numa_node, name, *types, spec.extra, module)
        return bpf.create(f"map {spec.name}", BpfCommand.MAP_CREATE, "7I16s4x4IQI", *fields)

    with explained(f"cannot create map {spec.name!r}", hints):
        if btf and in_kernel:
            return attempt(btf.fileno(), None, None)
        if btf and spec.value_type and spec.type not in _UNTYPED:
            try:
                key = spec.key_type if spec.data is None else None
                return attempt(btf.fileno(), key, spec.value_type)
            except OSError as error:
                # Each kind of map has its own rules for BTF, and most work without.
                if error.errno not in (*_NO_BATCHES, errno.E2BIG):
                    raise
        return attempt(0, None, None)


def wait_for_programs() -> None:
    """Return once every program that is running has ended, unless it is sleepable.

    The kernel waits for that after each change to a map of maps.
    """
    inner = MapSpec("bpfload.inner", MapType.ARRAY, 4, 4, 1)
    spec = MapSpec("bpfload.wait", MapType.ARRAY_OF_MAPS, 4, 4, 1, inner=inner)
    what = "cannot wait for the running programs"
    with create(inner, None) as held, create(spec, None) as outer, explained(what):
        value = held.fileno().to_bytes(4, sys.byteorder)
        bpf.element(BpfCommand.MAP_UPDATE_ELEM, outer.fileno(), bytes(4), value)


class MapFile:
    """It takes over `fd`."""

    def __init__(self, spec: MapSpec, fd: Fd) -> None:
        self.spec, self.fd = spec, fd
        try:
            self.cpus = len(cpus.possible()) if spec.type in PER_CPU else 0
        except BaseException:
            fd.close()
            raise
        # Each CPU's value is padded to 8 bytes.
        self.stride = -(-spec.value_size // 8) * 8 if self.cpus else spec.value_size
        self.value_size = self.stride * (self.cpus or 1)
        self._memory: mmap.mmap | None = None

    def lookup(
        self, key: bytes | None, command: BpfCommand = BpfCommand.MAP_LOOKUP_ELEM
    ) -> bytes | None:
        value = bytearray(self.value_size)
        with explained(f"cannot read map {self.spec.name!r}"):
            return bytes(value) if bpf.element(command, self.fd.fileno(), key, value) else None

    def update(self, key: bytes | None, value: bytes, flags: int = BPF_ANY) -> bool:
        """False if `flags` asked for an existing entry and there is none."""
        if len(value) != self.value_size or len(key or b"") != self.spec.key_size:
            raise UsageError(f"the key or value has the wrong size for map {self.spec.name!r}")
        with explained(f"cannot write to map {self.spec.name!r}", self._write_hints()):
            return bpf.element(BpfCommand.MAP_UPDATE_ELEM, self.fd.fileno(), key, value, flags)

    def delete(self, key: bytes) -> bool:
        with explained(f"cannot delete from map {self.spec.name!r}"):
            return bpf.element(BpfCommand.MAP_DELETE_ELEM, self.fd.fileno(), key, None)

    def keys(self) -> list[bytes]:
        found: dict[bytes, None] = {}
        key, following = None, bytearray(self.spec.key_size)
        with explained(f"cannot list map {self.spec.name!r}"):
            # When a program deletes the current key the walk starts again, so it needs a bound.
            for _ in range(4 * self.spec.max_entries or 1 << 32):
                if not bpf.element(BpfCommand.MAP_GET_NEXT_KEY, self.fd.fileno(), key, following):
                    break
                key = bytes(following)
                found[key] = None
        return list(found)

    def batches(self, *, delete: bool = False) -> Iterator[tuple[bytes, bytes]]:
        """All entries, as runs of joined keys and joined values."""
        command = BpfCommand.MAP_LOOKUP_AND_DELETE_BATCH if delete else BpfCommand.MAP_LOOKUP_BATCH
        key_size, fd = self.spec.key_size, self.fd.fileno()
        room = max(1, min(self.spec.max_entries, _BATCH_BYTES // (key_size + self.value_size)))
        start, following = None, bytearray(max(key_size, 8))
        with explained(f"cannot read map {self.spec.name!r}"):
            while True:
                keys, values = bytearray(room * key_size), bytearray(room * self.value_size)
                fields = (start, following, keys, values, room, fd, 0, 0)
                try:
                    result, answer = bpf.call(command, _BATCH, *fields, tolerate=errno.ENOENT)
                except OSError as error:
                    if error.errno == errno.ENOSPC:  # one hash bucket holds more than that
                        room *= 2
                        continue
                    # EINTR: some kernels give up at an empty slot of an array of maps.
                    if start or error.errno not in (*_NO_BATCHES, errno.EINTR):
                        raise
                    yield from self._one_by_one(delete)
                    return
                del keys[answer[4] * key_size :], values[answer[4] * self.value_size :]
                yield bytes(keys), bytes(values)
                if result < 0:
                    return
                start = bytes(following)

    def update_all(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        fields = (None, None, b"".join(keys), b"".join(values), len(keys), self.fd.fileno(), 0, 0)
        try:
            bpf.call(BpfCommand.MAP_UPDATE_BATCH, _BATCH, *fields)
        except OSError:
            # Either this kind has no batches, or the entry at fault will now give its error.
            for key, value in zip(keys, values, strict=True):
                self.update(key, value)

    def fill(self, is_new: bool) -> None:
        """Give it its variables' first values. A map that was pinned already is not new."""
        if is_new and self.spec.data and self.spec.type != MapType.STRUCT_OPS:
            self.update(bytes(4), self.spec.data.ljust(self.spec.value_size, b"\0"))

    def freeze(self) -> None:
        with explained(f"cannot freeze map {self.spec.name!r}"):
            bpf.call(BpfCommand.MAP_FREEZE, "I", self.fd.fileno())

    def memory(self) -> mmap.mmap:
        """The value of a one-entry array with BPF_F_MMAPABLE."""
        if self._memory is None:
            access = mmap.PROT_READ | (0 if self.spec.frozen else mmap.PROT_WRITE)
            with explained(f"cannot map {self.spec.name!r} into memory", _MEMORY_HINTS):
                self._memory = mmap.mmap(self.fd.fileno(), self.spec.value_size, prot=access)
        return self._memory

    def address(self) -> int:
        """Where its variables lie in this process."""
        return syscall.word(self.memory())

    def read(self, offset: int, size: int) -> bytes:
        """A part of its variables."""
        span = slice(offset, offset + size)
        if self.spec.type == MapType.STRUCT_OPS:  # the kernel has them in another layout
            return (self.spec.data or b"")[span]
        try:
            return self.memory()[span]
        except KernelError as error:
            if error.errno != ENOTSUPP:
                raise
            return (self.lookup(bytes(4)) or b"")[span]  # the section holds a lock, or the like

    def write(self, offset: int, data: bytes) -> None:
        """Storing the whole section instead would undo what programs write meanwhile."""
        self.memory()[offset : offset + len(data)] = data

    def close(self) -> None:
        memory, self._memory = self._memory, None
        if memory is not None:
            memory.close()
        self.fd.close()

    def _one_by_one(self, delete: bool) -> Iterator[tuple[bytes, bytes]]:
        for key in self.keys():
            if (value := self.lookup(key)) is not None:
                if delete:
                    self.delete(key)
                yield key, value

    def _write_hints(self) -> Hints:
        full = f"it has room for only {self.spec.max_entries} entries"
        hints = {errno.E2BIG: (full, "a larger size, through map_sizes")}
        if self.spec.type == MapType.PROG_ARRAY:
            cause = "the program differs in type or attach type from those that use the array"
            hints[errno.EINVAL] = (cause, "give both the same kind of section")
        elif self.spec.inner:
            cause = "the inner map differs from the shape that the outer one declares"
            hints[errno.EINVAL] = (cause, "create it with the outer map's create()")
        if self.spec.frozen:
            hints[errno.EPERM] = ("it holds constants", "set them before loading")
        return hints


def is_map(fd: Fd) -> bool:
    return os.readlink(f"/proc/self/fd/{fd.fileno()}") == "anon_inode:bpf-map"
