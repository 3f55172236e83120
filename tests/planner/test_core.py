"""CO-RE, against types whose layout the compiler states, and against libbpf."""

import os
import struct
import subprocess

import pytest

import bpfload
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import ElfFile
from bpfload.kernel.host.target import live_target
from support import require
from tests.planner.helpers import HEAD, result_of
from tests.planner.test_libbpf_tools import compare_with_libbpf

# The "kernel": its BTF is the target, and `sample` is a value in its layout.
KERNEL = """
enum colour { RED, GREEN = 5, BLUE = 7 };
enum wide { HUGE = 0x123456789abcULL };
typedef unsigned short port_t;
struct point { char pad[3]; int x, y; };
struct thing {
    long pad;
    union { struct { short nested; }; long other; };
    unsigned skip:3; int d:5; enum colour hue:3;
    struct point points[4];
    unsigned char narrow;
    port_t port;
    int tail[];
};
struct thing sample = { .nested = 11, .d = -3, .hue = BLUE, .points[2].y = 22, .narrow = 33,
                        .port = 0xffff };
enum wide wide;
struct x { int pad, value; } x_instance;
int x(void) { return 0; }
"""
# The object's own, deliberately different, idea of those types.
LOCAL = """
enum colour___ours { BLUE___ours = 1, PURPLE___ours };
enum wide { HUGE = 0x100000000ULL };
typedef unsigned int port_t;
struct point { int y, x; } KERNEL_TYPE;
struct thing {
    unsigned narrow; struct point points[9]; enum colour___ours hue:7; int d:9;
    short nested; int gone; int tail[];
} KERNEL_TYPE;
struct x___old { int value; } KERNEL_TYPE;
struct point___other { long x; } KERNEL_TYPE;
struct absent { int member; } KERNEL_TYPE;
char data[256] __attribute__((aligned(8)));
long answer;
#define IT ((struct thing *)data)
#define OFFSET(field) __builtin_preserve_field_info(field, BPF_FIELD_BYTE_OFFSET)
"""
QUESTIONS = {
    "IT->nested": 11,
    "IT->points[2].y": 22,
    "IT->narrow": 33,  # a direct load, narrowed from 4 bytes to 1
    "BPF_CORE_READ_BITFIELD(IT, d)": -3,
    "BPF_CORE_READ_BITFIELD_PROBED(IT, d)": -3,
    "BPF_CORE_READ_BITFIELD(IT, hue)": 7,
    "OFFSET(IT->tail[2])": 80,
    "OFFSET(IT[1].nested)": 80,
    "OFFSET(((struct x___old *)data)->value)": 4,
    "bpf_core_field_size(IT->points)": 48,
    "bpf_core_field_exists(IT->points[3].x)": 1,
    "bpf_core_field_exists(IT->points[4].x)": 0,
    "bpf_core_field_exists(IT->gone) ? IT->gone : -5": -5,
    "bpf_core_type_exists(struct absent)": 0,
    "bpf_core_type_exists(struct point)": 1,
    "bpf_core_type_size(struct point)": 12,
    "bpf_core_type_size(port_t)": 2,
    "bpf_core_type_matches(struct point)": 1,
    "bpf_core_type_matches(struct point___other)": 0,
    "bpf_core_enum_value(enum colour___ours, BLUE___ours)": 7,
    "bpf_core_enum_value(enum wide, HUGE)": 0x123456789ABC,
    "bpf_core_enum_value_exists(enum colour___ours, PURPLE___ours)"
    " ? bpf_core_enum_value(enum colour___ours, PURPLE___ours) : -6": -6,
}


def program(expression):
    return (
        HEAD + LOCAL + f'SEC("raw_tp") int test(void *ctx) {{ answer = {expression}; return 0; }}'
    )


@pytest.fixture
def answer(compile_bpf):
    kernel = compile_bpf(KERNEL, compiler="clang-19")
    elf = ElfFile.open(kernel)
    sample = elf.contents(elf.section(".data"))

    def evaluate(expression):
        path = compile_bpf(program(expression), compiler="clang-19")
        with bpfload.load(path, btf=kernel, constants={"data": sample}) as session:
            session.programs["test"].test_run()
            return session.variables["answer"]

    evaluate.kernel = kernel
    return evaluate


@pytest.mark.root
@pytest.mark.parametrize("expression", QUESTIONS)
def test_relocation(answer, expression):
    assert answer(expression) == QUESTIONS[expression]


@pytest.mark.root
def test_type_ids(answer, compile_bpf):
    def id_by_bpftool(path):
        dump = subprocess.check_output([require("bpftool"), "btf", "dump", "file", path], text=True)
        return next(int(line[1:].split("]")[0]) for line in dump.split("\n") if "T 'point'" in line)

    assert answer("bpf_core_type_id_kernel(struct point)") == id_by_bpftool(answer.kernel)
    local = "bpf_core_type_id_local(struct point)"
    assert answer(local) == id_by_bpftool(compile_bpf(program(local), compiler="clang-19"))


@pytest.mark.root
def test_a_missing_field_that_is_reached_is_named(answer):
    with pytest.raises(bpfload.BpfError, match=r"(?s)struct thing\.gone.*bpf_core_field_exists"):
        answer("IT->gone")


@pytest.mark.root
@pytest.mark.also_guest
@pytest.mark.parametrize("compiler", ["clang", "clang-19"])
def test_a_callee_is_relocated_for_the_running_kernel(compile_bpf, compiler):
    source = """
    struct task_struct { int tgid, no_such_member; } KERNEL_TYPE;
    enum pid_type { NO_SUCH_ENUMERATOR };
    static __noinline int tgid_of(struct task_struct *task) { return BPF_CORE_READ(task, tgid); }
    SEC("raw_tp") int test(void *ctx) {
        struct task_struct *task = (void *)bpf_get_current_task();
        if (bpf_core_field_exists(task->no_such_member))
            return BPF_CORE_READ(task, no_such_member);
        if (bpf_core_enum_value_exists(enum pid_type, NO_SUCH_ENUMERATOR))
            return bpf_core_enum_value(enum pid_type, NO_SUCH_ENUMERATOR);
        return tgid_of(task) == bpf_get_current_pid_tgid() >> 32;
    }
    """
    path = compile_bpf(HEAD + source, compiler=compiler)
    assert result_of(path) == 1
    assert compare_with_libbpf(path, live_target()) == 1


def test_candidates_that_disagree_are_refused(compile_bpf, tmp_path):
    writer = BtfWriter()
    number = writer.integer("int", 4, signed=True)
    for offset in (0, 32):
        writer.composite("x", 8, [("value", number, offset, 0)])
    (tmp_path / "btf").write_bytes(writer.to_bytes())
    path = compile_bpf(program("OFFSET(((struct x___old *)data)->value)"), compiler="clang-19")
    with pytest.raises(bpfload.RelocationError, match=r"x___old\.value is ambiguous"):
        bpfload.plan(path, btf=tmp_path / "btf")


def test_a_longer_header_is_honoured():
    writer = BtfWriter()
    writer.add(Kind.ENUM64, "wide", 8, [writer.string("HUGE"), 0, -(1 << 8)], vlen=1, flag=True)
    plain = writer.to_bytes()
    longer = plain[:4] + struct.pack("=I", 40) + plain[8:24] + bytes(8) + b"\xff" * 8 + plain[24:]
    assert Btf(longer).first("wide", Kind.ENUM64).enumerators == (("HUGE", -(1 << 40)),)


def test_an_unknown_kind_is_named():
    writer = BtfWriter()
    writer.integer("int", 4)
    writer.add(29, "future")
    with pytest.raises(bpfload.FormatError, match="type 2 has unknown kind 29"):
        Btf(writer.to_bytes())


def test_the_kernels_types_agree_with_bpftool():
    path = require("/sys/kernel/btf/vmlinux")
    dump = subprocess.check_output([require("bpftool"), "btf", "dump", "file", path], text=True)
    heads = [line.split("'")[:2] for line in dump.split("\n") if line.startswith("[")]
    btf = live_target().btf()
    assert btf.end_id == len(heads) + 1
    for head, name in heads[::37]:
        number, kind = head.split()
        found = btf[int(number.strip("[]"))]
        assert (found.kind.name, found.name or "(anon)") == (kind, name)
    assert [found.kind for found in btf.find("task_struct", Kind.STRUCT)] == [Kind.STRUCT]


@pytest.mark.root
def test_a_prebuilt_object_needs_no_compiler(libbpf_tools, cli):
    rows = cli("check", "--json", libbpf_tools["execsnoop"], env={**os.environ, "PATH": ""}).rows()
    assert [row["loaded"] for row in rows] == [True, True]
