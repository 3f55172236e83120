"""Only traced processes get breakpoints, all of them do, and nothing is left in tracefs."""

import os
import shutil
import signal
import subprocess
import time
import warnings
from contextlib import suppress
from pathlib import Path

import pytest

import bpfload
from bpfload.file_version import version_of
from bpfload.kernel.attach.uprobes import choice, definitions
from bpfload.kernel.host import tracefs
from support.cli import BPFLOAD
from tests.kernel import helpers
from tests.kernel.helpers import NEW_MOUNTS, NEW_PIDS, eventually, in_child

pytestmark = pytest.mark.root
everywhere = pytest.mark.also_guest


@pytest.fixture
def family(compile_native, tmp_path):
    built = compile_native(["family.c", "hot.c"], "-pthread", "-rdynamic")
    return shutil.copy(built, tmp_path / "family")


@pytest.fixture
def start(family):
    started = []

    def run(*words, ready=1):
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
        started.append(process := subprocess.Popen([family, *words], **pipes))
        assert len(process.stdout.read(ready)) == ready
        return process

    yield run
    for process in started:
        with process:
            process.kill()


@pytest.fixture
def plan(counter, family):
    return bpfload.plan(counter("uprobe"), attach={"count": f"{family}:hot"})


def look(process):
    """The first bytes of hot() and the semaphore, as the process itself reads them."""
    process.stdin.write(b"\n")
    return process.stdout.readline()


def step(process):
    process.stdin.write(b"!")
    assert process.stdout.read(1) == b"."


def groups_of(file):
    """The groups in tracefs for this file. Other tests run side by side."""
    prefix = definitions._group(version_of(str(file)))
    with tracefs.root() as root:
        return [n for n in os.listdir(f"/proc/self/fd/{root}/events") if n.startswith(prefix)]


def keeper_of(file):
    """The one that has this file open."""
    for entry in filter(str.isdecimal, os.listdir("/proc")):
        with suppress(OSError):
            is_keeper = Path("/proc", entry, "comm").read_text() == "uprobe-keeper\n"
            if is_keeper and str(file) in map(os.readlink, Path("/proc", entry, "fd").iterdir()):
                return int(entry)
    raise AssertionError("there is no keeper")


@pytest.mark.parametrize(
    "kind", ["uprobe", "uretprobe.multi", pytest.param("usdt", marks=everywhere)]
)
def test_a_bystander_is_untouched_while_children_are_traced(counter, family, start, kind):
    bystander = start("look", ready=0)
    untouched = bystander.stdout.readline()
    place = f"{family}:app:tick" if kind == "usdt" else f"{family}:hot"
    with bpfload.load(counter(kind), attach={"count": place}) as session:
        followed = start("look", ready=0)
        followed.stdout.readline()
        session.follow(followed.pid)
        assert look(followed) != untouched == look(bystander)
        assert subprocess.check_output([family, "look"], input=b"") == untouched
        session.spawn(["sh", "-c", f"{family} call; ({family} call; :)"]).wait()
        assert session.variables["hits"] == 1 + 3 + 3
    assert look(followed) == untouched and not groups_of(family)


@everywhere("6.1")
def test_one_relatives_exit_does_not_disarm_another(plan, family):
    """On one CPU, Linux 6.1 swaps the inherited events of a parent and its child."""

    def body():
        # The keeper shares that CPU, so that a busy host cannot hold it up alone.
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with bpfload.load(plan) as session:
            session.spawn([family, "tree"]).wait()
            assert session.variables["hits"] == 31 + 30

    in_child(body, NEW_PIDS | NEW_MOUNTS)


@everywhere
def test_tasks_that_appear_while_we_attach_are_traced_once(plan, start):
    process = start("breed")
    with bpfload.load(plan) as session:
        process.stdin.write(b"!")
        session.follow(process.pid)
        process.communicate()
        assert session.variables["hits"] == 40


@everywhere
@pytest.mark.parametrize("how", ["leave-later", "thread-exec"])
def test_a_process_outlives_its_first_thread(plan, start, how):
    process = start(how)
    with bpfload.load(plan) as session:
        session.follow(process.pid, inherit=False)
        step(process)
        time.sleep(0.8)  # long enough for the events of a thread that has ended to be closed
        process.communicate()
        assert session.variables["hits"] == 5


@pytest.mark.parametrize(("how", "name"), [("leave", "family"), ("jail", "./family")])
def test_files_are_found_after_a_leaders_exit_and_a_chroot(counter, start, tmp_path, how, name):
    (tmp_path / "jail").mkdir()
    process = start(how, tmp_path / "jail")

    def body():
        os.chdir(tmp_path if "/" in name else "/")
        attach = {"count": f"{name}:hot"}
        with bpfload.load(counter("uprobe"), attach=attach, pid=process.pid) as session:
            session.follow(process.pid, inherit=False)
            process.stdin.write(b"!")
            assert session.wait() == 0 and session.variables["hits"] == 5

    in_child(body)


@everywhere
def test_a_set_id_program_and_its_children_are_traced(plan, family):
    os.chown(family, 0, 4242)
    os.chmod(family, 0o2755)

    def body():
        os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])
        with bpfload.load(plan) as session:
            session.spawn(["sh", "-c", f"{family} tree; :"]).wait()
            assert session.variables["hits"] == 31 + 30

    in_child(body)


@everywhere
def test_a_keeper_that_is_held_up_loses_nothing_in_silence(plan, family):
    """Only where the kernel swaps events does it lose anything."""
    with bpfload.load(plan) as session:
        command = session.hold([family, "tree"])
        keeper = keeper_of(family)
        os.kill(keeper, signal.SIGSTOP)
        command.release()
        command.wait()
        os.kill(keeper, signal.SIGCONT)
        with warnings.catch_warnings(record=True):
            warnings.simplefilter("always")
            session.detach()
        hits, gaps = session.variables["hits"], session.gaps
    if tuple(map(int, os.uname().release.split(".")[:2])) >= (6, 12):
        assert (hits, gaps) == (31 + 30, [])
    else:
        assert hits <= 31 + 30 and [gap.kind for gap in gaps] == ["unarmed"]


def with_cookies(path, programs, function, cookies):
    """A plan in which each program is at the function once for each cookie."""
    point = bpfload.plan(path, attach={programs[0]: function}).attachments[0].point
    hooks = [point._replace(cookie=cookie) for cookie in cookies]
    return bpfload.plan(path, attach=dict.fromkeys(programs, hooks))


@everywhere
def test_cookies_repeats_and_order_at_one_address(build, family):
    source = """
    unsigned long seen[16]; unsigned count;
    #define NOTE(f, tag) SEC("uprobe") int f(void *c) \\
        { seen[count++ & 15] = bpf_get_attach_cookie(c) + tag; return 1; }
    NOTE(first, 0) NOTE(second, 1000)
    """
    plan = with_cookies(build(source), ("first", "second"), f"{family}:main", (1, 2))
    first, second = plan.attachments[::2]
    hot = bpfload.plan(build(source), attach={"first": f"{family}:hot"}).attachments[0].point
    wanted = [
        (second, {"cookie": 1}), (first, {"cookie": 7}), (first, {"cookie": 7}),
        (first, {"cookie": 1 << 63}), (second, {"cookie": 2, "file_offset": hot.file_offset}),
        (first, {"cookie": 3, "file_offset": hot.file_offset, "is_return": True}),
        (first, {"cookie": 4, "is_return": True}),
    ]  # fmt: skip
    sites = [site._replace(point=site.point._replace(**changes)) for site, changes in wanted]
    with bpfload.load(plan._replace(attachments=sites)) as session:
        session.spawn([family, "call"]).wait()
        seen = session.variables["seen"][: session.variables["count"]]
        assert len({site.link_fd for site in session.sites}) == 3
    assert sorted(seen[:3]) == [7, 7, 1 << 63] and seen[3:] == [1001, *[1002, 3] * 3, 4]


def test_cookies_of_a_program_with_a_full_stack(build, family):
    source = """
    long sum;
    SEC("uprobe") int f(void *c) {
        volatile char room[512]; room[0] = 0; sum += bpf_get_attach_cookie(c); return room[0];
    }
    """
    with bpfload.load(with_cookies(build(source), ["f"], f"{family}:main", (3, 40))) as session:
        session.spawn([family, "call"]).wait()
        assert session.variables["sum"] == 43


def test_a_site_repeated_very_often(plan, family):
    with bpfload.load(plan._replace(attachments=plan.attachments * 70)) as session:
        session.spawn([family, "call"]).wait()
        assert session.variables["hits"] == 3 * 70


def test_a_fork_that_closes_its_copy_of_the_session_disarms_nothing(plan, family):
    with bpfload.load(plan) as session:
        command = session.hold([family, "call"])
        in_child(session.detach)
        command.release()
        assert command.wait() == 0 and session.variables["hits"] == 3


@pytest.fixture
def tracing(plan, family, start):
    """A tracer in a group of its own, and a function that says if its target is untouched."""
    process, (said, told) = start("look", ready=0), os.pipe()
    untouched = process.stdout.readline()
    if not (tracer := os.fork()):
        try:
            os.setsid()
            bpfload.load(plan).follow(process.pid)
            os.write(told, b".")
            time.sleep(300)
        finally:
            os._exit(1)
    os.close(told)
    try:
        assert os.read(said, 1) and look(process) != untouched and groups_of(family)
        yield tracer, lambda: look(process) == untouched
    finally:
        os.close(said)
        os.kill(tracer, signal.SIGKILL)
        os.waitpid(tracer, 0)


@everywhere("6.1")
def test_sigkill_of_the_whole_group_leaves_nothing(tracing, family):
    tracer, is_untouched = tracing
    os.killpg(tracer, signal.SIGKILL)
    eventually(lambda: is_untouched() and not groups_of(family))


@everywhere("6.1")
def test_a_command_leaves_its_links_to_the_keeper_which_frees_them(cli, family):
    result = cli("probe", "--json", "-x", family, "hot", "--", family, "call")
    assert len(result.rows("hit")) == 3
    eventually(lambda: not groups_of(family))


def test_a_command_that_ends_its_container_leaves_nothing(family):
    alone = ["unshare", "--pid", "--fork", "--mount-proc"]
    words = ["probe", "-x", family, "hot", "--", family, "call"]
    subprocess.run([*alone, *BPFLOAD, *words], check=True, capture_output=True)
    assert not groups_of(family)


def test_the_next_session_removes_what_a_killed_keeper_left(tracing, family, plan):
    tracer, is_untouched = tracing
    os.kill(keeper_of(family), signal.SIGKILL)
    eventually(is_untouched)
    os.kill(tracer, signal.SIGKILL)

    def is_removed():
        with bpfload.load(plan) as session:
            session.spawn([family, "call"]).wait()
        return not groups_of(family)

    eventually(is_removed)


@pytest.mark.guest
def test_pinned_uprobes_run_on_until_the_pins_are_removed(plan, family, start):
    process, folder = start("look", ready=0), Path("/sys/fs/bpf/kept")
    untouched = process.stdout.readline()
    with bpfload.load(plan) as session:
        session.follow(process.pid)
        session.pin(folder)
    time.sleep(0.6)
    assert look(process) != untouched
    with bpfload.open_map(folder / "maps/_bss") as data:
        assert data[0].hits == 1
    shutil.rmtree(folder)
    eventually(lambda: look(process) == untouched and not groups_of(family))


@pytest.mark.guest
@pytest.mark.parametrize("is_empty", [False, True])
def test_only_a_cgroups_processes_get_breakpoints(counter, family, start, is_empty):
    group = Path(f"/sys/fs/cgroup/traced{is_empty}")
    (group / "below").mkdir(parents=True)
    first, later, bystander = processes = [start("look", ready=0) for _ in range(3)]
    [untouched] = {process.stdout.readline() for process in processes}
    if not is_empty:
        (group / "below/cgroup.procs").write_text(str(first.pid))
    with bpfload.load(
        counter("uprobe"), attach={"count": f"{family}:hot"}, cgroup=group
    ) as session:
        session.attach()
        (group / "below/cgroup.procs").write_text(str(first.pid))
        assert look(first) != untouched and session.variables["hits"] == 1
        eventually(lambda: look(bystander) == untouched)
        (group / "cgroup.procs").write_text(str(later.pid))
        eventually(lambda: look(later) != untouched)
        assert look(first) != untouched == look(bystander)
        with pytest.warns(bpfload.BpfWarning, match="1 processes came into the cgroup"):
            session.detach()


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_uprobes_that_are_too_many_for_a_keeper_are_not_pinned(counter, family, monkeypatch):
    monkeypatch.setattr(choice, "MANY_UPROBES", 1)
    folder, attach = Path("/sys/fs/bpf/refused"), {"count": [f"{family}:hot", f"{family}:main"]}
    with bpfload.load(counter("uprobe"), attach=attach, system_wide=True) as session:
        session.attach()
        with pytest.raises(bpfload.UsageError, match="cannot pin so many uprobes"):
            session.pin(folder)
    assert not [path for path in folder.rglob("*") if path.is_file()]


def without_tracefs():
    helpers.keep_only(helpers.READ_ANY_FILE, helpers.PERFMON, helpers.BPF)


@everywhere("6.12")
def test_a_multi_link_always_gets_zero(counter, family):
    plan = bpfload.plan(counter("uprobe.multi", 1), attach={"count": f"{family}:hot"})
    said, told = os.pipe()

    def body():
        without_tracefs()
        with bpfload.load(plan) as session:
            session.spawn([family, "call"]).wait()
            assert session.variables["hits"] == 3
            os.write(told, b"%d" % session.programs["count"].id)
            os.kill(os.getpid(), signal.SIGSTOP)

    if not (child := os.fork()):
        try:
            body()
        finally:
            os._exit(1)
    os.close(told)
    try:
        code = helpers.bpftool("prog", "dump", "xlated", "id", int(os.read(said, 20)))
    finally:
        os.close(said)
        os.kill(child, signal.SIGKILL)
        os.waitpid(child, 0)
    lines = [insn["disasm"] for insn in code]
    before_exits = {lines[n - 1] for n, line in enumerate(lines) if line.endswith("exit")}
    assert before_exits == {"(b7) r0 = 0"}


def test_without_tracefs_a_leaders_exit_is_survived_and_reported(counter, family, start):
    plan = bpfload.plan(counter("uprobe.multi"), attach={"count": f"{family}:hot"})
    process = start("leave-later")

    def body():
        without_tracefs()
        with bpfload.load(plan) as session:
            session.follow(process.pid, inherit=False)
            bound = session.sites[0].link
            step(process)
            eventually(lambda: session.sites[0].link is not bound)
            process.stdin.write(b"!")
            assert session.wait() == 0 and session.variables["hits"] == 5
            with pytest.warns(bpfload.BpfWarning, match="ended its first thread"):
                session.detach()

    in_child(body)


REMAPPED = r"""
#define _GNU_SOURCE
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>
__attribute__((noipa, aligned(4096), section("moved"))) void hot(void) {}
int main(void)
{
    char *copy = mmap(0, 4096, PROT_READ | PROT_WRITE | PROT_EXEC, MAP_PRIVATE | MAP_ANON, -1, 0);
    mremap(memcpy(copy, hot, 4096), 4096, 4096, MREMAP_MAYMOVE | MREMAP_FIXED, hot);
    return write(1, ".", 1) + read(0, copy, 0) + pause();
}
"""


def test_code_that_was_remapped_is_an_error(cli, compile_native, tmp_path):
    program = shutil.copy(compile_native(REMAPPED, "-w"), tmp_path / "x")
    with subprocess.Popen([program], stdout=subprocess.PIPE) as process:
        try:
            process.stdout.read(1)
            target = ("-p", process.pid, "--duration", "0.1")
            assert "remapped" in cli("probe", "-x", program, "hot", *target, status=1).stderr
            assert cli("probe", "-x", program, "main", *target).stderr == "bpfload: attached\n"
        finally:
            process.kill()


def test_a_process_that_runs_another_copy_is_told_of(cli, compile_native, tmp_path):
    built = compile_native("#include <stdio.h>\nint main(void) { return getchar(); }")
    installed = shutil.copy(built, tmp_path / "installed")
    with subprocess.Popen([installed], stdin=subprocess.PIPE) as process:
        words = ("main", "--json", "-p", process.pid, "--duration", "0.1")
        [gap] = cli("probe", "-x", built, *words).rows("gap")
        assert gap["reason"] == "other_file" and str(installed) in gap["message"]
        assert not cli("probe", "-x", installed, *words).rows("gap")


def test_a_bystander_that_throws_survives_the_kernels_return_probe(
    counter, compile_native, tmp_path
):
    source = """
    extern "C" __attribute__((noipa)) void fail() { throw 1; }
    int main() { try { fail(); } catch (int) { return 0; } return 1; }
    """
    program = shutil.copy(compile_native(source, compiler="g++", suffix=".cc"), tmp_path / "x")
    plan = bpfload.plan(counter("uprobe"), attach={"count": f"{program}:fail"})
    [site] = plan.attachments
    forced = site._replace(point=site.point._replace(is_return=True))
    with bpfload.load(plan._replace(attachments=[forced])) as session:
        assert session.spawn([program]).wait() == -signal.SIGABRT
        assert subprocess.run([program]).returncode == 0


@pytest.mark.parametrize("is_late", [True, False], ids=["old-news", "old-task"])
def test_a_bystander_that_gets_an_ended_tasks_id_is_untouched(plan, family, start, is_late):
    """The keeper hears of the task only then; or it knew it, and arms the file anew."""

    def body():
        helpers.mount("proc", "/proc")
        untouched = subprocess.check_output([family, "look"], input=b"")
        read, write = os.pipe()
        with bpfload.load(plan) as session, session._lock:  # its own threads must not ask
            command = session.hold(["sh", "-c", "(:) & echo $!; wait"], stdout=write)
            way, file, keeper = session._plans.way, session._attachments.files[0], keeper_of(family)
            try:
                os.kill(keeper, signal.SIGSTOP if is_late else 0)
                command.release()
                command.wait()
                os.kill(keeper, signal.SIGSTOP)
                time.sleep(0.03)  # /proc has a task's birth in ticks of 10 ms
                ended = int(os.read(read, 100))
                Path("/proc/sys/kernel/ns_last_pid").write_text(str(ended - 1))
                bystander = start("look", ready=0)
                assert (bystander.pid, bystander.stdout.readline()) == (ended, untouched)
            finally:
                os.kill(keeper, signal.SIGCONT)
            way.gaps([file]) if is_late else way.take_off(file, [])
            assert look(bystander) == untouched

    in_child(body, NEW_PIDS | NEW_MOUNTS)
