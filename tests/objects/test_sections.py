"""Section names, against libbpf's own table, and the stack depth that a prologue must avoid."""

import ctypes
import runpy

import pytest

import bpfload
from bpfload.lang.declaration import declare
from bpfload.objects import hooks
from bpfload.objects.section_table import RULES, spellings
from bpfload.objects.sections import parse_section
from bpfload.planner.stack_depth import frame_size
from support import CHECKOUT
from tests.planner.helpers import HEAD
from tests.planner.libbpf import library


def test_types_agree_with_libbpf():
    compared = 0
    for name in (name for rule in RULES for name in spellings(rule)):
        prog_type, attach_type = ctypes.c_int(), ctypes.c_int()
        answers = ctypes.byref(prog_type), ctypes.byref(attach_type)
        if library().libbpf_prog_type_by_name(name.encode(), *answers) == 0:
            kind = parse_section(name)
            assert (kind.prog_type, kind.attach_type or 0) == (prog_type.value, attach_type.value)
            compared += 1
    assert compared > 70


@pytest.mark.parametrize(
    ("name", "hook"),
    [
        ("xdp:xdp_exception", hooks.Tracepoint("xdp", "xdp_exception")),
        ("?!tp/sched/sched_switch", hooks.Tracepoint("sched", "sched_switch")),
        ("kprobe/vfs_read+0x10", hooks.Kprobe("vfs_read", 16)),
        ("uretprobe//bin/sh:main", hooks.UprobeByName("/bin/sh", "main", 0, True)),
        ("usdt/libc.so.6:libc:setjmp", hooks.Usdt("libc.so.6", "libc", "setjmp")),
        ("fentry/ext4:ext4_sync_file", hooks.BtfHook("fentry", "ext4_sync_file", "ext4")),
        ("uretprobe/readline", None),
    ],
)
def test_places(name, hook):
    found = parse_section(name).hook
    assert (type(found), found) == (type(hook), hook)


def test_the_manuals_table_is_current():
    script = runpy.run_path(CHECKOUT / "scripts/generate_sections_table.py")
    assert script["PAGE"].read_text() == script["page"]()


@pytest.mark.parametrize("compiler", ["clang", "clang-19"])
@pytest.mark.parametrize("size", [8, 100, 400])
def test_a_buffer_that_only_a_helper_touches_counts_as_stack(compile_bpf, compiler, size):
    body = f"char name[{size}]; return bpf_get_current_comm(name, sizeof(name));"
    path = compile_bpf(HEAD + f'SEC("raw_tp") int f(void *ctx) {{ {body} }}', compiler=compiler)
    assert size <= frame_size(bpfload.read(path).functions["f"]) < size + 8


def test_a_declared_struct_is_laid_out_as_clang_does(compile_bpf):
    members = "char a; long long b; short c[3]; struct inner d; bool e; void *f; __u16 g[2][3];"
    members += "char h; struct tight i; char j; struct holder k; long unsigned int l; signed m;"
    source = f"""
    struct inner {{ char x; int y; }};
    struct __attribute__((packed)) tight {{ char x; int y; char z[3]; }};
    struct holder {{ short x; struct tight y; short z; }};
    struct all {{ {members} }} instance;"""
    btf = bpfload.read(compile_bpf(HEAD + source)).btf

    def layout(found):
        fields = [(m.name, m.bit_offset, m.type.size, m.type.signed) for m in found.members]
        return found.size, fields

    assert layout(declare(f"struct {{ {members} }}", btf)) == layout(btf.first("all"))
    assert declare("{ char a[010]; }", btf).size == 8
    for wrong in ("{ int a:3; }", "{ char a[SIZE]; }", "{ nope a; }", "{ int a, b; }", "{ }"):
        with pytest.raises(bpfload.UsageError):
            declare(wrong, btf)
