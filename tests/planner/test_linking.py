"""Calls, data sections and externs, judged by what the kernel computes and by libbpf."""

import gzip
import os
from pathlib import Path

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from support import unavailable
from tests.planner.helpers import HEAD, result_of
from tests.planner.libbpf import load_programs
from tests.planner.test_libbpf_tools import compare_with_libbpf

pytestmark = pytest.mark.root
COMPILERS = ("clang", "clang-19")

CASES = {
    "static and global functions": (
        """
        volatile int one = 1;
        static __noinline int first(int x) { return x + 10; }
        static __noinline int second(int x) { return x + 200; }
        __noinline int third(int x) { return x + 3000; }
        SEC("raw_tp") int test(void *ctx) { return second(one) + first(one) + third(one); }
        """,
        3213,
    ),
    "a call with no relocation, over an unused function": (
        """
        volatile int seven = 7;
        static __noinline int b(int x);
        static __noinline __attribute__((used)) int a(int x) { return b(x) + 1; }
        __noinline int unused(int x) { return x * x - 5; }
        static __noinline int b(int x) { return x * 6; }
        SEC("raw_tp") int test(void *ctx) { return a(seven); }
        """,
        43,
    ),
    "a string literal": (
        """
        SEC("raw_tp") int test(void *ctx) {
            char out[8];
            return bpf_snprintf(out, sizeof(out), "abcde", 0, 0);
        }
        """,
        6,
    ),
    "a callback": (
        """
        static long add(__u32 index, void *sum) { *(int *)sum += index; return 0; }
        SEC("raw_tp") int test(void *ctx) { int sum = 0; bpf_loop(10, add, &sum, 0); return sum; }
        """,
        45,
    ),
    "every kind of data section": (
        """
        static volatile int hidden[3] = {1, 2, 4};
        static volatile int zero;
        const volatile short constant = 8;
        volatile long custom SEC(".data.custom") = 16;
        const volatile char tiny SEC(".rodata.custom") = 32;
        SEC("raw_tp") int test(void *ctx) {
            static volatile int local = 64;
            return hidden[0] + hidden[2] + zero + constant + custom + tiny + local;
        }
        """,
        125,
    ),
    "a hidden function takes a pointer, as a static one may": (
        """
        __hidden __noinline int peek(void *p) { return *(int *)p; }
        SEC("raw_tp") int test(void *ctx) { volatile int x = 9; return peek((void *)&x); }
        """,
        9,
    ),
    "two programs in one section": (
        """
        volatile int a = 5, b = 6;
        SEC("raw_tp") int other(void *ctx) { return a; }
        SEC("raw_tp") int test(void *ctx) { return b; }
        """,
        6,
    ),
    "inner maps with initialisers": (
        """
        struct inner { __uint(type, BPF_MAP_TYPE_ARRAY); __uint(max_entries, 1);
                       __type(key, int); __type(value, int); };
        struct inner left SEC(".maps"), right SEC(".maps");
        struct { __uint(type, BPF_MAP_TYPE_ARRAY_OF_MAPS); __uint(max_entries, 3); __type(key, int);
                 __array(values, struct inner); } outer SEC(".maps") = {
            .values = { [0] = &left, [2] = &right } };
        SEC("raw_tp") int test(void *ctx) {
            int zero = 0, one = 1, two = 2, value = 77;
            bpf_map_update_elem(&right, &zero, &value, 0);
            void *held = bpf_map_lookup_elem(&outer, &two);
            int *found = held ? bpf_map_lookup_elem(held, &zero) : 0;
            return found && !bpf_map_lookup_elem(&outer, &one) ? *found : -1;
        }
        """,
        77,
    ),
    "a program array with an initialiser": (
        """
        SEC("raw_tp") int callee(void *ctx) { return 55; }
        struct { __uint(type, BPF_MAP_TYPE_PROG_ARRAY); __uint(max_entries, 3); __type(key, int);
                 __array(values, int (void *)); } jumps SEC(".maps") = {
            .values = { [1] = (void *)&callee } };
        SEC("raw_tp") int test(void *ctx) { bpf_tail_call(ctx, &jumps, 1); return 0; }
        """,
        55,
    ),
    "absent weak externs": (
        """
        extern int CONFIG_NO_SUCH_OPTION __kconfig __weak;
        extern const void no_such_symbol __ksym __weak;
        extern const int no_such_variable __ksym __weak;
        SEC("raw_tp") int test(void *ctx) {
            volatile long a = (long)&no_such_symbol, b = (long)&no_such_variable;
            return 3 + CONFIG_NO_SUCH_OPTION + a + b;
        }
        """,
        3,
    ),
}


@pytest.mark.parametrize("compiler", COMPILERS)
@pytest.mark.parametrize("case", CASES)
def test_result_and_tag(compile_bpf, case, compiler):
    source, expected = CASES[case]
    path = compile_bpf(HEAD + source, compiler=compiler)
    assert result_of(path) == expected
    assert compare_with_libbpf(path, live_target())


def test_without_btf(compile_bpf):
    for case in ("static and global functions", "a string literal", "every kind of data section"):
        source, expected = CASES[case]
        assert result_of(compile_bpf(HEAD + source, "-g0")) == expected


@pytest.mark.filterwarnings("error::bpfload.BpfWarning")
@pytest.mark.parametrize("debug", ["-g0", "-gbtf"])
def test_gcc_object(compile_bpf, debug):
    source = """
    volatile int factor = 6;
    volatile long total;
    __attribute__((section("raw_tp"))) int test(void *ctx) { total = 7; return factor * total; }
    char LICENSE[] __attribute__((section("license"))) = "GPL";
    """
    path = compile_bpf(source, "-g0", debug, compiler="bpf-gcc")
    assert result_of(path) == 42
    with bpfload.load(path) as session:
        for name, loaded in load_programs(path).items():
            assert session.programs[name].tag == loaded.tag


def test_legacy_maps_without_btf(compile_bpf):
    source = """
    struct def { unsigned type, key, value, entries; };
    struct def SEC("maps") first = {BPF_MAP_TYPE_ARRAY, 4, 4, 1};
    static struct def SEC("maps") second = {BPF_MAP_TYPE_HASH, 4, 8, 9};
    SEC("raw_tp") int test(void *ctx) {
        int key = 3; long value = 12;
        return bpf_map_update_elem(&second, &key, &value, 0);
    }
    """
    with bpfload.load(compile_bpf(HEAD + source, "-g0")) as session:
        assert session.programs["test"].test_run().value == 0
        assert dict(session.maps["second"].items()) == {3: 12}
        assert session.maps["first"].spec.max_entries == 1


@pytest.mark.also_guest
def test_kconfig(compile_bpf):
    packed, plain = Path("/proc/config.gz"), Path(f"/boot/config-{os.uname().release}")
    if not (packed.exists() or plain.exists()):
        unavailable("the kernel's config cannot be read")
    config = plain.read_text() if plain.exists() else gzip.decompress(packed.read_bytes()).decode()
    hz = int(config.partition("\nCONFIG_HZ=")[2].split()[0])
    source = """
    extern bool CONFIG_BPF_SYSCALL __kconfig;
    extern char CONFIG_DEFAULT_TCP_CONG[16] __kconfig;
    extern enum libbpf_tristate CONFIG_NET __kconfig;
    extern long CONFIG_HZ __kconfig;
    extern unsigned LINUX_KERNEL_VERSION __kconfig;
    long seen[5];
    SEC("raw_tp") int test(void *ctx) {
        seen[0] = CONFIG_BPF_SYSCALL; seen[1] = CONFIG_DEFAULT_TCP_CONG[1]; seen[2] = CONFIG_NET;
        seen[3] = CONFIG_HZ; seen[4] = LINUX_KERNEL_VERSION >> 16;
        return 0;
    }
    """
    path = compile_bpf(HEAD + source)
    letter = ord(config.partition('CONFIG_DEFAULT_TCP_CONG="')[2][1])
    with bpfload.load(path) as session:
        session.programs["test"].test_run()
        major = int(os.uname().release.split(".")[0])
        assert list(session.variables["seen"]) == [1, letter, 1, hz, major]
    assert compare_with_libbpf(path, live_target())


@pytest.mark.guest
def test_ksyms(compile_bpf):
    source = """
    extern const void schedule __ksym;
    extern const int bpf_prog_active __ksym;
    unsigned long address;
    SEC("raw_tp") int test(void *ctx) {
        address = (unsigned long)&schedule;
        return 10 + *(int *)bpf_this_cpu_ptr(&bpf_prog_active);
    }
    """
    path = compile_bpf(HEAD + source)
    symbols = Path("/proc/kallsyms").read_text()
    with bpfload.load(path) as session:
        assert session.programs["test"].test_run().value == 10
        assert f"{session.variables['address']:x} T schedule\n" in symbols


def test_kfunc_and_missing_weak_kfunc(compile_bpf):
    source = """
    struct task_struct { int tgid; } KERNEL_TYPE;
    struct task_struct *bpf_task_from_pid(int pid) __ksym __weak;
    void bpf_task_release(struct task_struct *task) __ksym __weak;
    void nope(void) __ksym __weak;
    SEC("syscall") int test(void *ctx) {
        if (nope)
            nope();
        if (!bpf_task_from_pid)
            return -1;
        struct task_struct *task = bpf_task_from_pid(bpf_get_current_pid_tgid() >> 32);
        if (!task)
            return -2;
        int tgid = task->tgid;
        bpf_task_release(task);
        return 100 + (tgid == bpf_get_current_pid_tgid() >> 32);
    }
    """
    assert result_of(compile_bpf(HEAD + source, compiler="clang-19")) == 101


@pytest.mark.guest("6.12")
def test_kfunc_of_a_module(compile_bpf):
    assert os.system("modprobe nf_conntrack") == 0
    source = """
    struct nf_conn; struct bpf_ct_opts { int netns_id, error; __u8 l4proto, dir, reserved[2]; };
    struct nf_conn *bpf_xdp_ct_lookup(struct xdp_md *, struct bpf_sock_tuple *, __u32,
                                      struct bpf_ct_opts *, __u32) __ksym __weak;
    void bpf_ct_release(struct nf_conn *) __ksym;
    struct nf_conn { unsigned long status; } KERNEL_TYPE;
    SEC("xdp") int test(struct xdp_md *ctx) {
        struct bpf_sock_tuple tuple = {};
        struct bpf_ct_opts options = { .netns_id = -1, .l4proto = 6 };
        if (!bpf_xdp_ct_lookup)
            return 0;
        struct nf_conn *found = bpf_xdp_ct_lookup(ctx, &tuple, 12, &options, sizeof(options));
        if (found)
            bpf_ct_release(found);
        return -options.error * 1000 + bpf_core_field_exists(found->status);
    }
    """
    with bpfload.load(compile_bpf(HEAD + source, compiler="clang-19")) as session:
        # ENOENT from the module's function, and a field that only the module's BTF may have.
        assert session.programs["test"].test_run(data=bytes(64)).value == 2001


@pytest.mark.parametrize(
    ("declaration", "use", "words"),
    [
        ("void nope(void) __ksym;", "nope()", ["nope", "__weak"]),
        ("extern int CONFIG_NOPE __kconfig;", "return CONFIG_NOPE", ["CONFIG_NOPE", "__weak"]),
        ("extern bool CONFIG_HZ __kconfig;", "return CONFIG_HZ", ["CONFIG_HZ"]),
        ("extern int elsewhere;", "return elsewhere", ["elsewhere", "not defined"]),
        ("void nope(void) __ksym __weak;", "nope()", ["nope", "bpf_ksym_exists"]),
    ],
)
def test_an_extern_that_cannot_be_had_is_named(compile_bpf, declaration, use, words):
    source = f'{declaration} SEC("raw_tp") int test(void *ctx) {{ {use}; return 0; }}'
    with pytest.raises(bpfload.BpfError) as caught:
        result_of(compile_bpf(HEAD + source))
    assert all(word in str(caught.value) for word in words), caught.value


def test_optional_programs_load_only_on_request(compile_bpf):
    source = """
    SEC("?raw_tp") int test(void *ctx) { return 4; }
    SEC("?fentry/no_such_function") int absent(void *ctx) { return 0; }
    SEC("raw_tp") int always(void *ctx) { return 5; }
    """
    path = compile_bpf(HEAD + source)
    with bpfload.load(path) as session:
        assert list(session.programs) == ["always"]
    assert result_of(path, only=["test"]) == 4


def test_an_address_in_a_variable_is_not_wrong_in_silence(compile_bpf):
    source = 'const char *name = "a"; SEC("raw_tp") int test(void *ctx) { return name != 0; }'
    with pytest.raises(bpfload.RelocationError, match=r"(?s)cannot read name.*with an address"):
        result_of(compile_bpf(HEAD + source))


def test_a_test_run_is_not_turned_away_by_the_guard(compile_bpf):
    source, expected = CASES["a callback"]
    assert result_of(compile_bpf(HEAD + source.replace("raw_tp", "raw_tp/sys_enter"))) == expected
