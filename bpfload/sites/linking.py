"""The files that a command will run, or a process does: its program, and then its libraries."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress

from bpfload import proc, text
from bpfload.errors import BpfError
from bpfload.formats.abi.arch import by_machine
from bpfload.formats.dwarf.debugfile import inside
from bpfload.formats.elf import dynamic
from bpfload.formats.elf.file import ElfFile
from bpfload.sites.binaries import library_folders
from bpfload.target import Target

_LONGEST_FIRST_LINE, _MOST_INTERPRETERS = 256, 5  # the kernel's limits for scripts


def files_of_command(program: str, env: Mapping[str, str], cwd: str = "") -> list[str]:
    """`program` is an ELF file. What it opens with dlopen cannot be known."""
    searched = [os.path.join(cwd, f) for f in env.get("LD_LIBRARY_PATH", "").split(":") if f]
    preloaded = re.findall(r"[^:\s]+", env.get("LD_PRELOAD", ""))
    preloaded = [os.path.join(cwd, name) if "/" in name else name for name in preloaded]
    files = [os.path.realpath(program)]
    for file in files:  # it grows, so that the search goes by breadth, as the linker's does
        with suppress(BpfError):
            first = preloaded if file == files[0] else []
            for library in needed_libraries(ElfFile.open(file), "", searched, first):
                if (real := os.path.realpath(library)) not in files:
                    files.append(real)
    return files


def files_of_process(pid: int) -> list[str]:
    """Each has the name by which the process knows it, even if it has been replaced since."""
    folder = proc.living_folder(pid)
    try:
        paths = [os.readlink(f"{folder}/exe")]
    except OSError:
        return []
    paths += (m.path for m in proc.mappings(folder) if m.is_code and m.path.startswith("/"))
    return list(dict.fromkeys(path.removesuffix(proc.DELETED) for path in paths))


def files_of_descendants(pid: int) -> list[str]:
    """A server's workers may load what their parent never does. Only its root folder counts."""
    found = dict[str, None]()
    for child in proc.descendants(pid):
        with suppress(OSError):
            if os.path.samefile(*(f"{proc.living_folder(each)}/root" for each in (pid, child))):
                found |= dict.fromkeys(files_of_process(child))
    return list(found)


def needed_libraries(
    elf: ElfFile, root: str, searched: Sequence[str] = (), first: Sequence[str] = ()
) -> Iterator[str]:
    """Find a file's libraries. `searched` and `first` are LD_LIBRARY_PATH and LD_PRELOAD."""
    origin = os.path.dirname(elf.path.removeprefix(root))

    def own_folders(tag: int) -> list[str]:
        folders = (folder for paths in dynamic.strings(elf, tag) for folder in paths.split(":"))
        return [re.sub(r"\$ORIGIN|\$\{ORIGIN\}", lambda _: origin, f) for f in folders if f]

    runpath = own_folders(dynamic.DT_RUNPATH)
    folders = [*([] if runpath else own_folders(dynamic.DT_RPATH)), *searched, *runpath]
    folders += library_folders(Target(by_machine(elf.machine)), root)
    for name in (*first, *dynamic.strings(elf, dynamic.DT_NEEDED)):
        for folder in [""] if "/" in name else folders:
            path = inside(root, os.path.join(folder, name))
            with suppress(BpfError):
                if os.path.isfile(path) and ElfFile.open(path).machine == elf.machine:
                    yield path
                    break


def program_of_command(program: str, env: Mapping[str, str], cwd: str) -> str | None:
    """Find the ELF file that executing `program` leads to. A script stands for its interpreter."""
    for _ in range(_MOST_INTERPRETERS):
        folders = [cwd] if "/" in program else os.get_exec_path(env)
        paths = (os.path.join(folder, program) for folder in folders)
        path = next((p for p in paths if os.path.isfile(p) and os.access(p, os.X_OK)), None)
        if path is None or not (words := _interpreter_line(path)):
            return path
        # `#!/usr/bin/env python3` runs the first word that is no option and no assignment.
        commands = [word for word in words[1:] if word[0] != "-" and "=" not in word]
        program = commands[0] if os.path.basename(words[0]) == "env" and commands else words[0]
    return None


def _interpreter_line(path: str) -> list[str]:
    with suppress(OSError), open(path, "rb") as file:
        if file.read(2) == b"#!":
            return text.decode(file.readline(_LONGEST_FIRST_LINE)).split()
    return []
