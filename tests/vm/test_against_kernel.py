"""The interpreter beside the kernel's test run, and our objects beside libbpf."""

import ctypes
import random
import struct

import pytest

import bpfload
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.testing import Sandbox, run_listing
from tests.asm.random_programs import program

pytestmark = pytest.mark.root


def test_random_programs_give_the_kernels_result():
    rng = random.Random(9669)
    listings = {f"p{n}": program(rng, prefix=f"L{n}") for n in range(150)}
    source = "".join(f".globl {name}\n{name}:\n{code}" for name, code in listings.items())
    with bpfload.load(assemble_unit(".section raw_tp\n" + source).to_elf()) as session:
        theirs = {name: session.programs[name].test_run().value for name in listings}
    assert len(set(theirs.values())) == len(listings)
    assert {name: run_listing(code)[0] for name, code in listings.items()} == theirs


def test_helpers_give_the_kernels_results(compile_bpf):
    path = compile_bpf("helpers.bpf.c")
    box = Sandbox(path)
    with bpfload.load(path) as session:
        for name in ("maps", "strings", "callbacks", "chain"):
            theirs = session.programs[name].test_run(context=struct.pack("Q", 5)).value
            assert box.call(name, 5) % (1 << 32) == theirs, name
        assert box.variables["noted"] == session.variables["noted"] > 25
        assert box.variables["results"] == session.variables["results"]
        assert dict(box.maps["small"]) == dict(session.maps["small"].items())


def test_printk_formats_as_the_kernel_does(compile_bpf):
    """bpf_snprintf shares bpf_printk's formatter, and leaves the trace buffer alone."""
    source = r"""
        #include <linux/bpf.h>
        #include <bpf/bpf_helpers.h>
        #define FORMAT "%pI4 %pi4 %pI6 %pi6 [%3c] %-4d|%05x %llu %s"
        #define VALUES address, address, address, address, 'a', -7, 255, -1L, "text"
        char address[16] = {10, 0, 200, 1, 0xab}, line[200];
        SEC("raw_tp") int theirs(void *ctx) { return BPF_SNPRINTF(line, 200, FORMAT, VALUES); }
        SEC("raw_tp") int ours(void *ctx) { return bpf_printk(FORMAT, VALUES); }
        char LICENSE[] SEC("license") = "GPL";
    """
    path = compile_bpf(source)
    box = Sandbox(path)
    box.call("ours")
    with bpfload.load(path, skip=["ours"]) as session:
        session.programs["theirs"].test_run()
        assert box.printed == [session.variables["line"]]


def test_libbpf_loads_and_runs_what_we_assemble(tmp_path):
    path = tmp_path / "x.o"
    source = """
        .map counts, array, key_size=4, value_size=8, max_entries=4
        .section raw_tp
    entry:
        *(u32 *)(r10 - 4) = 3; r2 = r10; r2 += -4; r1 = counts ll
        call bpf_map_lookup_elem
        if r0 == 0 goto out
        r1 = second ll; r1 = *(u64 *)(r1 + 0)
        call add_seven
    out: exit
        .text
    unused: r0 = 0; exit
    add_seven: r0 = r1; r0 += 7; exit
        .data
    first: .quad 1
    second: .quad 35
    """
    path.write_bytes(assemble_unit(source).to_elf())
    libbpf = ctypes.CDLL("libbpf.so.1")
    libbpf.bpf_object__open.restype = ctypes.c_void_p
    libbpf.bpf_object__find_program_by_name.restype = ctypes.c_void_p
    loaded = ctypes.c_void_p(libbpf.bpf_object__open(bytes(path)))
    try:
        assert loaded.value and libbpf.bpf_object__load(loaded) == 0
        entry = ctypes.c_void_p(libbpf.bpf_object__find_program_by_name(loaded, b"entry"))
        options = ctypes.create_string_buffer(struct.pack("Q", 80), 80)  # bpf_test_run_opts
        assert libbpf.bpf_prog_test_run_opts(libbpf.bpf_program__fd(entry), options) == 0
        assert struct.unpack_from("I", options, 56) == (42,)
    finally:
        libbpf.bpf_object__close(loaded)


def test_an_object_loads_after_a_round_trip(compile_bpf, cli, tmp_path):
    cli("disasm", "--btf", compile_bpf("helpers.bpf.c"), "-o", tmp_path / "x.s")
    assert "# helpers.bpf.c:" in (tmp_path / "x.s").read_text()
    cli("asm", tmp_path / "x.s")
    tags = []
    for path in (compile_bpf("helpers.bpf.c"), tmp_path / "x.o"):
        with bpfload.load(path) as session:
            tags.append({name: session.programs[name].tag for name in ("maps", "callbacks")})
    assert tags[0] == tags[1]
