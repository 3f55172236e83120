"""All the tools and their counterparts in Debian's libbpf-tools watch one run of workload.c."""

import errno
import os
import re
import signal
import subprocess
import time
import warnings
from collections import Counter
from contextlib import ExitStack
from pathlib import Path
from statistics import median
from types import SimpleNamespace

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import GUEST, require
from tests.tools import known

JOBS = "opens execs calls old_calls signals naps tcp losses disk starves hogs"
# What each counterpart is given, and a text by which it shows that it is attached.
COUNTERPARTS = {
    "opensnoop": ("-e -p {pid}", "PATH"),
    "execsnoop": ("", "ARGS"),
    "killsnoop": ("-p {pid}", "RESULT"),
    "syscount": ("-T 99 -p {pid}", "Tracing"),
    "funclatency": ("-u -p {pid} :nap", "Tracing"),
    "biolatency": ("-D", "Tracing"),
    "runqlat": ("-p {pid}", "Tracing"),
    "tcpconnect": ("-s -p {pid}", "DPORT"),
    "tcplife": ("-w", "RX_KB"),
    "oomkill": ("", "Tracing"),
}
# The host tests the others too, so in CI only these run on the older kernel, and alone.
NEED_A_GUEST = "biolatency", "runqlat", "tcpconnect", "tcplife", "tcpretrans", "oomkill"
MACHINE_WIDE = "biolatency", "tcpretrans"

pytestmark = pytest.mark.guest
slow_on_the_older = pytest.mark.parametrize(
    "kernel",
    [
        pytest.param("6.12", marks=pytest.mark.guest("6.12")),
        pytest.param("6.1", marks=[pytest.mark.guest("6.1"), pytest.mark.slow]),
    ],
)


@pytest.fixture(scope="module")
def seen(tmp_path_factory, request):
    """What the workload knows, and what each tool and each counterpart has made of it."""
    if request.config.getoption("slow"):
        names, others = [tool.name for tool in bpfload.find_tools()], COUNTERPARTS
    elif GUEST == "6.12":
        names, others = [*COUNTERPARTS, "tcpretrans"], COUNTERPARTS
    else:
        names, others = NEED_A_GUEST, ()
    folder, program = tmp_path_factory.mktemp("theirs"), known.workload()
    with ExitStack() as stack, warnings.catch_warnings():
        warnings.simplefilter("error", bpfload.BpfWarning)
        target = live_target()
        target.debug_file = lambda module=None: None  # most users have only BTF
        # Emulated, all else is much slower once every system call is traced.
        ours = {name: stack.enter_context(loaded(name, target, program)) for name in names}
        set_up_machine(stack)
        command = [program, "waits", *JOBS.split(), "waits", "leaks"]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        workload = stack.enter_context(subprocess.Popen(command, text=True, **pipes))
        lines = lines_until_waiting(workload)
        theirs = {name: start_counterpart(stack, name, folder, workload.pid) for name in others}
        for name, process in theirs.items():
            while COUNTERPARTS[name][1] not in (folder / name).read_text():
                assert process.poll() is None, name
                time.sleep(0.1)
        for name, session in ours.items():
            if name in MACHINE_WIDE:
                session.attach()
            else:
                session.follow(workload.pid, inherit=name in ("execsnoop", "oomkill"))
        before = counters(workload.pid)
        os.write(workload.stdin.fileno(), b"x")
        lines += lines_until_waiting(workload)
        gained = {name: n - before[name] for name, n in counters(workload.pid).items()}
        for name, session in ours.items():
            if name != "memleak":
                session.finish()
        for process in theirs.values():
            process.send_signal(signal.SIGINT)
        for process in theirs.values():
            process.wait()
        workload.communicate()  # its last job has a second thread, which the counters would miss
        if "memleak" in ours:
            ours["memleak"].finish()
        return SimpleNamespace(
            facts=known.facts_in(lines) | gained,
            events={name: [known.as_json(e) for e in s.events()] for name, s in ours.items()},
            maps={name: session.maps for name, session in ours.items()},
            theirs={name: (folder / name).read_text() for name in theirs},
        )


def set_up_machine(stack):
    disk = "irqmode=2", "completion_nsec=5000000"  # each request takes 5 ms
    subprocess.run(["modprobe", "null_blk", *disk], check=True)
    stack.callback(subprocess.run, ["rmmod", "null_blk"])
    Path("/sys/fs/cgroup/cgroup.subtree_control").write_text("+memory")
    (group := Path("/sys/fs/cgroup/small")).mkdir()
    stack.callback(group.rmdir)
    (group / "memory.max").write_text("16M")


def start_counterpart(stack, name, folder, pid):
    command = ["stdbuf", "-oL", require(name), *COUNTERPARTS[name][0].format(pid=pid).split()]
    with open(folder / name, "w") as file:
        process = stack.enter_context(subprocess.Popen(command, stdout=file))
    stack.callback(process.kill)
    return process


def loaded(name, target, program):
    constants = {
        "funclatency": {"FUNCTION": "nap", "BINARY": str(program)},
        "memleak": {"BINARY": str(program), "TOP": 99},
    }
    options = {"constants": constants.get(name), "system_wide": name in MACHINE_WIDE}
    return bpfload.load(bpfload.find_tool(name), target=target, **options)


def lines_until_waiting(workload):
    lines = []
    for line in workload.stdout:
        if "waiting" in line:
            while "pipe_read" not in Path(f"/proc/{workload.pid}/wchan").read_text():
                time.sleep(0.1)
            return lines
        lines.append(line)
    raise AssertionError("the workload has failed")


def counters(pid):
    """The kernel's own counts."""
    rows = (line.split() for line in Path("/proc/net/snmp").read_text().splitlines())
    tcp = dict(zip(*(row for row in rows if row[0] == "Tcp:"), strict=True))
    switches = re.findall(r"ctxt_switches:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())
    return {"resent": int(tcp["RetransSegs"]), "turns": sum(map(int, switches))}


def table(seen, name, after):
    """Give a counterpart's rows, split into words."""
    return [line.split() for line in seen.theirs[name].partition(after)[2].splitlines() if line]


def ratios(ours, text):
    """Say how far apart the two buckets of each rank are. Theirs are of microseconds."""
    rows = re.findall(r"(\d+) -> (\d+) +: (\d+)", text)
    theirs = [1000 * (int(high) + 1) for _, high, count in rows for _ in range(int(count))]
    ours = [high for _, high, count in ours.bars.buckets for _ in range(count)]
    assert len(ours) == len(theirs)
    return [max(a / b, b / a) for a, b in zip(ours, theirs, strict=True)]


@slow_on_the_older
def test_opensnoop(seen, kernel):
    known.check_opens(events := seen.events["opensnoop"], seen.facts)
    theirs = [
        (int(fd) if error == "0" else errno.errorcode[int(error)], path[0] if path else None)
        for _, _, fd, error, _, *path in table(seen, "opensnoop", "PATH")
    ]
    del events[2:4]  # theirs knows neither openat2 nor creat
    assert known.columns(events, "result path") == theirs


@slow_on_the_older
def test_execsnoop(seen, kernel):
    [event] = seen.events["execsnoop"]
    known.check_execs([event], seen.facts)
    ours = f"true {event['pid']} {event['ppid']} 0 {event['path']} {' '.join(event['argv'][1:])}"
    assert table(seen, "execsnoop", "ARGS") == [ours.split()]


@slow_on_the_older
def test_killsnoop(seen, kernel):
    known.check_signals(events := seen.events["killsnoop"], seen.facts)
    theirs = [
        (int(pid), signal.Signals(int(number)).name, int(to), errno.errorcode.get(-int(result), 0))
        for _, pid, _, number, to, result in table(seen, "killsnoop", "RESULT")
    ]
    # Theirs knows neither sigqueue nor pidfds.
    assert known.columns(events[:3], "pid signal target result") == theirs


@slow_on_the_older
def test_syscount(seen, kernel):
    maps = seen.maps["syscount"]
    ours = {call.name: count for call, count in maps["calls"].items()}
    theirs = {call: int(count) for call, count in table(seen, "syscount", "COUNT")}
    assert dict(maps["calls_of_32_bits"]) == {20: 1}
    assert theirs.pop("writev") == 1  # it takes the 32-bit getpid for that
    ours.pop("uretprobe", None)  # funclatency's return probe makes it, and theirs has no name
    assert ours == theirs and ours["getppid"] == 700


@slow_on_the_older
def test_funclatency(seen, kernel):
    known.check_naps((ours := seen.maps["funclatency"]["latency"]["nap"]).bars.buckets)
    assert median(ratios(ours, seen.theirs["funclatency"])) < 2.1


def test_biolatency(seen):
    latency = seen.maps["biolatency"]["latency"]
    counts = {key: sum(part.values()) for key, part in latency.items()}
    assert counts == {("nullb0", "read"): 20, ("nullb0", "write"): 10}
    assert min(high for (_, high), count in latency["nullb0", "read"].items() if count) > 5e6
    if seen.theirs:
        assert median(ratios(latency, seen.theirs["biolatency"])) < 2.1


def test_runqlat(seen):
    latency = seen.maps["runqlat"]["latency"]
    assert sum(latency.values()) == seen.facts["turns"]
    assert max(high for _, high in latency) > 300e6
    if seen.theirs:
        assert median(ratios(latency, seen.theirs["runqlat"])) < 2.1


def test_tcpconnect(seen):
    facts, events = seen.facts, seen.events["tcpconnect"]
    first, second, refused, lossy, unanswered = known.columns(events, "local lport remote rport")
    assert first == ("127.0.0.1", facts["v4"][0], "127.0.0.2", facts["v4"][1])
    assert second == ("::1", facts["v6"][0], "::1", facts["v6"][1])
    assert refused[2:] == first[2:]
    assert [lossy[1], unanswered[1], unanswered[3]] == facts["lossy"]
    assert set(known.columns(events, "pid comm")) == {(facts["pid"], "workload")}
    if seen.theirs:
        ours = known.columns(events, "local remote lport rport")
        assert [row[3:] for row in table(seen, "tcpconnect", "DPORT")] == [
            list(map(str, row)) for row in ours
        ]


def test_tcplife(seen):
    events, v4, v6 = seen.events["tcplife"], seen.facts["v4"], seen.facts["v6"]
    by_ports = {(event["lport"], event["rport"]): event for event in events}
    chosen = [by_ports[tuple(ports)] for ports in (v4, v4[::-1], v6, v6[::-1])]
    assert known.columns(chosen, "local remote sent received") == [
        ("127.0.0.1", "127.0.0.2", 100000, 3000),
        ("127.0.0.2", "127.0.0.1", 3000, 100000),
        ("::1", "::1", 5, 7),
        ("::1", "::1", 7, 5),
    ]
    assert chosen[0]["ms"] >= 50 and chosen[2]["ms"] >= 300
    assert len(events) == 8  # and the refused one, both ends of the lossy one, the unanswered one
    assert set(known.columns(events, "pid comm")) == {(seen.facts["pid"], "workload")}
    if seen.theirs:
        rows = table(seen, "tcplife", "MS\n")
        assert len(rows) == len(events)
        for *_, local, lport, remote, rport, sent, received, ms in rows:
            ours = by_ports[int(lport), int(rport)]
            assert (ours["local"], ours["remote"]) == (local, remote)
            sizes = [ours["sent"] / 1024, ours["received"] / 1024]
            assert sizes == pytest.approx([float(sent), float(received)], abs=0.01)
            assert ours["ms"] > float(ms) / 2  # theirs leaves out the handshake


def test_tcpretrans(seen):
    events, (client, caller, server) = seen.events["tcpretrans"], seen.facts["lossy"]
    found = Counter(known.columns(events, "local lport remote rport state bytes"))
    data = "127.0.0.1", client, "127.0.0.2", server, "ESTABLISHED", 123
    assert found.keys() == {
        data,
        ("127.0.0.1", caller, "127.0.0.2", server, "SYN_SENT", 0),
        ("127.0.0.2", server, "127.0.0.1", caller, "SYN_RECV", 0),
    }
    assert (found[data], len(events)) == (seen.facts["segments"], seen.facts["resent"])


def test_oomkill(seen):
    [event], hog = seen.events["oomkill"], seen.facts["hog"]
    assert known.columns([event], "pid comm by_pid by_comm score_adj") == [
        (hog, "workload", hog, "workload", 0)
    ]
    assert 14 << 10 < event["rss_kb"] < 18 << 10
    if seen.theirs:
        assert (
            re.findall(r'PID (\d+) \("(\w+)"', seen.theirs["oomkill"])
            == [(str(hog), "workload")] * 2
        )


@pytest.mark.slow
def test_memleak(seen):
    known.check_leaks(seen.events["memleak"])


@pytest.mark.slow
@pytest.mark.timeout(900)
def test_the_options_and_the_whole_machine(cli):
    def rows(*words, job):
        result = cli("tools", *words, "--json", "-a", "--", known.workload(), job)
        assert not result.stderr
        return [row for row in result.rows() if row["kind"] != "fact"]

    assert [row["value"]["sent"] for row in rows("tcplife", job="tcp")] == [100000, 3000, 5, 7, 0]
    for tool, job in (("tcpconnect", "tcp"), ("tcplife", "tcp"), ("tcpretrans", "losses")):
        assert not rows(tool, "--port=1", job=job)
    assert "workload" in [row["key"] for row in rows("runqlat", "--by-comm", job="naps")]
    with ExitStack() as stack:
        set_up_machine(stack)
        assert len(rows("biolatency", "--disk=nullb0", job="disk")) == 2
        assert not rows("biolatency", "--disk=nullb", job="disk")
