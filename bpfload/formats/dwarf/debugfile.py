"""Finds the file that holds a binary's debug info, and decompresses its sections.

`root` is the folder that a container's files lie under, or empty for our own.
"""

from __future__ import annotations

import os
import struct
import zlib
from collections.abc import Iterable, Iterator

from bpfload import text
from bpfload.errors import BpfError, FormatError, UnsupportedError
from bpfload.formats.dwarf.cursor import Cursor, Data, damaged
from bpfload.formats.elf.file import SHF_COMPRESSED, ElfFile, Section, decoding

DEBUG_FOLDER = "/usr/lib/debug"
MAX_SECTION = 0xFFFF_FFFF
_MAX_LINKS = 40
_ZLIB, _ZSTD = 1, 2


def has_dwarf(elf: ElfFile) -> bool:
    return bool(debug_sections(elf, ".debug_info"))


def find_debug_file(elf: ElfFile, root: str = "") -> ElfFile | None:
    """The separate debug file of this very build, by build id, debuglink or debuginfod."""
    build_id = elf.build_id
    found = _installed(build_id, root) if build_id else None
    found = found or next((other for other, fits in linked_files(elf, root) if fits), None)
    return found or (_downloaded(build_id) if build_id else None)


def by_build_id(build_id: bytes, root: str = "") -> ElfFile | None:
    return _installed(build_id, root) or _downloaded(build_id)


def linked_files(elf: ElfFile, root: str = "") -> Iterator[tuple[ElfFile, bool]]:
    """The files that .gnu_debuglink may mean, each with whether it belongs to this build."""
    section = elf.section(".gnu_debuglink")
    link = elf.contents(section) if section else b""
    name = os.path.basename(text.c_string(link))
    if not name:
        return
    folder = _folder_of(elf, root)
    paths = [f"{place}/{name}" for place in (folder, f"{folder}/.debug", DEBUG_FOLDER + folder)]
    for other in _readable(inside(root, path) for path in paths):
        if elf.build_id and other.build_id:
            fits = elf.build_id == other.build_id
        else:
            fits = zlib.crc32(other.data) == int.from_bytes(link[-4:], elf.byte_order)
        if has_dwarf(other):
            yield other, fits


def find_supplement(elf: ElfFile, root: str = "") -> ElfFile | None:
    """The file into which dwz moved what several binaries share, if this one names any."""
    gnu, standard = section_data(elf, ".gnu_debugaltlink"), section_data(elf, ".debug_sup")
    if gnu:
        cursor = Cursor(gnu)
        name, identity = cursor.string(), bytes(gnu[cursor.at :])
    elif standard:
        name, identity = _parse_sup(standard)
    else:
        return None
    path = os.path.join(_folder_of(elf, root), name)
    for other in _readable([inside(root, path), path]):
        if identity == (
            other.build_id if gnu else _parse_sup(section_data(other, ".debug_sup"))[1]
        ):
            return other
    if found := by_build_id(identity, root):
        return found
    raise FormatError(
        f"part of the debug info of {elf.path} is missing",
        f"dwz moved it to {text.printable(name)}, which is absent or from another build",
        "install the whole debug package",
    )


def inside(root: str, path: str) -> str:
    """`path` as a process with that root sees it: no symbolic link or `..` leads out."""
    if not root:
        return path
    reached, pending, links = "", path.split("/")[::-1], 0
    while pending:
        part = pending.pop()
        if part == "..":
            reached = reached.rpartition("/")[0]
        elif part not in ("", "."):
            try:
                link = os.readlink(f"{root}{reached}/{part}")
            except (OSError, ValueError):
                reached += f"/{part}"
                continue
            links += 1
            if links > _MAX_LINKS:
                return root
            reached = "" if link.startswith("/") else reached
            pending += link.split("/")[::-1]
    return root + reached


def debug_sections(elf: ElfFile, name: str) -> list[Section]:
    names = (name, ".z" + name[1:])
    return [s for s in elf.sections if s.name in names and s.type != "SHT_NOBITS"]


def section_data(elf: ElfFile, name: str) -> Data:
    """A section's contents, decompressed; empty if there is none."""
    parts = [_contents(elf, section) for section in debug_sections(elf, name)]
    return parts[0] if len(parts) == 1 else b"".join(parts)


def _contents(elf: ElfFile, section: Section) -> Data:
    stored = memoryview(elf.data)[section.offset : section.offset + section.size]
    if len(stored) != section.size:
        raise damaged(f"section {section.name} ends beyond the file")
    with decoding(f"section {section.name}"):
        if section.flags & SHF_COMPRESSED:
            header = struct.Struct(elf.order + ("I4xQ8x" if elf.is_64_bit else "II4x"))
            codec, size = header.unpack_from(stored)
            return _decompress(section.name, codec, stored[header.size :], size)
        if section.name.startswith(".zdebug") and bytes(stored[:4]) == b"ZLIB":
            return _decompress(
                section.name, _ZLIB, stored[12:], int.from_bytes(stored[4:12], "big")
            )
    return stored


def _decompress(name: str, codec: int, stored: memoryview, size: int) -> bytes:
    if size > min(MAX_SECTION, 1000 * len(stored) + (1 << 20)):
        cause = "the limit is 4 GiB, and 1,000 times its compressed size"
        raise FormatError(f"section {name} claims to hold {size} bytes", cause)
    if codec == _ZLIB:
        data = zlib.decompressobj().decompress(stored, size + 1)
    elif codec == _ZSTD:
        import zstandard

        reader = zstandard.ZstdDecompressor().stream_reader(stored, read_across_frames=True)
        data = reader.read(size + 1)
    else:
        remedy = "objcopy --decompress-debug-sections"
        raise UnsupportedError(f"section {name} uses unknown compression {codec}", remedy=remedy)
    if len(data) != size:
        raise damaged(f"section {name} does not decompress to its stated size")
    return data


def _parse_sup(data: Data) -> tuple[str, bytes]:
    if not data:
        return "", b""
    cursor = Cursor(data, 3)
    return cursor.string(), cursor.take(cursor.uleb())


def _folder_of(elf: ElfFile, root: str) -> str:
    if root and elf.path.startswith(root + "/"):
        return os.path.dirname(elf.path.removeprefix(root))
    return os.path.dirname(os.path.realpath(elf.path))


def _installed(build_id: bytes, root: str) -> ElfFile | None:
    digits = build_id.hex()
    name = f".build-id/{digits[:2]}/{digits[2:]}.debug"
    own = os.environ.get("BPFLOAD_DEBUG_PATH", "").split(":")
    paths = [f"{folder}/{name}" for folder in (*own, DEBUG_FOLDER) if folder]
    paths += [inside(root, f"{DEBUG_FOLDER}/{name}")] if root else []
    return next((elf for elf in _readable(paths) if elf.build_id == build_id), None)


def _downloaded(build_id: bytes) -> ElfFile | None:
    if not os.environ.get("DEBUGINFOD_URLS", "").strip():
        return None
    from bpfload.formats.dwarf.debuginfod import fetch

    return fetch(build_id)


def _readable(paths: Iterable[str]) -> Iterator[ElfFile]:
    for path in paths:
        try:
            elf = ElfFile.open(path)
            elf.build_id  # noqa: B018 (a damaged candidate is passed over like a missing one)
        except BpfError:
            continue
        yield elf
