"""Makes the commands behave alike in every locale.

Paths inside objects and debug info are decoded as UTF-8, so they name the right file only if Python
encodes paths that way too. Only what goes to the terminal follows the locale.
"""

from __future__ import annotations

import io
import os
import sys
from contextlib import suppress

_RESTARTED = "bpfload_terminal"


def settle() -> None:
    """May start the process afresh, so call it before anything else."""
    _undo_coercion()
    if sys.getfilesystemencoding() != "utf-8" and _RESTARTED not in sys._xoptions:
        encoding = sys.getfilesystemencoding().replace("ascii", "utf-8")
        # Unlike variables, options do not reach the traced command.
        options = ["-X", "utf8", "-X", f"{_RESTARTED}={encoding}"]
        with suppress(OSError):
            os.execv(sys.executable, [sys.executable, *options, *sys.orig_argv[1:]])
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(encoding=sys._xoptions.get(_RESTARTED), errors="backslashreplace")


def _undo_coercion() -> None:
    """In the C locale Python sets LC_CTYPE, which would change what a traced command does."""
    if os.environ.get("LC_CTYPE") not in ("C.UTF-8", "C.utf8"):
        return
    with suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        del os.environ["LC_CTYPE"]
        if given:
            os.environb[b"LC_CTYPE"] = given[0].partition(b"=")[2]
