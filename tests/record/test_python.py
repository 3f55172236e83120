"""A Python service's profile, in each form of report."""

import http.client
import json
import re
import struct
import subprocess
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

import bpfload
from guests.pythons import python
from support import run_bpfload
from support.cli import BPFLOAD
from tests.record.helpers import dom_in_browser, names, observations, wait_until

pytestmark = pytest.mark.root

SHOP = Path(__file__).with_name("web_shop.py")
SLOW, BLOCKING = (
    next(n for n, line in enumerate(SHOP.read_text().splitlines(), 1) if line.endswith(mark))
    for mark in ("# slow", "# blocking")
)
HIDING = """<script>
const boxes = () => [...document.querySelectorAll(".frame")];
const shown = () => boxes().map(box => [box.title, box.style.background]);
const before = shown();
document.getElementById("bare").click();
document.body.textContent = JSON.stringify([before, shown()]);
</script>"""
SLEEPER = """
import os, sys, threading
def wait_for_ever(lock): lock.acquire()
lock = threading.Lock(); lock.acquire()
threading.Thread(target=wait_for_ever, args=(lock,), daemon=True).start()
print(flush=True); sys.stdin.read()
"""
COPY = "import ctypes; ctypes.CDLL('{}').main()"


def load(port_file):
    def get(path):
        connection = http.client.HTTPConnection("127.0.0.1", int(port_file.read_text()))
        connection.request("GET", path)
        assert connection.getresponse().status == 200
        connection.close()

    wait_until(lambda: port_file.exists() and port_file.read_text())
    try:
        with ThreadPoolExecutor(8) as clients:
            list(clients.map(get, ["/"] * 32))
    finally:
        get("/quit")


@pytest.fixture(scope="module")
def shop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shop")
    with ThreadPoolExecutor() as pool:
        clients = pool.submit(load, folder / "port")
        run_bpfload("record", "-N", "-g", "--off-cpu", "--", python("3.13"), SHOP, cwd=folder)
        clients.result()
    return folder / "perf.data"


def test_the_slow_function_and_the_blocking_call_are_on_top(cli, shop):
    tops = re.findall(
        r"^# Python lines.*?\[py\] (.*?)$", cli("report", "-i", shop).stdout, re.S | re.M
    )
    assert tops == [
        f"add_up_prices (web_shop.py:{SLOW})",
        f"ask_warehouse (web_shop.py:{BLOCKING})",
    ]


def test_the_interpreter_can_be_left_out(cli, shop):
    callers = r";ShopHandler.do_GET \(web_shop.py:\d+\);ask_warehouse \(web_shop.py:\d+\);"
    whole, bare = (
        cli("report", "-i", shop, "--folded", *f).stdout for f in ([], ["--no-interpreter"])
    )
    assert re.search(callers + r"\S*time_sleep", whole)
    assert re.search(callers + r"\w*clock_nanosleep;\[off-cpu: sleep\]", bare)
    assert "\npython;Thread._bootstrap (threading.py:" in bare


def test_the_flame_graph_tells_python_apart_and_hides_the_interpreter(cli, shop):
    cli("report", "-i", shop, "--flamegraph", "graph.html")
    before, after = json.loads(dom_in_browser(Path("graph.html").read_text(), HIDING))

    def is_green(name):
        colour = next(colour for title, colour in before if name in title)
        red, green, blue = map(int, re.search(r"(\d+), (\d+), (\d+)", colour).groups())
        return green > max(red, blue)

    assert is_green(f"ask_warehouse (web_shop.py:{BLOCKING})") and not is_green("time_sleep")
    assert any("ask_warehouse" in title for title, _ in after)
    assert not any("time_sleep" in title for title, _ in after)
    assert before[0] == after[0]  # the root, with all the time


def test_a_recording_without_its_tables_keeps_the_names(cli, shop):
    data = shop.read_bytes()
    end = sum(struct.unpack_from("=QQ", data, 40))
    Path("perf.data").write_bytes(data[:72] + bytes(32) + data[104:end])
    assert f"ask_warehouse (web_shop.py:{BLOCKING})" in cli("report", "--folded").stdout


@pytest.mark.also_guest("6.12")
@pytest.mark.parametrize("way", ["dwarf", pytest.param("fp", marks=pytest.mark.slow)])
def test_a_thread_that_was_asleep_at_the_start(way):
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen(["/usr/bin/python3", "-S", "-c", SLEEPER], **pipes) as process:
        process.stdout.readline()
        tasks = Path(f"/proc/{process.pid}/task")
        wait_until(lambda: all(" S " in (task / "stat").read_text() for task in tasks.iterdir()))
        with bpfload.Recorder(call_graph=way, off_cpu=True, cache=False) as recorder:
            recorder.follow(process.pid)
    tops = {next(str(f) for f in seen.stack if f.language) for seen in observations("offcpu-time")}
    assert tops == {"wait_for_ever (<string>:3)", "<module> (<string>:6)"}


def test_a_hit_of_an_object(cli):
    Path("hits.py").write_text(
        "from bpfload.script import on\n@on('syscalls:sys_enter_getppid')\ndef hit(): return 1"
    )
    program = "import os\ndef parent(): os.getppid()\nparent()"
    cli("record", "-g", "-e", "hits.py", "--", python("3.11"), "-S", "-c", program)
    (hit,) = observations()
    assert [str(f) for f in hit.stack if f.language] == [
        "parent (<string>:2)",
        "<module> (<string>:3)",
    ]


@pytest.mark.parametrize(
    ("prefix", "flags", "told"),
    [
        ([], ["--no-python"], None),
        (["setpriv", "--bounding-set=-bpf,-sys_admin", "--inh-caps=-all"], [], "they take root"),
    ],
)
def test_sampling_goes_on_without_the_walker(cli, prefix, flags, told):
    command = ["record", "-g", *flags, "--", python("3.11"), "-S", "-c", "sum(range(3_000_000))"]
    result = cli(*command, program=[*prefix, *BPFLOAD])
    names = {frame.symbol for seen in observations() for frame in seen.stack}
    assert "_PyEval_EvalFrameDefault" in names and "<module>" not in names
    gaps = [
        row["message"]
        for row in cli("report", "--json").rows("gap")
        if row["reason"] == "no_python"
    ]
    assert [told in gap and gap in result.stderr for gap in gaps] == [True] * bool(told)


def in_map_calls(cli, way, *command):
    """Each program's samples: all, those where BPF cannot run, and those with Python frames."""
    cli("record", "-N", "--call-graph", way, "--", *command)
    counts = Counter()
    for seen in observations():
        program = "python" if seen.comm.startswith("python") else "native"
        counts[program, "all"] += 1
        counts[program, "inside"] += "bpf_map_update_value" in names(seen)
        counts[program, "walked"] += any(frame.language for frame in seen.stack)
    return counts, {row["reason"]: row["count"] for row in cli("report", "--json").rows("gap")}


def test_a_program_without_python_keeps_its_samples_in_bpf_calls(cli, compile_native):
    counts, gaps = in_map_calls(cli, "dwarf", compile_native("map_copier.c"))
    assert counts["native", "inside"] > counts["native", "all"] // 20 and not gaps


def test_the_samples_that_the_walker_costs_are_counted(cli, compile_native):
    """The program spends a third of a second, which is 333 samples."""
    copy = COPY.format(compile_native("map_copier.c", "-shared", "-fPIC"))
    counts, gaps = in_map_calls(cli, "dwarf", "/usr/bin/python3", "-S", "-c", copy)
    assert list(gaps) == ["skipped_samples"]
    assert 300 < counts["python", "walked"] + gaps["skipped_samples"] < 450


def test_each_process_gets_its_own_kind_of_samples(cli, compile_native):
    """A shell starts the interpreter, which starts a program that has none."""
    copy = COPY.format(compile_native("map_copier.c", "-shared", "-fPIC"))
    program = f"{copy}; import os; os.system('{compile_native('map_copier.c')}')"
    counts, gaps = in_map_calls(
        cli, "fp", "sh", "-c", '"$@"; true', "sh", "/usr/bin/python3", "-S", "-c", program
    )
    assert counts["native", "inside"] > counts["native", "all"] // 20
    assert counts["native", "all"] < 450, "none is there twice"
    assert 300 < counts["python", "all"] + gaps.get("skipped_samples", 0) < 450
    assert counts["python", "all"] - counts["python", "walked"] < gaps.get("no_python", 0) + 30
