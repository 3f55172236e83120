"""Completion, as typed into each shell on a terminal."""

import os
import pty
import select
import subprocess

import pytest

from support import require

# What is typed, and the line that results.
TYPED = {
    "tra\t": "trace",
    "run --no-g\t": "run --no-guard",
    "run cou\t": "run count.bpf.c",
    "check count.bpf.c cou\t": "check count.bpf.c count.bpf.c",
    "probe -x ./pro\t": "probe -x ./program",
    "probe -x program main --count-b\t": "probe -x program main --count-by",
    "probe -x program main -- ./pro\t": "probe -x program main -- ./program",
    "report -i per\t": "report -i perf.data",
    "trace --color al\t": "trace --color always",
    "trace -- ./pro\t": "trace -- ./program",
    "run count.bpf.c -- ./pro\t": "run count.bpf.c -- ./program",
}
# How each starts, and then loads the script as `bpfload completion --help` says.
SHELLS = {
    "bash": (["bash", "--norc"], "source script"),
    "zsh": (["zsh", "-f"], "mv script _bpfload; fpath+=$PWD; autoload compinit; compinit -u -D"),
    "tcsh": (["tcsh", "-f"], "source script"),
}


def await_next_prompt(terminal):
    said = b""
    while b"ready>" not in said.partition(b"done")[2]:
        assert select.select([terminal], [], [], 60)[0], said
        said += os.read(terminal, 4096)


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_choices_and_files(cli, tmp_path, shell):
    (program, *flags), setup = SHELLS[shell]
    (tmp_path / "script").write_text(cli("completion", shell).stdout)
    for name in ("count.bpf.c", "perf.data", "program", "bpfload"):
        (tmp_path / name).write_text('#!/bin/sh\necho "$@" >>lines\n')
        (tmp_path / name).chmod(0o755)
    environment = {"PATH": f"{tmp_path}:/usr/bin:/bin", "TERM": "xterm", "HOME": str(tmp_path)}
    terminal, inside = pty.openpty()
    command = [require("setsid"), "--ctty", require(program), *flags]
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), inside)
    with subprocess.Popen(command, cwd=tmp_path, env=environment, **streams) as process:
        try:
            prompt = "set prompt=" if shell == "tcsh" else "PS1="
            # Keys that come before the prompt would go to the terminal's own line editor.
            for line in (f"{prompt}rea'dy>'; {setup}", *(f"bpfload {keys}" for keys in TYPED)):
                os.write(terminal, f"{line}; echo do'ne'\n".encode())
                await_next_prompt(terminal)
        finally:
            process.kill()
            os.close(terminal)
            os.close(inside)
    assert (tmp_path / "lines").read_text().splitlines() == list(TYPED.values())
