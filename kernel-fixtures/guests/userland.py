"""The files and environment that a guest's command finds."""

from __future__ import annotations

import os
import re
import sys
from pathlib import Path
from typing import NamedTuple

from guests.kernels import Kernel
from guests.store import CHECKOUT, STORE, tool

Command = tuple[str | Path, ...]

_VENV_BIN = CHECKOUT / ".venv/bin"
_INHERITED = re.compile(r"CI|HOME|LANG|LC_\w+|TERM|COLUMNS|NO_COLOR|(BPFLOAD|PYTEST)_\w+")


class Userland(NamedTuple):
    busybox: Path
    python: str
    path: str
    layout: list[Command]  # for init.sh, which defines `overlay`, `link` and `copy`


def host_python() -> str:
    return str(_VENV_BIN / "python") if _VENV_BIN.exists() else sys.executable


def host_userland() -> Userland:
    path = f"{Path(host_python()).parent}:{os.environ['PATH']}:/usr/sbin:/sbin"
    return Userland(Path(tool("busybox")), host_python(), path, [("overlay", "/", "/")])


def kernel_layout(kernel: Kernel, *, debug: bool) -> list[Command]:
    """Put the kernel's files where an installed Debian has them."""
    release = kernel.release
    modules = f"/usr/lib/modules/{release}"
    layout: list[Command] = [
        ("overlay", kernel.modules, modules),
        ("link", kernel.headers, f"{modules}/build"),
        ("link", kernel.common_headers, f"{modules}/source"),
        ("link", kernel.config, f"/boot/config-{release}"),
    ]
    if debug:
        for path in (f"boot/vmlinux-{release}", f"lib/modules/{release}"):
            layout.append(("link", kernel.debug / path, f"/usr/lib/debug/{path}"))
    return layout


def environment(kernel: Kernel, userland: Userland) -> dict[str, str]:
    return {
        **{name: value for name, value in os.environ.items() if _INHERITED.fullmatch(name)},
        "BPFLOAD_FIXTURES": str(STORE),
        "BPFLOAD_GUEST": kernel.name,
        "PATH": userland.path,
        "TMPDIR": "/run/tmp",
    }
