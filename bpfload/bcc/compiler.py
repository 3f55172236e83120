"""Starts the worker, and turns what bcc says into errors and warnings."""

from __future__ import annotations

import json
import re
import subprocess
import sys
import warnings
from collections.abc import Sequence
from typing import Any

from bpfload import text
from bpfload.bcc import worker
from bpfload.errors import BpfError, BpfWarning, FormatError, UnsupportedError

_SOURCE = "/virtual/main.c"  # bcc's name for the text
_INSTALL = "apt install python3-bpfcc, or dnf install python3-bcc; PyPI's bcc is another project"
# Words in bcc's output, and what to try.
_REMEDIES = {
    "Unable to find kernel headers": "apt install linux-headers-$(uname -r), or BCC_KERNEL_SOURCE",
    "Operation not permitted": "run as root: bcc creates the maps while it compiles",
}
_DIAGNOSTIC = re.compile(
    r"^(?:In file included from .*\n)*(?P<file>.+?):\d+:\d+: (?P<level>warning|(?:fatal )?error): ",
    re.MULTILINE,
)
_TALLY = re.compile(r"^\d+ (?:warning|error)s? (?:and \d+ errors? )?generated\.\n?", re.MULTILINE)


def run_compiler(source: str, cflags: Sequence[str], name: str) -> Any:
    """The worker's description of the functions, the tables and the BTF."""
    request = {"library": worker.LIBRARY, "source": source, "cflags": list(cflags)}
    command = [sys.executable, "-I", "-S", worker.__file__]
    done = subprocess.run(command, input=json.dumps(request).encode(), capture_output=True)
    said = without_header_warnings(text.decode(done.stderr)).replace(_SOURCE, name)
    said = text.printable(said.strip(), keep="\n\t")
    if done.returncode == worker.NO_LIBRARY:
        raise UnsupportedError("bcc is not installed", said, _INSTALL)
    if done.returncode:
        remedy = next((remedy for words, remedy in _REMEDIES.items() if words in said), "")
        kind = FormatError if done.returncode == worker.NOT_COMPILED and not remedy else BpfError
        raise kind("bcc cannot compile it", said or f"it ended with {done.returncode}", remedy)
    if "warning:" in said:
        warnings.warn(f"bcc: {said}", BpfWarning, stacklevel=4)
    return json.loads(done.stdout)


def without_header_warnings(said: str) -> str:
    """A kernel newer than bcc's clang gives pages of warnings, which nobody can act on.

    The kernel's headers are those with a relative path, as bcc compiles in their folder.
    """
    kept = ""
    # bcc's own messages follow clang's tally, and must not go with the last warning.
    for part in _TALLY.split(said):
        found = list(_DIAGNOSTIC.finditer(part))
        edges = [*(match.start() for match in found), len(part)]
        kept += part[: edges[0]]
        for match, end in zip(found, edges[1:], strict=True):
            if match["level"] != "warning" or match["file"].startswith("/"):
                kept += part[match.start() : end]
    return kept
