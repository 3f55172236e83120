"""Linux 6.12's own libbpf and BPF selftests, from Debian's source package, used in place."""

import lzma
import os
import re
import shutil
import subprocess
import tempfile
from pathlib import Path

from guests.kernels import KERNELS
from guests.store import GuestError, once, output
from support.compilers import compile_bpf, on_host

# The first of these in the archive is what writes libbpf's bpf_helper_defs.h.
_WANTED = (
    "scripts/bpf_doc.py",
    "tools/arch",
    "tools/include",
    "tools/lib/bpf",
    "tools/testing/selftests/bpf",
)
_TOP = "linux-source-6.12"
_XZ_HEADER_SIZE = 12


@on_host
def linux_source():
    """A folder with those parts of the source that the 6.12 guest's kernel was built from."""
    return once("kernels/6.12/source", _unpack)


@on_host
def libbpf(optimisation="-O0"):
    """A folder with libbpf.so, libbpf.a and include/bpf."""
    sources = sorted((linux_source() / "tools/lib/bpf").glob("*.c"))

    def build(folder):
        (folder / "include").symlink_to(libbpf_headers())
        includes = [f"-I{libbpf_headers()}/bpf", *_tools_includes()]
        output("gcc", "-c", "-w", "-fPIC", optimisation, *includes, *sources, cwd=folder)
        objects = sorted(folder.glob("*.o"))
        output("ar", "rcs", "libbpf.a", *objects, cwd=folder)
        # A process may have the system's libbpf too, whose functions must not stand in for these.
        shared = ["-shared", "-Wl,-Bsymbolic", "-o", "libbpf.so"]
        output("gcc", *shared, *objects, "-lelf", "-lz", cwd=folder)

    return once(f"kernels/6.12/libbpf{optimisation}", build)


def libbpf_flags(optimisation="-O0"):
    """The flags with which `compile_native` links a program to that libbpf."""
    folder = libbpf(optimisation)
    uapi = linux_source() / "tools/include/uapi"
    return [f"-I{folder}/include", f"-I{uapi}", f"-L{folder}", "-l:libbpf.a", "-lelf", "-lz"]


@on_host
def libbpf_headers():
    """A folder that holds bpf/bpf_helpers.h and the rest of that libbpf's headers."""
    source = linux_source()

    def gather(folder):
        (folder / "bpf").mkdir()
        for header in (source / "tools/lib/bpf").glob("*.h"):
            (folder / "bpf" / header.name).symlink_to(header)
        uapi = source / "tools/include/uapi/linux/bpf.h"
        text = output("python3", source / "scripts/bpf_doc.py", "--header", "--file", uapi)
        (folder / "bpf/bpf_helper_defs.h").write_text(text)

    return once("kernels/6.12/libbpf-headers", gather)


def selftests():
    return linux_source() / "tools/testing/selftests/bpf"


def positive_selftests():
    """The names in progs/, but for the negative tests and those that only declare types."""
    return [
        path.stem
        for path in sorted((selftests() / "progs").glob("*.c"))
        if not re.search("fail|negative|^loop3$|^btf__|^btf_dump", path.stem)
        and b"__failure" not in path.read_bytes()
    ]


@on_host
def compile_selftest(name):
    """The object made from progs/NAME.c, with the flags of the selftests' Makefile."""
    return compile_bpf(
        selftests() / "progs" / f"{name}.c",
        *("-mcpu=v3", "-std=gnu11", "-fno-strict-aliasing", "-w", "-DENABLE_ATOMICS_TESTS"),
        *(f"-I{libbpf_headers()}", f"-I{selftests()}", f"-I{linux_source()}/tools/include/uapi"),
        *(["-fno-inline"] if name in ("test_l4lb_noinline", "test_xdp_noinline") else []),
        compiler="clang-19",
        base=selftests(),
    )


@on_host
def selftest_module():
    """bpf_testmod.ko, for the guest: the kfuncs, hooks and struct_ops that many selftests need."""
    kernel = KERNELS["6.12"]

    def build(folder):
        # The headers' links lead to the build scripts as if both were installed.
        scripts = f"linux-kbuild-{kernel.release.removesuffix('-cloud-amd64')}"
        kernel.archive.unpack(kernel.headers.parents[2], f"{scripts}={kernel.version}")
        shutil.copytree(selftests() / "bpf_testmod", folder, dirs_exist_ok=True)
        makefile = kernel.common_headers / "Makefile"
        output("make", "-C", kernel.headers, "-f", makefile, f"M={folder}", "modules")

    return once("kernels/6.12/bpf_testmod", build) / "bpf_testmod.ko"


def _tools_includes():
    return [f"-I{linux_source()}/tools/{folder}" for folder in ("include", "include/uapi")]


def _unpack(folder):
    kernel = KERNELS["6.12"]
    with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
        kernel.archive.unpack(Path(scratch, "package"), f"{_TOP}={kernel.version}")
        archive = Path(scratch, f"package/usr/src/{_TOP}.tar.xz")
        tail = _tail(archive, f"{_TOP}/{_WANTED[0]}\0".encode())
    members = [f"{_TOP}/{name}" for name in _WANTED]
    extract = ["tar", "-x", "--no-same-owner", "--strip-components=1", "-C", folder, *members]
    subprocess.run(extract, input=tail, check=True)


def _tail(archive, first):
    """The tar from the header `first` on. That is a tenth of it, and xz's blocks stand alone."""
    listing = output("xz", "--robot", "--list", "--verbose", archive)
    blocks = [row.split("\t") for row in listing.splitlines() if row.startswith("block\t")]
    parts = []
    with open(archive, "rb") as file:
        header = file.read(_XZ_HEADER_SIZE)
        for block in reversed(blocks):
            packed = os.pread(file.fileno(), int(block[6]), int(block[4]))
            data = lzma.LZMADecompressor().decompress(header + packed)
            if (start := data.find(first)) >= 0:
                return b"".join([data[start:], *reversed(parts)])
            parts.append(data)
    raise GuestError(f"{archive.name} has no {first[:-1].decode()}")
