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
from bpfload.errors import FormatError, UnsupportedError, UsageError
from bpfload.formats.abi.arch import Arch
from bpfload.formats.elf.file import absolute, read_file

_KERNEL_BTF = "/sys/kernel/btf/vmlinux"
_KIND = "objects"
_SEARCH_PATHS = ("CPATH", "C_INCLUDE_PATH")  # variables that clang reads
_NO_KERNEL_TYPES = "vmlinux.h' file not found"


def compile_c(path: str, arch: Arch) -> bytes:
    """$CLANG names the compiler, and $BPFLOAD_CFLAGS adds flags."""
    source = bytes(read_file(path))
    # An absolute path cannot be taken for a flag.
    whole_path = absolute(path)
    command = [find_clang(), "-xc", *_flags(arch), "-c", whole_path]
    setting = os.getcwd(), os.stat(command[0]).st_mtime_ns, [*map(os.environ.get, _SEARCH_PATHS)]
    key = _digest(repr((command, setting)).encode() + source)
    if cached := _still_valid(cache.read(_KIND, key)):
        return cached
    with tempfile.TemporaryDirectory(prefix="bpfload-") as scratch:
        product, rule, header = (os.path.join(scratch, n) for n in ("o", "d", "vmlinux.h"))
        command += [f"-idirafter{scratch}", "-o", product, "-MD", "-MT", "out", "-MF", rule]
        if b"vmlinux.h" in source:
            _write_kernel_types(header)
        done = _run(command)
        if _NO_KERNEL_TYPES in text.decode(done.stderr) and _write_kernel_types(header):
            done = _run(command)  # a header has asked for it
        if done.returncode:
            raise _failure(path, text.decode(done.stderr))
        used, data = _dependencies(rule), bytes(read_file(product))
    # A header that is put beside the source later would be found first.
    rivals = [os.path.join(os.path.dirname(whole_path), os.path.basename(name)) for name in used]
    sources = [_KERNEL_BTF if name == header else name for name in used]
    inputs = {name: _file_digest(name) for name in sources + rivals}
    if all(map(os.path.exists, sources)):  # a make rule cannot spell every name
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


def _flags(arch: Arch) -> list[str]:
    flags = ["-O2", "-g", "-target", "bpfel", "-fno-stack-protector", "-fno-color-diagnostics"]
    flags += [
        f"-D__TARGET_ARCH_{arch.source_name}",
        f"-D__NR_CPUS__={os.sysconf('SC_NPROCESSORS_CONF')}",
    ]
    try:
        flags += shlex.split(os.environ.get("BPFLOAD_CFLAGS", ""))
    except ValueError as error:
        raise UsageError("cannot read $BPFLOAD_CFLAGS", str(error)) from None
    folders = [f"/usr/include/{arch.triplet}", f"/usr/{arch.triplet}/include"]
    return flags + [f"-idirafter{folder}" for folder in folders]


def _run(command: list[str]) -> subprocess.CompletedProcess[bytes]:
    return subprocess.run(command, stdin=subprocess.DEVNULL, capture_output=True, check=False)


def _write_kernel_types(header: str) -> bool:
    """A vmlinux.h of the running kernel, for sources that bring none."""
    bpftool = shutil.which("bpftool") or shutil.which("bpftool", path="/usr/sbin")
    if not (bpftool and os.path.exists(_KERNEL_BTF)):
        return False
    key = "vmlinux-" + _file_digest(_KERNEL_BTF)
    if (types := cache.read(_KIND, key)) is None:
        done = _run([bpftool, "btf", "dump", "file", _KERNEL_BTF, "format", "c"])
        if done.returncode:
            return False
        cache.write(_KIND, key, types := done.stdout)
    with open(header, "wb") as file:
        file.write(types)
    return True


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
    except (FileNotFoundError, IsADirectoryError):
        return "absent"
    except OSError:
        return os.urandom(8).hex()  # matches nothing


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


def _failure(path: str, messages: str) -> FormatError:
    remedies = {
        "'bpf/": "apt install libbpf-dev",
        _NO_KERNEL_TYPES: "apt install bpftool, or put a vmlinux.h beside the source",
        "file not found": "BPFLOAD_CFLAGS='-I DIR', to name the folder with that header",
    }
    remedy = next((fix for sign, fix in remedies.items() if sign in messages), "")
    return FormatError(f"clang cannot compile {path}", "\n" + messages.rstrip(), remedy)
