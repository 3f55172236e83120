"""An object file -> ObjectSpec."""

from __future__ import annotations

import mmap
import os
from collections.abc import Mapping

from bpfload import text
from bpfload.asm.insn import Function
from bpfload.asm.refs import FunctionRef
from bpfload.errors import FormatError, within
from bpfload.formats.btf.table import Btf
from bpfload.formats.elf.file import ElfFile, read_file
from bpfload.formats.elf.headers import EM_BPF, is_elf
from bpfload.objects.addresses import Addresses
from bpfload.objects.btf_ext import CORE_OMITTED, parse_ext
from bpfload.objects.code import CodeReader
from bpfload.objects.data import complete_btf, holders, read_data, read_externs
from bpfload.objects.maps import read_maps
from bpfload.objects.sections import section_kind
from bpfload.objects.spec import ObjectSpec, ProgramSpec

_BUILD = "clang -O2 -g -target bpf -c FILE.c, or name the .c itself"
_STRUCT_OPS = (".struct_ops", ".struct_ops.link")
_LOST_CORE = (
    "the listing lacks its object's CO-RE relocations, so it reads members at the offsets that it"
    " was compiled with; make it with `bpfload disasm --btf`"
)


def read_object(source: str | os.PathLike[str] | bytes, name: str = "") -> ObjectSpec:
    """`name` is what errors call it, where that is not its path."""
    data = source if isinstance(source, bytes) else read_file(source)
    name = name or ("<object>" if isinstance(source, bytes) else os.fspath(source))
    with within(name):
        return _read(open_object(data, name))


def open_object(data: bytes | mmap.mmap, name: str) -> ElfFile:
    if not is_elf(data):
        cause = f"it starts with {data[:8]!r}" if len(data) else "it is empty"
        raise FormatError("not an ELF file", cause, _BUILD)
    elf = ElfFile(data, name)
    if elf.type != "ET_REL" or elf.machine != EM_BPF or not elf.is_64_bit:
        cause = (
            f"it is an {elf.type} file for machine {elf.machine}, and BPF is ET_REL for {EM_BPF}"
        )
        raise FormatError("not a BPF object", cause, _BUILD)

    _check_sections(elf)
    if not elf.symbols():
        remedy = "rebuild it, and strip it only with llvm-strip -g"
        raise FormatError("the object has no symbols", "it has been stripped", remedy)
    return elf


def btf_of(elf: ElfFile) -> Btf | None:
    raw = elf.contents(section) if (section := elf.section(".BTF")) else b""
    btf = Btf(raw) if raw else None
    if btf and btf.is_from_rustc():
        from bpfload.formats.btf.rust import with_characters

        return with_characters(btf)
    return btf


def _read(elf: ElfFile) -> ObjectSpec:
    def contents(name: str) -> bytes:
        return elf.contents(section) if (section := elf.section(name)) else b""

    btf = complete_btf(elf, written) if (written := btf_of(elf)) else None
    info = parse_ext(raw, btf) if btf and (raw := contents(".BTF.ext")) else {}
    definitions = read_maps(elf, btf)
    data_maps, variables = read_data(elf, btf, definitions.values())
    functions = CodeReader(elf, info, definitions, variables).functions()
    addresses = Addresses(elf, holders(elf, definitions.values()), variables)
    spec = ObjectSpec(
        path=elf.path,
        programs=_programs(functions),
        functions={name: addresses.refused_in(function) for name, function in functions.items()},
        maps={spec.name: spec for spec in definitions.values()} | data_maps,
        variables=variables,
        externs=read_externs(elf, btf),
        license=text.c_string(contents("license")),
        version=int.from_bytes(contents("version")[:4], elf.byte_order),
        btf=btf,
        byte_order=elf.byte_order,
        warnings=addresses.warnings() + (_LOST_CORE,) * bool(elf.section(CORE_OMITTED)),
    )
    if sections := [s for s in elf.sections if s.name.removeprefix("?") in _STRUCT_OPS]:
        from bpfload.objects.struct_ops import with_struct_ops

        return with_struct_ops(spec, elf, sections)
    return spec


def _check_sections(elf: ElfFile) -> None:
    """Each is copied, so sections that overlap could fill the memory."""
    size = len(elf.data)
    stored = (s for s in elf.sections if s.type != "SHT_NOBITS" and s.offset + s.size <= size)
    if sum(section.size for section in stored) > size:
        cause = f"together they hold more than the file's {size} bytes"
        raise FormatError("the object's sections overlap", cause, "rebuild it")


def _programs(functions: Mapping[str, Function]) -> dict[str, ProgramSpec]:
    """Every function outside .text, unless it is only there to be called."""
    refs = (insn.ref for function in functions.values() for insn in function.insns)
    called = {ref.name for ref in refs if isinstance(ref, FunctionRef)}
    programs = {}
    for name, _, _, section, is_global in functions.values():
        if section.split(".")[:2] != ["", "text"] and (is_global or name not in called):
            programs[name] = ProgramSpec(name, section, section_kind(section))
    return programs
