"""Where -x is left out. Each function has a number of its own, so a hit shows which it was."""

import os
import subprocess
import sys

import pytest

import bpfload
from support import require

pytestmark = [pytest.mark.root, pytest.mark.filterwarnings("error::bpfload.BpfWarning")]

LIBRARY = """#include <sys/sdt.h>
__attribute__((noipa)) static int private_twin(int n) { return n; }
__attribute__((noipa)) static int also_in_program(int n) { return n; }
int ONLY(int n) {
    STAP_PROBE1(lib, ONLY, NUMBER); STAP_PROBE(lib, twin); STAP_PROBE1(all, shared, NUMBER);
    return private_twin(NUMBER) + also_in_program(NUMBER) + n NEXT;
}
"""
PROGRAM = """#include <stdio.h>
#include <sys/sdt.h>
__attribute__((noipa)) int also_in_program(int n) { return n; }
__attribute__((noipa)) int only_in_program(int n) { return n; }
int only_in_near(int);
int main(void) {
    STAP_PROBE1(all, shared, 5);
    puts("ready"), fflush(stdout), getchar();
    return !(only_in_program(1) + also_in_program(2) + only_in_near(3));
}
"""
QUIET = {"stdin": subprocess.DEVNULL, "stdout": subprocess.DEVNULL}


def build(folder, name, source, *flags):
    (folder / f"{name}.c").write_text(source)
    command = [require("gcc"), "-g", "-O1", f"{name}.c", "-o", name, "-L.", *flags]
    subprocess.run(command, cwd=folder, check=True)


def build_library(folder, name, number, following="", *flags):
    macros = [f"-DONLY=only_in_{name}", f"-DNUMBER={number}", f"-DNEXT={following}"]
    source = "int only_in_far(int);\n" + LIBRARY
    build(folder, f"lib{name}.so", source, "-shared", "-fPIC", *macros, *flags)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """app needs libnear, which needs libfar. other/ has a second libfar."""
    folder = tmp_path_factory.mktemp("linked")
    (folder / "other").mkdir()
    build_library(folder, "far", 20)
    build_library(folder / "other", "far", 30)
    rpath = "-Wl,--enable-new-dtags,-rpath,$ORIGIN"
    build_library(folder, "near", 10, "+ only_in_far(4)", "-lfar", rpath)
    build(folder, "app", PROGRAM, "-lnear", rpath)
    return folder


def seen(definitions, argv, **options):
    with bpfload.probe(*definitions) as query:
        query.spawn(argv, **QUIET, **options)
        return [value for hit in query for value in hit.args.values()]


def test_the_program_its_libraries_and_theirs(folder):
    definitions = ["only_in_program n", "only_in_near n", "only_in_far n", "app.c:3 n"]
    assert sorted(seen(definitions, ["./app"], cwd=folder)) == [1, 2, 3, 4]


def test_the_commands_environment_decides(folder):
    env = {"PATH": str(folder), "LD_LIBRARY_PATH": str(folder / "other")}
    assert seen(["only_in_far%return $retval"], ["app"], env=env) == [30 + 30 + 4]


def test_a_script_stands_for_its_interpreter(folder, tmp_path):
    (tmp_path / "script").write_text("#!/usr/bin/env app\n")
    (tmp_path / "script").chmod(0o755)
    assert seen(["only_in_program n"], [tmp_path / "script"], env={"PATH": str(folder)}) == [1]


def test_the_program_wins_and_a_warning_names_the_others(folder):
    with pytest.warns(bpfload.BpfWarning, match=r"in \S+/app, and not in \S+libnear.so"):
        assert seen(["also_in_program n"], [folder / "app"]) == [2]


def test_two_libraries_are_a_choice_for_the_user_and_nothing_runs(cli, folder):
    result = cli("probe", "private_twin", "--", folder / "app", status=1)
    assert f"try: -x {folder}/libnear.so or -x {folder}/libfar.so" in result.stderr
    assert result.stdout == ""


def test_a_usdt_mark_is_looked_for_likewise(folder):
    app = [folder / "app"]
    assert seen(["usdt:lib:only_in_far arg0", "usdt:*:*_near arg0"], app) == [10, 20]
    with pytest.warns(bpfload.BpfWarning, match=r"in \S+/app, and not in \S+libnear.so"):
        assert seen(["usdt:all:shared arg0"], app) == [5]
    with pytest.raises(bpfload.ResolveError, match=r"-x \S+libnear.so or -x \S+libfar.so"):
        seen(["usdt:lib:twin"], app)
    for typed in ("usdt:lib:only_in_fra", "usdt:postgresql:only_in_far"):
        with pytest.raises(bpfload.ResolveError, match="try: usdt:lib:only_in_far"):
            seen([typed], app)


def test_what_is_nowhere(folder):
    with bpfload.probe("only_in_porgram") as query:
        with pytest.raises(bpfload.FunctionNotFound, match=r"(?s)libraries.*try: only_in_program"):
            query.spawn([folder / "app"])
        with pytest.raises(bpfload.FunctionNotFound, match="in the kernel"):
            query.attach()
        with pytest.raises(bpfload.UsageError, match="cannot run"):
            query.spawn([folder / "absent"])


@pytest.mark.parametrize("binary", [None, "libfar"])
def test_a_process_has_the_libraries_that_it_maps(cli, folder, binary, monkeypatch):
    env = {**os.environ, "LD_LIBRARY_PATH": str(folder / "other")}
    monkeypatch.setenv("LD_LIBRARY_PATH", str(folder))  # so to us, libfar is the first one
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with (
        subprocess.Popen([folder / "app"], env=env, **pipes) as app,
        bpfload.probe("only_in_far%return $retval", binary=binary) as query,
    ):
        app.stdout.readline()
        if not binary:
            [site] = cli("sites", "--json", "only_in_far", "-p", app.pid).rows()
            assert "other/libfar.so.c" in site["file"]
        query.follow(app.pid)
        app.stdin.close()
        assert [hit.args["retval"] for hit in query] == [30 + 30 + 4]


@pytest.mark.slow  # in a guest, searching the kernel's debug info takes a minute
@pytest.mark.guest("6.1")
def test_the_kernel_comes_first_and_shares_a_query_with_the_program(compile_native):
    program = compile_native(
        """#include <unistd.h>
        __attribute__((noipa)) int ksys_write(int fd) { return fd; }
        __attribute__((noipa)) int only_in_program(int n) { return write(n, "", 0); }
        int main(void) { return ksys_write(5) + only_in_program(77); }"""
    )
    with pytest.warns(bpfload.BpfWarning, match="ksys_write in the kernel, and not in"):
        assert seen(["ksys_write fd", "only_in_program n"], [program]) == [77, 77]


def test_a_command_that_only_starts_the_program(folder):
    with pytest.raises(bpfload.BpfError, match="env is most likely there to start") as raised:
        seen(["only_in_program n"], ["env", "./app"], cwd=folder)
    assert raised.value.remedy.startswith("-x")


FORKS = """import ctypes, os, sys
if not os.fork():
    far = ctypes.CDLL(sys.argv[1])
    print(flush=True), sys.stdin.read(), far.only_in_far(6), os._exit(0)
os.wait()
"""


def test_a_library_that_only_a_worker_has_loaded_and_code_in_python(folder):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", FORKS, folder / "libfar.so"], **pipes) as server:
        server.stdout.readline()
        for point in ("make_the_page", "app.py:5"):
            with pytest.raises(bpfload.BpfError, match="the interpreter runs it"):
                bpfload.probe(point, pid=server.pid)
        with bpfload.probe("only_in_far n", "usdt:lib:only_in_far arg0", pid=server.pid) as query:
            query.follow(server.pid)
            server.stdin.close()
            assert [value for hit in query for value in hit.args.values()] == [6, 20]
