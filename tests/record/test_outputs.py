import gzip
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from support import require
from tests.record.handmade import PLAIN, File
from tests.record.helpers import dom_in_browser

HOSTILE = '</script><img src=x onerror="document.title=1"><!--;\x1b[2J'
MS = 10**6
PPROF_SCHEMA = Path("/usr/share/gocode/src/github.com/google/pprof/proto/profile.proto")


@pytest.fixture(autouse=True)
def recording():
    """100 ms: main runs work for 30 and a hostile name for 10, and sleeps in nap for 60."""
    pid = os.getpid()
    map_file = Path(f"/tmp/perf-{pid}.map")
    functions = ["main", "work", "nap", HOSTILE]
    map_file.write_text("".join(f"{n}00 100 {name}\n" for n, name in enumerate(functions, 1)))
    file = File(events=[("cpu-clock", 1, 0, PLAIN), ("offcpu-time", 1, 10, PLAIN)])
    file.comm(pid, pid, "app")
    file.mmap2(pid, 0x100, 0x1000, 0, "//anon")
    for n, (leaf, period) in enumerate([(0x210, 10), (0x220, 20), (0x410, 10)], 1):
        file.sample(pid, pid, n, period * MS, [leaf, 0x110])
    file.sample(pid, pid, 9, 60 * MS, [0x310, 0x120], event=2)
    file.save()
    yield
    map_file.unlink()


def test_folded(cli):
    assert cli("report", "--folded").stdout.splitlines() == [
        f'app;main;</script><img src=x onerror="document.title=1"><!--:\\x1b[2J {10 * MS}',
        f"app;main;nap;[off-cpu] {60 * MS}",
        f"app;main;work {30 * MS}",
    ]
    assert cli("report", "--folded", "-e", "offcpu-time").stdout.count("\n") == 1
    assert "try: offcpu-time" in cli("report", "-e", "offcpu", status=1).stderr


def test_the_tables_start_with_the_time_and_can_be_cut(cli):
    whole, cut = cli("report").stdout, cli("report", "--top", 1).stdout
    assert "on the CPU: 40.000 ms; off it: 60.000 ms" in whole.splitlines()[1]
    assert "[.] main" in whole and "more rows" not in whole
    assert "[.] work" in cut and "[.] main" not in cut and "2 more rows" in cut


def test_a_file_without_symbols_is_named_once(cli):
    file = File(events=[("cpu-clock", 1, 0, PLAIN), ("offcpu-time", 1, 10, PLAIN)])
    file.mmap3(1, 0x100, 0x1000, 0, "/absent/libx.so", b"1" * 20)
    for event in (1, 2):
        file.sample(1, 1, 1, 1, [0x200, 0x300, 0x400, 0x9000], event)
    file.save()
    table = cli("report").stdout
    assert "100% has no symbol in /absent/libx.so" in table and " [libx.so] < [unknown]" in table
    assert "[libx.so] < [libx.so]" not in table


@pytest.mark.parametrize("flags", [(), ("-D",), ("--json",)])
def test_names_cannot_drive_a_terminal(cli, flags):
    assert "\x1b" not in cli("report", *flags).stdout


def test_the_recording_is_never_the_output(cli):
    assert "the recording itself" in cli("report", "--pprof", "./perf.data", status=2).stderr


def decode_pprof(path):
    schema = require(PPROF_SCHEMA)
    command = [
        require("protoc"),
        "--decode=perftools.profiles.Profile",
        f"-I{PPROF_SCHEMA.parent}",
        schema,
    ]
    message = gzip.decompress(Path(path).read_bytes())
    return subprocess.check_output(command, input=message).decode()


def test_pprof_fits_its_schema(cli):
    cli("report", "--pprof", "out.pb.gz")
    decoded = decode_pprof("out.pb.gz")
    strings = re.findall(r'^string_table: "(.*)"', decoded, re.MULTILINE)

    def fields(kind, *names):
        bodies = re.findall(rf"^{kind} {{(.*?)^}}", decoded, re.MULTILINE | re.DOTALL)
        return [
            [list(map(int, re.findall(rf" {n}: (\d+)", body))) for n in names] for body in bodies
        ]

    assert [(strings[t], strings[u]) for [t], [u] in fields("sample_type", "type", "unit")] == [
        ("samples", "count"),
        ("cpu-clock", "nanoseconds"),
        ("offcpu-time", "nanoseconds"),
    ]
    functions = {number: strings[name] for [number], [name] in fields("function", "id", "name")}
    places = {number: functions[f] for [number], [f] in fields("location", "id", "function_id")}
    stacks = {tuple(map(places.get, ids)): v for ids, v in fields("sample", "location_id", "value")}
    assert stacks["work", "main"] == [2, 30 * MS, 0]
    assert stacks["nap", "main"] == [1, 0, 60 * MS]
    assert strings[0] == ""


USER_ACTIONS = """<script>
const frames = () => [...document.querySelectorAll(".frame")], steps = {};
const element = id => document.getElementById(id);
function look(name) {
  const whole = element("graph").getBoundingClientRect().width;
  const share = frame => Math.round(100 * frame.getBoundingClientRect().width / whole);
  steps[name] = {
    widths: Object.fromEntries(frames().map(frame => [frame.textContent, share(frame)])),
    matches: [...document.querySelectorAll(".match")].map(frame => frame.textContent),
    matched: element("matched").textContent, summary: element("summary").textContent,
    images: document.images.length, title: document.title,
  };
}
function type(text) {
  element("search").value = text;
  element("search").dispatchEvent(new Event("input"));
}
look("start");
frames().find(frame => frame.textContent === "work").click(); look("zoomed");
element("reset").click(); look("reset");
type("^(work|nap)$"); look("pattern");
type("main|work"); look("nested");
type("[off-cpu"); look("text");
element("view").selectedIndex = 1; element("view").dispatchEvent(new Event("change")); look("on");
document.body.textContent = JSON.stringify(steps);
</script>"""


def test_the_flame_graph_zooms_and_searches_in_a_browser(cli):
    cli("report", "--flamegraph", "graph.html")
    page = Path("graph.html").read_text()
    assert not re.search(r"https?:|<link|<script src", page)
    steps = json.loads(dom_in_browser(page, USER_ACTIONS))

    callers = {"all": 100, "app": 100, "main": 100}
    shown = HOSTILE.replace("\x1b", "\\x1b")
    assert steps["start"]["widths"] == {
        **callers,
        "work": 30,
        "nap": 60,
        "[off-cpu]": 60,
        shown: 10,
    }
    assert steps["start"]["summary"] == "100.00 ms in all: 40.00 ms on CPU, 60.00 ms off CPU"
    assert (steps["start"]["images"], steps["start"]["title"]) == (0, "perf.data")
    assert steps["zoomed"]["widths"] == {**callers, "work": 100}
    assert steps["reset"] == steps["start"]
    assert steps["pattern"]["matches"] == ["nap", "work"] and "90.0%" in steps["pattern"]["matched"]
    assert "100.0%" in steps["nested"]["matched"]
    assert steps["text"]["matches"] == ["[off-cpu]"]
    assert steps["on"]["widths"] == {**callers, "work": 75, shown: 25}


@pytest.mark.parametrize("is_sampled", [True, False])
def test_pprofs_first_mapping_is_the_program_with_most_samples(cli, is_sampled):
    file = File()
    for pid, program in ((7, "/bin/launcher"), (8, "/opt/app")):
        file.mmap2(pid, 0x1000, 0x1000, 0, "/lib/libc.so.6")
        file.mmap2(pid, 0x5000, 0x1000, 0, program)
    file.sample(7, 7, 1, 1, [0x1010, 0x5010])
    for time in (2, 3):
        file.sample(8, 8, time, 1, [0x1010, *[0x5010] * is_sampled])
    file.save()
    cli("report", "--pprof", "out.pb.gz")
    decoded = decode_pprof("out.pb.gz")
    first = re.search(r"^mapping {\s+id: 1\s+filename: (\d+)", decoded, re.MULTILINE)
    assert first.start() == decoded.index("mapping {")
    assert re.findall(r'^string_table: "(.*)"', decoded, re.MULTILINE)[int(first[1])] == "/opt/app"


def test_every_form_of_result_tells_of_losses_and_throttling(cli):
    file = File()
    file.sample(7, 7, 1, 1, [0x10])
    file.sideband(2, file.pack("QQ", 1, 17), 2)
    file.sideband(5, file.pack("QQQ", 3, 1, 1), 3)
    file.save()
    assert [row["reason"] for row in cli("report", "--json").rows("gap")] == ["throttled"]
    cli("report", "--pprof", "out.pb.gz")
    cli("report", "--flamegraph", "out.html")
    assert decode_pprof("out.pb.gz").count("\ncomment: ") == 2
    for result in (decode_pprof("out.pb.gz"), Path("out.html").read_text(), cli("report").stderr):
        assert "17 records were lost" in result and "totals are too low" in result
