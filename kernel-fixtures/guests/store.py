"""The folder, outside the checkout, that keeps downloads and build products."""

from __future__ import annotations

import fcntl
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from pathlib import Path

_CACHE_HOME = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
STORE = Path(os.environ.get("BPFLOAD_FIXTURES") or _CACHE_HOME / "bpfload-fixtures").resolve()
CHECKOUT = Path(__file__).resolve().parents[2]


class GuestError(Exception):
    """A guest, or something it is made from, could not be had."""


def once(name: str, fill: Callable[[Path], object]) -> Path:
    """The folder `name`, filled by the first caller while concurrent callers wait."""
    folder, done = STORE / name, STORE / f"{name}.done"
    if done.exists() and folder.exists():
        return folder
    folder.parent.mkdir(parents=True, exist_ok=True)
    with open(STORE / f"{name}.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not (done.exists() and folder.exists()):
            done.unlink(missing_ok=True)
            shutil.rmtree(folder, ignore_errors=True)
            folder.mkdir()
            fill(folder)
            done.touch()
    return folder


def conda_package(name: str, versions: str = "", *, label: str = "") -> Path:
    """The prefix in which a package of conda-forge is installed, with all that it needs.

    A `label` keeps it apart from other versions.
    """

    def install(folder: Path) -> None:
        create = ["micromamba", "create", "--yes", "--prefix", str(folder / "env")]
        output(*create, "--override-channels", "--channel", "conda-forge", name + versions)

    return once(f"conda/{name}{label}", install) / "env"


def output(*command: str | Path, cwd: Path | None = None) -> str:
    """What `command` prints. If it fails, the error carries its diagnostics."""
    words = [str(word) for word in command]
    words[0] = tool(words[0])
    result = subprocess.run(
        words, cwd=cwd, stdin=subprocess.DEVNULL, capture_output=True, text=True, errors="replace"
    )
    if result.returncode:
        raise GuestError(f"{' '.join(words)} failed:\n{result.stdout}{result.stderr}")
    return result.stdout


def find_tool(name: str) -> str | None:
    """Like `which`, but also in the sbin folders that an ordinary user's PATH lacks."""
    return shutil.which(name) or shutil.which(name, path="/usr/sbin:/sbin")


def tool(name: str) -> str:
    path = find_tool(name)
    if path is None:
        raise GuestError(f"{name} is not installed\n  try: make setup")
    return path


def say(message: str) -> None:
    print(f"kernel-fixtures: {message}", file=sys.stderr, flush=True)
