"""What the tests share; docs/internals/testing.md describes it."""

from support.cli import run_bpfload
from support.compilers import compile_bpf, compile_go, compile_native, compile_rust
from support.machine import CHECKOUT, GUEST, SHARED, kernel, require, unavailable

__all__ = [
    "CHECKOUT",
    "GUEST",
    "SHARED",
    "compile_bpf",
    "compile_go",
    "compile_native",
    "compile_rust",
    "kernel",
    "require",
    "run_bpfload",
    "unavailable",
]
