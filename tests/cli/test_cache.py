"""The cache on disk: whatever happens to it costs only time."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import bpfload
from bpfload import cache

NOBODY = 65534
REWRITE = """
import sys
from bpfload import cache
for _ in range(200):
    cache.write("kind", "key", sys.argv[1].encode() * 100_000)
"""


@pytest.fixture
def home(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "above/cache"))
    cache.write("kind", "key", b"a" * 100_000)
    assert cache.read("kind", "key") == b"a" * 100_000
    return tmp_path / "above/cache"


def test_a_reader_sees_one_writers_entry_whole(home):
    writers = [subprocess.Popen([sys.executable, "-c", REWRITE, letter]) for letter in "bc"]
    seen = set()
    while any(writer.poll() is None for writer in writers):
        seen.add(cache.read("kind", "key"))
    assert [writer.returncode for writer in writers] == [0, 0]
    assert seen <= {letter * 100_000 for letter in (b"a", b"b", b"c")}
    assert os.listdir(home / "bpfload/kind") == ["key"]


@pytest.mark.parametrize("folder", ["bpfload/kind", "bpfload", ".", ".."])
@pytest.mark.parametrize("way", ["mode", pytest.param("owner", marks=pytest.mark.root)])
def test_nothing_is_read_or_written_where_another_user_could_write(home, folder, way):
    if way == "mode":
        (home / folder).chmod(0o770)
    else:
        os.chown(home / folder, NOBODY, -1)
    cache.write("kind", "other", b"data")
    assert cache.read("kind", "key") is None
    assert os.listdir(home / "bpfload/kind") == ["key"]


def test_a_relative_folder_is_ignored(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", "here")
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    assert cache.directory("kind") == str(tmp_path / "home/.cache/bpfload/kind")


@pytest.mark.root
def test_the_tracers_entries_follow_its_sources_and_survive_damage(home, tmp_path):
    package = shutil.copytree(Path(bpfload.__file__).parent, tmp_path / "copy/bpfload")

    def traced():
        command = [sys.executable, "-m", "bpfload", "trace", "-e", "exit_group", "--", "true"]
        return subprocess.run(command, cwd=package.parent, capture_output=True, text=True).stderr

    assert "exit_group(error_code: 0)" in traced()
    entries = list((home / "bpfload/trace").iterdir())
    assert entries
    for entry in entries:
        data = bytearray(entry.read_bytes())
        data[len(data) // 2] ^= 0xFF
        entry.write_bytes(data)
    assert "exit_group(error_code: 0)" in traced()
    # Neither the size nor the time changes, as between two reproducible builds.
    calls = package / "trace/calls.txt"
    before = calls.stat()
    calls.write_text(calls.read_text().replace("error_code", "other_name"))
    os.utime(calls, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "exit_group(other_name: 0)" in traced()
