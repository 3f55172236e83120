"""Abbreviations, forms of values, and expressions, as pyelftools decodes them."""

from __future__ import annotations

import re
from functools import cache, lru_cache
from typing import Any

from elftools.dwarf.dwarf_expr import DWARFExprParser
from elftools.dwarf.enums import ENUM_DW_FORM
from elftools.dwarf.structs import DWARFStructs

from bpfload.tuples import NamedTuple

LEB = rb"[\x80-\xff]*[\x00-\x7f]"
_NONZERO = rb"(?:[\x01-\x7f]|[\x80-\xff]+[\x00-\x7f])"
_SPEC = _NONZERO + rb"(?:\x21" + LEB + rb"|(?!\x21)" + LEB + rb")"
ABBREVIATION = re.compile(rb"(%s)(%s[\0\1](?:%s)*\0\0)" % (_NONZERO, LEB, _SPEC))


class Abbreviation(NamedTuple):
    tag: str
    has_children: bool
    specs: tuple[tuple[str, str, int | None], ...]  # attribute, form, implicit constant


@lru_cache(maxsize=4096)
def abbreviation_of(declaration: bytes, structs: DWARFStructs) -> Abbreviation:
    """Most units declare the same ones, under other codes."""
    parsed = structs.Dwarf_abbrev_declaration.parse(declaration)
    specs = tuple(
        (_attribute_name(spec.name), str(spec.form).removeprefix("DW_FORM_"), spec.value)
        for spec in parsed.attr_spec
    )
    tag = str(parsed.tag).removeprefix("DW_TAG_")
    return Abbreviation(tag, parsed.children_flag == "DW_CHILDREN_yes", specs)


def _attribute_name(name: str | int) -> str:
    """Before DWARF 4, the linkage name was an extension."""
    return str(name).removeprefix("DW_AT_").replace("MIPS_linkage_name", "linkage_name")


@cache
def form_parsers(structs: DWARFStructs) -> dict[str, Any]:
    forms = {name.removeprefix("DW_FORM_"): form for name, form in structs.Dwarf_dw_form.items()}
    # pyelftools 0.33 lacks the first two, and reads eight bytes for the third.
    missing = dict.fromkeys(("GNU_addr_index", "GNU_str_index"), forms["udata"])
    return forms | missing | {"strx4": forms["data4"]}


@cache
def _form_names() -> dict[Any, str]:
    return {number: name.removeprefix("DW_FORM_") for name, number in ENUM_DW_FORM.items()}


def form_name(number: int) -> str:
    return _form_names()[number]


@cache
def expression_parser(structs: DWARFStructs) -> DWARFExprParser:
    return DWARFExprParser(structs)
