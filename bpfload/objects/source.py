"""From the file that a user names to an object: as it is, compiled, or assembled."""

from __future__ import annotations

from bpfload.errors import FormatError
from bpfload.formats.abi.arch import by_name
from bpfload.formats.elf.file import read_file
from bpfload.formats.elf.headers import is_elf

_BY_NAME = "a name that ends in .py for Python, in .c for C, or in .s for a listing"
# What else people bring, by its first bytes: what it is, and what to do about it.
_LOOKALIKES = {
    b"BC\xc0\xde": ("it is LLVM bitcode", "compiling without -emit-llvm and -flto"),
    b"!<arch>\n": ("it is an archive", "unpacking it with ar x"),
    b"\x1f\x8b": ("it is compressed", "gunzip"),
    b"\xfd7zXZ": ("it is compressed", "unxz"),
    b"\x28\xb5\x2f\xfd": ("it is compressed", "unzstd"),
    b"\xcf\xfa\xed\xfe": ("it is for macOS", "compiling with clang -O2 -g -target bpf -c"),
    b"version https://git-lfs": ("it only stands for a file in Git LFS", "git lfs pull"),
}


def is_c(path: str) -> bool:
    return path.endswith((".c", ".C"))


def is_script(path: str) -> bool:
    return path.endswith(".py")


def object_bytes(path: str, arch: str | None = None) -> bytes:
    """An ELF file may have any name. C is compiled for `arch`, by default this machine's."""
    data = read_file(path)
    if is_elf(data):
        return bytes(data)
    if is_c(path):
        from bpfload.objects.clang import compile_c

        return compile_c(path, by_name(arch))
    if path.endswith(".s"):
        from bpfload.objects.listing.assembler import assemble_unit, read_listing

        return assemble_unit(read_listing(path), path).to_elf()
    if is_script(path):
        cause = "a script has no instructions until its probes have been found"
        raise FormatError(f"{path} is not an ELF file", cause, f"bpfload explain {path}")
    raise FormatError(f"{path} is not an ELF file", *_what_it_is(path, data[:256]))


def _what_it_is(path: str, head: bytes) -> tuple[str, str]:
    for magic, answer in _LOOKALIKES.items():
        if head.startswith(magic):
            return answer
    if not head:
        return "it is empty", "building it again"
    if b"\0" in head:
        return f"it starts with {head[:8]!r}", "compiling with clang -O2 -g -target bpf -c"
    if path.endswith(".S"):
        cause = "a .S file is for the C preprocessor, which the assembler does not have"
        return cause, "clang -E -P on it, or a name that ends in .s if it has no macros"
    return "it is text, and only its name can say in what language", _BY_NAME
