"""Our readers of DWARF give what pyelftools and readelf read."""

import re
import subprocess

import pytest
from elftools.dwarf.dwarf_expr import DW_OP_name2opcode, DWARFExprParser
from elftools.dwarf.enums import ENUM_DW_AT, ENUM_DW_FORM, ENUM_DW_TAG
from elftools.dwarf.structs import DWARFStructs
from elftools.elf.elffile import ELFFile

from bpfload.formats.dwarf import lines, names
from bpfload.formats.dwarf.forms import FormSizes
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.operations import operations_of
from bpfload.formats.dwarf.units import Dwarf
from support import require
from tests.sites.helpers import build

BUILDS = ["gcc -O2", "gcc -O2 -gdwarf-4", "gcc -O2 -flto", "clang -O2", "clang -O2 -gdwarf-4"]


@pytest.fixture(scope="module", params=BUILDS)
def program(request):
    return build("matrix.c", request.param)


@pytest.fixture(scope="module")
def elf(program):
    with open(program, "rb") as file:
        yield ELFFile(file)


@pytest.fixture(scope="module")
def dwarf(elf):
    def read(name):
        section = elf.get_section_by_name(f".debug_{name}")
        return section.data() if section else b""

    return Dwarf(read)


@pytest.fixture(scope="module")
def their_units(elf):
    return list(elf.get_dwarf_info().iter_CUs())


def entries(unit):
    return [die for die in unit.iter_DIEs() if not die.is_null()]


def test_the_outline_is_pyelftools_tree(dwarf, their_units):
    assert dwarf.unit_offsets == [unit.cu_offset for unit in their_units]
    for theirs in their_units:
        dies, outline = entries(theirs), dwarf.unit(theirs.cu_offset).outline
        offsets = [theirs.cu_offset + offset for offset in outline.offsets]
        assert offsets == [die.offset for die in dies]
        assert list(outline.tags) == [ENUM_DW_TAG[die.tag] for die in dies]
        parents = [(die.get_parent() or die).offset for die in dies]
        assert [offsets[row] for row in outline.parents] == parents
        sizes = [after - row for row, after in enumerate(outline.afters)]
        assert sizes == [tree_size(die) for die in dies]


def test_the_names_are_pyelftools():
    for prefix, ours, theirs in (
        ("DW_TAG_", names.TAGS, ENUM_DW_TAG),
        ("DW_AT_", names.ATTRIBUTES, ENUM_DW_AT),
        ("DW_FORM_", names.FORMS, ENUM_DW_FORM),
    ):
        assert {theirs[prefix + name]: name for name in ours.values()} == ours


def test_the_attributes_are_pyelftools(dwarf, their_units):
    def plain(attribute):
        value = 1 if attribute.form == "DW_FORM_flag_present" else attribute.raw_value
        return attribute.form[8:], bytes(value) if isinstance(value, list) else value

    for die in (die for unit in their_units for die in entries(unit)):
        entry = dwarf.entry(die.offset)
        assert f"DW_TAG_{entry.tag}" == die.tag
        assert entry.attributes == {name[6:]: plain(a) for name, a in die.attributes.items()}


def test_each_operation_is_read_as_by_pyelftools():
    def plain(operand):
        if not isinstance(operand, list):
            return operand
        if all(isinstance(item, int) for item in operand):
            return bytes(operand)
        return tuple((op.op_name[6:], tuple(map(plain, op.args)), op.offset) for op in operand)

    parser, compared = DWARFExprParser(DWARFStructs(True, 32, 8, 5)), 0
    lacking, misread = ("constx", "xderef_type", "reinterpret"), ("deref_size", "variable_value")
    for name, opcode in DW_OP_name2opcode.items():
        if name.endswith((*lacking, *misread, "hi_user", "WASM_location")):
            continue
        # 0x96 is a nop, but as an operand it is negative, or makes a LEB128 longer.
        for operands in (b"\x96\x50" * 50, b"\x50\x96" * 50):
            if name.endswith(("entry_value", "implicit_value", "const_type")):
                operands = b"\x02\x50\x96" + operands
            expression = bytes([opcode]) + operands
            assert operations_of(expression, FormSizes(8, 4, 4)) == plain(
                parser.parse_expr(expression)
            )
            compared += 1
    assert compared > 300


def tree_size(die):
    return 1 + sum(map(tree_size, die.iter_children()))


def name_of(die):
    if name := die.attributes.get("DW_AT_name"):
        return name.value.decode()
    links = die.attributes.keys() & {"DW_AT_abstract_origin", "DW_AT_specification"}
    return name_of(die.get_DIE_from_attribute(links.pop())) if links else ""


def is_local(die):
    parent = die.get_parent()
    return bool(parent) and (parent.tag == "DW_TAG_subprogram" or is_local(parent))


def kind_of(die):
    has = {name.removeprefix("DW_AT_") for name in map(str, die.attributes)}
    match die.tag.removeprefix("DW_TAG_"):
        case "subprogram" | "inlined_subroutine" if has & {"low_pc", "ranges", "entry_pc"}:
            return "functions"
        case "variable" if has & {"location", "const_value"} and not is_local(die):
            return "variables"
        case "structure_type" | "union_type" if "byte_size" in has:
            return "types"
        case "typedef" | "enumeration_type" if has & {"type", "byte_size"}:
            return "typedefs"
    return None


@pytest.mark.parametrize("kind", ["functions", "variables", "types", "typedefs"])
def test_the_index_holds_the_names_that_pyelftools_reads(dwarf, their_units, kind):
    dies = [die for unit in their_units for die in entries(unit) if kind_of(die) == kind]
    expected = {(name_of(die), die.offset) for die in dies if name_of(die)}
    index = DebugInfo(dwarf, None, None, lambda: None)
    found = {(name, e.offset) for name in index.names(kind) for e in index.find(kind, name)}
    assert found == expected != set()


def test_the_line_rows_are_readelfs(program, dwarf):
    listing = subprocess.check_output([require("readelf"), "-WwL", program], text=True)
    row = r"^\S+ +(\d+) +(0x[0-9a-f]+) *(\d*) *(x?)$"
    expected = [
        (int(address, 16), int(view or 0), int(line), bool(is_statement))
        for line, address, view, is_statement in re.findall(row, listing, re.MULTILINE)
    ]
    found = [
        (row.address, row.view, row.line, bool(row.flags & lines.STATEMENT))
        for unit in dwarf.each_unit()
        for row in lines.table_of(unit).between(0, 1 << 64)
    ]
    assert sorted(found) == sorted(expected) != []
