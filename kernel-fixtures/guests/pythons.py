"""Python interpreters of other versions: pyenv's where it has one, and else conda-forge's."""

from __future__ import annotations

import os
from pathlib import Path

from guests.store import conda_package


def python(version: str) -> Path:
    """The interpreter of a version such as "3.12". "3.14t" is free-threaded."""
    pyenv = Path(os.environ.get("PYENV_ROOT") or Path.home() / ".pyenv")
    return min(pyenv.glob(f"versions/{version}.*/bin/python"), default=None) or conda(version)


def conda(version: str) -> Path:
    """conda-forge's build, which is one static program."""
    number = version.removesuffix("t")
    build = "*_cpython" if int(number[2:]) < 13 else f"*_cp{version.replace('.', '')}"
    return conda_package("python", f"={number}.*={build}", label=version) / "bin/python"
