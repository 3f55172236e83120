"""A struct_ops as the kernel has it: a map of one value, which holds programs."""

from __future__ import annotations

from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import Unlisted


class StructOpsMap(Unlisted):
    """Its entry 0 is the kernel's view of it, with the id of each function's program."""

    def __init__(self, file: MapFile) -> None:
        super().__init__(file)
        self.is_stored = False
        if file.spec.kernel_value:
            self._value_type = file.spec.kernel_value.type
