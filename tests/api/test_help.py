"""The examples in each command's --help are accepted, and with stand-ins for their files, work."""

import os
import re
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from bpfload.cli.main import COMMANDS, build_parser
from support import CHECKOUT, GUEST, kernel, require
from support.mini_kernel import mini_kernel
from tests.planner.helpers import HEAD

# These trace everything, probe a system library, or try what the kernel allows.
FOR_A_GUEST = re.compile(r" -a\b|-x libc|doctor")
FOR_OTHER_SHELLS = re.compile(r"completion (zsh|tcsh)")
COUNT = 'long calls;\nSEC("raw_tp/sys_enter") int on_entry(void *ctx) { return !++calls; }'
SOURCES = {
    "count.bpf.c": COUNT,
    "probe.bpf.c": COUNT,
    "latency.bpf.c": COUNT.replace("raw_tp/sys_enter", "kprobe"),
    "opens.bpf.c": """char first;
        SEC("uprobe/./app:handle") int on_open(long *registers)
        { return bpf_probe_read_user(&first, 1, (void *)registers[13]); }""",
    "filter.c": COUNT
    + """struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 8); __type(key, int);
                  __type(value, int); } wanted SEC(".maps");""",
}


def examples(name):
    parser = build_parser([name] if name else [])
    if name:
        parser = parser._subparsers._group_actions[0].choices[name]
    lines = parser.format_help().partition("examples:\n")[2].splitlines()
    return [line.strip() for line in lines if "COMMAND" not in line]


@pytest.mark.parametrize("name", ["", *COMMANDS])
def test_every_command_has_examples_that_it_accepts(name):
    assert any(f"bpfload {name}" in line for line in examples(name))
    for line in examples(name):
        for call in re.findall(r"bpfload ((?:'[^']*'|[^|>)'])*)", line):
            words = shlex.split(call.partition(" -- ")[0])
            parser = build_parser(words[:1], words[1:])
            assert "--help" in words or parser.parse_args(words).subcommand == words[0]


@pytest.fixture(scope="module")
def folder(tmp_path_factory, compile_bpf, compile_native, libbpf_tools):
    folder = tmp_path_factory.mktemp("help")
    for name, source in SOURCES.items():
        (folder / name).write_text(HEAD + source)
        shutil.copy(compile_bpf(HEAD + source), (folder / name).with_suffix(".o"))
    shutil.copy(libbpf_tools["opensnoop"], folder / "opensnoop.bpf.o")
    shutil.copy(compile_native(CHECKOUT / "examples/demo/server.c"), folder / "app")
    (folder / "Makefile").write_text("all:\n\t@true\n")
    for name in ("count.s", "sum.s"):
        (folder / name).write_text(".section raw_tp\nr0 = *(u8 *)(r1 + 2)\nexit\n")
    if not GUEST:
        (folder / "vmlinux").symlink_to(kernel().vmlinux)
        (folder / "vmlinux-arm64").symlink_to(mini_kernel("aarch64").vmlinux)
        subprocess.run([require("git", "jq", "dot", "perf"), "init", "-q", folder], check=True)
    return folder


def every_example():
    for line in dict.fromkeys(line for name in ("", *COMMANDS) for line in examples(name)):
        if not FOR_OTHER_SHELLS.search(line):
            in_guest = [pytest.mark.guest("6.12")] if FOR_A_GUEST.search(line) else []
            yield pytest.param(line, marks=in_guest)


@pytest.mark.root
@pytest.mark.slow
@pytest.mark.parametrize("line", list(every_example()))
def test_it_works(folder, line):
    """In order: `report` reads what `record` wrote."""
    line, is_trace = line.removeprefix("sudo "), "bpfload trace" in line
    if re.search(r" -p \d| -a\b", line):  # these need something to trace, and an end
        line = re.sub(r"-p \d+", "-p $!", line) + (
            " --max-events 1" if is_trace else " --duration 1"
        )
        line = f"while sleep 0.1; do :; done >/dev/null 2>&1 & trap 'kill $!' EXIT; {line}"
    done = subprocess.run(
        ["bash", "-o", "pipefail", "-c", line],
        cwd=folder, stdin=subprocess.DEVNULL, capture_output=True, text=True, timeout=100,
        env=os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}"},
    )  # fmt: skip
    assert done.returncode == 0, done.stderr
