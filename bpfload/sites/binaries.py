"""Finds a program or library by the name that the user gave."""

from __future__ import annotations

import copy
import os
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress

from bpfload import proc, text
from bpfload.errors import NotThereYet, ResolveError, UsageError
from bpfload.formats.dwarf.debugfile import inside
from bpfload.formats.elf.file import absolute
from bpfload.formats.elf.headers import is_elf
from bpfload.target import Target

_USUAL_PATH = "/usr/local/sbin:/usr/local/bin:/usr/sbin:/usr/bin:/sbin:/bin"


def root_of(target: Target) -> str:
    """The folder that the target's files lie under; empty if it sees what we see."""
    if target.pid is None:
        return ""
    folder = proc.living_folder(target.pid)
    root = f"{folder}/root"
    try:
        mounts = [os.readlink(f"{owner}/ns/mnt") for owner in (folder, "/proc/self")]
        return "" if mounts[0] == mounts[1] and os.path.samefile(root, "/") else root
    except OSError:
        return ""


def find_binary(name: str, target: Target) -> str:
    """A path that we can open, for a path, a command, or a library such as `c` or `libssl`."""
    if "\0" in name:
        raise UsageError(f"bad file name {name!r}")
    root, mapped = root_of(target), _mapped_files(target)
    if "/" in name:
        is_ours = not name.startswith("/") or name.startswith("/proc/")
        path = name if is_ours else inside(root, name)
        if running := mapped.get(os.path.realpath(path) if not root else path.removeprefix(root)):
            return running
        if not os.path.exists(path):
            where = f" in the container of process {target.pid}" if root and not is_ours else ""
            raise NotThereYet(f"there is no file {name}{where}", "", "check the path", binary=name)
        return absolute(path)
    is_named = re.compile(rf"(lib)?{re.escape(name)}(-[0-9.]+)?(\.so)?(\.[0-9]+)*").fullmatch
    if paths := [path for seen, path in mapped.items() if is_named(os.path.basename(seen))]:
        return _only(name, paths, f"process {target.pid} maps")
    search_path = _USUAL_PATH if root else os.environ.get("PATH", _USUAL_PATH)
    commands = [inside(root, os.path.join(folder, name)) for folder in search_path.split(":")]
    for path in [*([] if root else [name]), *commands]:
        if os.path.isfile(path):
            return absolute(path)
    for folder in library_folders(target, root):
        files = (
            inside(root, f"{folder}/{file}")
            for file in _list(inside(root, folder))
            if is_named(file)
        )
        if paths := [path if root else os.path.realpath(path) for path in files if _is_elf(path)]:
            return _only(name, paths, f"{folder} holds")
    cause = "it is not in this folder or on PATH, and no library has that name"
    raise NotThereYet(f"cannot find the binary {name!r}", cause, "its whole path", binary=name)


def present(names: Iterable[str], target: Target, pid: int | None) -> dict[str, str]:
    """Give the path of each of these binaries that a process has, or with None that we have."""
    theirs, found = copy.copy(target), {}
    theirs.pid, theirs.prefers_running = pid, False
    for name in names:
        with suppress(ResolveError):
            if os.path.exists(path := find_binary(name, theirs)):
                found[name] = path
    return found


def _mapped_files(target: Target) -> dict[str, str]:
    """The code that the target has mapped: each file's name there, and a path to the very file."""
    files: dict[str, str] = {}
    if target.pid is None:
        return files
    folder, root = proc.living_folder(target.pid), root_of(target)
    for mapping in proc.mappings(folder):
        if mapping.is_code and mapping.path.startswith("/"):
            name = mapping.path.removesuffix(proc.DELETED)
            # After chroot alone, the kernel names the file as we see it.
            jail = os.path.realpath(root).rstrip("/") if root else ""
            is_inside = name.startswith(jail + "/")
            name = name.removeprefix(jail) if is_inside else name
            span = f"{mapping.start:x}-{mapping.end:x}"
            is_replaced = mapping.path.endswith(proc.DELETED) and target.prefers_running
            # What it mapped before it changed its root folder lies outside that.
            path = root + name if is_inside else name
            files.setdefault(name, f"{folder}/map_files/{span}" if is_replaced else path)
    return files


def library_folders(target: Target, root: str) -> Iterator[str]:
    if not root:
        yield from filter(None, os.environ.get("LD_LIBRARY_PATH", "").split(":"))
    triplet = target.arch.triplet
    for prefix in ("/usr/local", "/usr", ""):
        yield from (f"{prefix}/lib/{triplet}", f"{prefix}/lib64", f"{prefix}/lib")
    for file in _list(inside(root, "/etc/ld.so.conf.d")):
        lines = _read(inside(root, f"/etc/ld.so.conf.d/{file}")).splitlines()
        yield from (line.strip() for line in lines if line.startswith("/"))


def _only(name: str, paths: list[str], holder: str) -> str:
    distinct = sorted(set(paths))
    if len(distinct) > 1:
        cause = f"{holder} {' and '.join(distinct)}"
        raise ResolveError(f"the name {name!r} is ambiguous", cause, "the whole name or path")
    return distinct[0]


def _is_elf(path: str) -> bool:
    """libc.so, for one, is a linker script."""
    return is_elf(text.encode(_read(path, 4)))


def _read(path: str, most: int = 1 << 26) -> str:
    try:
        if not os.path.isfile(path):
            return ""
        with open(path, "rb") as file:
            return text.decode(file.read(most))
    except OSError:
        return ""


def _list(folder: str) -> list[str]:
    try:
        return sorted(os.listdir(folder))
    except OSError:
        return []
