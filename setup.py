"""The extension, which setup.cfg cannot describe."""

import sys
from glob import glob

from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext
from setuptools.errors import CCompilerError, PlatformError

ADVICE = """\
bpfload's C extension could not be built. It needs a C compiler, and the headers of libc and Python:
  Debian, Ubuntu:  apt install gcc libc6-dev python3-dev
  Fedora, RHEL:    dnf install gcc python3-devel
  Alpine:          apk add gcc musl-dev linux-headers python3-dev
The compiler's failure: """


class BuildExtension(build_ext):
    def build_extensions(self) -> None:
        # A pyenv or conda Python would have the wheel search the builder's folders for libraries.
        linker = self.compiler.linker_so
        linker[:] = [word for word in linker if not word.startswith(("-Wl,-rpath", "-Wl,-R"))]
        try:
            super().build_extensions()
        except (CCompilerError, PlatformError) as error:
            raise PlatformError(f"{ADVICE}{error}") from error


sources = sorted(glob("native/*.c"))
if sys.platform != "linux":  # where bpfload only reads, plans and steps
    sources = [path for path in sources if not path.startswith("native/ring")]
native = Extension(
    "bpfload._native",
    sources=sources,
    depends=sorted(glob("native/*.h")),
    define_macros=[("Py_LIMITED_API", "0x030A0000")],
    extra_compile_args=["-O2", "-Wall", "-fvisibility=hidden"],
    py_limited_api=True,
)
setup(ext_modules=[native], cmdclass={"build_ext": BuildExtension})
