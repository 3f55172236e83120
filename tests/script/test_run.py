"""`bpfload run` on scripts, in the kernel, against what requests.c is known to do."""

import pytest

from tests.script.workload import (
    PATHS,
    RESULTS,
    SIZES,
    SOURCE,
    entries,
    events,
    line_of,
    program,
    script,
)

pytestmark = pytest.mark.root

LATENCY = """
    LIMIT = 4096
    started, by_method, latency = Hash(), Counter(), Histogram()

    @on("handle", binary=APP)
    def enter(r):
        started[task.tid] = now()
        by_method[r.method] += 1
        if r.size > LIMIT:
            emit(id=r.id, path=r.path)

    @on("handle%return", binary=APP)
    def leave(retval):
        if task.tid in started:
            latency.add(now() - started.pop(task.tid))
"""


@pytest.fixture
def run(cli, tmp_path):
    def run(body, *flags, arguments=(), **options):
        return cli("run", script(tmp_path, body), *flags, "--", program(), *arguments, **options)

    return run


@pytest.mark.also_guest("6.1")
def test_events_and_maps(run):
    result = run(LATENCY, "--json")
    assert events(result) == [{"id": 2, "path": "/upload"}, {"id": 4, "path": None}]
    assert entries(result, "by_method") == {"GET": 3, "PUT": 1}
    assert entries(result, "started") == {}
    assert sum(bucket["count"] for bucket in entries(result, "latency")[None]) == 4
    assert not result.rows("gap")


def test_a_constant_is_set_and_the_text_is_a_table(run):
    lines = [line.split() for line in run(LATENCY, "--set", "LIMIT=0x2000").stdout.splitlines()]
    assert lines[:2] == [["ID", "PATH"], ["2", "/upload"]]
    assert lines[2:6] == [["by_method:"], ["METHOD", "COUNT"], ["GET", "3"], ["PUT", "1"]]


def test_every_kind_of_point(run):
    line = line_of(SOURCE, "the line of the blocks")
    result = run(
        f"""
        @on("requests.c:{line}")
        def at_line(r): emit(line=r.size)

        @on("usdt:shop:served")
        def at_mark(arg0): emit(mark=arg0)

        @on("*_it", binary=APP)
        def at_glob(function): emit(glob=function)

        @on("handle%return")
        def at_return(r, retval, duration): emit(returned=(r.id, retval, 0 < duration < 10**11))

        @on("handle second=r->codes[1] if r->id == 1")
        def with_condition(second): emit(second=second)

        @on("syscalls:sys_enter_openat")
        def at_tracepoint(filename):
            if filename is not None and filename.startswith("/nowhere"):
                emit(opened=filename)

        @on("absent", binary=APP, optional=True)
        def nowhere(): emit(absent=1)
        """,
        "--json",
    )

    def sent(name):
        return [event[name] for event in events(result) if name in event]

    assert sent("line") == SIZES
    assert sent("mark") == [1, 2, 3, 4]
    assert sent("glob") == ["accept_it", "accept_it", "refuse_it", "refuse_it"]
    assert sent("returned") == [[n, code, True] for n, code in enumerate(RESULTS, 1)]
    assert sent("second") == [-2]
    assert sent("opened") == ["/nowhere/at/all"]
    assert not sent("absent")


def test_a_timer_samples_and_can_stop(cli, tmp_path):
    path = script(
        tmp_path,
        """
        samples = 0

        @on("profile:999hz")
        def sample():
            global samples
            samples += 1
            if samples >= 3:
                stop()
        """,
    )
    result = cli("run", "--json", path, "--", program(), 10**15)
    assert result.rows("variable")[0]["value"] >= 3


def test_printed_text_is_pythons_and_cannot_move_the_cursor(run):
    result = run(
        """
        @on("handle")
        def show(r):
            print(f"{r.id:03d} {r.method} {r.size / 1024:.2f} {r.path!r}", r.path, sep="|")
        """
    )
    escaped = [str(path).replace("\033", "\\x1b").replace("\n", "\\n") for path in PATHS]
    rows = zip(["GET", "PUT", "GET", "GET"], SIZES, PATHS, escaped, strict=True)
    assert result.stdout.splitlines() == [
        f"{n:03d} {method} {size / 1024:.2f} {path!r}|{shown}"
        for n, (method, size, path, shown) in enumerate(rows, 1)
    ]


def test_plain_functions_run_in_their_order(run):
    result = run(
        """
        wanted, sizes, seen = Hash(), Stats(), []

        @at_start
        def begin():
            wanted.update({2: 20, 3: 30})
            print("start")

        @on("handle")
        def enter(r):
            sizes.add(r.size)
            if r.id in wanted:
                emit(id=r.id, worth=wanted[r.id])

        @at_event
        def each(event):
            seen.append((event.id, event.worth))

        @at_end
        def end():
            print(seen, sizes.count, sizes.sum, sizes.min, sizes.max)
        """,
        "--json",
    )
    summary = f"[(2, 20), (3, 30)] 4 {sum(SIZES)} 0 9000"
    assert result.rows() == [{"kind": "print", "text": text} for text in ("start", summary)]


def test_no_addition_is_lost_to_threads_or_to_an_interval(run):
    result = run(
        """
        counts, spread, total, turns = Counter(), Histogram(), 0, []

        @on("tick")
        def count(n):
            global total
            if n >= 0:
                counts[n % 3] += 1
                spread.add(n)
                total += 1

        @at_interval(0.01)
        @at_end
        def turn():
            turns.append((counts.drain().total(), sum(spread.drain().values())))

        @at_end
        def end():
            print(*map(sum, zip(*turns)), total)
        """,
        arguments=(20_000, 4),
    )
    assert result.stdout.split() == ["80001"] * 3  # handle() calls tick(-0) once


def test_what_goes_wrong_is_counted_by_line(run, tmp_path):
    result = run(
        """
        small = Counter(size=1)

        @on("handle")
        def enter(r):
            small[r.id] += 1
            share = 9000 // r.size
            if r.next:
                emit(before=r.next.id, share=share)
        """,
        "--json",
    )
    gaps = [(row["reason"], row["line"], row["count"]) for row in result.rows("gap")]
    path = tmp_path / "script.py"
    assert gaps == [
        ("full_map", line_of(path, "+= 1"), 2),
        ("handler_error", line_of(path, "//"), 1),
        ("failed_read", line_of(path, "emit"), 1),
    ]
    assert events(result) == [{"before": 1, "share": 1}]
    assert f"{path}:{line_of(path, 'emit')}: 1 run ended, as r.next.id could not" in result.stderr


def test_every_event_arrives_or_is_counted_at_its_line(run, tmp_path):
    result = run(
        """
        @on("handle")
        def enter():
            for n in range(200):
                emit(n=n, twice=2 * n, thrice=3 * n)
        """,
        "--json", "--map-size", "events=4096",
    )  # fmt: skip
    (gap,) = result.rows("gap")
    assert (gap["reason"], gap["line"]) == ("lost_event", line_of(tmp_path / "script.py", "emit"))
    assert gap["count"] + len(events(result)) == 800
    assert gap["count"] == sum(row["count"] for row in result.rows("lost"))


def test_stacks_and_symbols_have_their_names(run):
    result = run(
        """
        callers, replies = Counter(), Counter()

        @on("tick")
        def count():
            callers[user_stack()] += 1

        @on("handle")
        def enter(r):
            replies[formatted(r.reply, "symbol")] += r.size
        """,
        "--json",
        arguments=[7],
    )
    rows = [row for row in result.rows("entry") if row["map"] == "callers"]
    stacks = {tuple(frame["symbol"] for frame in row["key"][:2]): row["value"] for row in rows}
    assert stacks == {("tick", "ticks"): 7, ("tick", "handle"): 4}
    assert entries(result, "replies") == {"accept_it": 10200, "refuse_it": 5000}


def test_a_tail_call_goes_on_in_another_handler(run, tmp_path):
    result = run(
        """
        current = Hash()

        @on("!handle")
        def first(): emit(stage=0, id=current.pop(task.tid))

        @on("!handle")
        def second(): emit(stage=1, id=current.pop(task.tid))

        stages = Programs([first, second])

        @on("handle")
        def enter(r):
            current[task.tid] = r.id
            tail_call(stages, r.id % 3)
        """,
        "--json",
    )
    assert [(event["stage"], event["id"]) for event in events(result)] == [(1, 1), (0, 3), (1, 4)]
    (gap,) = result.rows("gap")
    assert (gap["line"], gap["count"]) == (line_of(tmp_path / "script.py", "tail_call"), 1)


def test_an_exception_in_a_plain_function_names_its_line(run, tmp_path):
    result = run(
        """
        @on("handle")
        def enter(r): emit(size=r.size)

        @at_event
        def each(event):
            print(9000 // event.size)
        """,
        status=1,
    )
    path = tmp_path / "script.py"
    assert result.stdout.split() == ["7", "1"]
    assert f"{path}:{line_of(path, '//')}: ZeroDivisionError" in result.stderr


@pytest.mark.parametrize(("name", "change"), [("wanted", ".append(2)"), ("Limits.least", " = 0")])
def test_what_handlers_have_copied_must_not_change(run, name, change):
    result = run(
        f"""
        wanted = [1]
        class Limits: least = 5

        @at_start
        def begin(): {name}{change}

        @on("handle")
        def enter(r):
            if r.id in wanted or r.id > Limits.least: print(r.id)
        """,
        status=1,
    )
    assert not result.stdout
    assert f"{name} has changed" in result.stderr


def test_a_stack_stands_below_its_row(run):
    result = run("""
        callers = Counter()

        @on("refuse_it")
        def count(): callers[task.uid, user_stack()] += 1
    """)
    lines = [line.split("+")[0].strip() for line in result.stdout.splitlines()]
    assert lines[:4] == ["callers:", "uid=0  count=2", "stack:", "refuse_it"]
