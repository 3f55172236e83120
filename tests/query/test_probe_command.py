"""`bpfload probe`, judged by the values that server.c is written to have."""

import json
import platform
import re
import signal
import subprocess
import time
from collections import Counter
from pathlib import Path

import pytest

from support import require
from support.cli import BPFLOAD

pytestmark = pytest.mark.root

PATHS = ["/index.html", "/lib/libc.so", '\033[2J\\xff"', "/lib/libc.so.6"]
METHODS = ["GET", "PUT", "BROKEN"]
UNPROBEABLE = "hlt" if platform.machine() == "x86_64" else "ldxr x0, [sp]"
HALF_PROBEABLE = f"""
#include <stdio.h>
#include <unistd.h>
__attribute__((noipa)) void site_good(void) {{}}
asm(".text; .type site_bad, %function; site_bad: {UNPROBEABLE}; ret; .size site_bad, . - site_bad");
int main(void) {{ puts("ready"); fclose(stdout); for (;;) {{ site_good(); usleep(1000); }} }}
"""


@pytest.fixture(scope="module")
def server(compile_native):
    return compile_native("server.c")


@pytest.fixture(scope="module")
def probe(cli, server):
    def run(*arguments, requests=(8,), as_json=True, **options):
        flags = ["--json"] if as_json else []
        return cli("probe", *flags, "-x", server, *arguments, "--", server, *requests, **options)

    return run


def pids(output):
    return [int(pid) for pid in re.findall(r"^pid (\d+)$", output, re.MULTILINE)]


@pytest.mark.also_guest("6.1", "arm64")
def test_hits_are_typed(probe):
    before = time.monotonic_ns()
    result = probe("handle r->id delta r->method r->path whole=*r", "handle%return $retval")
    hits = result.rows("hit")
    entries, returns = hits[::2], hits[1::2]
    assert [hit["args"] for hit in entries[:-1]] == [
        {
            "id": i, "delta": 3 - i, "method": METHODS[i % 3], "path": PATHS[i % 4],
            "whole": {
                "id": i, "method": METHODS[i % 3], "path": entries[i % 4]["args"]["whole"]["path"],
                "size": 1 << 9 * i, "tag": "full" if i % 2 else "ab", "level": -3,
                "urgent": bool(i % 2), "x": -1, "y": 2, "weight": 0.5, "codes": [7, -7],
            },
        }
        for i in range(8)
    ]  # fmt: skip
    nothing = dict.fromkeys(["id", "method", "path", "whole"])
    assert entries[-1]["args"] == nothing | {"delta": 0}
    assert [hit["args"]["retval"] for hit in returns] == [*range(-1000, -992), -1]
    assert {(hit["pid"], hit["tid"]) for hit in hits} == {2 * tuple(pids(result.stdout))}
    times = [before, *(hit["time_ns"] for hit in hits), time.monotonic_ns()]
    assert times == sorted(times)


def test_text_cannot_drive_the_terminal(probe):
    text = probe("h=handle r->id r->method r->path name", "--string-size", 8, as_json=False).stdout
    assert "\033" not in text
    assert 'id=2 method=BROKEN path="\\x1b[2J\\xff\\"" name="nn"' in text
    assert 'path="/index.h"... name=""' in text
    assert "id=<unreadable>" in text


def test_a_cut_string_says_so(probe):
    hits = probe("handle name", "--string-size", 6).rows("hit")
    assert [(h["args"]["name"], h.get("truncated")) for h in hits[6:8]] == [
        ("nnnnnn", None),
        ("nnnnnn", ["name"]),
    ]


@pytest.mark.also_guest("6.12")
def test_a_long_glob_passes_the_verifier(probe):
    hits = probe("handle r->id", "step=dispatch", "--if", 'r->path ~ "*lib/*c.so.?"').rows("hit")
    assert [hit["args"].get("id") for hit in hits] == [None, 3, None, 7]


def test_sites_are_told_apart(probe):
    hits = probe("step_* n", "inlined=note amount").rows("hit")
    assert sorted((hit["function"], *hit["args"].values()) for hit in hits) == [
        ("note", -22), ("note", 11), ("step_one", 11), ("step_two", -22),
    ]  # fmt: skip
    assert {hit["probe"] for hit in hits if hit["function"] == "note"} == {"inlined"}


@pytest.mark.parametrize(
    ("condition", "ids"),
    [
        ("r->id > 5", [6, 7]),
        ("!(id > 1)", [0, 1]),  # the NULL request is neither
        ("id == 1 || name == NULL", [1, None]),
        ("delta < -2 && r->method != GET || r->size & 1 == 1", [0, 7]),
        ("BROKEN == r->method && $pid != 0 && pid == tid", [2, 5]),
        ("delta < (long)(r->size >> 1) && id != 0 && r->level == -3", [1, 2, 3, 4, 5, 6, 7]),
        ("r->size >= 0x8000000000000000", [7]),
        ('r->path == "/lib/libc.so" || r->tag == "fullx"', [1, 5]),
        ('r->path ~ "*lib*.s?" && r->tag == "full"', [1, 5]),
        ('!(r->path ~ "/l*") && name != "nn" && $comm ~ "*"', [0, 4, 6]),
        ("\t r -> id  ==\t3 && r -> codes [ 1 ] < 0 \r\n", [3]),
        ("name == 'n' || r->tag[0] != 'a' && comm != 'x' && id > 5", [1, 7]),
    ],
)
def test_conditions(probe, condition, ids):
    hits = probe("handle r->id", "--if", condition).rows("hit")
    assert [hit["args"]["id"] for hit in hits] == ids


def test_a_text_too_long_for_a_pattern_is_reported(probe):
    """Request 7 has a name of 599 bytes."""
    result = probe("handle r->id", "--if", 'id > 5 && (name ~ "*n" || !(name ~ "*x"))')
    assert [hit["args"]["id"] for hit in result.rows("hit")] == [6]
    assert "neither true nor false 2 times" in result.stderr
    result = probe("handle r->id", "--if", 'id > 5 && name ~ "*nn*" && !(name ~ "x*n")')
    assert [hit["args"]["id"] for hit in result.rows("hit")] == [6, 7]
    assert [gap["count"] for gap in result.rows("gap")] == [1]  # the NULL request


def test_conditions_run_in_the_kernel(probe):
    """Hits that had to pass through so small a buffer would be lost."""
    result = probe(
        "handle r->id", "--if", "id % 5000 == 0", "--buffer-size", 4096, requests=[20000]
    )
    assert [hit["args"]["id"] for hit in result.rows("hit")] == [0, 5000, 10000, 15000]
    assert not result.rows("lost")


def test_arithmetic_is_that_of_c(probe):
    keys = ["r->id", "delta / 2", "delta % 3", "delta >> 1", "r->size >> 62", "-delta * 3 + ~r->id"]
    rows = probe("handle", "--count-by", ",".join(keys)).rows("count")
    found = {row["key"]["r->id"]: list(row["key"].values())[1:] for row in rows}
    assert found.pop(None) == [0, 0, 0, None, None]
    assert found == {
        i: [int(d / 2), d - 3 * int(d / 3), d >> 1, 1 << 9 * i >> 62, -d * 3 + ~i]
        for i, d in ((i, 3 - i) for i in range(8))
    }


def test_counts_and_histograms(probe):
    result = probe("handle", "--count-by", "r->method,r->path", "--hist", "delta", requests=[600])
    found = Counter()
    for row in result.rows("count"):
        for bucket in row["buckets"]:
            found[(*row["key"].values(), bucket["low"], bucket["high"])] = bucket["count"]
    ranges = [(0, 0), (1, 1), (2, 3), *((1 - 2 * 2**n, -(2**n)) for n in range(10))]
    expected = Counter(
        (METHODS[i % 3], PATHS[i % 4], low, high)
        for i in range(600)
        for low, high in ranges
        if low <= 3 - i <= high
    )
    assert found == expected + Counter([(None, None, 0, 0)])


def test_counts_as_text(probe):
    text = probe("handle", "--count-by", "r->method", as_json=False).stdout
    assert re.search(r"3 +GET\n +3 +PUT\n +2 +BROKEN\n +1 +<missing>\n", text)
    text = probe("handle", "--hist", "r->id", as_json=False).stdout
    assert re.search(r"4 \.\. 7 +4 ", text)
    assert re.search(r"<missing> +1 ", text)
    text = probe("handle", "--hist", "r->size", as_json=False, requests=[2]).stdout
    assert re.search(r"1 +1 +#+\n +2 \.\. 511 +0\n +512 \.\. 1023 +1 ", text)


def test_a_full_table_counts_what_it_loses(probe):
    result = probe("handle", "--count-by", "r->id", "--max-keys", 5)
    assert [row["count"] for row in result.rows("count")] == [1] * 5
    assert sum(row["count"] for row in result.rows("lost")) == 4
    assert "--max-keys" in result.stderr


def test_a_blocked_pipe_holds_up_nothing_and_its_losses_are_counted(server):
    definition = ["handle *r name", "--buffer-size", "4096", "--json"]
    command = ["sh", "-c", '"$0" 20000 > /dev/null; echo done >&2', server]
    words = [*BPFLOAD, "probe", "-x", server, *definition, "--", *command]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        assert process.stderr.readline() == b"done\n"  # though no hit has been read
        rows = list(map(json.loads, process.stdout))
        lost = sum(row["count"] for row in rows if row["kind"] == "lost")
        assert f"{lost} hits found no room" in process.stderr.read().decode()
    assert lost > 0
    assert sum(row["kind"] == "hit" for row in rows) + lost == 20001


def test_a_flood_is_printed_whole_and_in_order(probe):
    """It is five times what the kernel's buffer holds."""
    count, definition = 60000, "handle r->id r->method r->path name"
    hits = [row["args"] for row in probe(definition, requests=[count]).rows("hit")]
    names = ["n" * (256 if i == 7 else i % 7) for i in range(count)]
    assert hits[:-1] == [
        {"id": i, "method": METHODS[i % 3], "path": PATHS[i % 4], "name": name}
        for i, name in enumerate(names)
    ]


@pytest.mark.also_guest("arm64")
def test_stacks_need_no_frame_pointers_and_outlive_the_process(probe):
    hits = probe("handle", "--stack", requests=[1, "fork"]).rows("hit")
    assert len(hits) == 4
    for hit in hits:
        names = [frame["symbol"] for frame in hit["stack"]]
        assert names[:2] == ["handle", "dispatch"]
        assert "main" in names
        assert hit["stack_complete"]


def test_counting_stacks(probe):
    rows = probe("note", "--count-by", "$stack", requests=[0, "fork"]).rows("count")
    assert sorted((row["stack"][1]["symbol"], row["count"]) for row in rows) == [
        ("step_one", 2),
        ("step_two", 2),
    ]


def test_children_are_followed_and_bystanders_are_not(probe, server):
    with subprocess.Popen([server, "2000000000"], stdout=subprocess.DEVNULL) as bystander:
        try:
            result = probe("step_one", "serve", "--count-by", "pid", requests=[3, "fork"])
            count = probe("dispatch", "--count-by", "$probe").rows("count")
        finally:
            bystander.kill()
    counts = {row["key"]["pid"]: row["count"] for row in result.rows("count")}
    assert counts == dict.fromkeys(pids(result.stdout), 2)
    assert [row["count"] for row in count] == [9]


def test_pids_are_those_of_the_callers_namespace(cli, server):
    """The server runs one namespace deeper still, where its own id is 1."""
    require("unshare")
    # /proc is that of bpfload's namespace.
    script = 'read -r id _ </proc/self/stat; echo pid $id; exec "$0" 0'
    inner = ["unshare", "-pf", "sh", "-c", script, server]
    result = cli(
        "probe", "--json", "-x", server, "serve", "--", *inner,
        program=["unshare", "-pf", "--mount-proc", *BPFLOAD],
    )  # fmt: skip
    outer, own = pids(result.stdout)
    (hit,) = result.rows("hit")
    assert (own, hit["pid"], hit["tid"]) == (1, outer, outer)


def test_the_status_is_the_commands(cli, server):
    cli("probe", "-x", server, "serve", "--", "sh", "-c", "exit 7", status=7)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["handle delat"], "delta"),
        (["handle", "--if", "r->idd > 1"], "idd"),
        (["handle", "--if", "r->method == PUTT"], "try: PUT"),
        (["handle", "--if", "r->id >"], "at its end"),
        (["handle", "--if", "r->id = 1"], "expected an operator"),
        (["handle", "--if", "r->weight > 1"], "only with integers"),
        (["handle", "--if", 'delta == "x"'], "cannot compare long"),
        (["handle", "--if", "$stack > 1"], "--count-by"),
        (["handle", "delta"], "'handle delta', in quotes"),
        (["handle", "--if", "((struct reqest *)r)->id"], "try: request"),
        (["handle", "--count-by", "stack"], "'stack'"),
        (["handle", "--count-by", "delta << 64"], "from 0 to 63"),
        (["handle", "--hist", "1+" * 300], "at most 200 parts"),
        (["handle", "--hist", "$duration"], "return probe"),
    ],
)
def test_mistakes_are_named(probe, arguments, message):
    result = probe(*arguments, status=None)
    assert result.returncode in (1, 2)
    assert message in result.stderr
    assert not pids(result.stdout), "the command must not have run"


@pytest.mark.guest("6.12", "arm64")
def test_kernel_probe_with_a_string_and_a_stack(cli):
    result = cli(
        "probe", "--json", "do_sys_openat2 dfd filename how->flags",
        "do_sys_openat2 mode=how->mode", "--if", 'filename ~ "/no/such*"', "--stack",
        "--", "cat", "/no/such/file", status=1,
    )  # fmt: skip
    hits = sorted(result.rows("hit"), key=lambda hit: len(hit["args"]))
    hits[1]["args"]["flags"] &= 3
    assert [hit["args"] for hit in hits] == [
        {"mode": 0},
        {"dfd": -100, "filename": "/no/such/file", "flags": 0},
    ]
    stack = hits[0]["stack"]
    assert stack[0]["symbol"] == "do_sys_openat2"
    assert any("libc" in frame["dso"] for frame in stack)


def test_a_running_process_until_interrupted(server, tmp_path):
    output = tmp_path / "counts"
    with subprocess.Popen([server, "2000000000"], stdout=subprocess.DEVNULL) as busy:
        command = [*BPFLOAD, "probe", "--json", "-x", server, "handle", "-p", str(busy.pid)]
        try:
            subprocess.run(
                [*command, "--count-by", "$pid", "--duration", "0.2", "-o", output], check=True
            )
            with subprocess.Popen(
                [*command, "--if", "delta % 999 == 0"], stdout=subprocess.PIPE
            ) as watcher:
                assert json.loads(watcher.stdout.readline())["pid"] == busy.pid
                watcher.send_signal(signal.SIGINT)
                assert all(json.loads(line)["kind"] == "hit" for line in watcher.stdout)
            assert watcher.returncode == 0
            assert busy.poll() is None
        finally:
            busy.kill()
    assert json.loads(output.read_text())["key"] == {"$pid": busy.pid}


def test_it_stops_after_as_many_hits_as_were_asked_for(probe):
    result = probe("handle r->id", "--max-events", 3, requests=[2_000_000_000], timeout=60)
    assert [hit["args"]["id"] for hit in result.rows("hit")] == [0, 1, 2]
    assert not Path(f"/proc/{pids(result.stdout)[0]}").exists()


def test_a_refused_site_stops_everything_unless_partial(cli, compile_native):
    program = compile_native(HALF_PROBEABLE, "-g0")
    held = cli("probe", "-x", program, "site_*", "--max-events", 1, "--", program, status=1)
    assert "cannot attach to site_bad" in held.stderr
    with subprocess.Popen([program], stdout=subprocess.PIPE) as running:
        arguments = ["probe", "--json", "-x", program, "site_*", "-p", running.pid]
        try:
            running.stdout.readline()
            whole = cli(*arguments, "--max-events", 2, status=1)
            partial = cli(*arguments, "--max-events", 2, "--partial")
        finally:
            running.kill()
    assert not whole.stdout
    assert re.search(r"(?s)bpfload: cannot attach to site_bad .*--partial", whole.stderr)
    assert [hit["function"] for hit in partial.rows("hit")] == ["site_good"] * 2
    assert "skipped site_bad" in partial.stderr


@pytest.mark.guest("6.12")
def test_a_cgroup_and_those_below_it(cli, server):
    group = Path("/sys/fs/cgroup/probed")
    (group / "below").mkdir(parents=True)
    script = '"$0" 1; echo $$ >$1/cgroup.procs; "$0" 2; echo $$ >$1/below/cgroup.procs; "$0" 3'
    arguments = ["--json", "-x", server, "serve count", "--cgroup", group]
    result = cli("probe", *arguments, "--", "sh", "-c", script, server, group)
    (group / "below").rmdir()
    group.rmdir()
    _, inside, below = pids(result.stdout)
    assert [(hit["pid"], hit["args"]["count"]) for hit in result.rows("hit")] == [
        (inside, 2),
        (below, 3),
    ]


@pytest.mark.guest("6.12")
def test_system_wide_leaves_out_its_own_output(cli):
    result = cli("probe", "--json", "ksys_write fd", "-a", "--", "sh", "-c", "echo >&2; sleep 1")
    assert {hit["comm"] for hit in result.rows("hit")} >= {"sh"}
    assert not any("python" in hit["comm"] for hit in result.rows("hit") if hit["args"]["fd"] == 1)
