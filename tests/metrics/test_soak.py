"""Ten minutes of churn: short processes, new keys, new versions and new containers."""

import os
import shutil
import time
from collections import Counter

import pytest

from tests.metrics.helpers import LAUNCHER, SERVED, eventually, exporting, keeper_of, use_of

pytestmark = [pytest.mark.root, pytest.mark.slow, pytest.mark.timeout(1500)]

ROUNDS = int(os.environ.get("SOAK_ROUNDS", 20))
ROUND_SECONDS, PROCESSES, CALLS = float(os.environ.get("SOAK_SECONDS", 30)), 500, 3
HITS, SUM = "bpfload_handle_return_total", "bpfload_handle_return_size_total"


def test_soak(node, compile_native, tmp_path):
    versions = [compile_native(SERVED, "-static", f"-DVERSION={n + 1}") for n in range(ROUNDS + 1)]
    app = shutil.copy(versions[0], tmp_path / "server")
    question = ("-x", app, "handle%return", "--by", "r->path,$container", "--sum", "r->size")
    made, missed, gap_seconds, uses = 0, 0, 0.0, []
    with (
        node.unit("web.service", "sh", "-c", LAUNCHER, app) as launcher,
        exporting("probe", *question, "--cgroup", node.cgroup, env=node.env) as exporter,
    ):
        pids = exporter.process.pid, eventually(lambda: keeper_of(exporter.process.pid))

        def await_tracing(served):
            """Calls may be missed only now, and only for as long as the gap is said to last."""
            nonlocal made, missed, gap_seconds
            start = last_miss = time.monotonic()
            while True:
                now = time.monotonic()
                served.ask(1, 0, "/poll")
                made += 1
                if exporter.scrape().total(HITS) == made - missed:
                    gap_seconds += last_miss - start
                    return
                missed, last_miss = missed + 1, now
                assert now < start + 60
                time.sleep(0.05)

        for number, version in enumerate(versions[1:]):
            start = time.monotonic()
            os.replace(shutil.copy(version, tmp_path / "new"), app)
            await_tracing(launcher)
            with node.container(node.image(version, at=app), f"job{number}", at=app) as job:
                await_tracing(job)
                job.ask(CALLS, 1, "/job")
            for process in range(PROCESSES):
                launcher.ask(CALLS, 1, f"/{number}/{process}")
                time.sleep(
                    max(start + ROUND_SECONDS * (process + 1) / PROCESSES - time.monotonic(), 0)
                )
            made += CALLS * (PROCESSES + 1)
            scrape = exporter.scrape()
            assert scrape.total(HITS) == made - missed
            assert scrape.total(SUM) == (number + 1) * CALLS * (PROCESSES + 1)
            time.sleep(1.5)  # in which the keeper lets go of the last processes
            uses.append([*use_of(pids[0]), *use_of(pids[1])])
            print(number, "KiB and fds of bpfload, and of its keeper:", *uses[-1], flush=True)

    gaps, seconds = (
        scrape.by(f"bpfload_{name}_total", "reason") for name in ("gaps", "gap_seconds")
    )
    print(f"{made} calls, {missed} missed in {gap_seconds:.1f} s; reported: {gaps}, {seconds}")
    assert gaps.pop("unarmed") >= ROUNDS  # each container's first process came from outside
    assert +Counter(gaps) == {"changed_file": ROUNDS, "new_file": ROUNDS}
    assert gap_seconds <= sum(seconds.values()) < ROUNDS * ROUND_SECONDS / 4
    assert scrape.total("bpfload_lost_hits_total") == 0
    assert len(scrape.samples(HITS)) == 501
    # The series are full after the first round, and the allocator has settled after a few more.
    early, late = uses[ROUNDS // 4 : ROUNDS // 2], uses[-ROUNDS // 4 :]
    for column, slack in enumerate((2048, 2, 512, 0)):
        assert min(use[column] for use in late) <= max(use[column] for use in early) + slack
