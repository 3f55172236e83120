"""The real CO-RE objects that Debian's libbpf-tools carry inside their executables."""

import re
import struct
from pathlib import Path

from guests.store import once, output
from support.machine import require

# A 64-bit little-endian ELF header whose e_type is ET_REL and whose e_machine is EM_BPF.
_HEADER = re.compile(rb"\x7fELF\x02\x01.{10}\x01\x00\xf7\x00", re.DOTALL)


def libbpf_tools_objects():
    """Each distinct object's path, by the name of its tool."""
    require("dpkg-query", "/usr/share/doc/libbpf-tools")
    version = output("dpkg-query", "--show", "--showformat=${Version}", "libbpf-tools")
    folder = once(f"libbpf-tools/{version}", _extract)
    return {path.name.removesuffix(".bpf.o"): path for path in sorted(folder.iterdir())}


def _extract(folder):
    for tool in map(Path, output("dpkg-query", "--listfiles", "libbpf-tools").splitlines()):
        if tool.parent.name not in ("bin", "sbin") or tool.is_symlink():
            continue
        data = tool.read_bytes()
        if header := _HEADER.search(data):
            image = data[header.start() :]
            # The section headers come last.
            table, entry_size, count = struct.unpack_from("<40xQ10xHH", image)
            (folder / f"{tool.name}.bpf.o").write_bytes(image[: table + entry_size * count])
