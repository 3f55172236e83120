"""`sites` with no point, and `sites -l`, beside nm, readelf and the kernel's own lists."""

import re
import subprocess
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.host import tracefs
from bpfload.sites import catalogue
from support import require
from tests.sites.helpers import build
from tests.sites.hooks import hooks_program


def points(glob="*", **options):
    return [offer.point for offer in bpfload.find_points(glob, **options)]


@pytest.mark.parametrize("flags", ["", "-g0"])
@pytest.mark.filterwarnings("ignore:inlined copies")
def test_a_binary_offers_its_symbols_and_its_marks(flags):
    program = hooks_program(f"gcc -O0 {flags}")
    symbols = subprocess.check_output([require("nm"), program], text=True)
    notes = subprocess.check_output([require("readelf"), "-n", program], text=True)
    marks = {f"usdt:{p}:{n}" for p, n in re.findall(r"Provider: (\w+)\s+Name: (\w+)", notes)}
    listed = points(binary=program)
    assert listed == [*sorted(marks), *sorted(re.findall(r" [Tt] (\w+)", symbols))]
    assert all(bpfload.find_sites(point, binary=program) for point in listed)


def test_text_and_json(cli):
    program = hooks_program()
    lines = cli("sites", "-x", program).stdout.splitlines()
    assert {
        "usdt:shop:refund  (s64 arg0)",
        "main  (int count, char **words) -> int",
        "several  (int count, ...)",
        "cold_page  ()",  # it is inlined everywhere
        "_start",
    } <= set(lines)
    (row,) = cli("sites", "--json", "-x", program, "-l", "sev*").rows()
    assert row == {
        "kind": "point", "hook": "function", "point": "several", "returns": "void",
        "args": [{"name": "count", "type": "int"}], "variadic": True,
    }  # fmt: skip


@pytest.mark.parametrize(
    ("glob", "expected"),
    [
        ("s[ae]l*", ["usdt:bank:sale", "usdt:shop:sale", "sell"]),
        ("usdt:shop:*", ["usdt:shop:refund", "usdt:shop:sale"]),
        ("usdt:ref*", ["usdt:shop:refund"]),
        ("bank:*", ["usdt:bank:sale"]),
        ("ten", ["ten"]),
        ("", []),
    ],
)
def test_globs(glob, expected):
    assert points(glob, binary=hooks_program()) == expected


@pytest.mark.parametrize("flags", ["", "-g0"])
def test_scoped_names(compile_native, flags):
    source = "namespace shop { struct Order { int pay(); }; int Order::pay() { return 1; } }"
    program = compile_native(
        f"{source} int main() {{}}", *flags.split(), compiler="g++", suffix=".cc"
    )
    for glob in ("pa*", "Order::*", "shop::Order::pay"):
        assert points(glob, binary=program) == ["shop::Order::pay"]


def test_a_kept_list_is_the_same_and_is_not_read_again(monkeypatch, tmp_path):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(catalogue, "_CACHE_FROM", 1)
    first = bpfload.find_points(binary=hooks_program())
    assert points(binary=build("inlined.c", "gcc -O2")) != [offer.point for offer in first]
    monkeypatch.delattr(catalogue, "_read_functions")
    assert bpfload.find_points(binary=hooks_program()) == first


def test_a_process_offers_its_program(cli, compile_native):
    program = compile_native("#include <stdio.h>\nint main(void) { return getchar(); }")
    with subprocess.Popen([program], stdin=subprocess.PIPE) as process:
        assert cli("sites", "-p", process.pid, "-l", "ma*").stdout == "main  () -> int\n"


@pytest.mark.root
def test_the_kernel():
    found = {offer.point: offer for offer in bpfload.find_points("*_open*")}
    events = [name for name in tracefs.read("available_events").split() if "_open" in name]
    assert [point for point, offer in found.items() if offer.hook == "tracepoint"] == sorted(events)
    kallsyms = Path("/proc/kallsyms").read_text()
    lasting = re.sub(r"_sinittext\n.*_einittext\n", "\n", kallsyms, flags=re.S)
    names = set(re.findall(r" [TtWw] (?!__pfx_|__cfi_)(\w*_open\w*)\s", lasting))
    assert names <= found.keys()
    assert all(point in lasting for point in found.keys() - set(events))
    assert found["vfs_open"].args == (("path", "const struct path *"), ("file", "struct file *"))


def test_another_machines_kernel(cli, mini_kernel):
    rows = cli("sites", "--json", "--vmlinux", mini_kernel.vmlinux, "-l", "*lseek").rows()
    assert "null_lseek" in [row["point"] for row in rows]
    assert "vfs_llseek" not in [row["point"] for row in rows]


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("-x {program} -l ale", "try: '*ale*'"),
        ("-m no_such_module", "is not loaded"),
        ("-p 2147483000", "cannot find the program"),
        ("{program}", "try: -x"),
        ("-x {program} -l main --vars", "need a point"),
    ],
)
def test_refusals(cli, words, said):
    result = cli("sites", *words.format(program=hooks_program()).split(), status=None)
    assert result.returncode and said in result.stderr
