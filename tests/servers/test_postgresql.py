"""Debian's PostgreSQL has no symbols and no debug info. Its USDT marks give each query's text."""

import os
import platform
import pwd
import shutil
import signal
import subprocess
import tempfile
from collections import Counter
from pathlib import Path

import pytest

import bpfload
from guests.debian import Archive
from guests.store import once
from support import require
from support.live import probing, wait_for_line

pytestmark = pytest.mark.root

# With the libraries that another distribution lacks, or has in another version.
PACKAGES = "postgresql-15 postgresql-client-15 libpq5 libicu72 libldap-2.5-0 libsasl2-2 libxml2"
START = "usdt:postgresql:query__start"


class Server:
    """A server in `home`, on a Unix socket there. It refuses to run as root."""

    def __init__(self, home):
        self.home, self.programs = home, home / "usr/lib/postgresql/15/bin"
        nobody = pwd.getpwnam("nobody")
        os.chown(home, nobody.pw_uid, nobody.pw_gid)
        libraries = home / f"usr/lib/{platform.machine()}-linux-gnu"
        self.options = {
            "user": nobody.pw_uid,
            "group": nobody.pw_gid,
            "cwd": home,
            "env": {"LD_LIBRARY_PATH": str(libraries), "TZ": "UTC"},
            "text": True,
        }
        self.run("initdb", "--no-sync", "--auth=trust", "--encoding=UTF8", "--locale=C", "data")
        settings = ["--listen_addresses=", f"--unix_socket_directories={home}", "--fsync=off"]
        command = [self.programs / "postgres", "-D", "data", *settings]
        self.process = subprocess.Popen(command, stderr=subprocess.PIPE, **self.options)

    def run(self, program, *arguments):
        return subprocess.check_output([self.programs / program, *arguments], **self.options)

    def ask(self, *queries):
        """Send the queries over one new connection, for which the server forks."""
        commands = [f"--command={query}" for query in queries]
        return self.run("psql", "-XAt", f"--host={self.home}", *commands, "postgres").splitlines()


@pytest.fixture(scope="module")
def server():
    require("apt-get", "dpkg-deb", root=True)
    archive = Archive({"x86_64": "amd64", "aarch64": "arm64"}[platform.machine()])
    unpacked = once("servers/postgresql", lambda folder: archive.unpack(folder, *PACKAGES.split()))
    with tempfile.TemporaryDirectory() as home:  # another user cannot enter pytest's folders
        needless = shutil.ignore_patterns("bitcode", "locale", "man", "doc")
        shutil.copytree(unpacked, home, symlinks=True, ignore=needless, dirs_exist_ok=True)
        server = Server(Path(home))
        with server.process:
            try:
                wait_for_line(server.process.stderr, "ready to accept connections")
                yield server
            finally:
                server.process.send_signal(signal.SIGINT)


def test_the_text_of_each_query(server):
    sections = subprocess.check_output([require("readelf"), "-SW", server.programs / "postgres"])
    assert b".debug_info" not in sections
    assert b".symtab" not in sections

    long = f"select length('{'x' * 2000}')"
    first = ["select pg_backend_pid()", "create table t (a text)", "insert into t values ('žluť')"]
    second = ["select pg_backend_pid()", "select a\n  from t", long]
    with probing(f"{START} query=arg0:string", "-p", server.process.pid) as rows:
        answers = server.ask(*first), server.ask(*second)

    assert answers[1][1:] == ["žluť", "2000"]
    one, other = (int(lines[0]) for lines in answers)
    assert [(row["pid"], row["args"]["query"], row.get("truncated")) for row in rows] == [
        *((one, query, None) for query in first),
        *((other, query, None) for query in second[:2]),
        (other, long[:256], ["query"]),
    ]


@pytest.mark.filterwarnings("error::bpfload.BpfWarning")
def test_queries_are_counted_by_their_text(server):
    queries = [f"select {number % 7}" for number in range(200)]
    with bpfload.probe(START, by="arg0:string") as query:
        query.follow(server.process.pid)
        server.ask(*queries)
    assert {row.key["arg0:string"]: row.count for row in query.counts()} == Counter(queries)
