"""What users build on. A line may be added to surface.txt, but never changed or removed.

`UPDATE_SURFACE=1 pytest tests/api` adds the new ones.
"""

import os
import subprocess
import sys
from pathlib import Path

import pytest

import bpfload
from bpfload.cli.main import build_parser
from bpfload.trace import events
from support import CHECKOUT, require
from support.cli import BPFLOAD
from tests.api.python_names import python_surface

SNAPSHOT = Path(__file__).with_name("surface.txt")
# The fields that hold objects of our own making, and not the traced program's values.
NESTED = {"stack", "buckets", "writes", "waker", "site.args"}
# Makes the rows and fields that appear only now and then.
RARE = r"""
#include <signal.h>
#include <unistd.h>
__attribute__((noipa)) void say(const char *text) {}
static void leave(int number) { _exit(0); }
int main(void)
{
    char text[] = "more than fits";
    for (int i = 0; i < 5000; i++)
        say(text);
    access((char *)8, 0), write(2, text, 4);
    signal(SIGUSR1, (void *)say), raise(SIGUSR1), signal(SIGSEGV, leave);
    return *(volatile int *)8;
}
"""


def check(prefix, lines):
    known = set(SNAPSHOT.read_text().splitlines())
    found = {f"{prefix} {line}" for line in lines}
    if os.environ.get("UPDATE_SURFACE"):
        known |= found
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(known)))
    promised = {line for line in known if line.startswith(prefix + " ")}
    assert not promised - found, "a promise to users is broken"
    assert not found - promised, "the surface has grown; if that is meant, see this file's head"


def test_python():
    check("python", python_surface())


@pytest.mark.parametrize(
    "breakage",
    [
        lambda patch: patch.delattr(bpfload.Session, "follow"),
        lambda patch: patch.delattr(bpfload.Reader, "__aiter__"),
        lambda patch: patch.delattr(events, "Lost"),
        lambda patch: patch.setattr(events.Exit, "_fields", events.Exit._fields[::-1]),
        lambda patch: patch.setattr(bpfload.Session, "wait", lambda self, seconds=None: 0),
        lambda patch: patch.setattr(bpfload.Session.wait, "__defaults__", (0,)),
        lambda patch: patch.setattr(bpfload.PerfData, "__init__", lambda self: None),
    ],
    ids=["method", "protocol", "class", "order", "argument", "default", "constructor"],
)
def test_a_break_is_noticed(monkeypatch, breakage):
    monkeypatch.delenv("UPDATE_SURFACE", raising=False)
    breakage(monkeypatch)
    with pytest.raises(AssertionError, match="promise to users is broken"):
        test_python()


def test_flags():
    [commands] = build_parser()._subparsers._group_actions
    lines = []
    for name, parser in commands.choices.items():
        for action in parser._actions:
            for flag in action.option_strings or ["ARGUMENT"]:
                lines.append(f"{name} {flag}" + " VALUE" * (action.nargs != 0))
                lines += [f"{name} {flag}={choice}" for choice in action.choices or ()]
    check("flag", lines)


def fields(row):
    for field, value in row.items():
        name = f"{row['kind']}.{field}"
        if field != "kind":
            yield name
        if field == "stacks":
            value = [frame for frames in value.values() for frame in frames]
        elif not NESTED & {field, name}:
            continue
        for item in value if isinstance(value, list) else [value or {}]:
            yield from (f"{name}.{key}" for key in item)


@pytest.mark.root
def test_json_rows(compile_bpf, compile_native, cli, tmp_path):
    shop, examples = compile_native(CHECKOUT / "examples/demo/shop.c"), CHECKOUT / "examples"
    opens, sizes = (compile_bpf(examples / f"{name}.bpf.c") for name in ("opens", "syscalls"))
    rare, sundry = compile_native(RARE, "-w"), compile_bpf("sundry.bpf.c")
    (tmp_path / "one.s").write_text("*(u8 *)(r10 - 1) = 1\nr0 = 1\nexit\n")
    busy = "i=0; while [ $i -lt 20000 ]; do i=$((i + 1)); done; sleep 0.02; exit"
    cli("record", "-g", "--off-cpu", "--", "sh", "-c", busy, cwd=tmp_path)
    sale = f"on_sale=args=struct;exec={shop};e=charge item=order->item:string order->price"
    # The reader is stopped while the buffer overflows.
    flood = ["--", "sh", "-c", 'kill -STOP $PPID; "$0"; kill -CONT $PPID', rare]
    lines = []
    for command, *arguments in (
        ("run", opens, "--sites", "--", shop),
        ("run", sizes, "--interval", "0.01", "--", "sleep", "0.1"),
        ("run", compile_bpf(examples / "demo/sales.bpf.c"), "--attach", sale, "--", shop),
        ("run", sundry, f"--attach=note={rare}:say", "--pages=1", "--events=out=struct key",
         *flood),
        ("check", opens),
        ("inspect", sundry),
        ("probe", "-x", rare, "say text", "--string-size=4", "-g", "--buffer-size=65536", *flood),
        ("probe", "-x", rare, "say", "--count-by=text,$stack", "--string-size=4", "--stack-size=0",
         "--hist=$cpu", "--", rare),
        ("calls", "-x", shop, "serve", "--", shop),
        ("sites", "-x", shop, "charge order->price"),
        ("sites", "-x", shop, "serve", "--lines"),
        ("sites", "-x", shop, "-l", "charge"),
        ("trace", "-S", "-o", "/dev/stdout", "--", rare, "longer than a string may be" * 9),
        ("trace", "--stack", "-y", "-e", "write", "-o", "/dev/stdout", "--", rare),
        ("report",),
        ("step", "one.s"),
        ("step", "-q", sundry),
    ):  # fmt: skip
        rows = cli(command, "--json", *arguments, cwd=tmp_path).rows()
        assert rows, command
        lines += [f"{command} {field}" for row in rows for field in fields(row)]
    # With privilege, doctor would try to load fentry and LSM programs.
    powerless = [require("setpriv"), "--bounding-set=-all", "--inh-caps=-all", *BPFLOAD]
    rows = cli("doctor", "--json", program=powerless, status=1).rows()
    check("json", lines + [f"doctor {field}" for row in rows for field in fields(row)])


def test_importing_makes_no_bpf_call_and_loads_nothing_heavy():
    script = "import sys, bpfload; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if name.startswith(("bpfload.", "elftools", "ctypes"))] == [
        "bpfload._version"
    ]
