"""The extension, which setup.cfg cannot describe."""

import sys
from glob import glob

from setuptools import Extension, setup

native = Extension(
    "bpfload._native",
    sources=sorted(glob("native/*.c")),
    depends=sorted(glob("native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    py_limited_api=True,
    # Reading, planning, explaining and stepping all work without it.
    optional=True,
)
setup(ext_modules=[native] if sys.platform == "linux" else [])
