"""Sets capstone up for an architecture."""

from __future__ import annotations

from functools import cache
from typing import Any


@cache
def disassembler(arch: str, *, skips_data: bool = False, with_details: bool = False) -> Any:
    """Without `skips_data`, it stops at the first bytes that it does not know."""
    import capstone  # it is slow to import

    if arch == "arm64":
        reader = capstone.Cs(capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM)
    else:
        reader = capstone.Cs(capstone.CS_ARCH_X86, capstone.CS_MODE_64)
    reader.skipdata, reader.detail = skips_data, with_details
    return reader
