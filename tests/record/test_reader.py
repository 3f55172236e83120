"""perf's own files, and files built by hand for what this perf does not write."""

import io
import random
import struct
import subprocess
import tracemalloc
import warnings
from pathlib import Path

import pytest
import zstandard

import bpfload
from bpfload.formats.elf.file import ElfFile
from bpfload.perfdata.records import Mmap, Other
from bpfload.perfdata.samples import Sample
from bpfload.record import dump, flamegraph, pprof, table, views
from tests.record.handmade import PLAIN, RAW, USER, File
from tests.record.helpers import (
    as_perf_script,
    assert_agree,
    build_id,
    names,
    observations,
    perf_record,
    perf_script,
    records,
)

BASE = 0x7000_0000
either_order = pytest.mark.parametrize("order", "<>")


def offset_of(program, name):
    file = ElfFile.open(program)
    return file.file_offset(next(s.value for s in file.symbols() if s.name == name))


@pytest.mark.root
@pytest.mark.parametrize(
    "flags",
    [
        "-F 2000",
        "-g -z",
        "-g --buildid-mmap -d -W --sample-cpu --intr-regs",
        "-e cpu-clock,page-faults -c 100000 --period",
        "-e {cpu-clock,task-clock}:S",
        "-g -o -",
        "-g -z -o -",
    ],
)
def test_perfs_files_read_as_perf_script_reads_them(cli, busy, flags):
    piped = perf_record(*flags.split(), "sh", "-c", f"{busy} 40 & exec {busy} 80")
    if piped:
        Path("perf.data").write_bytes(piped)
    ours = as_perf_script(cli("report", "--json", "--no-inline").rows("sample"))
    assert_agree(ours, perf_script())
    assert any(sample[-1][0][0] == "spin" for sample in ours)


@pytest.mark.root
def test_perfs_copies_of_the_stack_are_unwound_as_perf_unwinds_them(busy):
    perf_record("--call-graph", "dwarf", "-F", 500, busy)
    pairs = zip(observations(), perf_script(), strict=True)
    # A sample may also fall in the program's start-up code, which main does not call.
    inner = {"spin", "outer", "compare", "sort", "main"}
    own = [(names(o), [name for name, _ in s[-1]]) for o, s in pairs if names(o)[0] in inner]
    assert {"spin", "compare"} <= {ours[0] for ours, _ in own}
    for ours, theirs in own:
        assert ours[1:] == theirs[1:] and "main" in ours


@pytest.mark.root
@pytest.mark.parametrize("output", ["perf.data", "-"])
def test_a_recording_can_come_through_a_pipe(cli, busy, output):
    data = perf_record("-o", output, busy, 50) or Path("perf.data").read_bytes()
    Path("stream").write_bytes(data)
    with subprocess.Popen(["cat", "stream"], stdout=subprocess.PIPE) as cat:
        assert "[.] spin" in cli("report", "-i", "-", "--no-inline", stdin=cat.stdout).stdout


@pytest.mark.root
@pytest.mark.parametrize("output", ["perf.data", "-"])
def test_tracepoint_fields_are_named(cli, busy, output):
    if piped := perf_record("-e", "sched:sched_process_exec", "-o", output, busy, 1):
        Path("perf.data").write_bytes(piped)
    [row] = cli("report", "--json").rows("sample")
    assert row["event"] == "sched:sched_process_exec"
    assert row["args"] == {"filename": str(busy), "pid": row["pid"], "old_pid": row["pid"]}


@either_order
def test_either_byte_order_reads_as_perf_reads_it(cli, busy, order):
    file = File(order)
    file.comm(7, 7, "busy", 1)
    file.mmap2(7, BASE, 0x4000, 0, str(busy), 2)
    chain = [BASE + offset_of(busy, name) + 2 for name in ("outer", "main")]
    file.sample(7, 7, 30, 1000, chain)
    file.sample(7, 7, 20, 500, chain[1:])
    file.save()
    ours = as_perf_script(cli("report", "--json").rows("sample"))
    assert [s[:5] + s[6:] for s in ours] == [s[:5] + s[6:] for s in perf_script()]
    assert [[name for name, _ in sample[-1]] for sample in ours] == [["main"], ["outer", "main"]]


@either_order
def test_mmap3(cli, busy, order):
    digits = build_id(busy)
    file = File(order)
    file.mmap3(7, BASE, 0x4000, 0, str(busy), bytes.fromhex(digits))
    file.mmap3(8, BASE, 0x4000, 0, str(busy), b"\1" * 20)
    file.mmap3(9, BASE, 0x4000, 0, "/a", bytes(20))
    file.sideband(21, file.pack("Q", 5))
    for pid in (7, 8):
        file.sample(pid, pid, pid, 1, [BASE + offset_of(busy, "outer")])
    file.save()
    mappings = records(Mmap)
    assert [m.build_id for m in mappings] == [bytes.fromhex(digits), b"\1" * 20, None]
    assert mappings[2] == Mmap(9, 9, BASE, 0x4000, 0, "/a", None, 5, 2, (8, 1), 77, 9, version=3)
    assert [record.type for record in records(Other)] == [21]
    lines = cli("report", "-D").stdout.splitlines()
    assert f"MMAP3 7/7: [0x70000000(0x4000) @ 0x0 08:01 77 9 <{digits}>]: r-xp {busy}" in lines[0]
    assert "<" not in lines[2] and "AUX_OUTPUT_HW_ID" in lines[3]
    with pytest.warns(bpfload.BpfWarning, match="has changed"):
        assert [names(o) for o in observations()] == [["outer"], [None]]


def test_unknown_records_are_skipped_with_one_note(cli):
    file = File()
    for kind in (55, 55, 200):
        file.record(kind, bytes(24))
    file.sample(1, 1, 1, 1, [1])
    file.save()
    result = cli("report", "--json")
    assert len(result.rows("sample")) == 1
    assert result.stderr.count("unknown type 55") == result.stderr.count("unknown type 200") == 1


def test_data_outside_a_record_is_skipped():
    file = File()
    file.record(71, file.pack("Q32x", 3 << 20))
    file.data.append(b"\xff" * (3 << 20))
    file.sample(1, 1, 1, 42, [1])
    file.save()
    assert [sample.period for sample in records(Sample)] == [42]


@either_order
def test_records_may_straddle_the_newer_compressed_ones(order):
    file = File(order)
    for n in range(5000):
        file.sample(1, 1, n, n, [n])
    packed, file.data = zstandard.compress(b"".join(file.data)), []
    for piece in (packed[at : at + 1001] for at in range(0, len(packed), 1001)):
        file.record(83, file.pack("Q", len(piece)) + piece + bytes(-len(piece) % 8))
    file.save()
    assert [sample.period for sample in records(Sample)] == list(range(5000))


def test_a_mapping_applies_by_time_not_by_its_place_in_the_file(busy):
    file, address = File(), BASE + offset_of(busy, "outer")
    file.sample(7, 7, 10, 1, [address])
    file.sample(7, 7, 30, 1, [address])
    file.sample(8, 8, 50, 1, [address])
    file.sample(8, 8, 70, 1, [address])
    file.record(68, b"")
    file.mmap2(7, BASE, 0x4000, 0, str(busy), 20)
    file.fork(8, 7, 8, 40)
    file.comm(8, 8, "other", 60, misc=0x2000)
    file.record(68, b"")
    file.save()
    assert [names(o) for o in observations()] == [[None], ["outer"], ["outer"], [None]]
    with bpfload.PerfData("perf.data") as data:
        totals = bpfload.Profile(data).totals()
    assert sorted(stack.functions[0].label for stack in totals) == ["[unknown]"] * 2 + ["outer"] * 2


def test_perfs_off_cpu_totals(cli):
    file = File(events=[("offcpu-time", 1, 10, PLAIN)])
    file.comm(7, 7, "app")
    file.sample(7, 7, 0xFFFFFFFF00000000, 600, [0x10, 0x20])
    file.save()
    assert cli("report", "--folded").stdout == "app;[unknown];[unknown];[off-cpu] 600\n"


@either_order
@pytest.mark.parametrize("ids", [(7, 8), (8, 7)], ids=["right", "swapped"])
def test_perfs_embedded_off_cpu_samples(order, ids):
    file = File(order, [("offcpu-time", 1, 10, PLAIN | RAW)])
    file.comm(7, 7, "app")
    file.fork(7, 7, 8, 1)
    file.sample(0, 0, 99, 1, [5], raw=file.pack("ii6Q", *ids, 600, 3, USER, 0x10, 0x20, 1))
    file.save()
    [wait] = [o.sample for o in observations()]
    assert (wait.pid, wait.tid, wait.time_ns, wait.period) == (7, 8, 99, 600)
    assert (wait.ip, wait.callchain) == (0x10, (USER, 0x10, 0x20))


def test_the_proposed_embedded_form_does_not_count_twice(cli):
    file = File(events=[("offcpu-time", 1, 10, PLAIN), ("offcpu-time-direct", 1, 10, PLAIN | RAW)])
    inner = file.pack("QQiiQQI4x5Q", 2, 0x10, 7, 8, 50, 2, 0, 600, 2, USER, 0x10, 1)
    file.sample(0, 0, 99, 1, [5], event=2, raw=inner)
    file.sample(7, 8, 0xFFFFFFFF00000000, 700, [0x10])
    file.save()
    direct = observations("offcpu-time-direct")[0].sample
    assert (direct.pid, direct.tid, direct.time_ns, direct.period) == (7, 8, 50, 600)
    assert cli("report", "--folded").stdout == ":8;[unknown];[off-cpu] 700\n"


def test_an_embedded_sample_cannot_reach_beyond_its_raw_data():
    file = File(events=[("offcpu-time", 1, 10, PLAIN | RAW)])
    file.sample(0, 0, 99, 1, [5], raw=file.pack("ii3Q", 7, 7, 600, 3, USER))
    file.data[0] = file.pack("IHH", 9, 2, len(file.data[0]) + 64) + file.data[0][8:] + bytes(64)
    file.save()
    with pytest.raises(bpfload.FormatError, match=f"offset {file.start} "):
        observations()


@pytest.mark.parametrize(("at", "value"), [(6, 0), (6, 16), (48, 0xFFFF)])
def test_damage_is_reported_with_its_offset(cli, at, value):
    file = File()
    for n in range(3):
        file.sample(1, 1, n, 1, [1])
    data, offset = bytearray(file.to_bytes()), file.start + len(file.data[0])
    struct.pack_into("<H", data, offset + at, value)
    Path("perf.data").write_bytes(data)
    message = cli("report", status=1).stderr
    assert "perf.data: the recording is damaged at offset" in message
    assert value == 16 or f"offset {offset} " in message


def test_a_file_cut_anywhere_gives_its_whole_records():
    file = File()
    for n in range(4):
        file.sample(1, 1, n, 1, [1])
    data, size = file.to_bytes(), len(file.data[0])
    for end in range(file.start, len(data)):
        with pytest.warns(bpfload.BpfWarning, match="cut short"):
            found = list(bpfload.PerfData(io.BytesIO(data[:end])))
        assert len(found) == min(4, (end - file.start) // size)


def report_in_every_way(data):
    with bpfload.PerfData(io.BytesIO(data)) as recording:
        profile = bpfload.Profile(recording, kallsyms=b"", inlines=False)
        totals = profile.totals()
        for seen in profile:
            profile.arguments(seen.sample)
        list(table.tables(profile, totals)), list(dump.dump(recording))
        pprof.encode(profile, totals)
        flamegraph.page("", views.views(profile, totals))


@pytest.mark.root
@pytest.mark.parametrize("flags", ["-g", "-z -o -", "--call-graph dwarf,64 -e {cs,faults}:S"])
def test_random_damage_gives_a_result_or_an_error(compile_native, flags):
    # Without libc, whose symbols would be read again for each copy.
    source = """
        #include <unistd.h>
        volatile char big[1 << 16];
        void _start(void) { for (int i = 0; i < sizeof(big); i += 4096) big[i]++; _exit(0); }
    """
    program = compile_native(source, "-static", "-nostartfiles")
    original = perf_record(*flags.split(), "-N", "-c", 1, "-e", "faults", program)
    original = original or Path("perf.data").read_bytes()
    chance, outcomes = random.Random(1), set()
    for _ in range(80):
        data = bytearray(original)
        for _ in range(chance.choice([1, 3, 20])):
            data[chance.randrange(chance.choice([600, len(data)]))] = chance.choice(
                [0, 1, 9, 128, 255]
            )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", bpfload.BpfWarning)
            try:
                outcomes.add(report_in_every_way(bytes(data)))
            except bpfload.BpfError:
                outcomes.add("error")
    assert outcomes == {None, "error"}


def test_memory_follows_the_stacks_not_the_samples():
    def peak(rounds):
        file = File()
        for n in range(rounds * 1000):
            file.sample(1, 1, n, 1, [1 + n % 10] * 8)
            if n % 1000 == 0:
                file.record(68, b"")
        file.save()
        tracemalloc.start()
        with bpfload.PerfData("perf.data") as data:
            totals = bpfload.Profile(data).totals()
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        assert sum(total.samples for total in totals.values()) == rounds * 1000
        return most

    assert peak(80) < 1.2 * peak(20)


def test_other_files_are_refused(cli):
    assert "cannot read perf.data" in cli("report", status=1).stderr
    Path("perf.data").write_text("#!/bin/sh\n")
    assert "not a perf.data file" in cli("report", status=1).stderr
