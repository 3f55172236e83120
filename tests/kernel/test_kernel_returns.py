"""Returns from kernel functions: none is dropped, and fexit shows what a kretprobe shows."""

import os
import struct
import subprocess
import warnings
from collections import Counter

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.objects.hooks import BtfHook
from bpfload.planner import planner
from bpfload.planner.plan import Options
from tests.record.helpers import observations

pytestmark = pytest.mark.root
in_every_guest = pytest.mark.guest("6.1", "6.12", "arm64")
READERS = 40


@pytest.fixture(scope="module")
def readers(compile_native):
    return compile_native("readers.c", "-pthread")


@pytest.fixture(scope="module")
def target():
    return live_target()


@pytest.fixture(scope="module")
def returns(compile_bpf):
    return compile_bpf("kernel_returns.bpf.c")


def stacks_of(session):
    seen = session.variables
    by_id = dict(session.maps["stacks"].raw_items())[struct.pack("i", seen["stack_id"])]
    names = ("function", "kernel_stack", "inner_stack", "user_stack")
    return {name: seen[name] for name in names} | {"by_id": by_id}


@in_every_guest
def test_an_objects_programs_see_every_return_as_a_kretprobe_would(returns, readers, target):
    with warnings.catch_warnings(), bpfload.load(returns, target=target) as session:
        warnings.simplefilter("error")
        results = session.events("results", bytes)
        assert session.spawn([readers]).wait() == 0
        assert [struct.unpack_from("q", event)[0] for event in results] == [7] * READERS
        assert session.variables["sevens"] == [*[READERS] * 6, os.getpid()]
        assert session.variables["forks"] == READERS
        assert {site.point.kind for site in session.sites} == {"fexit"}
        ours = stacks_of(session)

    options = Options(only=["stacked"], fexit=False)
    with bpfload.load(planner.plan(bpfload.read(returns), target, options)) as session:
        assert session.spawn([readers]).wait() == 0
        assert str(session.sites[0].point) == "kretprobe/vfs_write"
        theirs = stacks_of(session)
    assert ours == theirs
    assert all(theirs["kernel_stack"][:3]) and theirs["user_stack"][0]


@pytest.mark.guest("6.1", "arm64")
def test_probe_gives_results_globals_and_stacks(cli, readers):
    probes = ["vfs_read%return n=$retval top=@sysctl_nr_open:u32", "pipe_read%return n=$retval"]
    result = cli("probe", "--json", *probes, "--if", "n == 7", "--stack", "--", readers)
    hits = result.rows("hit")
    with open("/proc/sys/fs/nr_open") as file:
        expected = {"n": 7, "top": int(file.read())}
    served = [hit for hit in hits if hit["function"] == "vfs_read"]
    assert [hit["args"] for hit in served] == [expected] * READERS
    tid = served[0]["tid"]
    inner, outer = ([f["symbol"] for f in hit["stack"]] for hit in hits if hit["tid"] == tid)
    assert outer[0] == "ksys_read" and "reader" in outer
    assert inner == ["vfs_read", *outer]


@pytest.mark.guest("6.1", "arm64")
def test_record_takes_each_return_at_the_caller(cli, build, readers, tmp_path):
    source = 'SEC("x=vfs_read%return $retval") int f(void *ctx, int err, long n) { return n == 7; }'
    cli("record", "-g", "-o", tmp_path / "data", "-e", build(source), "--", readers)
    samples = observations(path=tmp_path / "data")
    assert [sample.stack[0].symbol for sample in samples] == ["ksys_read"] * READERS
    assert all(sample.sample.ip == sample.sample.callchain[1] for sample in samples)
    assert "reader" in [frame.symbol for frame in samples[0].stack]


@in_every_guest
def test_runs_that_the_recursion_guard_skips_are_reported(build, readers, target):
    """The helper calls the very function whose return the program is handling."""
    namespace = os.stat("/proc/self/ns/pid")
    source = f"""
    long runs;
    SEC("kretprobe/__task_pid_nr_ns") int f(void *ctx) {{
        struct bpf_pidns_info ids;
        __sync_fetch_and_add(&runs, 1);
        return bpf_get_ns_current_pid_tgid({namespace.st_dev}, {namespace.st_ino}, &ids, 8);
    }}"""
    with bpfload.load(build(source), target=target) as session:
        session.spawn([readers]).wait()
        with pytest.warns(bpfload.BpfWarning, match="skipped"):
            session.detach()
        (gap,) = session.gaps
        assert gap.count >= session.variables["runs"] > READERS


@pytest.mark.slow
@in_every_guest
def test_the_kernel_takes_every_trampoline_that_is_planned(build, target):
    names = Counter(target.traceable_functions())
    chosen = sorted(name for name, count in names.items() if count == 1)[::250]
    source = """
    long sum;
    SEC("kretprobe") int reads(struct pt_regs *ctx) { sum += PT_REGS_RC(ctx) >> 3; return 1; }
    """
    with bpfload.load(build(source), target=target, attach={"reads": chosen}, partial=True) as s:
        assert s.spawn(["ls", "/"], stdout=subprocess.DEVNULL).wait() == 0
        moved = [site for site in s.sites if isinstance(site.point, BtfHook)]
        assert [site.error for site in moved if site.error] == []
        assert len(moved) > len(chosen) / 2


@pytest.mark.slow
@pytest.mark.guest("6.1", "6.12")
def test_real_objects_load_wherever_they_did_with_kretprobes(libbpf_tools, target):
    moved = 0
    for path in libbpf_tools.values():
        spec = bpfload.read(path)
        for name, program in spec.programs.items():
            if program.section.startswith("kretprobe/"):
                try:
                    old = planner.plan(spec, target, Options(only=[name], fexit=False))
                    bpfload.load(old).close()
                except bpfload.BpfError:
                    continue
                with bpfload.load(spec, target=target, only=[name]) as session:
                    moved += isinstance(session.sites[0].point, BtfHook)
    assert moved > 15
