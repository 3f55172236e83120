"""The object's BTF, made fit for the kernel. Type ids stay as they are."""

from __future__ import annotations

from bpfload.formats.btf.types import EXTERN, STATIC, Kind, Type
from bpfload.formats.btf.writer import BtfWriter
from bpfload.objects.spec import ObjectSpec


def kernel_btf(spec: ObjectSpec) -> BtfWriter | None:
    btf = spec.btf
    if btf is None:
        return None
    if btf.is_from_rustc():
        from bpfload.formats.btf.rust import for_kernel

        btf = for_kernel(btf)
    writer = BtfWriter(btf)
    writer.layout = b""  # older kernels refuse the section, and no unknown kind will be left
    for found in btf.of_kind(Kind.FUNC, Kind.VAR, Kind.DATASEC, Kind.DECL_TAG, Kind.UNKNOWN):
        if _refused(found):
            # A pointer to void keeps the id in use, and offends no check.
            writer.add(Kind.PTR, replacing=found.id)
    for found in btf.of_kind(Kind.DATASEC):
        if found.name.startswith("?") and not _refused(found):  # only Linux 6.9 takes that mark
            name, rows = found.name[1:], found.words[3:]
            writer.add(Kind.DATASEC, name, found.size, rows, vlen=found.vlen, replacing=found.id)
    for found in btf.of_kind(Kind.INT):
        # gcc 12 marks char as both signed and a character, and the kernel takes one mark.
        if found.signed and found.words[3] >> 24 != 1:
            encoding = found.words[3] & 0x01FF_FFFF
            writer.add(Kind.INT, found.name, found.size, [encoding], replacing=found.id)
    for function in spec.functions.values():
        declared = btf[function.type_id]
        # A __hidden function is verified with each caller, as a static one is.
        if declared.kind == Kind.FUNC and declared.linkage != STATIC and not function.is_global:
            writer.add(Kind.FUNC, declared.name, declared.size_or_type, replacing=declared.id)
    return writer


def _refused(found: Type) -> bool:
    """The kernel takes no externs or unknown kinds, and nothing that refers to one."""
    if found.kind == Kind.DATASEC:
        return not found.size or any(_is_extern(p.variable) for p in found.placements)
    subject = found.target if found.kind == Kind.DECL_TAG else found
    return subject.kind == Kind.UNKNOWN or _is_extern(subject)


def _is_extern(found: Type) -> bool:
    return found.kind in (Kind.FUNC, Kind.VAR) and found.linkage == EXTERN
