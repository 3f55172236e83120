"""A probed file is overwritten or replaced."""

import json
import os
import shutil
import subprocess
import warnings

import pytest

import bpfload
from tests.kernel import helpers
from tests.kernel.helpers import eventually, in_child

pytestmark = pytest.mark.root
# In the second version, a constant lies where the first has its probe.
SOURCE = r"""
#include <stdio.h>
#include <unistd.h>
#include <sys/sdt.h>
#ifdef SECOND
long constant(void) { return 0x1122334455667788; }
#endif
int work(int number) { DTRACE_PROBE1(app, work, VERSION); return number + 1; }
int main(int argc, char **argv)
{
#ifdef SECOND
    printf("%lx\n", constant());
#endif
    if (argc > 1)
        dprintf(1, "."), getchar();
    work(VERSION);
    /* Whether the kernel has changed our code. */
    for (unsigned char *byte = (void *)work; byte < (unsigned char *)main; byte++)
        if (*byte == 0xcc)
            return 0;
    return 1;
}
"""
SUM = """
#include <bpf/usdt.bpf.h>
long sum;
SEC("usdt") int on_usdt(struct pt_regs *c)
{ long n = 0; bpf_usdt_arg(c, 0, &n); sum += n; return 0; }
SEC("uprobe") int on_entry(struct pt_regs *c) { sum += (int)PT_REGS_PARM1(c); return 0; }
"""
HOOKS = {"on_usdt": "{}:app:work", "on_entry": "{}:work"}
CHANGES = {"overwritten": "cp second x", "replaced": "cp second y; mv y x"}
CONSTANT = "1122334455667788"
# Runs the program until it is traced, which it is then exactly once.
UNTIL_TRACED = "until ./x; do sleep 0.05; done"


@pytest.fixture
def program(compile_native, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(compile_native(SOURCE, "-O0", "-DVERSION=20", "-DSECOND"), "second")
    return shutil.copy(compile_native(SOURCE, "-O0", "-DVERSION=1"), tmp_path / "x")


@pytest.fixture
def load(build, program):
    def make(name="on_entry", hook=None):
        attach = {name: (hook or HOOKS[name]).format(program)}
        skip = [other for other in HOOKS if other != name]
        return bpfload.load(build(SUM, "-D__TARGET_ARCH_x86"), attach=attach, skip=skip)

    return make


@pytest.mark.also_guest
@pytest.mark.parametrize(("change", "name"), [("overwritten", "on_entry"), ("replaced", "on_usdt")])
def test_the_new_file_is_unharmed_and_traced_with_the_same_maps(load, capfd, change, name):
    with load(name) as session:
        session.spawn(["sh", "-c", f"./x; {CHANGES[change]}; {UNTIL_TRACED}"]).wait()
        with pytest.warns(bpfload.BpfWarning, match="x changed and was traced anew"):
            session.detach()
        assert session.variables["sum"] == 21
    assert set(capfd.readouterr().out.split()) == {CONSTANT}


def test_a_process_that_runs_the_replaced_file_stays_traced(load):
    with subprocess.Popen(["./x", "wait"], stdin=subprocess.PIPE, stdout=subprocess.PIPE) as old:
        old.stdout.read(1)
        with pytest.warns(bpfload.BpfWarning, match="changed 2 times"), load() as session:
            session.follow(old.pid)
            for _ in range(2):
                subprocess.run(CHANGES["replaced"], shell=True, check=True)
                session.spawn(["./x"]).wait()
            old.communicate()
            assert session.variables["sum"] == 41 and len(session.sites) == 2
            session.detach()
            session.spawn(["./x"]).wait()
            assert session.variables["sum"] == 61 and len(session.sites) == 1


def test_a_change_before_attaching_is_no_gap(load):
    with load() as session:
        shutil.copy("second", "x")
        session.spawn(["./x"]).wait()
        session.detach()
        assert session.variables["sum"] == 20 and not session.gaps


def test_an_offset_is_kept_only_in_an_equal_file(load):
    with load() as session:
        offset = session.sites[0].point.file_offset
    with load(hook=f"{{}}:{offset:#x}") as session:
        session.spawn(["sh", "-c", f"cp x y; mv y x; {UNTIL_TRACED}; touch y"]).wait()
        shutil.copy("second", "x")
        assert session.spawn(["./x"]).wait() == 1
        with pytest.warns(bpfload.BpfWarning, match="no call in the new file.*by number"):
            session.detach()
        assert session.variables["sum"] == 1


def test_a_file_that_has_lost_the_function_is_a_gap(load):
    with load() as session:
        session.spawn(["./x"]).wait()
        shutil.copy("/bin/true", "x")
        session.spawn(["./x"]).wait()
        with pytest.warns(bpfload.BpfWarning, match="no call in the new file was seen.*work"):
            session.detach()


def test_two_sessions_both_let_go(load, capfd):
    with pytest.warns(bpfload.BpfWarning), load() as one, load() as other:
        one.spawn(["./x"]).wait(), other.spawn(["./x"]).wait()
        shutil.copy("second", "x")
        for session in (one, other):
            session.spawn(["./x"]).wait()
            assert session.variables["sum"] == 21
    assert capfd.readouterr().out.split() == [CONSTANT] * 2


@pytest.mark.also_guest("6.12")
def test_without_tracefs(load, program, capfd):
    os.chown(program, 65534, 0)
    session = load()
    plan = session.plan
    session.close()

    def body():
        helpers.keep_only(helpers.READ_ANY_FILE, helpers.PERFMON, helpers.BPF)
        unprivileged = bpfload.load(plan.replan(plan.target))
        with pytest.warns(bpfload.BpfWarning, match="traced anew"), unprivileged as session:
            session.spawn(["./x"]).wait()
            shutil.copyfile("second", "x")
            eventually(lambda: subprocess.run(["./x"]).returncode == 0)
            session.spawn(["./x"]).wait()
            assert session.variables["sum"] == 21

    in_child(body)
    assert set(capfd.readouterr().out.split()) == {CONSTANT}


def test_a_writer_does_not_wait_for_a_stopped_bpfload(cli, program):
    """If it did, the kernel would hold it for 45 s."""
    script = f"./x; kill -STOP $PPID; timeout 30 cp second x; ./x; kill -CONT $PPID; {UNTIL_TRACED}"
    result = cli(
        "probe", "-x", program, "work number", "--json", "-o", "hits", "--", "sh", "-c", script
    )
    assert set(result.stdout.split()) == {CONSTANT} and "traced anew" in result.stderr
    with open("hits") as file:
        rows = [json.loads(line) for line in file]
    assert [row["args"]["number"] for row in rows if row["kind"] == "hit"] == [1, 20]


@pytest.mark.parametrize("command", ["run", "record"])
def test_commands_trace_the_new_file(cli, build, program, command):
    source = f"""
    long sum;
    SEC("exec={program};work=work number") int f(void *c, int err, int n) {{ sum += n; return 1; }}
    """
    words = ["run", "--json", "-o", "out"] if command == "run" else ["record", "-e"]
    script = f"./x; {CHANGES['replaced']}; {UNTIL_TRACED}"
    assert "traced anew" in cli(*words, build(source), "--", "sh", "-c", script).stderr
    if command == "run":
        with open("out") as file:
            assert [row["value"] for row in map(json.loads, file) if "value" in row] == [21]
    else:
        with bpfload.PerfData("perf.data") as data:
            raws = [record.raw for record in data if hasattr(record, "raw")]
        assert [json.loads(raw.rstrip(b"\0"))["number"] for raw in raws] == [1, 20]


@pytest.mark.parametrize(
    "tool", ["touch x", "chmod 700 x", "install second x", "strip x", "dd if=second of=x", ": > x"]
)
def test_common_tools_work_on_a_probed_file(load, tool):
    with warnings.catch_warnings(), load() as session:
        warnings.simplefilter("ignore", bpfload.BpfWarning)  # of the change, if it is one
        assert session.spawn(["sh", "-c", f"./x && {tool}"]).wait() == 0
