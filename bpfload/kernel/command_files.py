"""The files in which a command's functions are looked for."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence

from bpfload.errors import UsageError
from bpfload.kernel.runtime import child
from bpfload.kernel.tracee import Path
from bpfload.sites import linking


def program_of(
    argv: Sequence[Path], env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> tuple[str, str | None]:
    """Find the file that a command executes, and the ELF file that this leads to, if any."""
    path = os.fsdecode(child.prepare(argv, None, env, cwd, ()).path)
    environment = os.environ if env is None else env
    return path, linking.program_of_command(path, environment, os.fspath(cwd or ""))


def files_of(
    argv: Sequence[Path], env: Mapping[str, str] | None = None, cwd: Path | None = None
) -> list[str]:
    """List the program that a command runs, and then its libraries."""
    path, program = program_of(argv, env, cwd)
    if not program:
        cause = "it or its interpreter is missing, or is not executable"
        raise UsageError(f"cannot run {path!r}", cause, "check the path")
    environment = os.environ if env is None else env
    return linking.files_of_command(program, environment, os.fspath(cwd or ""))
