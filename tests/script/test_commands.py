"""A script is an object to check, inspect, explain, step, record and trace too."""

import re

import pytest

import bpfload
from tests.script.workload import entries, events, line_of, program, script

SLOW = """
    LIMIT = 4096
    started, by_path, served = Hash(), Counter(), 0

    @on("handle")
    def enter(r):
        started[task.tid] = now()
        by_path[r.path] += 1
        if r.size > LIMIT:
            emit(id=r.id, path=r.path)

    @on("handle%return")
    def leave(r, retval, duration):
        global served
        served += 1
        print(r.id, retval, duration, now() - started.pop(task.tid))
"""


@pytest.fixture
def slow(tmp_path):
    return script(tmp_path, SLOW)


def step(cli, path, handler, *values, flags=("--json",), **options):
    given = [word for value in values for word in ("--arg", value)]
    return cli("step", path, "--program", handler, *given, *flags, "--", program(), **options)


@pytest.mark.root
def test_check_asks_the_verifier_about_each_handler(cli, slow):
    rows = cli("check", "--json", slow, "--", program()).rows("program")
    assert [(row["name"], row["loaded"]) for row in rows] == [("enter", True), ("leave", True)]


def test_inspect_lists_handlers_maps_and_variables(cli, slow):
    slow.write_text(slow.read_text().replace('")\ndef', '", binary=APP)\ndef'))
    result = cli("inspect", "--json", slow)
    assert [row["name"] for row in result.rows("program")] == ["enter", "leave"]
    assert {"started", "by_path", "events"} <= {row["name"] for row in result.rows("map")}
    assert [(row["name"], row["value"]) for row in result.rows("variable")] == [("served", 0)]


def test_explain_has_each_line_above_its_instructions(cli, slow):
    listing = cli("explain", slow, "--only", "enter", "--", program()).stdout
    _, *parts = re.split(r"^ +# \S*script\.py:\d+  (.*)\n", listing, flags=re.MULTILINE)
    under = {}
    for line, code in zip(parts[::2], parts[1::2], strict=True):
        under[line] = under.get(line, "") + code
    assert "bpf_ktime_get_ns" in under["started[task.tid] = now()"]
    assert "lock " in under["by_path[r.path] += 1"]
    assert "4096" in under["if r.size > LIMIT:"]
    assert "bpf_ringbuf_output" in under["emit(id=r.id, path=r.path)"]
    assert all("  # " in line for line in listing.splitlines() if re.match(r" +\d+  ", line))


def test_step_follows_the_lines_that_run(cli, slow):
    def lines(*values):
        shown = step(cli, slow, "enter", *values, flags=()).stdout
        return {int(n) for n in re.findall(r"^ +# \S*script\.py:(\d+)  ", shown, re.MULTILINE)}

    test, sending = line_of(slow, "> LIMIT"), line_of(slow, "emit(")
    assert {test, sending} <= lines("r.size=4097", "r.path=/a")
    assert {test, sending} & lines("r.size=4096", "r.path=/a") == {test}


def test_step_shows_what_the_handler_leaves(cli, slow):
    values = "r.size=9000", "r->path=/upload", "r.id=7", "task.tid=5", "now()=1000"
    result = step(cli, slow, "enter", *values)
    assert events(result) == [{"id": 7, "path": "/upload"}]
    assert entries(result, "started") == {5: 1000}
    assert entries(result, "by_path") == {"/upload": 1}


def test_step_at_a_return_with_entries_and_globals(cli, slow):
    values = "r.id=3", "retval=-2", "duration=2ms", "task.tid=5", "now()=9s", "served=10"
    result = step(cli, slow, "leave", *values, "started[5]=1s", flags=["-q"])
    assert result.stdout.splitlines() == ["3 -2 2000000 8000000000", "served = 11"]
    (gap,) = step(cli, slow, "leave", *values).rows("gap")
    assert (gap["line"], gap["count"]) == (line_of(slow, "print("), 1)


@pytest.mark.parametrize(
    ("value", "complaint"),
    [
        ("rr.size=1", "no parameter rr"),
        ("r.sise=1", "size"),
        ("r.size=big", "--arg r.size"),
        ("task.mm=1", "pid, tid"),
        ("started[x]=1", "must be a constant"),
        ("r +=1", "cannot read that name"),
    ],
)
def test_step_refuses_what_it_cannot_make_up(slow, value, complaint):
    name, _, word = value.partition("=")
    with pytest.raises(bpfload.BpfError, match=re.escape(complaint)):
        args = {name: int(word) if word.isdigit() else word}
        bpfload.Execution(slow, program="enter", args=args, command=[program()])


def test_step_follows_a_tail_call(cli, tmp_path):
    path = script(
        tmp_path,
        """
        @on("!tick")
        def second(): print("second")

        stages = Programs({3: second})

        @on("tick")
        def first(n): tail_call(stages, n)
        """,
    )
    assert step(cli, path, "first", "n=3", flags=["-q"]).stdout == "second\n"


@pytest.mark.root
def test_record_keeps_the_hits_for_which_a_handler_returns_true(cli, tmp_path):
    path = script(
        tmp_path,
        """
        @on("handle")
        def large(r):
            print("saw", r.id)
            emit(id=r.id, method=r.method, path=r.path, stack=user_stack())
            return r.size > 4096

        @on("refuse_it")
        def every(): pass

        @at_end
        def end(): print("end")
        """,
    )
    recorded = cli("record", "-e", path, "--", program(), cwd=tmp_path)
    assert recorded.stdout.splitlines() == ["saw 1", "saw 2", "saw 3", "saw 4", "end"]
    assert "warning" not in recorded.stderr
    samples = cli("report", "--json", cwd=tmp_path).rows("sample")
    events = [sample for sample in samples if sample["event"].endswith(":emit")]
    assert [(e["args"]["id"], e["args"]["method"], e["args"]["path"]) for e in events] == [
        (1, "GET", "/index.html"), (2, "PUT", "/upload"), (3, "GET", "/\033[2Jgone\n"),
        (4, "GET", None),
    ]  # fmt: skip
    assert all("handle" in event["args"]["stack"][0] for event in events)
    assert len({sample["pid"] for sample in samples}) == 1
    samples = [sample for sample in samples if sample not in events]
    functions = [sample["stack"][0]["symbol"] for sample in samples]
    assert functions == ["handle", "refuse_it", "handle", "refuse_it"]


@pytest.mark.root
def test_an_augmenter_replaces_what_the_tracer_shows(cli, tmp_path):
    path = script(
        tmp_path,
        """
        instead = Hash({"/nowhere/at/all": "a secret"})

        @on("!syscalls:sys_enter_openat")
        def hide(filename):
            augment(instead[filename])
        """,
    )
    result = cli("trace", "--json", "-e", "openat", "--augmenter", path, "--", program())
    names = [row["args"]["filename"] for row in result.rows("syscall", stream="stderr")]
    assert names[-1] == "a secret"
    assert "/etc/ld.so.cache" in names
    gaps = result.rows("gap", stream="stderr")
    assert {gap["line"] for gap in gaps} == {line_of(path, "augment(")}
    assert sum(gap["count"] for gap in gaps) == len(names) - 1


@pytest.mark.root
@pytest.mark.also_guest("6.1")
@pytest.mark.slow_on("6.1")
def test_each_value_of_an_augmenter_goes_to_its_argument(cli, tmp_path, compile_native):
    path = script(
        tmp_path,
        """
        @on("!syscalls:sys_enter_rename")
        def swap(oldname, newname): augment(newname, formatted(oldname, "bytes", 3))

        @on("!syscalls:sys_enter_link")
        def second(oldname): augment(None, oldname)
        """,
    )
    caller = compile_native(
        "#include <stdio.h>\n#include <unistd.h>\n"
        'int main(void) { char a[] = "/no/a", b[] = "/no/other";'
        " return !rename(a, b) + !link(a, b); }"
    )
    result = cli("trace", "--json", "-e", "rename,link", "--augmenter", path, "--", caller)
    shown = [list(row["args"].values()) for row in result.rows("syscall", stream="stderr")]
    assert shown == [["/no/other", "/no"], ["/no/a", "/no/a"]]


@pytest.mark.root
def test_an_augmenter_that_prints_is_refused(cli, tmp_path):
    path = script(tmp_path, '\n@on("!syscalls:sys_enter_openat")\ndef show(flags): print(flags)\n')
    assert "cannot print" in cli("trace", "--augmenter", path, "--", "true", status=1).stderr
