"""BPF instructions: a builder that reads like a listing, an assembler and a disassembler.

Jumps, calls and map references stay symbolic until `encoding`.
"""

# ruff: noqa: F405
from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from bpfload.asm.builder import *  # noqa: F403 (`__all__` picks from it)
    from bpfload.asm.insn import Insn
    from bpfload.asm.refs import Label
    from bpfload.formats.abi.helpers import Helper

__all__ = [
    "FP", "R0", "R1", "R2", "R3", "R4", "R5", "R6", "R7", "R8", "R9",
    "S8", "S16", "S32", "S64", "U8", "U16", "U32", "U64",
    "W0", "W1", "W2", "W3", "W4", "W5", "W6", "W7", "W8", "W9",
    "Helper", "Insn", "Label", "Listing",
]  # fmt: skip
_HOMES = {"Helper": "formats.abi.helpers", "Insn": "asm.insn", "Label": "asm.refs"}


def __getattr__(name: str) -> object:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("bpfload." + _HOMES.get(name, "asm.builder")), name)


def __dir__() -> list[str]:
    return __all__
