"""Our reading of ELF headers, against pyelftools'."""

import pytest
from elftools.elf.elffile import ELFFile

from bpfload.formats.elf.file import ElfFile

SOURCE = "int value = 1; int _start(void) { return value; }"
BUILDS = {
    "64-bit": ["-static", "-nostdlib"],
    "32-bit": ["-m32", "-shared", "-nostdlib"],
    "object": ["-c"],
    "dynamic": ["-nostartfiles", "-Wl,--no-as-needed"],
}
# More sections than the header can count.
CROWDED = 'asm(".macro one\\n.section .s\\\\@\\n.endm\\n.rept 66000\\none\\n.endr");'


def assert_read_alike(path, step=1):
    ours = ElfFile.open(path)
    with open(path, "rb") as file:
        theirs = ELFFile(file)
        assert (ours.type, ours.headers.entry) == (theirs["e_type"], theirs["e_entry"])
        assert len(ours.sections) == theirs.num_sections() > 1
        for section in ours.sections[::step]:
            other = theirs.get_section(section.number)
            fields = ("flags", "addr", "offset", "size", "link", "info", "addralign")
            assert section[3:] == tuple(other[f"sh_{field}"] for field in fields)
            assert section.name == other.name
            assert section.type == other["sh_type"] or section.type.isdecimal()
        for segment, other in zip(ours.segments, theirs.iter_segments(), strict=True):
            fields = ("flags", "vaddr", "offset", "filesz", "memsz", "align")
            assert segment[1:] == tuple(other[f"p_{field}"] for field in fields)
            assert segment.type == other["p_type"] or segment.type.isdecimal()


@pytest.mark.parametrize("build", BUILDS)
def test_programs_and_libraries(compile_native, build):
    assert_read_alike(compile_native(SOURCE, *BUILDS[build]))


def test_a_big_endian_object(compile_bpf):
    path = compile_bpf(SOURCE, "-target", "bpfeb")
    assert ElfFile.open(path).byte_order == "big"
    assert_read_alike(path)


def test_more_sections_than_the_header_can_count(compile_native):
    assert_read_alike(compile_native(CROWDED, "-c"), step=997)
