import os
import shutil
import struct
import subprocess

import pytest

import bpfload
from bpfload.kernel.host import features
from bpfload.objects.hooks import Uprobe
from tests.kernel.helpers import bpftool, fdinfo, resources

pytestmark = pytest.mark.root
SYSCALL = {"x86_64": "__x64_sys_", "aarch64": "__arm64_sys_"}[os.uname().machine]


def hits(path, argv, inherit=True, **options):
    with bpfload.load(path, **options) as session:
        assert session.spawn(argv, inherit=inherit).wait() == 0
        return session.variables["hits"]


@pytest.mark.parametrize("section", ["raw_tp/sched_process_exit", "tp_btf/sched_process_exit"])
def test_raw_tracepoints(counter, workload, section):
    assert hits(counter(section), [workload, "fork", "4"]) == 5


@pytest.mark.also_guest("6.1", "arm64")
@pytest.mark.parametrize("kind", ["uprobe", "uretprobe.multi"])
@pytest.mark.parametrize(("inherit", "expected"), [(True, 9), (False, 7)])
def test_uprobes(counter, workload, kind, inherit, expected):
    argv = [workload, "call", "3", "fork", "2", "thread", "call", "4"]
    assert hits(counter(kind), argv, inherit, attach={"count": f"{workload}:work"}) == expected


@pytest.mark.also_guest("6.1")
def test_bound_probes_count_each_command_once(counter, workload):
    with bpfload.load(counter("uretprobe"), attach={"count": f"{workload}:work"}) as session:
        for count in ("3", "4"):
            session.spawn([workload, "call", count], inherit=False).wait()
        assert session.variables["hits"] == 7


@pytest.mark.parametrize("links_can_bind", [True, False])
@pytest.mark.parametrize("has_tracefs", [True, False])
def test_several_bound_processes_at_once(
    counter, workload, waiting, monkeypatch, links_can_bind, has_tracefs
):
    """From Linux 6.6 to 6.9 a multi link cannot be bound to a process."""
    if not has_tracefs:
        monkeypatch.setattr(features, "can_define_uprobes", lambda: False)
    real = features.has
    if not links_can_bind:
        monkeypatch.setattr(features, "has", lambda name: name != "uprobe_multi_pid" and real(name))
    processes = [waiting("wait call 3"), waiting("wait call 4")]
    with bpfload.load(counter("uprobe.multi"), attach={"count": f"{workload}:work"}) as session:
        for process in (*processes, processes[0]):
            session.follow(process.pid, inherit=False)
        if links_can_bind:
            session.detach()
            session.attach()
        for process in processes:
            process.communicate()
        assert session.variables["hits"] == 7


def test_without_tracefs_return_probes_in_two_processes_warn(counter, workload, monkeypatch):
    monkeypatch.setattr(features, "can_define_uprobes", lambda: False)
    plan = bpfload.plan(counter("uprobe"), attach={"count": f"{workload}:work"})
    [site] = plan.attachments
    returning = site._replace(point=site.point._replace(is_return=True))
    with bpfload.load(plan._replace(attachments=[returning])) as session:
        session.hold([workload], inherit=False)
        with pytest.warns(bpfload.BpfWarning, match="once for each"):
            session.hold([workload], inherit=False)


@pytest.mark.also_guest("6.1")
@pytest.mark.parametrize("inherit", [True, False])
def test_an_instruction_that_the_kernel_cannot_probe_is_an_error(
    counter, compile_native, tmp_path, inherit
):
    if os.uname().machine != "x86_64":
        pytest.skip("the instruction is x86's")
    source = """
    __attribute__((naked)) void locked(int *p) { asm("lock incl (%rdi); ret"); }
    int main(void) { int n = 0; locked(&n); return 0; }
    """
    program = shutil.copy(compile_native(source, "-fcf-protection=none"), tmp_path / "app")
    plan = bpfload.plan(counter("uprobe.multi"), attach={"count": f"{program}:locked"})
    [moved] = plan.attachments  # planning has put it on the next instruction
    site = moved._replace(point=moved.point._replace(file_offset=moved.point.file_offset - 3))
    with pytest.raises(bpfload.KernelError, match="cannot probe the instruction"):
        hits(plan._replace(attachments=[site]), [program], inherit)


def test_a_bound_uprobe_leaves_other_processes_code_alone(counter, workload, waiting):
    def code(process):
        with (
            open(f"/proc/{process.pid}/maps") as maps,
            open(f"/proc/{process.pid}/mem", "rb") as mem,
        ):
            mem.seek(int(maps.readline().split("-")[0], 16) + session.sites[0].point.file_offset)
            return mem.read(1)

    traced, other = waiting("wait"), waiting("wait")
    with bpfload.load(counter("uprobe"), attach={"count": f"{workload}:work"}) as session:
        original = code(other)
        session.follow(traced.pid, inherit=False)
        assert code(traced) != original == code(other)
    assert code(traced) == original


@pytest.fixture(scope="module")
def many(compile_native, tmp_path_factory):
    names = [f"site{n}" for n in range(12)]
    source = "".join(f"__attribute__((noipa)) void {name}(void) {{}}\n" for name in names)
    built = compile_native(source + "int main(void) {" + "();".join(names) + "(); return 0; }")
    return shutil.copy(built, tmp_path_factory.mktemp("bin") / "many")


@pytest.mark.also_guest("6.12")
def test_sites_list_their_fds_and_share_a_link_where_they_can(counter, many):
    before = resources()
    with bpfload.load(counter("uprobe.multi"), attach={"count": f"{many}:site*"}) as session:
        assert [site.link_fd for site in session.sites] == [None] * 12
        session.spawn([many]).wait()
        assert session.variables["hits"] == 12
        for site in session.sites:
            assert fdinfo(site.link_fd)["prog_id"] == fdinfo(site.program_fd)["prog_id"]
        links = {site.link_fd for site in session.sites}
        assert len(links) == 1
    assert resources() == before


@pytest.mark.parametrize("kind", ["uprobe", "uprobe.multi"])
def test_cookies(build, many, kind):
    source = (
        f'long sum; SEC("{kind}") int f(void *c) {{ sum += bpf_get_attach_cookie(c); return 0; }}'
    )
    plan = bpfload.plan(build(source), attach={"f": f"{many}:site1"})
    site = plan.attachments[0]
    sites = [site._replace(point=site.point._replace(cookie=cookie)) for cookie in (3, 1 << 40)]
    with bpfload.load(plan._replace(attachments=sites)) as session:
        session.spawn([many]).wait()
        assert session.variables["sum"] == 3 + (1 << 40)


def test_all_or_nothing_unless_partial(counter, many):
    plan = bpfload.plan(counter("uprobe.multi"), attach={"count": f"{many}:site[123]"})
    bad = plan.attachments[0]._replace(point=Uprobe(str(many), 1 << 30))
    plan = plan._replace(attachments=(*plan.attachments, bad))
    with bpfload.Session(plan) as session:
        with pytest.raises(bpfload.KernelError, match=r"(?s)0x40000000.*outside the file"):
            session.spawn([many])
        assert not any(site.link for site in session.sites)
        program = session.programs["count"].id
        assert not [link for link in bpftool("link") if link.get("prog_id") == program]
    with bpfload.Session(plan, partial=True) as session:
        session.spawn([many]).wait()
        assert [bool(site.error) for site in session.sites] == [False, False, False, True]
        assert session.variables["hits"] == 3


def test_usdt_semaphores(counter, compile_native, tmp_path):
    source = """
    #define _SDT_HAS_SEMAPHORES 1
    #include <sys/sdt.h>
    volatile unsigned short app_tick_semaphore __attribute__((section(".probes")));
    int main(void) { if (app_tick_semaphore) DTRACE_PROBE(app, tick); return 0; }
    """
    program = shutil.copy(compile_native(source), tmp_path / "app")
    assert hits(counter("usdt"), [program], attach={"count": f"{program}:app:tick"}) == 1


@pytest.mark.guest("6.12")
def test_sampling(counter, workload):
    hook = {"count": "cpu-clock:period=2000000"}
    assert 10 < hits(counter("perf_event"), [workload, "spin", "200"], attach=hook) < 200


@pytest.mark.guest
def test_kernel_function_hooks(build, compile_native):
    name = SYSCALL + "getsid"
    kinds = ["kprobe", "kretprobe", "kprobe.multi", "kretprobe.multi", "fentry", "fexit"]
    with open("/proc/kallsyms") as file:
        address = file.read().partition(f" T {name}\n")[0][-16:]
    sections = [f"{kind}/{name}" for kind in kinds] + ["ksyscall/getsid", f"kprobe/0x{address}"]
    source = f"long hits[{len(sections)}];" + "".join(
        f'SEC("{section}") int f{n}(void *ctx) {{ hits[{n}]++; return 0; }}'
        for n, section in enumerate(sections)
    )
    calls = "#include <unistd.h>\nint main(void) { for (int i = 0; i < 6; i++) getsid(0); }"
    found = hits(build(source), [compile_native(calls)])
    assert dict(zip(sections, found, strict=True)) == dict.fromkeys(sections, 6)
    with open("/sys/kernel/tracing/kprobe_events") as file:
        assert file.read() == ""


@pytest.mark.guest("6.12")
def test_runs_that_the_kernel_skips_are_counted(build):
    """It runs no kprobe program while a system call has a map in hand."""
    source = """
    struct { __uint(type, BPF_MAP_TYPE_HASH); __uint(max_entries, 1);
             __type(key, int); __type(value, int); } table SEC(".maps");
    SEC("kprobe/htab_map_update_elem") int f(void *ctx) { return 0; }
    """
    with bpfload.load(build(source), system_wide=True) as session:
        session.attach()
        for value in range(3):
            session.maps["table"][0] = value
        with pytest.warns(bpfload.BpfWarning, match=r"skipped .*\(3 of f\)"):
            session.detach()


@pytest.mark.guest("6.12")
def test_a_glob_takes_every_function_of_one_name(counter):
    with open("/sys/kernel/tracing/available_filter_functions") as file:
        expected = file.read().split("\n").count("type_show")
    with bpfload.load(counter("kprobe.multi/type_sho[w]"), system_wide=True) as session:
        session.attach()
        assert expected > 1 and len(session.sites) >= expected
        # A CPU's cache and a PMU each have a type_show of their own.
        for path in ("devices/system/cpu/cpu0/cache/index0", "bus/event_source/devices/software"):
            with open(f"/sys/{path}/type") as file:
                file.read()
        assert session.variables["hits"] == 2


@pytest.mark.guest("6.12")
def test_lsm_and_fmod_ret(build):
    source = """
    const volatile int pid;
    static int ours(void) { return bpf_get_current_pid_tgid() >> 32 == pid; }
    SEC("lsm/task_getsid") int forbid(void *ctx) { return ours() ? -13 : 0; }
    SEC("fmod_ret/security_task_getpgid") int break_it(void *ctx) { return ours() ? -5 : 0; }
    """
    with bpfload.load(build(source), system_wide=True, constants={"pid": os.getpid()}) as session:
        session.attach()
        with pytest.raises(PermissionError):
            os.getsid(1)
        with pytest.raises(OSError, match="Input/output"):
            os.getpgid(1)
    assert os.getsid(1) >= 0


@pytest.mark.guest("6.12")
def test_freplace(build):
    host = build("""
    __noinline int verdict(struct __sk_buff *packet) { return packet->len; }
    SEC("tc") int main_(struct __sk_buff *packet) { return verdict(packet) + 1; }
    """)
    patch = build('SEC("freplace") int patch(struct __sk_buff *packet) { return 100; }')
    with bpfload.load(host) as session:
        program = session.programs["main_"]
        with bpfload.load(patch, attach={"patch": f"{program.id}:verdict"}) as patched:
            patched.attach()
            assert program.test_run(bytes(20)).value == 101
        assert program.test_run(bytes(20)).value == 21


@pytest.mark.guest("6.1")
def test_a_function_in_a_module(counter):
    subprocess.run(["modprobe", "dummy"], check=True)
    with bpfload.load(counter("fentry/dummy:dummy_dev_init"), system_wide=True) as session:
        session.attach()
        subprocess.run(["ip", "link", "add", "probed", "type", "dummy"], check=True)
        assert session.variables["hits"] == 1


@pytest.mark.guest("6.12")
def test_a_map_iterator(build):
    source = """
    struct { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 20000);
             __type(key, int); __type(value, int); } walked SEC(".maps");
    SEC("iter/bpf_map_elem") int dump(struct bpf_iter__bpf_map_elem *ctx) {
        void *value = ctx->value; if (value) bpf_seq_write(ctx->meta->seq, value, 4); return 0; }
    """
    with bpfload.load(build(source), attach={"dump": "bpf_map_elem:walked"}) as session:
        session.maps["walked"][19999] = 7
        assert session.iterate("dump") == bytes(4 * 19999) + struct.pack("i", 7)


@pytest.mark.parametrize(
    ("section", "hook", "message"),
    [
        ("xdp", "nowhere0", "no network interface 'nowhere0'"),
        ("cgroup/sock", "/etc", "not a version 2 cgroup"),
        ("raw_tp", "no_such_event", "no_such_event"),
        ("perf_event", "cpu-clok", "try: cpu-clock"),
    ],
)
def test_wrong_places(counter, section, hook, message):
    with (
        pytest.raises(bpfload.BpfError, match=message),
        bpfload.load(counter(section), attach={"count": hook}) as session,
    ):
        session.spawn(["true"])


def test_a_kernel_without_kprobes(counter, monkeypatch, tmp_path):
    monkeypatch.setattr(features, "PMU_FOLDER", tmp_path)
    with (
        pytest.raises(bpfload.UnsupportedError, match=r"(?s)no kprobes.*CONFIG_KPROBE"),
        bpfload.load(counter("kprobe/vfs_read")) as session,
    ):
        session.spawn(["true"])
