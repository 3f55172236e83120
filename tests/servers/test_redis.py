"""Latency by command in conda-forge's Redis, which has debug info. Its own statistics judge it."""

import re
import socket
import subprocess
from pathlib import Path

import pytest

from guests.store import conda_package
from support import require
from support.live import probing, wait_for_line

pytestmark = pytest.mark.root

# EXEC and a script make `call` call itself. SPOP and EXPIRE rewrite c->cmd while they run.
SESSION = """\
MULTI
INCR n
SADD s a b
EXEC
EVAL "redis.call('GET', 'n'); return redis.call('INCR', 'n')" 0
SPOP s
EXPIRE n 100
LPUSH n wrong-type
DEBUG SLEEP 1
"""


class Server:
    def __init__(self, programs, folder):
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.programs, self.port = programs, str(free.getsockname()[1])
        settings = ["--bind", "127.0.0.1", "--port", self.port, "--enable-debug-command", "yes"]
        command = [programs / "redis-server", *settings, "--save", ""]
        self.process = subprocess.Popen(command, cwd=folder, text=True, stdout=subprocess.PIPE)

    def run(self, client, *arguments, **options):
        command = [self.programs / client, "-h", "127.0.0.1", "-p", self.port, *arguments]
        return subprocess.check_output(command, text=True, **options)

    def statistics(self):
        """Each command's calls and microseconds."""
        text = self.run("redis-cli", "INFO", "commandstats")
        found = re.findall(r"^cmdstat_(\S+):calls=(\d+),usec=(\d+)", text, re.M)
        return {name: (int(calls), int(time)) for name, calls, time in found}


@pytest.fixture
def server(tmp_path):
    require("micromamba")
    server = Server(conda_package("redis-server", ">=7") / "bin", tmp_path)
    with server.process:
        try:
            wait_for_line(server.process.stdout, "Ready to accept connections")
            yield server
        finally:
            server.process.terminate()


@pytest.mark.parametrize("name", ["c->realcmd->fullname", "entry(c->cmd->fullname)"])
def test_latency_by_command(server, name):
    question = ("call%return", "--by", name, "--stats", "$duration", "-p", server.process.pid)
    with probing(*question) as rows:
        server.run("redis-benchmark", "-q", "-n", "2000", "-c", "8", "-t", "set,get,incr,lpush")
        server.run("redis-cli", input=SESSION)

    theirs = server.statistics()
    assert {row["key"][name]: row["count"] for row in rows} == {
        command: calls for command, (calls, _) in theirs.items()
    }
    assert (theirs["incr"][0], theirs["exec"][0], theirs["spop"][0]) == (2002, 1, 1)
    assert rows[0]["key"][name] == "debug"
    assert rows[0]["sum"] / 1000 == pytest.approx(theirs["debug"][1], rel=0.05)


def test_the_tree_of_a_slow_command(server):
    question = ("call c->cmd->fullname", "--slower", "1s", "--depth", "2", "--into", "debugCommand")
    maps = Path(f"/proc/{server.process.pid}/maps")
    program = next(line for line in maps.read_text().splitlines() if " r-xp " in line)
    start, end = (int(edge, 16) for edge in program.split()[0].split("-"))

    def code():
        with open(maps.with_name("mem"), "rb") as memory:
            memory.seek(start)
            return memory.read(end - start)

    before = code()
    with probing(*question, "-p", server.process.pid, subcommand="calls") as rows:
        assert code() != before
        server.run("redis-benchmark", "-q", "-n", "100", "-c", "4", "-t", "incr")
        server.run("redis-cli", input=SESSION)
    assert code() == before
    assert server.run("redis-cli", "GET", "counter:__rand_int__") == "100\n"

    calls = [row for row in rows if row["kind"] == "call"]
    slow = [row for row in calls if (row["duration_ns"] or 0) >= 10**9]
    assert [(row["depth"], row["function"]) for row in slow] == [
        (0, "call"), (1, "debugCommand"), (2, "nanosleep"),
    ]  # fmt: skip
    assert [row["args"] for row in calls if row["depth"] == 0] == [{"fullname": "debug"}]
    # Redis reads its clock before and after the command's function, and hands on the difference.
    microseconds = server.statistics()["debug"][1]
    assert slow[1]["duration_ns"] / 1000 == pytest.approx(microseconds, rel=0.05)
    logged = next(row for row in calls if row["function"].startswith("slowlogPush"))
    assert logged["args"]["duration"] == microseconds
