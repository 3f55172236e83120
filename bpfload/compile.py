"""Compiles a .c file with clang, and caches the object until it or a header changes."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import re
import shlex
import shutil
import subprocess
import tempfile

from bpfload import cache, text
from bpfload.abi.arch import Arch
from bpfload.elf.file import absolute, read_file
from bpfload.errors import FormatError, UnsupportedError, UsageError

# For each architecture: libbpf's name for it, and the GNU one.
_NAMES = {"x86_64": ("x86", "x86_64"), "arm64": ("arm64", "aarch64")}
_KERNEL_BTF = "/sys/kernel/btf/vmlinux"
_KIND = "objects"


def compile_c(path: str, arch: Arch) -> bytes:
    """$CLANG names the compiler, and $BPFLOAD_CFLAGS adds flags."""
    source = bytes(read_file(path))
    # An absolute path cannot be taken for a flag.
    command = [find_clang(), *_flags(arch, source), "-c", absolute(path)]
    key = _digest(repr((command, os.getcwd(), os.stat(command[0]).st_mtime_ns)).encode() + source)
    if cached := _still_valid(cache.read(_KIND, key)):
        return cached
    with tempfile.TemporaryDirectory(prefix="bpfload-") as scratch:
        product, listing = os.path.join(scratch, "out.o"), os.path.join(scratch, "out.d")
        done = subprocess.run(
            [*command, "-o", product, "-MD", "-MT", "out", "-MF", listing],
            stdin=subprocess.DEVNULL,
            capture_output=True,
            check=False,
        )
        if done.returncode:
            raise _failure(path, text.decode(done.stderr))
        inputs = {name: _file_digest(name) for name in _dependencies(listing)}
        data = bytes(read_file(product))
    cache.write(_KIND, key, json.dumps(inputs).encode() + b"\n" + data)
    return data


def find_clang() -> str:
    names = [os.environ["CLANG"]] if os.environ.get("CLANG") else ["clang"]
    if names == ["clang"]:
        names += sorted(glob.glob("/usr/bin/clang-[0-9][0-9]"), reverse=True)
    for name in names:
        if found := shutil.which(name):
            return found
    cause = f"{names[0]} is not on PATH"
    raise UnsupportedError("cannot compile C", cause, "apt install clang libbpf-dev, or name a .o")


def _flags(arch: Arch, source: bytes) -> list[str]:
    libbpf_name, gnu_name = _NAMES[arch.name]
    flags = ["-O2", "-g", "-target", "bpfel", "-fno-stack-protector", "-fno-color-diagnostics"]
    flags += [
        f"-D__TARGET_ARCH_{libbpf_name}",
        f"-D__NR_CPUS__={os.sysconf('SC_NPROCESSORS_CONF')}",
    ]
    try:
        flags += shlex.split(os.environ.get("BPFLOAD_CFLAGS", ""))
    except ValueError as error:
        raise UsageError("cannot read $BPFLOAD_CFLAGS", str(error)) from None
    folders = [f"/usr/include/{gnu_name}-linux-gnu", f"/usr/{gnu_name}-linux-gnu/include"]
    if b"vmlinux.h" in source and (generated := _vmlinux_folder()):
        folders.append(generated)
    return flags + [f"-idirafter{folder}" for folder in folders]


def _vmlinux_folder() -> str | None:
    """A vmlinux.h of the running kernel, for sources that bring none."""
    folder, bpftool = cache.directory("include"), shutil.which("bpftool")
    bpftool = bpftool or shutil.which("bpftool", path="/usr/sbin")
    if not (folder and bpftool and os.path.exists(_KERNEL_BTF)):
        return None
    folder = os.path.join(folder, _file_digest(_KERNEL_BTF))
    header = os.path.join(folder, "vmlinux.h")
    if not os.path.exists(header):
        dump = [bpftool, "btf", "dump", "file", _KERNEL_BTF, "format", "c"]
        done = subprocess.run(dump, capture_output=True, check=False)
        if done.returncode:
            return None
        os.makedirs(folder, 0o700, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=folder, delete=False) as partial:
            partial.write(done.stdout)
        os.replace(partial.name, header)
    return folder


def _still_valid(entry: bytes | None) -> bytes | None:
    if entry is None:
        return None
    inputs, _, data = entry.partition(b"\n")
    unchanged = all(_file_digest(name) == digest for name, digest in json.loads(inputs).items())
    return data if unchanged else None


def _dependencies(listing: str) -> list[str]:
    """The files in a make rule, where a backslash escapes a space."""
    rule = os.fsdecode(bytes(read_file(listing))).replace("\\\n", " ").partition(":")[2]
    words = re.findall(r"(?:\\[ #]|\S)+", rule, re.ASCII)
    return [re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words]


def _file_digest(path: str) -> str:
    try:
        with open(path, "rb") as file:
            return _digest(file.read())
    except OSError:
        return os.urandom(8).hex()  # matches nothing


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _failure(path: str, messages: str) -> FormatError:
    remedies = {
        "'bpf/": "apt install libbpf-dev",
        "vmlinux.h' file not found": "apt install bpftool, or put a vmlinux.h beside the source",
        "file not found": "BPFLOAD_CFLAGS='-I DIR', to name the folder with that header",
    }
    remedy = next((fix for sign, fix in remedies.items() if sign in messages), "")
    return FormatError(f"clang cannot compile {path}", "\n" + messages.rstrip(), remedy)
