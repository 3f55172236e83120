"""Undoes the two things that Python's handling of a locale would do wrong for a command."""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress


def settle() -> None:
    _undo_coercion()
    # By default, a character that the terminal's encoding lacks would raise.
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")


def _undo_coercion() -> None:
    """In the C locale Python sets LC_CTYPE, which would change what a traced command does."""
    if os.environ.get("LC_CTYPE") not in ("C.UTF-8", "C.utf8"):
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        del os.environ["LC_CTYPE"]
        if given:
            os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]
