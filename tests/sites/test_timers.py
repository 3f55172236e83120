"""Timers in definitions. The program spins for half a second of its own CPU time."""

import os
import subprocess

import pytest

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
def test_a_pid_a_cgroup_and_all(cli):
    group = "/sys/fs/cgroup/sampled"
    os.mkdir(group)
    busy = [subprocess.Popen(["sh", "-c", "while :; do :; done"]) for _ in range(2)]
    try:
        with open(f"{group}/cgroup.procs", "w") as members:
            members.write(str(busy[1].pid))

        def sampled(*target):
            options = "--json", "--count-by", "$pid", "--duration", "0.3"
            rows = cli("probe", "profile:199hz", *options, *target).rows("count")
            return {row["key"]["$pid"] for row in rows}

        assert sampled("-p", busy[0].pid) == {busy[0].pid}
        assert sampled("--cgroup", group) == {busy[1].pid}
        assert sampled("-a") >= {process.pid for process in busy}
    finally:
        for process in busy:
            process.kill()
            process.wait()
        os.rmdir(group)
