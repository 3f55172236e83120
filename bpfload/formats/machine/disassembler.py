"""Imports capstone, also in the releases that need modules which Python no longer has."""

from __future__ import annotations

import os
import sys
from functools import cache
from importlib import import_module
from types import SimpleNamespace
from typing import Any


@cache
def load_capstone() -> Any:
    try:
        return import_module("capstone")
    except ModuleNotFoundError as error:
        stand_ins = _stand_ins()
        if error.name not in stand_ins:
            raise
    lent = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(lent)
    try:
        return import_module("capstone")
    finally:
        for name in lent:
            del sys.modules[name]


def _stand_ins() -> dict[str, Any]:
    """capstone 5.0.1 asks distutils and pkg_resources where its library may lie."""
    import sysconfig

    def resource_filename(package: str, name: str) -> str:
        return os.path.join(sys.modules[package].__path__[0], name)

    paths = SimpleNamespace(get_python_lib=lambda: sysconfig.get_path("purelib"))
    return {
        "distutils": SimpleNamespace(sysconfig=paths),
        "distutils.sysconfig": paths,
        "pkg_resources": SimpleNamespace(resource_filename=resource_filename),
    }
