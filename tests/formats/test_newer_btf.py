"""BTF with a layout section, kinds that bpfload does not know, and the wider kind and vlen."""

import struct
import subprocess

import pytest

import bpfload
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import ElfFile
from support import require
from tests.planner.helpers import HEAD, result_of

# For each new kind: the size of its fixed tail, that of an item, and its number of items.
# With five bits of kind 33 would be an INT, and with 16 of vlen 65,537 would be 1.
NEW_KINDS = {20: (4, 0, 0), 33: (0, 8, 3), 127: (8, 4, 65537)}
LAYOUT = b"".join(bytes([*NEW_KINDS.get(kind, (0, 0))[:2], 0, 0]) for kind in range(128))


def unknown_types(order):
    return b"".join(
        struct.pack(order + "3I", 0, kind << 24 | count, 0) + b"\xff" * (fixed + each * count)
        for kind, (fixed, each, count) in NEW_KINDS.items()
    )


def blob(types, strings, layout=LAYOUT, order="<"):
    places = (0, len(types), len(types) + len(layout), len(strings), len(types), len(layout))
    return struct.pack(order + "HBB7I", 0xEB9F, 1, 0, 32, *places) + types + layout + strings


def kernel_types(order="<", layout=LAYOUT):
    """Three unknown types, an int, and `struct thing` with an int `value` at byte 12."""
    known = (1, 1 << 24, 4, 1 << 24 | 32, 5, 4 << 24 | 1, 16, 11, 4, 96)
    types = unknown_types(order) + struct.pack(order + "10I", *known)
    return blob(types, b"\0int\0thing\0value\0", layout, order)


@pytest.mark.parametrize("order", "<>")
def test_unknown_kinds_are_stepped_over_and_written_back(order):
    btf = Btf(kernel_types(order))
    thing = btf.first("thing")
    assert (thing.id, thing.member("value").bit_offset, str(btf[4])) == (5, 96, "int")
    assert BtfWriter(btf).to_bytes(btf.byte_order) == kernel_types(order)


def test_a_module_may_rely_on_the_layout_of_its_base():
    pointer = struct.pack("<3I", 0, 2 << 24, 5)
    module = Btf(blob(unknown_types("<") + pointer, b"", b""), Btf(kernel_types()))
    assert str(module[9]) == "struct thing *"


@pytest.mark.parametrize("layout", [b"", LAYOUT[:80], LAYOUT[:80] + b"\3\0\0\0" + LAYOUT[84:]])
def test_a_kind_without_a_usable_layout_is_refused(layout):
    with pytest.raises(bpfload.FormatError, match="unknown kind 20"):
        Btf(kernel_types(layout=layout))


@pytest.mark.root
def test_core_against_a_kernel_with_unknown_kinds(compile_bpf, tmp_path):
    (tmp_path / "btf").write_bytes(kernel_types())
    source = """
    struct thing { int value; } KERNEL_TYPE;
    SEC("raw_tp") int test(void *ctx) { return bpf_core_field_offset(struct thing, value); }
    """
    assert result_of(compile_bpf(HEAD + source), btf=tmp_path / "btf") == 12


@pytest.mark.root
@pytest.mark.filterwarnings("error")
def test_an_object_with_unknown_kinds_keeps_its_btf_in_the_kernel(compile_bpf, tmp_path):
    source = """
    static long step(__u32 i, int *sum) { *sum += i; return 0; }
    SEC("raw_tp") int test(void *ctx) { int sum = 0; bpf_loop(5, step, &sum, 0); return sum; }
    """  # the kernel takes a callback only with BTF
    plain, newer = compile_bpf(HEAD + source), tmp_path / "newer.o"
    elf = ElfFile.open(plain)
    old = elf.contents(elf.section(".BTF"))
    end = 24 + struct.unpack_from("<I", old, 12)[0]
    (tmp_path / "btf").write_bytes(blob(old[24:end] + unknown_types("<"), old[end:]))
    update = f"--update-section=.BTF={tmp_path / 'btf'}"
    subprocess.run([require("llvm-objcopy"), update, plain, newer], check=True)
    assert result_of(newer) == 10
