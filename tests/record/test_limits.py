"""Recordings that are built to take much time or memory."""

import io
import re
from pathlib import Path

import pytest
import zstandard

import bpfload
from bpfload.formats import tracepoints
from bpfload.record import pprof, profile, views
from tests.fuzz.bounds import bounded
from tests.record.handmade import PLAIN, USER, File
from tests.record.helpers import build_id, observations, perf_record

PAGE, MEMORY = 4096, 200 << 20


def summed(file):
    with bounded(memory=MEMORY), bpfload.PerfData(io.BytesIO(file.to_bytes())) as data:
        seen = bpfload.Profile(data, kallsyms=b"", inlines=False)
        totals = seen.totals()
        return seen, totals, views.folded(views.views(seen, totals))


@pytest.mark.parametrize(("size", "copies"), [(8, 1 << 20), (65528, 128)], ids=["many", "large"])
def test_compression_that_expands_without_end(size, copies):
    file = File()
    file.record(68, bytes(size - 8))
    frame = zstandard.compress(file.data.pop() * copies)
    for _ in range(1000):
        file.record(81, frame)
    with pytest.raises(bpfload.BpfError, match=r"(?s)offset \d+.*expands"):
        summed(file)


@pytest.mark.root
def test_perfs_best_compression_is_within_the_limit(compile_native):
    source = """
        volatile char pages[200][4096];
        int main(void) { for (int i = 0; i < 200; i++) pages[i][0] = 1; }
    """
    flags = "-N -m 4096 --compression-level=9 -e faults -c 1 --call-graph dwarf,65528"
    perf_record(*flags.split(), compile_native(source, "-static"))
    with bpfload.PerfData("perf.data") as data:
        sizes = [size for _, size, _ in data.in_file_order() if size > 60_000]
    assert len(sizes) > 100 and sum(sizes) > 500 * Path("perf.data").stat().st_size


@pytest.mark.parametrize("children_map", [False, True])
def test_many_forks_of_a_process_with_many_mappings(children_map):
    file, count = File(), 6000
    for n in range(count):
        file.mmap2(1, PAGE * (n + 1), PAGE, 0, f"[{n}]", time=1)
    for child in range(2, count):
        file.fork(child, 1, child, time=2)
        if children_map:
            file.mmap2(child, PAGE * child, PAGE, 0, "[own]", time=3)
    for pid in (1, 70, 71):
        file.sample(pid, pid, 4, 1, [70 * PAGE])
    own = "own" if children_map else 69
    assert summed(file)[2] == [":1;[69] 1", f":70;[{own}] 1", ":71;[69] 1"]


@pytest.mark.parametrize("step", [1, -1])
def test_many_cuts_in_one_mapping(step):
    file = File()
    file.mmap2(1, 0, 1 << 40, 0, "[whole]")
    for n in range(10_000)[::step]:
        file.mmap2(1, 2 * n * PAGE, PAGE, 0, "[cut]")
    file.sample(1, 1, 1, 1, [5000 * PAGE, 5002 * PAGE])
    assert summed(file)[2] == [":1;[whole];[cut] 1"]


def test_many_events():
    file = File(events=[(f"e{n}", 1, n, PLAIN) for n in range(8000)])
    for n in range(8000):
        file.sample(1, 1, n, 1, [1], event=n + 1)
        file.record(68, b"")
    seen, totals, lines = summed(file)
    assert len(lines) == 8000
    with pytest.raises(bpfload.BpfError, match="8000 events"):
        pprof.encode(seen, totals)


def test_one_library_under_many_names():
    libc = re.search(r"/\S+/libc\.so\S*", Path("/proc/self/maps").read_text())[0]
    file = File()
    for pid in range(1, 300):
        file.mmap3(pid, 0, 1 << 30, 0, "/." * pid + libc, bytes.fromhex(build_id(libc)))
        file.mmap2(pid, 1 << 30, 1 << 30, 0, "/." * pid + libc)
        file.sample(pid, 1, 1, 1, [0x80000, (1 << 30) + 0x80001])
    [(_, outer, inner)] = (line.split()[0].split(";") for line in summed(file)[2])
    assert outer == inner and not inner.startswith("[")


def test_a_long_name_in_each_frame_of_a_long_stack():
    file = File()
    file.mmap2(1, 0, PAGE, 0, "x" * 60_000)
    file.sample(1, 1, 1, 1, [1] * 8000)
    assert summed(file)[2][0].count(";") == 8000


def test_a_large_group_with_a_long_stack():
    file = File(events=[("leader", 1, 0, PLAIN | 16)])
    counts = [word for n in range(2000) for word in (1, n)]
    fields = [1, 1, 1, 1, 1, 2000, *counts, 4000, USER, *[1] * 3999]
    file.record(9, file.pack(f"{len(fields)}Q", *fields))
    data = bytearray(file.to_bytes())
    data[112 + 32] = 4 | 8  # read_format: ids, and the whole group
    with pytest.raises(bpfload.BpfError, match="2000 events share a stack"):
        list(bpfload.PerfData(io.BytesIO(data)))


def test_a_tracepoint_format_that_never_ends_its_field():
    with bounded():
        assert tracepoints.read_formats(b"name: a\nID: 1\nformat:\n" + b"\tfield:" * 10**5 + b"\n")


def test_distinct_stacks_are_limited_only_where_they_are_held(monkeypatch):
    monkeypatch.setattr(profile, "MOST_FRAMES_HELD", 1000)
    file = File()
    for depth in range(1, 50):
        file.sample(1, 1, depth, 1, [1] * depth)
    with pytest.raises(bpfload.BpfError, match="--json"):
        summed(file)
    file.save()
    assert len(observations()) == 49
