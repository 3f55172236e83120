"""Python frames in every tool, judged by the stacks that the program takes of itself."""

import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

import bpfload
from bpfload.stacks.python import news
from guests.pythons import conda, python
from tests.record.helpers import perf

pytestmark = pytest.mark.root

SCENES = Path(__file__).with_name("scenes.py")
DEBIAN = "/usr/bin/python3"  # static, stripped, and not position-independent
VERSIONS = [f"3.{minor}" for minor in range(10, 15)]
ACCESS = 'syscalls:sys_enter_access filename:string if filename ~ "/scene/*"'
HANDLER = """
from bpfload.script import emit, on, user_stack

@on("syscalls:sys_enter_access")
def seen(filename):
    if filename.startswith("/scene/"):
        emit(path=filename, stack=user_stack())
"""
FULL_HANDLER = """
from bpfload.script import emit, on, task, user_stack

@on("syscalls:sys_enter_getpgid")
def seen():
    {}
    emit(stack=user_stack(), {})
""".format(
    "; ".join(f"t{n} = task.comm" for n in range(24)), ", ".join(f"t{n}=t{n}" for n in range(24))
)


@pytest.fixture(autouse=True)
def workplace(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PERF_BUILDID_DIR", str(tmp_path / "cache"))


@pytest.fixture
def scenes(compile_native):
    """The arguments of an interpreter."""
    library = compile_native("middle.c", "-shared", "-fPIC", "-fno-omit-frame-pointer")
    return ["-S", SCENES, library, "expected"]


def expected():
    stacks = dict(map(json.loads, Path("expected").read_text().splitlines()))
    assert len(stacks) == 15
    return stacks


def in_python(stack):
    return [[f["symbol"], f["file"], f["line"]] for f in stack if f.get("language") == "python"]


def by_scene(pairs):
    return {path.removeprefix("/scene/"): s for path, s in pairs if path.startswith("/scene/")}


def traced(cli, *command):
    cli("trace", "-k", "--json", "-e", "access", "-o", "calls", "--", *command)
    rows = map(json.loads, Path("calls").read_text().splitlines())
    return by_scene((r["args"]["filename"], r["stack"]) for r in rows if r["kind"] == "syscall")


def assert_equal(stacks):
    assert {scene: in_python(stack) for scene, stack in stacks.items()} == expected()


def assert_in_place(stacks):
    """Each run of Python frames has taken the place of the native frame that runs it."""
    names = [frame["symbol"] for frame in stacks["callback"]]
    wanted = ["access", "here", "called_back", "inner_c", "outer_c", "main", "<module>", "_start"]
    assert re.search(".*".join(wanted), " ".join(map(str, names)).replace("__GI___", "")), names
    assert "_PyEval_EvalFrameDefault" not in names


@pytest.mark.parametrize(
    "version",
    [
        *VERSIONS,
        "debian",
        *(pytest.param(f"conda-{version}", marks=pytest.mark.slow) for version in VERSIONS[:-1]),
    ],
)
def test_a_calls_stack_is_pythons_own(cli, scenes, version):
    """A shell starts the interpreter, so nothing is known of it beforehand."""
    kind, _, number = version.rpartition("-")
    program = DEBIAN if version == "debian" else conda(number) if kind else python(number)
    stacks = traced(cli, "sh", "-c", '"$@"; true', "sh", program, *scenes)
    assert_equal(stacks)
    assert_in_place(stacks)


@pytest.mark.parametrize("flags", [(), ("--stack-size", "0")], ids=["copied", "frame pointers"])
def test_probe(cli, scenes, flags):
    result = cli("probe", ACCESS, "--stack", "--json", *flags, "--", DEBIAN, *scenes)
    stacks = by_scene((row["args"]["filename"], row["stack"]) for row in result.rows("hit"))
    assert_equal(stacks)
    if not flags:
        assert_in_place(stacks)


def test_a_handler(cli, scenes):
    Path("seen.py").write_text(HANDLER)
    rows = cli("run", "--json", "seen.py", "--", python("3.12"), *scenes).rows("event")
    assert_equal(by_scene((row["value"]["path"], row["value"]["stack"]) for row in rows))


@pytest.mark.parametrize(("version", "way"), [("3.14", "dwarf"), ("3.10", "fp")])
def test_record(cli, scenes, version, way):
    cli("record", "--call-graph", way, "--off-cpu", "--", python(version), *scenes, 0.02)
    rows, stacks = cli("report", "--json").rows("sample"), list(expected().values())
    for is_wait in (False, True):
        seen = [in_python(row["stack"]) for row in rows if ("reason" in row) == is_wait]
        there = {json.dumps(stack) for stack in seen if stack[:1] == stacks[0][:1]}
        assert there == set(map(json.dumps, stacks))
    lines = perf("script", "-F", "ip,sym", "--no-inline").decode()
    assert f"py::called_back:{SCENES}:{expected()['callback'][1][2]}\n" in lines


@pytest.mark.parametrize(
    "version", ["3.9", *(pytest.param(v, marks=pytest.mark.slow) for v in ("3.14t", "3.15"))]
)
def test_an_unknown_interpreter_gets_native_frames_and_a_note(cli, version):
    program = python(version), "-S", "-c", "import posix; posix.access('/scene/', 0)"
    result = cli("probe", ACCESS, "--stack", "--json", "--", *program)
    (stack,) = (row["stack"] for row in result.rows("hit"))
    assert not in_python(stack) and "_PyEval_EvalFrameDefault" in [f["symbol"] for f in stack]
    assert len(re.findall(r"no Python frames for \S+ \(CPython ", result.stderr)) == 1


def recursion(depth):
    return f"""if 1:
        import posix, sys; sys.setrecursionlimit(5000)
        def down(n): return down(n - 1) if n else posix.access("/scene/", 0)
        down({depth - 2})"""


def test_the_deepest_stack_and_one_beyond_it():
    with bpfload.probe(ACCESS, stacks=True) as query:
        query.spawn([DEBIAN, "-S", "-c", f"{recursion(1024)}; down(1023)"])
        hits = list(query)
    whole, cut = ([str(f) for f in hit.stack if f.language] for hit in hits)
    assert whole == ["down (<string>:3)"] * 1023 + ["<module> (<string>:4)"]
    assert cut == ["down (<string>:3)"] * 1024 and hits[1].stack[-1].language
    assert [hit.stack_complete for hit in hits] == [True, False]


def test_stacks_are_sent_again_once_they_have_been_forgotten(monkeypatch):
    monkeypatch.setattr(news, "MOST_KEPT", 8)
    program = """if 1:
        import os
        for number in range(40):
            os.read(0, 1); exec(f"def f{number}(): os.access('/scene/', 0)\\nf{number}()")"""
    reader, writer = os.pipe()
    with bpfload.probe(ACCESS, stacks=True) as query, open(reader), open(writer, "wb", 0) as pipe:
        query.spawn([DEBIAN, "-S", "-c", program], stdin=reader)
        for number in range(40):
            pipe.write(b"!")
            names = [frame.symbol for frame in next(query).stack if frame.language]
            assert names == [f"f{number}", "<module>", "<module>"]


def test_a_handler_counts_one_line_under_one_key(cli):
    """Whatever is in the register of the frame pointer, and in whichever thread."""
    Path("count.py").write_text(
        "from bpfload.script import *\nby_stack = Counter()\n"
        "@on('syscalls:sys_enter_getppid')\ndef seen(): by_stack[user_stack()] += 1"
    )
    program = """if 1:
        import os, threading
        def work(): os.getppid()
        threads = [threading.Thread(target=work) for _ in range(5)]
        for thread in threads: thread.start()"""
    result = cli("run", "--json", "count.py", "--", DEBIAN, "-S", "-c", program)
    (row,) = result.rows("entry")
    assert row["value"] == 5 and in_python(row["key"])[0] == ["work", "<string>", 3]


def test_an_interpreter_that_a_running_program_has_loaded(compile_native):
    """Its library has another name, its pthread key is a late one, and C made the thread."""
    (library,) = Path("/usr/lib").glob(f"*/lib{Path(DEBIAN).resolve().name}.so.1.0")
    shutil.copy(library, "engine.so")
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "env": {"PYTHONHOME": "/usr"}}
    with subprocess.Popen([compile_native("embedder.c", "-pthread")], **pipes) as process:
        process.stdout.readline()
        with bpfload.probe(ACCESS, stacks=True) as query:
            query.follow(process.pid)
            process.stdin.close()
            (hit,) = query
    names = [frame.symbol for frame in hit.stack if frame.language or "engine" not in frame.dso]
    assert names[names.index("plugin") :][:4] == ["plugin", "<module>", "worker", "start_thread"]


def test_frame_pointers_give_an_extensions_frames(cli, scenes):
    shutil.copy(scenes[2], "middle.so")
    Path("seen.py").write_text(
        "from bpfload.script import *\n@on('inner_c', binary='./middle.so')\n"
        "def seen(): emit(stack=user_stack())"
    )
    program = """if 1:
        import ctypes
        def call(): ctypes.CDLL("./middle.so").outer_c(ctypes.CFUNCTYPE(ctypes.c_int)(int))
        call()"""
    (row,) = cli("run", "--json", "seen.py", "--", DEBIAN, "-S", "-c", program).rows("event")
    stack = row["value"]["stack"]
    assert [frame["symbol"] for frame in stack[:2]] == ["inner_c", "outer_c"]
    assert "libffi" in stack[2]["dso"]
    assert [frame["symbol"] for frame in stack[-2:]] == ["call", "<module>"]


def test_a_handler_that_fills_its_stack_leaves_the_walker_room(cli):
    Path("full.py").write_text(FULL_HANDLER)
    result = cli("run", "--json", "full.py", "--", DEBIAN, "-S", "-c", "import os; os.getpgid(0)")
    assert in_python(result.rows("event")[0]["value"]["stack"]) == [["<module>", "<string>", 1]]


@pytest.mark.slow
@pytest.mark.guest
@pytest.mark.parametrize(
    "words",
    [
        "record --call-graph fp --off-cpu -N -F 99",
        "trace -k -e getpgid",
        "probe __x64_sys_getpgid --stack --stack-size 0",
        f"probe -x {DEBIAN} _PyTime_gmtime --stack --stack-size 0",
        "run full.py",
    ],
    ids=["record", "trace", "kprobe", "uprobe", "handler"],
)
def test_all_processes(cli, words):
    """Each has the walker in another kind of program. The interpreter starts afterwards."""
    work = "posix.getpgid(0); time.sleep(.1); time.gmtime(0)"
    program = f"import posix, time\ndef f(): {work}\nf()"
    Path("full.py").write_text(FULL_HANDLER)
    result = cli(*words.split(), "-a", "--", "sh", "-c", f'{DEBIAN} -S -c "{program}"; true')
    text = cli("report", "--folded", "--no-inline").stdout if "record" in words else str(result)
    assert re.search(r"\bf +\(?<string>:2", text)
