"""Small inputs built to cost a great deal, which random damage would never hit upon."""

import importlib
import os
import re
import struct

import pytest
import zstandard

import bpfload
from bpfload.errors import BpfError, UsageError, suggest
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Kind
from bpfload.formats.btf.writer import BtfWriter
from bpfload.formats.elf.file import ElfFile
from bpfload.kernel.events import arrays
from bpfload.kernel.events.reader import Reader
from bpfload.lang import codec
from bpfload.lang.btf_types import from_btf
from bpfload.lang.render import to_json
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.planner import planner
from support import CHECKOUT, require, run_bpfload
from support.cli import BPFLOAD
from tests.fuzz import bounds, seeds, targets
from tests.planner.helpers import HEAD
from tests.record import handmade


def refusal(step):
    with pytest.raises(BpfError) as caught, bounds.bounded():
        step()
    assert not isinstance(caught.value.__cause__, MemoryError)
    return str(caught.value)


def assembled(listing):
    return assemble_unit(listing).to_elf()


def last_type(writer):
    return list(Btf(writer.to_bytes()))[-1]


def as_json(declared):
    return to_json(codec.decode(declared, b"\1" * declared.size))


def test_the_documented_limits_are_those_in_force():
    table = [
        line
        for line in (CHECKOUT / "docs/reference/limits.md").read_text().split("\n")
        if "` |" in line
    ]
    assert len(table) > 30
    for line in table:
        figure, unit, module, name = re.search(
            r"([\d,]+) ?(.?)i?B? \| `(.*)\.(\w+)`", line
        ).groups()
        stated = int(figure.replace(",", "")) << {"": 0, "K": 10, "M": 20, "G": 30}[unit]
        assert getattr(importlib.import_module(f"bpfload.{module}"), name) == stated, line


def test_a_listing_that_never_ends(cli):
    with open("/dev/zero") as endless:
        assert "too long" in cli("asm", "-", stdin=endless, status=1).stderr


def test_unions_that_double_at_each_level():
    writer = BtfWriter()
    inner = writer.integer("int", 4)
    for _ in range(40):
        inner = writer.composite("", 4, [(name, inner, 0, 0) for name in "ab"], Kind.UNION)
    assert "values" in refusal(lambda: as_json(last_type(writer)))


def test_a_struct_that_ends_in_itself():
    writer = BtfWriter()
    writer.composite("loop", 8, [("again", 1, 0, 0)])
    assert "deep" in refusal(lambda: Reader("events", targets.Buffer(), None, last_type(writer)))


def test_a_member_of_a_struct_with_no_size():
    writer = BtfWriter()
    writer.composite("empty", 0, [("real", writer.add(Kind.FLOAT, "double", 8), 0, 0)])
    assert "outside" in refusal(lambda: as_json(last_type(writer)))


def test_an_integer_too_long_to_print():
    writer = BtfWriter()
    writer.integer("vast", 4000)
    assert "4000 bytes" in refusal(lambda: as_json(last_type(writer)))


def test_a_layout_that_numpy_refuses():
    writer = BtfWriter()
    number = writer.integer("int", 4)
    writer.composite("twins", 8, [("a", number, 0, 0), ("a", number, 32, 0)])
    assert "twins" in refusal(lambda: arrays.dtype(from_btf(last_type(writer))))


def test_enumerators_that_share_one_long_name():
    writer = BtfWriter()
    writer.add(Kind.ENUM, "many", 4, [writer.string("n" * 100_000), 0] * 60_000, vlen=60_000)
    assert "longer than" in refusal(lambda: last_type(writer).enumerators)


def test_a_long_source_line_is_only_cut(compile_bpf):
    line = f'SEC("socket") int f(void *ctx) {{ return 0; }} /* {"x" * 100_000} */'
    source = bpfload.read(compile_bpf(HEAD + line)).functions["f"].insns[0].source
    assert source.text == line[:4096]


def test_symbols_that_share_one_long_name():
    labels = "".join(f"s{number}:\n" for number in range(4000))
    data = bytearray(assembled(f".data\n{'n' * 500_000}:\n{labels}.byte 0"))
    elf = ElfFile(bytes(data))
    table = elf.section(".symtab")
    start = elf.contents(elf.section_at(table.link)).index(b"nnn")
    for at in range(table.offset, table.offset + table.size, 24):
        struct.pack_into("<I", data, at, start)
    assert "names" in refusal(lambda: bpfload.read(bytes(data)))


def test_sections_that_all_hold_the_whole_file():
    sections = "".join(f".section .data.{number}\n.byte 0\n" for number in range(1500))
    data = bytearray(assembled(f".data\nv: .zero 1000000\n{sections}"))
    elf = ElfFile(bytes(data))
    for section in elf.sections:
        if section.name.startswith(".data."):
            at = elf.headers.sections_at + 64 * section.number
            struct.pack_into("<QQ", data, at + 24, 1, len(data) - 1)
    assert "overlap" in refusal(lambda: bpfload.read(bytes(data)))


def test_a_vast_kconfig_string(compile_bpf):
    source = """
    extern char CONFIG_LSM[1000000000] __kconfig;
    SEC("socket") int f(void *ctx) { return CONFIG_LSM[0]; }
    """
    data = compile_bpf(HEAD + source).read_bytes()
    assert "__kconfig" in refusal(lambda: targets.an_object(data))


def test_programs_that_each_take_a_copy_of_a_function(monkeypatch, mini_kernel):
    callers = "".join(f".globl p{number}\np{number}: call big\nexit\n" for number in range(20))
    data = assembled("big:\n" + "r0 = 0\n" * 100 + f"exit\n.section socket\n{callers}")
    assert len(bpfload.plan(data, mini_kernel.target()).programs) == 20
    monkeypatch.setattr(planner, "MAX_INSTRUCTIONS", 2000)
    assert "2000 instructions" in refusal(lambda: bpfload.plan(data, mini_kernel.target()))


def test_signed_remainders_within_each_other():
    with bounds.bounded():
        targets.a_location(bytes.fromhex("a5051d" + "a5041d 1d" * 12 + "9f"))


@pytest.mark.parametrize(
    "value",
    ["(1," * 199 + ")" * 199, "count" + "+1" * 20_000, '"a" * 10**12', 'f"{count:999999999999}"'],
    ids=["nested", "long", "repeated", "wide"],
)
def test_a_script_that_python_cannot_hold(value):
    assert "script.py" in refusal(lambda: targets.a_script(f"print({value})".encode()))


def test_a_close_match_for_a_long_name():
    name = "".join(chr(0x100 + number * number % 997) for number in range(200_000))
    with bounds.bounded():
        assert suggest(name, [name[::-1]], "no idea") == "no idea"


@pytest.mark.parametrize(
    "setting", ["number=0x" + "f" * 5000, 'setting={"text": "\\ud800"}'], ids=["long", "surrogate"]
)
def test_values_that_python_cannot_print(setting):
    with pytest.raises(UsageError):
        targets.a_setting(setting.encode())


@pytest.mark.filterwarnings("ignore::bpfload.errors.BpfWarning")
def test_a_compressed_section_that_is_all_zeros():
    zeros = zstandard.compress(bytes(1 << 20)) * 1024
    data = bytearray(seeds.program("-gz").read_bytes())
    elf = ElfFile(bytes(data))
    at = elf.headers.sections_at + 64 * elf.section(".debug_info").number
    struct.pack_into("<QQ", data, at + 24, len(data), 24 + len(zeros))
    data += struct.pack("<IIQQ", 2, 0, 1 << 30, 1) + zeros
    assert ".debug_info" in refusal(lambda: targets.a_program(bytes(data)))


def test_a_path_with_a_nul():
    with pytest.raises(UsageError, match="cannot read"):
        bpfload.read("a\0b.o")


def test_a_device_that_a_recording_names_is_never_opened(tmp_path):
    """Merely opening some devices has an effect: a watchdog starts, a tape rewinds."""
    file = handmade.File()
    file.mmap2(5, 0x10000, 0x1000, 0, os.devnull)
    file.sample(5, 5, 1, 1, [0x10010])
    file.save(tmp_path / "perf.data")
    traced = [require("strace"), "-o", tmp_path / "calls", "-e", "trace=%file", *BPFLOAD]
    run_bpfload("report", cwd=tmp_path, program=traced)
    calls = [line for line in (tmp_path / "calls").read_text().splitlines() if os.devnull in line]
    assert calls
    assert not [call for call in calls if call.startswith("open")]
