"""The interpreter's address space: named regions, far apart, so that a stray access has a story."""

from __future__ import annotations

from bisect import bisect_left, bisect_right, insort
from typing import Final

from bpfload.errors import BpfError, UsageError

BYTE_ORDER: Final = "little"
MAX_BYTES = 1 << 30
_FIRST, _SPACING = 0x1000_0000, 0x1_0000


class Fault(BpfError):
    """A program did something that the verifier would not allow, or that cannot be imitated."""


class Region:
    """The traced code's memory has no name."""

    def __init__(self, name: str, start: int, data: bytearray) -> None:
        self.name, self.start, self.data, self.writable = name, start, data, True
        self.origin = start  # what offsets count from
        self.written: bytearray | None = None  # a flag for each byte, where that is tracked
        self.gone = ""  # why it may no longer be used

    @property
    def end(self) -> int:
        return self.start + len(self.data)

    def describe(self, address: int) -> str:
        if not self.name:
            return f"{address:#x}"
        offset = address - self.origin
        return f"{self.name}{offset:+}" if offset else self.name


class Memory:
    def __init__(self) -> None:
        self._starts: list[int] = []
        self._regions: dict[int, Region] = {}
        self._retired: list[Region] = []
        self._free, self._size = _FIRST, 0
        self.typed = False  # plain loads may read the traced code's memory, as helpers may
        self.writes: list[tuple[int, bytes]] = []  # since the machine last cleared it

    def allocate(self, name: str, data: bytes | bytearray, writable: bool = True) -> Region:
        """A bytearray is shared with the caller, not copied."""
        while (other := self._overlap(self._free, len(data) + _SPACING)) is not None:
            self._free = (other.end // _SPACING + 2) * _SPACING
        region = self.place(name, self._free, data)
        region.writable = writable
        self._free = (region.end // _SPACING + 2) * _SPACING
        return region

    def zeros(self, size: int) -> bytearray:
        if self._size + size > MAX_BYTES:
            raise Fault(f"the interpreter's memory is limited to {MAX_BYTES >> 20} MiB")
        return bytearray(size)

    def place(self, name: str, start: int, data: bytes | bytearray) -> Region:
        if other := self._overlap(start, len(data)):
            raise UsageError(
                f"memory at {start:#x} overlaps {other.describe(other.start)}", remedy="move it"
            )
        self._size += len(data)
        region = Region(name, start, data if isinstance(data, bytearray) else bytearray(data))
        self._regions[start] = region
        insort(self._starts, start)
        return region

    def free(self, region: Region) -> None:
        self._size -= len(region.data)
        del self._starts[bisect_left(self._starts, region.start)]
        del self._regions[region.start]

    def free_later(self, region: Region) -> None:
        """It stays readable until `free_retired`, as in the kernel until the program ends."""
        self._retired.append(region)

    def free_retired(self) -> None:
        while self._retired:
            self.free(self._retired.pop())

    def near(self, address: int) -> Region | None:
        """The region that `address` is in, or else has just missed."""
        index = bisect_right(self._starts, address)
        nearby = [self._regions[start] for start in self._starts[max(index - 1, 0) : index + 1]]
        for slack in (0, _SPACING // 2):
            for region in nearby:
                if region.start - slack <= address < region.end + slack and (
                    region.name or not slack
                ):
                    return region
        return None

    def describe(self, address: int) -> str:
        region = self.near(address)
        return region.describe(address) if region else f"{address:#x}"

    def read(self, address: int, size: int, *, padded: bool = False) -> bytes:
        """With `padded`, stack that nothing has written, such as a struct's holes, may be read."""
        region = self._check("read", address, size)
        at = address - region.start
        if not padded and region.written is not None and 0 in region.written[at : at + size]:
            raise Fault(
                f"cannot read {_bytes(size)} at {region.describe(address)}",
                "nothing has been stored there, so they hold whatever the stack held before",
                "store a value first",
            )
        return bytes(region.data[at : at + size])

    def write(self, address: int, data: bytes) -> None:
        region = self._check("write", address, len(data))
        if not region.writable:
            what = f"cannot write {_bytes(len(data))} at {region.describe(address)}"
            raise Fault(what, f"{region.name or 'that memory'} is read-only")
        at = address - region.start
        region.data[at : at + len(data)] = data
        if region.written is not None:
            region.written[at : at + len(data)] = b"\1" * len(data)
        self.writes.append((address, data))

    def peek(self, address: int, limit: int) -> bytes:
        """Up to `limit` bytes, as far as they can be had: what a probe_read helper sees."""
        data = b""
        while len(data) < limit:
            region = self.near(address)
            if region is None or region.gone or not region.start <= address < region.end:
                break
            at = address - region.start
            data += region.data[at : at + limit - len(data)]
            address = region.end
        return data

    def _overlap(self, start: int, size: int) -> Region | None:
        index = bisect_right(self._starts, start + max(size, 1) - 1)
        last = self._regions[self._starts[index - 1]] if index else None
        return last if last and max(last.end, last.start + 1) > start else None

    def _check(self, verb: str, address: int, size: int) -> Region:
        region, remedy = self.near(address), ""
        if region is None and address < _SPACING:
            cause = "the pointer is NULL, or a small number"
            remedy = "test what a look-up returns before using it"
        elif region is None:
            cause = "the address is not in the stack, the context or a map's value"
            remedy = "read other memory with bpf_probe_read_kernel or bpf_probe_read_user"
        elif region.gone:
            cause = region.gone
        elif not (region.name or self.typed):
            cause = "that memory belongs to the traced code"
            remedy = "bpf_probe_read_kernel or bpf_probe_read_user"
        elif not region.start <= address <= region.end - size:
            first, last = region.start - region.origin, region.end - region.origin - 1
            name = (
                "the stack frame" if region.written is not None else region.describe(region.start)
            )
            cause = f"{name} has {_bytes(len(region.data))}"
            cause += f", at offsets {first} to {last}" if region.data else ""
        else:
            return region
        raise Fault(f"cannot {verb} {_bytes(size)} at {self.describe(address)}", cause, remedy)


def _bytes(count: int) -> str:
    return "1 byte" if count == 1 else f"{count} bytes"
