"""`bpfload calls` on programs whose every call is known."""

import platform
import re
import shutil
import subprocess
from collections import defaultdict

import pytest

import bpfload
from bpfload.kernel.attach import traps
from bpfload.query.calls import tracer as tracer_module
from support import require
from tests.planner.test_moves import with_main
from tests.query.calls import browser
from tests.query.calls.helpers import line_of

pytestmark = pytest.mark.root


def by_thread(rows):
    threads = defaultdict(list)
    for row in rows:
        threads[row["tid"]].append(row)
    return sorted(threads.values(), key=lambda calls: next(iter(calls[0]["args"].values())))


def outline(rows):
    """A line for each call, with its result or the way in which it ended."""

    def line(row):
        arguments = ", ".join(map(str, row["args"].values()))
        result = "inlined" if row.get("inlined") else row["retval"]
        end = result if row["ended"] == "return" else row["ended"]
        return f"{'  ' * row['depth']}{row['function']}({arguments}) {end}"

    return list(map(line, rows))


def served(id):
    total = 120 + (id + 101) + 208
    return f"""\
serve({id}) {2 * total + 1}
  factorial(5) 120
    factorial(4) 24
      factorial(3) 6
        factorial(2) 2
          factorial(1) 1
  catcher({id}) {id + 101}
    passer({id}) unwound
      thrower({id}) unwound
    leaf({id}) {id + 1}
  lander({id}) 208
    bystander({id}) unwound
      jumper({id}) unwound
    leaf(7) 8
  doubled({total}) {2 * total + 1}
    leaf({2 * total}) {2 * total + 1}""".splitlines()


def own_calls(cli, program, *options):
    options += "--skip", "*pthread_*", "--skip", "*setjmp"
    result = cli("calls", "--json", "-x", program, "serve", *options, "--", program)
    assert result.stderr == ""
    return by_thread(result.rows("call"))


SLOW, GUESTS = pytest.mark.slow, pytest.mark.guest("6.1", "arm64")


@pytest.mark.parametrize(
    "build",
    [
        "g++ -O2",
        *(pytest.param(build, marks=SLOW) for build in ("g++ -O0", "clang++ -O0", "g++ -static")),
        pytest.param("g++ -O3", marks=[SLOW, GUESTS]),
    ],
)
def test_recursion_threads_a_tail_call_an_exception_and_a_long_jump(cli, compile_native, build):
    compiler, flag = build.split()
    threads = own_calls(cli, compile_native("shapes.cc", flag, compiler=compiler))
    assert list(map(outline, threads)) == [served(1), served(2), served(3)]
    for root, *calls in threads:
        assert [call["time_ns"] for call in calls] == sorted(call["time_ns"] for call in calls)
        for call in calls:
            assert (call["duration_ns"] is None) == (call["ended"] == "unwound")
            end = call["time_ns"] + (call["duration_ns"] or 0)
            assert root["time_ns"] < end <= root["time_ns"] + root["duration_ns"]


def test_the_same_calls_as_uftrace(cli, compile_native, tmp_path, monkeypatch):
    """The threads take turns, so that the replay of uftrace is the same on each run."""
    program = compile_native("shapes.cc", "-pg", "-DAT_ONCE=1", compiler="g++")
    monkeypatch.chdir(tmp_path)  # for gmon.out and uftrace.data
    subprocess.run([require("uftrace"), "record", "--no-event", program], check=True)
    replay = subprocess.check_output(["uftrace", "replay", "-F", "serve", "-f", "tid"], text=True)
    theirs = defaultdict(list)
    for tid, indent, name in re.findall(r"\[ *(\d+)\] \| ( *)([a-z]\w+)[.(]", replay):
        if not name.startswith(("pthread_", "longjmp")):
            theirs[tid].append((len(indent) // 2, name))
    ours = [[(c["depth"], c["function"]) for c in calls] for calls in own_calls(cli, program)]
    assert list(theirs.values()) == ours
    assert len(ours[2]) == 16


def test_the_timeline_in_a_browser(cli, compile_native, tmp_path):
    file = tmp_path / "timeline.json"
    threads = own_calls(cli, compile_native("shapes.cc", compiler="g++"), "--timeline", file)
    drawn = by_thread(browser.viewed(file.read_text(), tmp_path / "profile"))
    assert len(drawn) == 3
    for slices, calls in zip(drawn, threads, strict=True):
        top = slices[0]["level"]
        for shown, call in zip(slices, calls, strict=True):
            assert (shown["name"], shown["level"] - top) == (call["function"], call["depth"])
            if call["ended"] == "return":
                assert shown["args"] == {**call["args"], "$retval": call["retval"]}
                assert shown["ms"] == pytest.approx(call["duration_ns"] / 1e6, abs=1e-5)
            else:
                assert shown["args"] == {**call["args"], "$ended": "unwound", "$error": "unwound"}


def test_a_root_that_is_unwound_ends_there(cli, compile_native):
    program = compile_native("shapes.cc", compiler="g++")
    options = "--json", "--failed", "--into", "leaf", "-x", program
    [first, *_] = by_thread(cli("calls", *options, "[pb][ay]s[st]*er", "--", program).rows("call"))
    *own, long_jump = first
    assert outline(own) == [
        "passer(1) unwound", "  thrower(1) unwound", "bystander(1) unwound", "  jumper(1) unwound",
    ]  # fmt: skip
    assert [row for row in first if row.get("deepest_failure")] == [own[1], long_jump]


def test_an_exception_that_ends_the_program(cli, compile_native):
    program = compile_native("shapes.cc", compiler="g++")
    result = cli("calls", "--failed", "-x", program, "passer", "--", program, "now", status=134)
    assert re.search(
        r"passer\(n=9\)  \[unwinding\]\n +thrower\(n=9\)  \[unwinding\]  \[deepest", result.stdout
    )


@pytest.fixture
def service(compile_native):
    return compile_native("service.c")


@pytest.fixture
def run(cli, service):
    def run(function, *options, on, **more):
        return cli("calls", "-x", service, function, *options, "--", service, *on.split(), **more)

    return run


def test_inlined_calls_and_those_behind_a_pointer(run):
    rows = run("mixed", "--json", "--into", "by_*", on="outside 5").rows("call")
    assert outline(rows) == [
        "mixed(3) -4985",
        "  outer(3) inlined",
        "    inner(6) inlined",
        "      step(7) 7",
        "    other(3) -5003",
        "  step(0) 0",
        "  by_pointer(9) 10",
        "    step(9) 9",
    ]
    assert [row["function"] for row in rows if row["duration_ns"] is None] == ["outer", "inner"]


def test_a_root_comes_before_a_call_that_is_inlined_at_its_address(run):
    rows = run("countdown", "--json", on="countdown").rows("call")
    assert [row["function"] for row in rows] == ["countdown", "mark", "mark", "mark"]


def test_the_depth_and_a_callee_of_an_untraced_function(run):
    rows = run("mixed", "--json", "--depth", "1", on="mixed").rows("call")
    assert outline(rows) == ["mixed(3) -4985", "  outer(3) inlined", "  step(0) 0", "  step(9) 9"]
    assert [row.get("indirect") for row in rows] == [None, None, None, True]


def test_a_slow_request_with_its_system_call(run):
    result = run("request path", "--json", "--slower", "1s", "--syscalls", on="requests")
    request, nap, usleep, sleep = result.rows("call")
    assert (request["args"], nap["args"], nap["retval"]) == ({"path": "/slow"}, {"ms": 1000}, 1000)
    assert (usleep["function"], usleep["depth"]) == ("usleep", 2)
    assert (sleep["function"], sleep["depth"], sleep["syscall"]) == ("clock_nanosleep", 3, True)
    assert 10**9 <= sleep["duration_ns"] < nap["duration_ns"] < request["duration_ns"]
    totals = {row["function"]: row for row in result.rows("function")}
    assert totals["request"]["total_ns"] == request["duration_ns"]
    assert totals["request"]["own_ns"] == request["duration_ns"] - nap["duration_ns"]
    assert sum(row["own_ns"] for row in totals.values()) == request["duration_ns"]
    [cost] = result.rows("cost")
    assert cost["call_ns"] > 0


@pytest.mark.parametrize("condition", ["size > 1", "$retval < 0 || size == 2"])
def test_a_condition_at_the_entry_or_the_return(service, condition):
    with bpfload.calls("submit", binary=service, where=condition, depth=1) as tracer:
        tracer.spawn([service, "submit"])
        trees = [(root.args, root.retval, len(root.children)) for root in tracer]
    assert trees == [({"size": 500}, -22, 3), ({"size": 2}, 0, 3)]


def test_the_deepest_failure_and_its_line(run):
    """`optional` fails in every tree, and `step` only hands the error back."""
    rows = run("submit", "--json", "--failed", on="submit").rows("call")
    assert [row["args"] for row in rows if row["depth"] == 0] == [{"size": 500}]
    [deepest] = (row for row in rows if row.get("deepest_failure"))
    assert (deepest["function"], deepest["error"]) == ("validate", "EINVAL")
    assert deepest["failed_at"] == [line_of("service.c", "the planted failure")]


@pytest.mark.parametrize(("function", "deepest"), [("unopened", "shut"), ("refused", "refuse")])
def test_an_argument_of_minus_one_is_an_error_only_after_one(
    cli, compile_native, function, deepest
):
    program = compile_native("""#define KEPT __attribute__((noipa))
        KEPT int refuse(void) { return -1; }
        KEPT int shut(int fd) { return fd < 0 ? -1 : 0; }
        KEPT int unopened(void) { return shut(-1) ? -1 : 0; }
        KEPT int refused(void) { return shut(refuse()) ? -1 : 0; }
        int main(void) { return unopened() != refused(); }""")
    rows = cli("calls", "--json", "--failed", "-x", program, function, "--", program).rows("call")
    assert [row["function"] for row in rows if row.get("deepest_failure")] == [deepest]


def test_a_failed_system_call(run):
    text = run("fetch_file", "--failed", "--syscalls", on="load").stdout
    wanted = r'syscall openat\(dfd=-100, filename="/no/such/file", .*\) = -2 ENOENT  \[deepest'
    assert re.search(wanted, text), text


def test_a_system_call_has_the_width_and_sign_of_its_parameters(cli, compile_native):
    program = compile_native("""#include <sys/syscall.h>
        #include <unistd.h>
        int main(void) {
            syscall(SYS_clock_getres, 0xfffffffaL, 0L); /* a register with the int -6 */
            syscall(SYS_fchown, 0xffffffffL, 3000000000L, 0xffffffffL);
            return 0;
        }""")
    result = cli("calls", "--json", "--syscalls", "-x", program, "main", "--", program)
    clock, owner = (row["args"] for row in result.rows("call") if row.get("syscall"))
    assert clock["which_clock"] == -6
    assert owner == {"fd": -1, "user": 3000000000, "group": -1}


def test_repeats_are_folded(run):
    text = run("rounds", "--skip", "nap", on="rounds 100").stdout
    tree = text[text.index(" in probes\n") : text.index("\n\n")].splitlines()[1:]
    assert [re.sub(r", longest .*\]", "]", line[10:]) for line in tree] == [
        "rounds(times=100) = -15068",
        "  step(n=*) = *  [100 calls]",
        "  other(n=7) = -5007  [4 calls]",
        "  by_pointer(n=*) = *  [4 calls]",
        "    step(n=*) = *  [4 calls]",
    ]


def test_a_folded_line_has_the_arguments_of_its_longest_call(cli, compile_native):
    program = compile_native("""#include <unistd.h>
        __attribute__((noipa)) void rest(int same, int n) { if (n == 2) usleep(400000); }
        int main(void) { for (int n = 0; n < 5; n++) rest(1, n); }""")
    text = cli("calls", "--depth", 1, "-x", program, "main", "--", program).stdout
    assert re.search(r"rest\(same=1, n=\*\)  \[5 calls, longest \S+ with n=2\]", text)


def test_an_execve_ends_a_tree(cli, compile_native):
    """Each new stack lies above or below the last at random."""
    program = compile_native("""#include <unistd.h>
        __attribute__((noipa)) void again(char *self, char *left)
        { if (*left) execl(self, self, left + 1, NULL); }
        int main(int count, char **words) { again(words[0], words[1]); }""")
    rows = cli("calls", "--json", "-x", program, "again", "--", program, "x" * 12).rows("call")
    roots = [(row["depth"], row["ended"]) for row in rows if row["function"] == "again"]
    assert roots == [(0, "unfinished")] * 12 + [(0, "return")]


def test_a_hot_callee_is_dropped_and_named(run):
    """With its probes left in place, these calls would take 20 minutes."""
    result = run("rounds", "--json", "--skip", "nap", on="rounds 100000000")
    root, *callees = result.rows("call")
    assert (root["retval"], root["dropped"]) == (100_000_000 * 99_999_999 // 2 - 20_018, ["step"])
    assert [row["function"] for row in callees] == ["other", "by_pointer"] * 4
    assert [(row["reason"], row["functions"]) for row in result.rows("gap")] == [("hot", ["step"])]
    assert "dropped step" in result.stderr


def test_so_is_one_that_jumps_to_a_hot_function_beyond_the_tree(run):
    result = run("early", "--json", "--depth", "1", on="forwards 100000000")
    assert outline(result.rows("call")) == ["early() -4999", "  step(2) 2"]
    assert [row["functions"] for row in result.rows("gap")] == [["other", "forwards"]]


def test_calls_outside_a_root_never_leave_the_kernel(service):
    """Nobody reads the buffer, which has room for some thirty events."""
    with bpfload.calls("mixed", binary=service, buffer_size=4096) as tracer:
        tracer.spawn([service, "outside", "2000"]).wait()
        [root] = tracer
    assert (tracer.lost, len(list(root.walk()))) == (0, 7)


def test_a_tree_says_where_it_lost_events(service):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    options = {"skip": ["puts", "fflush", "getc*"], "buffer_size": 4096}
    with (
        pytest.warns(bpfload.BpfWarning, match="events were lost"),
        bpfload.calls("waits", binary=service, **options) as tracer,
        subprocess.Popen(["sh", "-c", f"read go; exec {service} waits 500"], **pipes) as program,
    ):
        tracer.follow(program.pid)
        program.stdin.write(b"\n")
        program.stdin.flush()
        assert program.stdout.readline() == b"full\n"
        assert tracer.read() == []
        program.stdin.close()
        [root] = tracer
    *steps, other = root.children
    assert [step.args["n"] for step in steps] == list(range(len(steps)))
    assert (other.function, other.retval, root.retval) == ("other", -5001, -5000)
    returned = sum(step.ended == "return" for step in steps)
    assert other.lost_before + steps[-1].lost_at_end == 1000 - len(steps) - returned == tracer.lost


def test_a_call_that_never_returns_is_shown_at_the_end(run):
    rows = run("quits", "--json", on="quits").rows("call")
    ends = [(row["function"], row["ended"]) for row in rows]
    assert ends == [("quits", "unfinished"), ("step", "return"), ("exit", "unfinished")]


def test_too_many_callees(run):
    error = run("submit", "--depth", "3", "--max-functions", "4", on="submit", status=2).stderr
    assert "has 5 functions and inlined calls to a depth of 2" in error
    assert "--depth 1, --skip GLOB" in error
    result = run("submit", "--json", "--max-functions", "4", on="submit")
    assert "so it ends at 1" in result.stderr
    assert max(row["depth"] for row in result.rows("call")) == 1


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["mixed%return"], "mixed%return is no function"),
        (["inner"], "inlined everywhere"),
        (["mixed", "--into", "by_piont*"], "--into by_piont*"),
        (["mixed", "--slower", "soon"], "--slower soon is no time"),
        (["mixed", "--depth", "-1"], "--depth -1 is out of range"),
    ],
)
def test_a_mistake_is_named(run, words, complaint):
    result = run(*words, on="mixed", status=None)
    assert result.returncode in (1, 2)
    assert complaint in result.stderr


DISPATCHER = """#include <unistd.h>
static int nap(int n) { return usleep(50000); }
int (*volatile handler)(int) = nap;
__attribute__((noipa)) int dispatch(int n) { return handler(n) + 1; }
int main(void) { for (int n = 0;; n++) dispatch(n); }
"""


def test_the_first_trees_and_time_behind_a_pointer(cli, compile_native):
    result = cli("calls", "dispatch", "--max-events=2", "--", compile_native(DISPATCHER))
    assert re.findall(r"dispatch\(n=(\d+)\)", result.stdout) == ["0", "1"]
    assert result.stdout.split()[-2:] == ["2", "dispatch"]
    assert "includes what it calls through pointers; --into" in result.stderr


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the assembly is x86's")
def test_each_event_is_charged_for_its_own_trap(compile_native, monkeypatch, tmp_path):
    """The kernel emulates a push and a jump, and single-steps a load and a return."""
    bodies = {
        "root": "push %rbx; call pushes; call loads; call jumps; pop %rbx",
        "pushes": "push %rbx; pop %rbx",
        "loads": "mov (%rdi), %rax",
        "jumps": "jmp loads",
    }
    program = compile_native(with_main("long cell; root(&cell)", **bodies))
    monkeypatch.setattr(traps, "trap_costs", lambda: traps.TrapCosts(emulated=1, stepped=10))
    monkeypatch.setattr(tracer_module, "_quickest_call_ns", lambda: 0)
    monkeypatch.chdir(tmp_path)
    shutil.copy(program, "c")  # which is not the C library
    with bpfload.calls("inlines=no; root", binary=program) as tracer:
        tracer.spawn([program])
        [root] = tracer
    # A call's time has the traps of its entry and its callees, but not that of its own return.
    assert [(call.function, call.probes_ns) for call in root.walk()] == [
        ("root", 1 + (1 + 10) + (10 + 10) + (1 + 10 + 10)),
        ("pushes", 1),
        ("loads", 10),
        ("jumps", 1 + 10 + 10),
        ("loads", 10),
    ]
