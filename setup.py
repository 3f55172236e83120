"""The extension, which setup.cfg cannot describe."""

import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class BuildWithoutRunPath(build_ext):
    """A pyenv or conda Python would have the wheel search the builder's folders for libraries."""

    def build_extensions(self) -> None:
        linker = self.compiler.linker_so
        linker[:] = [word for word in linker if not word.startswith(("-Wl,-rpath", "-Wl,-R"))]
        super().build_extensions()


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
setup(
    ext_modules=[native] if sys.platform == "linux" else [],
    cmdclass={"build_ext": BuildWithoutRunPath},
)
