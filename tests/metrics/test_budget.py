"""`--max-overhead`: the estimate, and taking a probe off."""

import os
import shutil
from pathlib import Path

import pytest

from tests.metrics.helpers import SERVED, Served, eventually, exporting, until_traced

pytestmark = pytest.mark.root

WITHOUT_TRACEFS = ["setpriv", "--bounding-set=-sys_admin"]
SCRIPT = """
from bpfload.script import Counter, Hash, now, on, task

began, slow, finished = Hash(), Counter(), Counter()

@on("handle", binary="APP")
def enter():
    began[task.tid] = now()

@on("main%return", binary="APP")
def leave():
    slow[now() - began.pop(task.tid, 0) > 1000] += 1

@on("finish", binary="APP")
def finish():
    finished[1] += 1
"""


def changed_bytes(served, app):
    """How many bytes of its code differ from the file's: one for each breakpoint on x86-64."""
    maps = map(str.split, Path(f"/proc/{served.pid}/maps").read_text().splitlines())
    [(span, offset)] = [(m[0], m[2]) for m in maps if m[1] == "r-xp" and m[-1] == str(app)]
    start, end = (int(address, 16) for address in span.split("-"))
    with open(f"/proc/{served.pid}/mem", "rb") as memory, open(app, "rb") as file:
        code = os.pread(memory.fileno(), end - start, start)
        return sum(map(int.__ne__, code, os.pread(file.fileno(), len(code), int(offset, 16))))


def cpu_seconds(served):
    return int(Path(f"/proc/{served.pid}/schedstat").read_text().split()[0]) / 1e9


def overload(exporter, served, probe):
    """Give how many requests it took until the probe was taken off."""
    asked = []

    def is_off():
        asked.append(served.ask(3000))
        return not exporter.scrape().total("bpfload_probe_attached", probe=probe)

    eventually(is_off)
    return len(asked)


@pytest.mark.parametrize("prefix", [[], WITHOUT_TRACEFS], ids=["keeper", "plain"])
def test_only_the_dear_probe_is_taken_off_and_stays_off(node, app, compile_native, prefix):
    question = ("-x", app, "hot=handle%return if r->size < 0", "finish", "--max-overhead", "0.2%")
    with (
        node.unit("web.service", app) as served,
        exporting("probe", *question, "--cgroup", node.cgroup, prefix=prefix) as exporter,
    ):
        with_both = changed_bytes(served, app)
        requests = overload(exporter, served, "hot")
        assert "of a CPU, and all probes may cost 0.2%" in exporter.hear("took off hot")
        assert 0 < 3 * (with_one := changed_bytes(served, app)) <= with_both + 2
        served.ask(1)
        assert exporter.scrape().total("bpfload_finish_total") == requests + 1

        os.replace(shutil.copy(compile_native(SERVED, "-DVERSION=2"), f"{app}.new"), app)
        with node.unit("next.service", app) as successor:
            until_traced(exporter, successor, "bpfload_finish_total")
            assert changed_bytes(successor, app) == with_one
        scrape = exporter.scrape()
    assert scrape.by("bpfload_probe_attached", "probe") == {"hot": 0, "finish": 1}
    assert scrape.total("bpfload_gaps_total", reason="over_budget") == 1
    assert any("no hit of hot was seen for the last" in line for line in exporter.warnings)


def test_handlers_that_share_a_map_come_off_together(app, served, tmp_path):
    (script := tmp_path / "script.py").write_text(SCRIPT.replace("APP", str(app)))
    with exporting("run", script, "--max-overhead", 0.2, "-p", served.pid) as exporter:
        requests = overload(exporter, served, "enter")
        served.ask(1)
        scrape = exporter.scrape()
    assert scrape.by("bpfload_probe_attached", "probe") == {"enter": 0, "leave": 0, "finish": 1}
    assert scrape.total("bpfload_finished_total") == requests + 1


def test_a_tracepoint_is_taken_off_without_metrics(cli):
    command = ("dd", "if=/dev/zero", "of=/dev/null", "bs=1", "status=none")
    question = ("syscalls:sys_enter_read", "--by", "fd", "--max-overhead", 0.001, "--duration", 1)
    result = cli("probe", "--json", *question, "--", *command)
    [gap] = result.rows("gap")
    assert (gap["reason"], gap["probe"]) == ("over_budget", "syscalls:sys_enter_read")


@pytest.mark.slow
@pytest.mark.parametrize("probe", ["handle", "handle%return if $duration", "handle if r->size < 0"])
def test_the_estimate_is_near_what_the_scheduler_charges(app, probe):
    with Served(app) as served:

        def cost():
            before = cpu_seconds(served)
            served.ask(200_000)
            return cpu_seconds(served) - before

        plain = cost()
        with exporting("probe", probe, "--max-overhead", "off", "-p", served.pid) as exporter:
            real = cost() - plain
            estimate = exporter.scrape().total("bpfload_probe_cost_seconds_total")
    print(f"{probe}: {estimate:.3f} s estimated, {real:.3f} s charged")
    assert real / 2 < estimate < real * 2


def test_metrics_have_a_budget_by_default(served):
    with exporting("probe", "handle", "-p", served.pid) as exporter:
        while exporter.scrape().total("bpfload_probe_attached"):
            served.ask(50_000)
        assert "all probes may cost 5%" in exporter.hear("took off handle")


@pytest.mark.slow
@pytest.mark.guest("6.12")
@pytest.mark.parametrize("probe", ["vfs_read count", "vfs_read%return if $duration > 0 && count"])
def test_a_probe_in_the_kernel_is_taken_off(cli, probe):
    command = ("dd", "if=/dev/zero", "of=/dev/null", "bs=1", "status=none")
    question = (f"hot={probe}", "--by", "$probe", "--max-overhead", 0.01, "--duration", 8)
    result = cli("probe", "--json", *question, "--", *command)
    assert [row["probe"] for row in result.rows("gap") if row["reason"] == "over_budget"] == ["hot"]
    assert all(row["count"] < 10 for row in result.rows("gap") if row["reason"] == "unreturned")
