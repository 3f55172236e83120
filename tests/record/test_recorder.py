"""bpfload.Recorder and bpfload.Report: the profiler from Python."""

import gzip
import os
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest

import bpfload
from bpfload import Recorder, Report
from tests.record.helpers import observations, perf, perf_script, total, under, wait_until

WORKER = """
#include <unistd.h>
__attribute__((noipa)) void work(int byte) {}
int main(void) { char byte; while (read(0, &byte, 1) == 1) work(byte); return 7; }
"""
OBJECT = """
#define SEC(name) __attribute__((section(name), used))
char LICENSE[] SEC("license") = "GPL";
const volatile int least;
SEC("exec=%s;work=work byte") int work(void *ctx, int err, int byte) { return byte >= least; }
"""


@pytest.fixture
def worker(compile_native):
    return Path(shutil.copy(compile_native(WORKER), Path("worker").absolute()))


@pytest.fixture
def pipe():
    reading, writing = os.pipe()
    with open(reading, "rb") as theirs, open(writing, "wb", buffering=0) as ours:
        yield theirs, ours


def is_complete(path="perf.data"):
    """perf finds the tables that are written last."""
    return b"perf version : bpfload" in perf("report", "--header-only", "-i", path)


def files():
    return {path.name: path.read_bytes() for path in Path().iterdir() if path.is_file()}


@pytest.mark.root
def test_a_command_is_recorded_as_perf_reads_it(naps):
    with Recorder(call_graph="dwarf", off_cpu=True) as recorder, open("said", "w") as said:
        recorder.spawn([naps], stdout=said)
        assert recorder.wait() == 0 and is_complete()
    long, _ = map(int, Path("said").read_text().split()[:2])
    assert total(under(observations("offcpu-time"), "long_wait")) == pytest.approx(long, rel=0.1)
    assert (recorder.samples, recorder.size) == (len(perf_script()), os.path.getsize("perf.data"))
    assert (recorder.lost, recorder.gaps) == (0, [])


@pytest.mark.root
@pytest.mark.parametrize("form", [str, Path, Path.read_bytes, bpfload.read])
def test_the_caller_drives_a_process_while_its_hits_are_written(compile_bpf, worker, pipe, form):
    source = form(compile_bpf(OBJECT % worker))
    recorder = Recorder(Path("hits.data"), events=source, constants={"least": 3})
    with subprocess.Popen([worker], stdin=pipe[0]) as process, pipe[1], recorder:
        recorder.follow(process.pid)
        pipe[1].write(bytes(range(6)))
        wait_until(lambda: recorder.samples == 3)
        assert recorder.wait(0) is None
        recorder.stop()
        assert is_complete("hits.data") and process.poll() is None
    with Report("hits.data") as report:
        assert [row["args"] for row in report.samples()] == [{"byte": n} for n in (3, 4, 5)]


@pytest.mark.root
def test_an_exception_leaves_a_complete_file(worker, pipe):
    with pytest.raises(ZeroDivisionError), Recorder(events="page-faults", period=1) as recorder:
        command = recorder.spawn([worker], stdin=pipe[0])
        wait_until(lambda: recorder.samples)
        raise ZeroDivisionError
    pipe[1].close()
    assert command.wait() == 7 and is_complete()
    assert len(perf_script()) == recorder.samples


@pytest.mark.root
def test_a_warning_that_is_an_error_leaves_a_complete_file(worker, pipe):
    with warnings.catch_warnings(), Recorder() as recorder:
        warnings.simplefilter("error", bpfload.BpfWarning)
        recorder.spawn(["sh", "-c", "exec 3<&0; ./worker <&3 &"], stdin=pipe[0])
        with pytest.raises(bpfload.BpfWarning, match="1 process runs on"):
            recorder.wait()
        assert len(recorder.survivors()) == 1
    assert is_complete() and [gap.kind for gap in recorder.gaps] == ["left_running"]


@pytest.mark.root
def test_a_forgotten_recorder_is_completed_at_exit_but_not_by_a_forked_child():
    script = """if True:
        import mmap, os, sys, time, bpfload
        recorder = bpfload.Recorder(events="page-faults", period=20)
        recorder.follow(os.getpid(), inherit=False)
        if not os.fork():
            sys.exit()
        os.wait()
        print(time.monotonic_ns())
        mmap.mmap(-1, 1 << 20).write(b"x" * (1 << 20))
    """
    child_ended = int(subprocess.check_output([sys.executable, "-c", script], timeout=120))
    assert is_complete() and max(sample[3] for sample in perf_script()) > child_ended


@pytest.mark.root
def test_a_start_that_fails_changes_no_file(compile_bpf, worker):
    Path("sub").mkdir()
    for name in ("perf.data", "perf.data.old", "input", "sub/input"):
        Path(name).write_text(name)
    Path("x.bpf.c").write_text(OBJECT % worker)
    before, descriptors = files(), len(os.listdir("/proc/self/fd"))
    for output, options, start, complaint in [
        ("perf.data", {}, lambda r: r.spawn(["./typo"]), "cannot run"),
        ("perf.data", {}, lambda r: r.spawn(["true"], cwd="nowhere"), "cannot run"),
        ("perf.data", {"off_cpu": True}, lambda r: r.follow(4000000), "no such process"),
        ("perf.data", {"events": "typo"}, lambda r: r.spawn(["true"]), "typo"),
        ("perf.data", {}, lambda r: r.attach(), "nothing would be recorded"),
        ("worker", {}, lambda r: r.spawn([worker]), "the command itself"),
        ("input", {}, lambda r: r.spawn(["cat", "input"]), "argument"),
        ("sub/input", {}, lambda r: r.spawn(["cat", "input"], cwd="sub"), "argument"),
        ("x.bpf.c", {"events": "x.bpf.c"}, lambda r: r.spawn(["true"]), "the object itself"),
    ]:
        with Recorder(output, **options) as made, pytest.raises(bpfload.BpfError, match=complaint):
            start(made)
        assert files() == before
    with Recorder():
        pass
    assert files() == before and len(os.listdir("/proc/self/fd")) <= descriptors + 2


@pytest.mark.root
def test_a_recorder_makes_one_recording_and_keeps_the_old_file():
    Path("perf.data").write_text("earlier")
    with Recorder() as recorder:
        recorder.spawn(["sh", "-c", "exit 3"])
        with pytest.raises(bpfload.UsageError, match="one recording"):
            recorder.spawn(["true"])
        assert recorder.wait() == 3
    assert is_complete() and Path("perf.data.old").read_text() == "earlier"


@pytest.mark.root
def test_a_failure_to_write_is_raised_once():
    script = """if True:
        import resource
        from bpfload import BpfError, Recorder
        with Recorder(frequency=9999, cache=False) as recorder:
            command = recorder.spawn(["sh", "-c", "while :; do :; done"])
            resource.setrlimit(resource.RLIMIT_FSIZE, (recorder.size + 4096,) * 2)
            try:
                recorder.wait()
            except BpfError as error:
                print(error.what)
            command.send_signal(9)
    """
    said = subprocess.check_output([sys.executable, "-c", script], text=True, timeout=120)
    assert said == "cannot write perf.data\n"


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"frequency": 0}, "frequency cannot be 0"),
        ({"frequency": 99, "period": 5}, "contradict"),
        ({"call_graph": True}, "fp or dwarf"),
        ({"stack_size": 1 << 16}, "65528 at most"),
        ({"off_cpu_threshold": float("nan")}, "threshold"),
        ({"system_wide": True, "cgroup": "/"}, "contradict"),
        ({"events": ["a.o", b"b"]}, "one object"),
        ({"frequncy": 99}, "cannot use frequncy"),
    ],
)
def test_wrong_options_are_refused_at_once(options, complaint):
    with pytest.raises(bpfload.UsageError, match=complaint):
        Recorder(**options)


@pytest.mark.root
def test_explain_shows_the_programs_that_are_loaded(cli, compile_bpf, worker, pipe):
    source = compile_bpf(OBJECT % worker)
    with Recorder(events=source, off_cpu=True) as recorder:
        recorder.spawn([worker], stdin=pipe[0])
        held = Path("/proc/self/fdinfo").iterdir()
        facts = [line for fd in held if fd.exists() for line in fd.read_text().splitlines()]
        loaded = {fact.split()[1] for fact in facts if fact.startswith("prog_id:")}
    shown = cli("record", "--explain", "--off-cpu", "-e", source).stdout
    names = [program.name for program in recorder.plan.programs]
    assert {"work", "switch_out", "waking", "switch_in"} <= set(names) and len(loaded) >= len(names)
    assert all(name in shown for name in names)
    generated = [i for p in recorder.plan.programs for i in p.insns if i.part != "body"]
    assert generated and all(insn.why for insn in generated)


@pytest.mark.root
def test_a_report_has_every_form_of_the_command(cli, busy):
    cli("record", "-g", "-e", "page-faults,cpu-clock", "--", busy, 30)
    cli("report", "-e", "cpu-clock", "--pprof", "out.pb")
    with Report(events="cpu-clock") as report:
        rows = list(report.samples())
        theirs = [sample for sample in perf_script() if sample[5] == "cpu-clock"]
        assert rows and [row["time_ns"] for row in rows] == [sample[3] for sample in theirs]
        weights = [int(line.split()[-1]) for line in report.folded()]
        assert sum(weights) == sum(sample[4] for sample in theirs)
        assert f"# Samples: {len(theirs)} of event 'cpu-clock'" in report.tables(top=1)
        assert '"main"' in report.flamegraph()
        assert gzip.decompress(report.pprof()) == gzip.decompress(Path("out.pb").read_bytes())
        assert sum("PERF_RECORD_SAMPLE" in line for line in report.dump()) == len(perf_script())
    with Report(events="cpu-clok") as report, pytest.raises(bpfload.UsageError, match="cpu-clock"):
        report.folded()
