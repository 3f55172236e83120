"""What users build on. A line may be added to surface.txt, but never changed or removed.

`UPDATE_SURFACE=1 pytest tests/api` adds the new ones.
"""

import importlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import pytest

from bpfload.cli.main import build_parser
from support import CHECKOUT

SNAPSHOT = Path(__file__).with_name("surface.txt")
# Of these, only what the manual describes is promised.
PARTLY_PUBLIC = {
    "ObjectSpec": ("path", "programs", "maps", "variables", "license", "byte_order"),
    "Plan": ("spec", "programs", "attachments", "maps", "warnings", "assumptions"),
    "Target": (),
    "PerfData": ("in_file_order", "close"),
    "Profile": ("totals", "arguments"),
    "Insn": ("opcode", "dst", "src", "offset", "imm", "why"),
}


def check(prefix, lines):
    known = set(SNAPSHOT.read_text().splitlines())
    found = {f"{prefix} {line}" for line in lines}
    if os.environ.get("UPDATE_SURFACE"):
        known |= found
        SNAPSHOT.write_text("".join(f"{line}\n" for line in sorted(known)))
    promised = {line for line in known if line.startswith(prefix + " ")}
    assert not promised - found, "a promise to users is broken"
    assert not found - promised, "the surface has grown; if that is meant, see this file's head"


def parameters(name, function):
    yield name
    for place, (key, parameter) in enumerate(inspect.signature(function).parameters.items()):
        position = "" if parameter.kind == parameter.KEYWORD_ONLY else f" #{place}"
        optional = "" if parameter.default is parameter.empty else " optional"
        if key != "self":
            yield f"{name}({key}){position}{optional}"


def members(name, value):
    if inspect.isfunction(value):
        yield from parameters(name, value)
        return
    yield name
    if not inspect.isclass(value) or value.__name__ == "Helper":
        return
    for key in PARTLY_PUBLIC.get(value.__name__, vars(value)):
        if not key.startswith("_"):
            yield from members(f"{name}.{key}", inspect.getattr_static(value, key))


def test_python():
    lines = []
    for name in ("bpfload", "bpfload.asm", "bpfload.testing", "bpfload.bcc"):
        module = importlib.import_module(name)
        for key in module.__all__:
            lines += members(f"{name}.{key}", getattr(module, key))
    check("python", lines)


def test_flags():
    [commands] = build_parser()._subparsers._group_actions
    lines = [
        f"{name} {flag}" + " VALUE" * (action.nargs != 0)
        for name, parser in commands.choices.items()
        for action in parser._actions
        for flag in action.option_strings
    ]
    check("flag", lines)


@pytest.mark.root
def test_json_rows(compile_bpf, compile_native, cli, tmp_path):
    shop, examples = compile_native(CHECKOUT / "examples/demo/shop.c"), CHECKOUT / "examples"
    opens, sizes = (compile_bpf(examples / f"{name}.bpf.c") for name in ("opens", "syscalls"))
    (tmp_path / "one.s").write_text("r0 = 1\nexit\n")
    busy = ["sh", "-c", "i=0; while [ $i -lt 50000 ]; do i=$((i + 1)); done"]
    cli("record", "-g", "--", *busy, cwd=tmp_path)
    sale = f"on_sale=args=struct;exec={shop};e=charge item=order->item:string order->price"
    lines = []
    for command, *arguments in (
        ("run", opens, "--sites", "--", shop),
        ("run", sizes, "--interval", "0.01", "--", "sleep", "0.1"),
        ("run", compile_bpf(examples / "demo/sales.bpf.c"), "--attach", sale, "--", shop),
        ("check", opens),
        ("inspect", opens),
        ("probe", "-x", shop, "charge order->price", "--", shop),
        ("probe", "-x", shop, "charge", "--hist", "order->price", "--", shop),
        ("sites", "-x", shop, "charge order->price"),
        ("sites", "-x", shop, "serve", "--lines"),
        ("trace", "-S", "-o", "/dev/stdout", "--", "true"),
        ("report",),
        ("step", "one.s"),
        ("doctor",),
    ):  # fmt: skip
        rows = cli(command, "--json", *arguments, cwd=tmp_path).rows()
        assert rows, command
        lines += [f"{command} {row['kind']}.{field}" for row in rows for field in row]
    check("json", [line for line in lines if not line.endswith(".kind")])


def test_importing_makes_no_bpf_call_and_loads_nothing_heavy():
    script = "import sys, bpfload; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert [name for name in loaded if name.startswith(("bpfload.", "elftools", "ctypes"))] == [
        "bpfload._version"
    ]


def test_completion_offers_commands_and_flags(cli):
    script = cli("completion", "bash").stdout
    for words, expected in (("bpfload tra", "trace"), ("bpfload run --no-g", "--no-guard")):
        ask = f"COMP_WORDS=({words}); COMP_CWORD={words.count(' ')}; _shtab_bpfload"
        shell = ["bash", "-c", f'{script}\n{ask}; echo "${{COMPREPLY[@]}}"']
        assert subprocess.check_output(shell, text=True).split() == [expected]


def test_every_commands_help_has_examples():
    [commands] = build_parser()._subparsers._group_actions
    for name, parser in commands.choices.items():
        assert f"bpfload {name}" in parser.format_help().partition("examples:")[2], name
