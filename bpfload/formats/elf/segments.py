"""An ELF file as a loader sees it: its header and segments, without its sections."""

from __future__ import annotations

import mmap
from functools import cached_property
from typing import Literal

from bpfload.errors import FormatError
from bpfload.formats.elf.headers import Headers, Segment, is_elf


class ElfSegments:
    def __init__(self, data: bytes | mmap.mmap, path: str = "") -> None:
        self.data, self.path = data, path
        if not is_elf(data):
            cause = f"it starts with {data[:4]!r}" if len(data) else "it is empty"
            raise FormatError(f"{path or 'this'} is not an ELF file", cause, "check the path")
        self.byte_order: Literal["little", "big"] = "big" if data[5:6] == b"\2" else "little"
        self.is_64_bit = data[4:5] == b"\2"
        self.order = "<" if self.byte_order == "little" else ">"  # for struct
        self.machine = int.from_bytes(data[18:20], self.byte_order)

    @cached_property
    def headers(self) -> Headers:
        return Headers(self.data, self.order, self.is_64_bit)

    @cached_property
    def segments(self) -> list[Segment]:
        return self.headers.segments()

    def file_offset(self, address: int) -> int | None:
        """Where a virtual address lies in the file, through the PT_LOAD that holds it."""
        for segment in self.segments:
            if segment.type == "PT_LOAD" and 0 <= address - segment.address < segment.file_size:
                return address - segment.address + segment.offset
        return None

    def read(self, address: int, size: int) -> bytes:
        """What is loaded at an address, up to the end of its segment."""
        for segment in self.segments:
            if segment.type == "PT_LOAD" and 0 <= address - segment.address < segment.file_size:
                start = address - segment.address + segment.offset
                return self.data[start : min(start + size, segment.offset + segment.file_size)]
        return b""

    def address_of(self, offset: int) -> int | None:
        for segment in self.segments:
            if segment.type == "PT_LOAD" and 0 <= offset - segment.offset < segment.file_size:
                return offset - segment.offset + segment.address
        return None
