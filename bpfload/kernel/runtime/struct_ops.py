"""A struct_ops as the kernel has it: a map of one value, which holds programs."""

from __future__ import annotations

import struct

from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import Unlisted
from bpfload.kernel.runtime.programs import Program


class StructOpsMap(Unlisted):
    """Its entry 0 is the kernel's view of it, with the id of each function's program."""

    def __init__(self, file: MapFile) -> None:
        super().__init__(file)
        self._value_type = file.spec.kernel_value and file.spec.kernel_value.type
        self.programs: dict[int, Program] = {}  # by their offset in the value
        self.is_stored = False

    def value(self) -> bytes:
        assert self.spec.kernel_value
        value = bytearray(self.spec.kernel_value.data)
        for offset, program in self.programs.items():
            struct.pack_into("=Q", value, offset, program.fd)
        return bytes(value)
