"""Real bcc. On the host it compiles against a guest kernel's headers."""

import os
import shutil
import sys

import pytest

import bpfload
from benchmarks.peers import bcc_environment
from bpfload import bcc
from bpfload.bcc import compiler, source, worker
from support import CHECKOUT, GUEST

CALLER = """
    struct order { int id; const char *item; };
    volatile long sink;
    static inline void charge(struct order *order, short price) { sink += order->id * price; }
    __attribute__((noipa)) void serve(long unused, short price, struct order *order)
    { charge(order, price); }
    int main(int argc, char **argv) {
        char tea[] = "tea", cake[] = "cake";
        struct order orders[] = { { 7, tea }, { 8, cake } };
        for (int i = 0; i <= argc; i++) serve(sink + 40, -argc - i, &orders[i]);
    }
"""
PROBES = """\ufeff#include <uapi/linux/ptrace.h>\r
    struct __attribute__((packed)) sale { char mark; long price; int id; };
    typedef struct { long id; char item[8]; } wanted;
    BPF_RINGBUF_OUTPUT(sales, 1);
    BPF_HASH(items, wanted);
    BPF_HISTOGRAM(firsts);

    int fetched(struct pt_regs *ctx, int err, int id, long price) {
        struct sale sale = { 'x' + err, price, id };
        sales.ringbuf_output(&sale, sizeof(sale), 0);
        return 0;
    }
    int in_a_struct(struct pt_regs *ctx, int err, wanted *a) {
        wanted key;
        bpf_probe_read_kernel(&key, sizeof(key), a);
        items.increment(key);
        return 0;
    }
    int by_convention(struct pt_regs *ctx, long first) { firsts.increment(first & 63); return 0; }
"""


@pytest.fixture(scope="module")
def merged_headers(tmp_path_factory):
    return bcc_environment(tmp_path_factory.mktemp("bcc"))["BCC_KERNEL_SOURCE"]


@pytest.fixture
def headers(request, monkeypatch):
    if not GUEST:
        monkeypatch.setenv("BCC_KERNEL_SOURCE", str(request.getfixturevalue("merged_headers")))


@pytest.mark.root
def test_a_function_gets_dwarf_arguments(headers, compile_native):
    app = compile_native(CALLER)
    attach = {
        "fetched": f"exec={app};f=charge order->id price",
        "in_a_struct": f"args=struct;exec={app};g=serve id=order->id item=order->item:string",
        "by_convention": f"{app}:main",
    }
    with bcc.load(text=PROBES, attach=attach) as session:
        sales = session.events("sales", "struct sale")
        session.spawn([app])
        assert [(sale.id, sale.price) for sale in sales] == [(7, -1), (8, -2)]
        items = {(key.id, key.item): count for key, count in session.maps["items"].items()}
        assert items == {(7, "tea"): 1, (8, "cake"): 1}
        assert session.maps["firsts"][1] == 1


@pytest.mark.root
def test_the_example_sees_only_its_command(headers, cli, tmp_path):
    code = "import os, sys; os.mkdir('made', 0o700, dir_fd=os.open(sys.argv[1], 0))"
    example = CHECKOUT / "examples/mkdirs.bcc.c"
    result = cli(
        "run", "--json", "--bcc", example, "--", sys.executable, "-IS", "-c", code, tmp_path
    )
    assert [row["value"] for row in result.rows("event")] == [{"mode": 0o700, "path": "made"}]
    assert [(row["key"], row["value"]) for row in result.rows("entry")] == [(0o700, 1)]


HISTOGRAMS = """
    #include <uapi/linux/ptrace.h>
    struct by_parity { int odd; u64 slot; };
    BPF_HISTOGRAM(hist);
    BPF_HISTOGRAM(split, struct by_parity);
    BPF_HISTOGRAM(linear_hist);
    int on_value(struct pt_regs *ctx, u64 value) {
        struct by_parity key;
        __builtin_memset(&key, 0, sizeof(key));
        key.odd = value & 1;
        key.slot = bpf_log2l(value);
        split.increment(key);
        hist.atomic_increment(bpf_log2l((value)));
        linear_hist.increment(value / 100);
        return 0;
    }
"""


@pytest.mark.root
def test_histograms_are_labelled_with_the_values_counted(headers, cli, compile_native, tmp_path):
    app = compile_native(
        "__attribute__((noipa)) void f(long v) {} int main(void) { f(256); f(511); f(512); }"
    )
    (tmp_path / "x.c").write_text(HISTOGRAMS)
    said = cli("run", "--bcc", tmp_path / "x.c", "--attach", f"on_value={app}:f", "--", app).stdout
    tables = dict(" ".join(t.replace("#", "").split()).split(": ") for t in said.split("\n\n") if t)
    assert tables == {
        "hist": "256 .. 511 2 512 .. 1023 1",
        "split": "odd=0 256 .. 511 1 512 .. 1023 1 odd=1 256 .. 511 1",
        "linear_hist": "KEY VALUE 2 1 5 2",
    }


@pytest.mark.parametrize(
    ("code", "members", "expected"),
    [
        ("int s = 0; s = bpf_log2l(a / (b + 1)); t.increment(s, a);", [], ""),
        ("s = bpf_log2l(a); s -= 1; t.increment(s);", [], None),
        ("s = bpf_log2l(a); s++; t.increment(s);", [], None),
        ("t.increment(bpf_log2l(a) - 1);", [], None),
        ("t.increment(bpf_log2l(a)); t.increment(7);", [], None),
        ("other_t.increment(bpf_log2l(a)); // t.increment(bpf_log2l(a));", [], None),
        ("key_t k = { .id = 1, .slot = bpf_log2l(a) }; t.increment(k);", ["id", "slot"], "slot"),
        ("key_t k = { .slot = 0 }; t.increment(k, a);", ["slot"], None),
    ],
)
def test_only_a_sure_logarithm_makes_a_histogram(code, members, expected):
    assert source.logarithm_in_key(code, "t", members) == expected


@pytest.mark.root
def test_structs_with_the_same_members_are_told_apart(headers, cli, compile_native, tmp_path):
    (tmp_path / "x.c").write_text("""
        struct narrow { u32 a, b; };
        struct wide { u64 a, b; };
        BPF_PERF_OUTPUT(narrows);
        BPF_PERF_OUTPUT(wides);
        int on_main(void *ctx) {
            { struct narrow data = { 1, 2 }; narrows.perf_submit(ctx, &data, sizeof(data)); }
            { struct wide data = { 3, 4 }; wides.perf_submit(ctx, &data, sizeof(data)); }
            return 0;
        }
    """)
    app = compile_native(CALLER)
    said = cli("run", "--bcc", tmp_path / "x.c", "--attach", f"on_main={app}:main", "--", app)
    assert {("1", "2"), ("3", "4")} < {tuple(line.split()) for line in said.stdout.splitlines()}


@pytest.mark.root
def test_a_map_of_maps(headers, compile_native):
    text = """
        BPF_ARRAY(first, long, 1);
        BPF_ARRAY(second, long, 1);
        // BPF_ARRAY_OF_MAPS(both, "none", 2);
        BPF_ARRAY_OF_MAPS(both, "first", 2);
        int on_main(void *ctx) {
            int zero = 0;
            void *inner = both.lookup(&zero);
            long *value = inner ? bpf_map_lookup_elem(inner, &zero) : 0;
            if (value) *value = 7;
            return 0;
        }
    """
    app = compile_native(CALLER)
    with bcc.load(text=text, attach={"on_main": f"{app}:main"}) as session:
        session.maps["both"][0] = session.maps["second"]
        session.spawn([app]).wait()
        assert (session.maps["first"][0], session.maps["second"][0]) == (0, 7)


@pytest.mark.root
def test_what_would_surprise_gets_a_warning(headers):
    text = """
        #include <uapi/linux/ptrace.h>
        int kprobe__sys_sync(void *ctx) { bpf_trace_printk("sync"); return 0; }
    """
    (printing,) = bcc.read(text=text).warnings
    assert printing.startswith("kprobe__sys_sync")
    assert "trace_pipe" in printing


def test_warnings_about_the_kernels_headers_are_dropped():
    ours = "/virtual/main.c:5:2: warning: unused\n  int x;\n"
    theirs = (
        "In file included from /virtual/main.c:3:\narch/x86/a.h:545:10: warning: spaces\n  code\n"
        "arch/x86/b.h:577:36: note: expanded from macro\n"
    )
    error, last = "include/c.h:1:1: error: unknown type\n", "could not open bpf map\n"
    said = theirs + ours + error + theirs + "3 warnings and 1 error generated.\n" + last
    assert compiler.without_header_warnings(said) == ours + error + last


@pytest.mark.root
def test_names_become_sections(headers):
    spec = bcc.read(
        text="""
        #include <uapi/linux/ptrace.h>
        int kprobe__sys_clone(void *ctx) { return 0; }
        int kretprobe__vfs_read(void *ctx) { return 0; }
        RAW_TRACEPOINT_PROBE(sched_switch) { return 0; }
        KFUNC_PROBE(vfs_write) { return 0; }
        int kretfunc__ext4__ext4_sync_file(void *ctx) { return 0; }
        int filter(struct xdp_md *ctx) { return 2; }
        int sampled(void *ctx) { return 0; }
        int plain(void *ctx) { return 0; }
        """,
        attach={"sampled": "perf_event/cpu-clock:freq=9"},
    )
    assert sorted(program.section for program in spec.programs.values()) == [
        "fentry/vfs_write", "fexit/ext4:ext4_sync_file", "kprobe", "kretprobe/vfs_read",
        "ksyscall/clone", "perf_event", "raw_tracepoint/sched_switch", "xdp",
    ]  # fmt: skip


@pytest.mark.slow
@pytest.mark.guest("6.1")
def test_a_kprobe_with_the_kernels_own_headers():
    text = """
        #include <linux/fs.h>
        BPF_HASH(sizes, size_t, unsigned int);
        int kprobe__vfs_write(struct pt_regs *ctx, struct file *file, void *data, size_t size) {
            unsigned int mode = file->f_mode & FMODE_WRITE;
            sizes.update(&size, &mode);
            return 0;
        }
    """
    with bcc.load(text=text) as session:
        session.spawn(
            [shutil.which("dd"), "if=/dev/zero", "of=/dev/null", "bs=777", "status=none", "count=1"]
        )
        os.write(os.open(os.devnull, os.O_WRONLY), b"outside the scope")
        session.wait()
        assert dict(session.maps["sizes"].items()) == {777: 2}


@pytest.mark.root
def test_a_compile_error_names_the_file_and_line(headers, tmp_path):
    path = tmp_path / "bad.c"
    path.write_text("\nint f(void *ctx) { return missing; }\n")
    with pytest.raises(bpfload.FormatError, match=r"bad\.c:2:\d+: error: .*'missing'"):
        bcc.read(path)


def test_parameters_must_leave_room_for_err():
    text = "int f(struct pt_regs *ctx, long dfd) { return dfd; }"
    with pytest.raises(bpfload.UsageError, match=r"int f\(struct pt_regs \*ctx, int err, long dfd"):
        bcc.read(text=text, attach={"f": "open=do_sys_openat2 dfd"})


def test_its_absence_names_the_package(monkeypatch):
    monkeypatch.setattr(worker, "LIBRARY", "libbcc.so.absent")
    with pytest.raises(bpfload.UnsupportedError, match="python3-bpfcc"):
        bcc.read(text="int f(void *ctx) { return 0; }")


def test_only_structs_that_must_exist_are_kept():
    text = """
        struct outer { struct inner { int x; } i; };  // struct commented { };
        #ifdef SOMETIMES
        struct maybe { int x; };
        #endif
        #define MAKE(n) \\
            struct n { int x; }
        typedef struct { union { int a; } u; } named;
        int f(void *ctx) { struct local { int x; } l; }
    """
    added = source.keep_types(text).removeprefix(text).split()
    assert " ".join(added).count("BPF_ARRAY") == 3
    assert {"outer,", "named,"} <= set(added)
