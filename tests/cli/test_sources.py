"""What may be named as OBJ, and when a source is compiled again."""

import gzip
import shutil

import pytest

import bpfload
from bpfload.errors import FormatError
from bpfload.testing import Sandbox
from support import require

SOURCE = """
#include "answer.h"
__attribute__((section("raw_tp"))) int f(void *ctx) { int class = ANSWER; return class; }
"""


def answer(path):
    return Sandbox(path).call("f")


@pytest.fixture
def source(tmp_path):
    (tmp_path / "x.c").write_text(SOURCE)
    return tmp_path / "x.c"


def header(folder, value):
    folder.mkdir(exist_ok=True)
    (folder / "answer.h").write_text(f"#define ANSWER {value}\n")
    return str(folder)


def test_a_capital_c_is_still_c(source, tmp_path, cli):
    """clang would take it for C++, where `class` is a keyword."""
    header(tmp_path, 42)
    path = source.rename(tmp_path / "x.C")
    assert answer(path) == 42
    assert "r0 = 42" in cli("disasm", path).stdout
    assert "result: 42" in cli("step", path).stdout


@pytest.mark.parametrize("name", ["x", "x.elf", "x.c", "x.s"])
def test_an_object_may_have_any_name(compile_bpf, tmp_path, name):
    whole = compile_bpf(SOURCE.replace('#include "answer.h"', "#define ANSWER 7"))
    assert answer(shutil.copy(whole, tmp_path / name)) == 7


@pytest.mark.parametrize(
    ("name", "data", "words"),
    [
        ("x.c.txt", SOURCE.encode(), "it is text.*in .c for C"),
        ("x.bpf", SOURCE.encode(), "it is text.*in .c for C"),
        ("x.S", b"#define ONE 1\nr0 = ONE; exit", "preprocessor.*clang -E"),
        ("x.o.gz", gzip.compress(b"\x7fELF", mtime=0), "compressed.*gunzip"),
        ("x.o", b"", "it is empty"),
        ("x.o", b"\0\1\2", "starts with.*-target bpf"),
    ],
    ids=["text", "no suffix of ours", "preprocessed", "gzip", "empty", "unknown"],
)
def test_another_file_is_called_what_it_is(tmp_path, name, data, words):
    (tmp_path / name).write_bytes(data)
    with pytest.raises(FormatError, match=f"(?s){name} is not an ELF file.*{words}"):
        bpfload.read(tmp_path / name)


def test_bitcode_is_called_what_it_is(compile_bpf):
    with pytest.raises(FormatError, match="without -emit-llvm"):
        bpfload.read(compile_bpf("int f(void) { return 0; }", "-emit-llvm"))


def test_clang_runs_again_only_when_another_header_would_be_read(source, tmp_path, monkeypatch):
    clang, log = tmp_path / "counting-clang", tmp_path / "log"
    clang.write_text(f'#!/bin/sh\necho >>"{log}"\nexec {require("clang")} "$@"\n')
    clang.chmod(0o755)
    monkeypatch.setenv("CLANG", str(clang))

    def outcome():
        return answer(source), len(log.read_text())

    monkeypatch.setenv("CPATH", header(tmp_path / "one", 1))
    assert [outcome(), outcome()] == [(1, 1), (1, 1)]
    monkeypatch.setenv("CPATH", header(tmp_path / "two", 2))
    assert outcome() == (2, 2)
    header(tmp_path, 3)
    assert [outcome(), outcome()] == [(3, 3), (3, 3)]


@pytest.mark.parametrize("name", ["a b#$:é", "back\\slash", "new\nline"])
def test_a_changed_header_is_seen_in_any_folder(source, tmp_path, monkeypatch, name):
    for value in (1, 2):
        monkeypatch.setenv("BPFLOAD_CFLAGS", f"-I'{header(tmp_path / name, value)}'")
        assert answer(source) == value


def test_a_header_gets_the_kernels_types_even_with_no_cache(source, tmp_path, monkeypatch):
    require("bpftool", "/sys/kernel/btf/vmlinux")
    (tmp_path / "answer.h").write_text(
        '#include "vmlinux.h"\n#define ANSWER sizeof(struct list_head)'
    )
    monkeypatch.setenv("XDG_CACHE_HOME", "/dev/null")
    assert answer(source) == 16
