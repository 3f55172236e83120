"""Each mistake gets a short error that names its place, its cause and a remedy."""

import os
import shutil
import subprocess

import pytest

from support import require
from tests.planner.helpers import HEAD

GOOD = """
const volatile unsigned char small;
const int folded = 1;
struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 2); __type(key, int);
         __type(value, char); } table SEC(".maps");
SEC("syscalls:sys_enter_getpriority") int count(void *ctx) { return small; }
"""


def refusal(cli, *arguments, status=1, **options):
    result = cli(*arguments, status=status, **options)
    assert result.stdout == ""
    assert status == 2 or len(result.stderr.splitlines()) <= 4, result.stderr
    return result.stderr


def test_files_that_are_not_objects(compile_bpf, cli, caller, tmp_path):
    whole = compile_bpf(HEAD + GOOD).read_bytes()
    (tmp_path / "text.o").write_text("hello")
    (tmp_path / "short.o").write_bytes(whole[: len(whole) // 2])
    (tmp_path / "stripped.o").write_bytes(whole)
    subprocess.run([require("llvm-strip"), "--strip-sections", tmp_path / "stripped.o"], check=True)
    os.mkfifo(tmp_path / "fifo.o")
    for path, cause in {
        tmp_path / "text.o": "not an ELF file",
        tmp_path / "short.o": "truncated",
        tmp_path / "stripped.o": "stripped",
        tmp_path / "absent.o": "No such file",
        tmp_path / "fifo.o": "not a regular file",
        caller: "not a BPF object",
    }.items():
        message = refusal(cli, "run", path, "--", "true")
        assert str(path) in message
        assert cause in message


@pytest.mark.root
@pytest.mark.parametrize(
    ("section", "words"),
    [
        ("kprob/vfs_read", ["unknown section", "kprobe"]),
        ("xdp/eth0", ["--attach"]),
        ("syscalls:sys_enter_opnat", ["no tracepoint", "syscalls:sys_enter_openat"]),
        ("tp_btf/sched_swich", ["sched_switch"]),
        ("kprobe/vfs_raed", ["vfs_read"]),
        ("exce=CALLER;e=ask", ["exec"]),
        ("exec=CALLER;e=ask_al", ["ask_all"]),
        ("exec=CALLER;e=ask numbr", ["number"]),
        ("exec=CALLER;e=ask number number b=number c=number d=number", ["args=struct"]),
        ("!e=vfs_read file", ["tail call"]),
        ("uprobe", ["--attach f=BINARY:FUNCTION"]),
        ("lsm/file_open", ["--no-guard"]),
    ],
)
def test_sections(compile_bpf, cli, caller, tmp_path, section, words):
    section = section.replace("CALLER", str(caller))
    path = compile_bpf(HEAD + f'SEC("{section}") int f(void *ctx) {{ return 0; }}')
    message = refusal(cli, "run", path, "--", "touch", tmp_path / "ran")
    place = [] if section == "uprobe" else [section]
    assert all(word in message for word in [str(path), *place, "try:", *words]), message
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("suffix", "flags", "words"),
    [
        ("", ["--set", "smal=1"], ["smal", "try: small"]),
        ("", ["--set", "small=256"], ["small", "out of range"]),
        ("", ["--set", "small=-1"], ["small", "out of range"]),
        ("", ["--set", "folded=2"], ["folded", "volatile"]),
        ("", ["--only", "cout"], ["try: count"]),
        ("", ["--tail", "table[0]=count"], ["table", "PROG_ARRAY"]),
        ("/map:table.value[2]=1/", [], ["out of range", "2 entries"]),
        ("/map:table.value=256/", [], ["out of range"]),
        ("/map:tabel.value=1/", [], ["try: table"]),
    ],
)
def test_options(compile_bpf, cli, suffix, flags, words):
    message = refusal(cli, "run", f"{compile_bpf(HEAD + GOOD)}{suffix}", *flags, "--", "true")
    assert all(word in message for word in words), message


@pytest.mark.parametrize("flags", [[], ["--set", "small", "-a"], ["-p", "1", "--", "true"]])
def test_usage_errors_have_status_2(compile_bpf, cli, flags):
    assert "usage:" in refusal(cli, "run", compile_bpf(HEAD + GOOD), *flags, status=2)


@pytest.mark.parametrize(
    ("words", "remedy"),
    [
        (["trace", "--sumary", "-a"], "try: --summary"),
        (["probe", "f", "-p", "my server"], "try: -p \"$(pgrep -o 'my server')\""),
        (["probe", "f", "-p", "12 13"], "try: one positive id"),
    ],
)
def test_a_usage_error_is_short_and_has_a_remedy(cli, words, remedy):
    _usage, _complaint, last = cli(*words, status=2).stderr.splitlines()
    assert remedy in last


def test_an_unknown_flag_shows_the_usage_of_its_own_command(cli):
    assert "usage: bpfload inspect" in cli("inspect", "--bogus", "x.o", status=2).stderr
    assert "--bogus" in cli("--bogus", "inspect", "x.o", status=2).stderr


@pytest.mark.root
def test_without_privilege(compile_bpf, cli):
    from support.cli import BPFLOAD

    powerless = [require("setpriv"), "--bounding-set=-all", "--inh-caps=-all", *BPFLOAD]
    message = refusal(cli, "run", compile_bpf(HEAD + GOOD), "--", "true", program=powerless)
    assert "CAP_BPF" in message


@pytest.mark.root
def test_a_kernel_without_kprobes(compile_bpf, cli):
    if os.path.exists("/sys/bus/event_source/devices/kprobe"):
        pytest.skip("this kernel has kprobes")
    path = compile_bpf(HEAD + 'SEC("kprobe/vfs_read") int f(void *ctx) { return 0; }')
    message = refusal(cli, "run", path, "--", "true")
    assert all(word in message for word in (str(path), "kprobe/vfs_read", "CONFIG_KPROBE")), message


def test_a_compile_error_is_shown(cli, tmp_path):
    (tmp_path / "x.c").write_text("int f(void) { return undeclared; }\n")
    assert "x.c:1:22: error" in cli("inspect", tmp_path / "x.c", status=1).stderr


def test_either_byte_order_reads_alike(compile_bpf, cli, tmp_path):
    source = """
    #define SEC(name) __attribute__((section(name), used))
    struct { int (*type)[1]; int (*max_entries)[9]; int *key; long *value; } table SEC(".maps");
    struct def { unsigned type, key, value, entries; } old SEC("maps") = {2, 4, 8, 7};
    volatile struct { short a; int b:5; } pair = {0x102, -3};
    SEC("tp/a/b") int f(void *ctx) { return pair.a + (long)&table + (long)&old; }
    """
    rows = {}
    for order in ("bpfel", "bpfeb"):
        shutil.copy(compile_bpf(source, "-target", order), tmp_path / "x.o")
        rows[order] = cli("inspect", "--json", tmp_path / "x.o").rows()
    assert [rows[order][0]["byte_order"] for order in rows] == ["little", "big"]
    for found in rows.values():
        assert {r["name"]: r["max_entries"] for r in found if r["kind"] == "map"} == {
            "table": 9, "old": 7, ".data": 1,
        }  # fmt: skip
        assert [r["value"] for r in found if r["kind"] == "variable"] == [{"a": 0x102, "b": -3}]
    assert "big-endian" in refusal(cli, "check", tmp_path / "x.o")
