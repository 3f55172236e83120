"""Timers in definitions. The program spins for half a second of its own CPU time."""

import os
import subprocess
import time

import pytest

import bpfload
from tests.sites.hooks import hooks_program

pytestmark = pytest.mark.root

OBJECT = r"""
#include <linux/bpf.h>
#include <bpf/bpf_helpers.h>
long last;
SEC("tick=profile:200hz $uid $pid") int tick(void *ctx, int err, int uid, int pid)
{
	last = pid;
	return 0;
}
char LICENSE[] SEC("license") = "GPL";
"""


@pytest.fixture(scope="module")
def program():
    return hooks_program("gcc -O2 -static")


def test_the_samples_add_up_to_the_time_on_the_cpu(cli, program):
    result = cli("probe", "--json", "profile:997hz", "--count-by", "$comm", "--", program, "spin")
    counts = {row["key"]["$comm"]: row["count"] for row in result.rows("count")}
    assert 350 < counts["hooks"] < 700


@pytest.mark.also_guest("6.1", "6.12", "arm64")
@pytest.mark.slow_on("6.12")
def test_the_stacks_are_those_of_the_spinning_function(cli, program):
    hits = cli("probe", "--json", "profile:199hz", "--stack", "--", program, "spin").rows("hit")
    stacks = [[frame["symbol"] for frame in hit["stack"]] for hit in hits]
    assert sum(stack[:2] == ["spin", "main"] for stack in stacks) > len(stacks) / 2 > 5


def test_a_function_in_c_runs_at_each_tick(cli, compile_bpf, program):
    command = ["sh", "-c", 'echo "pid $$"; exec "$0" spin', program]
    result = cli("run", "--json", compile_bpf(OBJECT), "--", *command)
    [row] = result.rows("variable")
    assert f"pid {row['value']}\n" in result.stdout + result.stderr


@pytest.mark.guest("6.1")
def test_a_pid_a_cgroup_and_all():
    group = "/sys/fs/cgroup/sampled"
    os.mkdir(group)
    # They are nice, so that they run only while this process waits for their samples.
    busy = [subprocess.Popen(["nice", "-n19", "sh", "-c", "while :; do :; done"]) for _ in range(2)]
    first, second = (process.pid for process in busy)

    def sampled(wanted, pid=None, **scope):
        """Whoever has had a sample by the time that each of the wanted has had twenty."""
        with bpfload.probe("profile:199hz", by="$pid", **scope) as query:
            query.follow(pid) if pid else query.attach()
            counts = {}
            while any(counts.get(each, 0) < 20 for each in wanted):
                time.sleep(0.2)
                counts = {row.key["$pid"]: row.count for row in query.counts()}
        return set(counts)

    try:
        with open(f"{group}/cgroup.procs", "w") as members:
            members.write(str(second))
        assert sampled([first], pid=first) == {first}
        assert sampled([second], cgroup=group) == {second}
        assert sampled([first, second], system_wide=True) >= {first, second}
    finally:
        for process in busy:
            process.kill()
            process.wait()
        os.rmdir(group)
