import re
import subprocess
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from bpfload.formats.elf import demangle
from bpfload.formats.elf.file import ElfFile
from bpfload.formats.kallsyms import Kallsyms
from bpfload.perfdata.records import Mmap
from bpfload.record.kernel_extents import kernel_extents
from bpfload.stacks.binary import MappedFile
from bpfload.stacks.ranges import Ranges
from bpfload.stacks.symbolizer import Symbolizer
from support import require

CPP = [
    "_ZN3geo4GridIlE3sumEi",
    "_ZNK3geo4GridIlE3sumEi",
    "_ZN3foo3barIiEEvT_",
    "_ZN12_GLOBAL__N_14workEPFviE",
    "_ZN3fooclEv",
    "_ZN3fooltERKS_",
    "_Znwm",
    "_ZlsIiEvT_1A",
    "_Z3maxIjEN2ns4PairIiiEET_",
    "_ZTV3foo",
]


@pytest.mark.parametrize("library", ["default", "system"])
def test_cpp_names_are_those_of_cppfilt_without_parameters(library, monkeypatch):
    if library == "system":
        monkeypatch.setattr(demangle, "_demangler", demangle._system_demangler)
    expected = subprocess.check_output([require("c++filt"), "-p", *CPP], text=True).splitlines()
    ours = [demangle.demangle(name).replace("<<<", "<< <") for name in CPP]
    assert ours == expected


@pytest.mark.parametrize(
    ("symbol", "name"),
    [
        ("_ZN4core3ptr13drop_in_place17h0123456789abcdefE.llvm.7", "core::ptr::drop_in_place"),
        ("_ZN19_$LT$a..B$u20$c$GT$1f17h0123456789abcdefE", "<a::B c>::f"),
        ("_Z4workv.cold", "work.cold"),
        ("_Znonsense", "_Znonsense"),
        ("_Rubbish", "_Rubbish"),
    ],
)
def test_other_names(symbol, name):
    assert demangle.demangle(symbol) == name


@pytest.mark.parametrize(
    ("machine", "flags"),
    [("x86_64", ()), ("x86_64", ("-fcf-protection", "-Wl,-z,ibtplt")), ("aarch64", ())],
)
def test_plt_entries_are_named_as_objdump_names_them(compile_native, machine, flags):
    file = ElfFile.open(compile_native("busy.c", *flags, machine=machine))
    objdump = require("objdump" if machine == "x86_64" else "aarch64-linux-gnu-objdump")
    listing = subprocess.check_output([objdump, "-d", file.path], text=True)
    entries = re.findall(r"^(\w+) <(\w+@plt)>:", listing, re.MULTILINE)
    assert len(entries) >= 3
    for address, name in entries:
        assert MappedFile(file, "").symbol(file.file_offset(int(address, 16) + 4)) == (name, 4)


@settings(derandomize=True, database=None, deadline=None)
@given(st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30), st.none() | st.integers())))
def test_ranges_behave_as_a_table_of_addresses(changes):
    ranges, table, copies = Ranges(), {}, []
    for start, end, value in changes:
        ranges.put(start, end, value)
        table.update(dict.fromkeys(range(start, end), value))
        copies.append((ranges.copy(), table.copy()))
    for ranges, table in copies:
        assert [ranges.at(n) for n in range(32)] == [table.get(n) for n in range(32)]
        assert set(ranges.values()) == set(table.values()) - {None}


@pytest.mark.parametrize("listing", ["%016x T %s\n", "\t%X  T  %s\r\n"])
def test_kernel_symbols_move_with_the_recorded_kernel(listing):
    symbols = {"work": 0x100, "_text": 0, "rest": 0x200, "_etext": 0x300}
    text = "".join(listing % (0xFFFFFFFF81000000 + at, name) for name, at in symbols.items())
    symbolizer, base = Symbolizer(live=False, kallsyms=text.encode()), 0xFFFFFFFF9A000000
    symbolizer.apply(Mmap(-1, 0, base, 0x300, base, "[kernel.kallsyms]_text"))
    frames = symbolizer.kernel_stack([base + 0x200, base + 0x200, base + 0x400])
    assert [frame.symbol for frame in frames] == ["rest", "work", None]


def test_a_function_that_is_interrupted_at_its_start_keeps_its_name():
    symbols = ["before", "stopped", "asm_exc_page_fault", "exc_page_fault"]
    base = 0xFFFFFFFF81000000
    text = "".join(f"{base + 0x100 * n:x} T {name}\n" for n, name in enumerate(symbols))
    symbolizer = Symbolizer(live=False, kallsyms=text.encode())
    frames = symbolizer.kernel_stack([base + 0x310, base + 0x210, base + 0x100, base + 0x100])
    assert [frame.symbol for frame in frames] == symbols[::-1]


def test_another_kernels_addresses_get_no_names():
    symbolizer, base = Symbolizer(live=False), 0xFFFFFFFF81000000
    symbolizer.apply(Mmap(-1, 0, base, 1 << 24, base, "[kernel.kallsyms]_text", b"\1" * 20))
    with pytest.warns(UserWarning, match="--kallsyms"):
        assert symbolizer.kernel_stack([base + 0x1000])[0].symbol is None


@pytest.mark.root
def test_the_kernels_extents_are_listed_once(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    listing = Path("/proc/kallsyms").read_text()
    extents = kernel_extents(lambda: Kallsyms(listing.encode()), use_cache=True)
    name, address, size = extents[0]
    assert f"{address:x} T {name}\n" in listing
    assert re.search(f"{address + size:x} . _etext\n", listing)
    assert kernel_extents(pytest.fail, use_cache=True) == extents
    assert kernel_extents(lambda: Kallsyms(b""), use_cache=False) == []
