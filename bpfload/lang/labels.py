"""The text that people know a value by: an address with its port, or the names of its flags."""

from __future__ import annotations

import struct
from collections.abc import Callable
from typing import TYPE_CHECKING

from bpfload import text
from bpfload.lang.types import SourceType

if TYPE_CHECKING:
    from bpfload.formats.abi.constants import ConstantSet

AF_UNIX, AF_INET, AF_INET6 = 1, 2, 10
MAPPED = bytes(10) + b"\xff\xff"  # in front of an IPv4 address, it makes an IPv6 one
_REST = {"hex": hex, "octal": "0{:o}".format}


def ip_text(data: bytes) -> str | None:
    import socket  # few commands need it

    family = {4: socket.AF_INET, 16: socket.AF_INET6}.get(len(data))
    return socket.inet_ntop(family, data) if family else None


def socket_text(data: bytes) -> str | None:
    """Return where a `struct sockaddr` of any family leads, if it has the bytes to tell."""
    family, port = int.from_bytes(data[:2], "little"), int.from_bytes(data[2:4], "big")
    if family == AF_INET and len(data) >= 8:
        return f"{ip_text(data[4:8])}:{port}"
    if family == AF_INET6 and len(data) >= 24:
        (scope,) = struct.unpack_from("<I", data, 24) if len(data) >= 28 else (0,)
        # The kernel ignores the scope of other addresses, and so programs may leave it unset.
        is_local = (data[8], data[9] & 0xC0) == (0xFE, 0x80) or (data[8], data[9] & 15) == (0xFF, 2)
        return f"[{ip_text(data[8:24])}{f'%{scope}' if scope and is_local else ''}]:{port}"
    if family == AF_UNIX and len(data) > 2:
        name = text.c_string(data[2:]) if data[2] else "@" + text.decode(data[3:].rstrip(b"\0"))
        return f"unix:{name}"
    return None


def family_text(data: bytes) -> str:
    from bpfload.formats.abi.constants import constants

    if len(data) < 2:
        return "none"  # as the kernel reports an address of no bytes
    family = int.from_bytes(data[:2], "little")
    return number_text(family, constants("x86_64")["family"], 2) or f"AF_{family}"


def number_text(number: int, names: ConstantSet, size: int) -> str | None:
    """Join the names that apply, and then the bits that have none. None if no name does."""
    width = (1 << 8 * size) - 1
    found, taken = [], 0
    for name, mask, value, prefix in names.constants:
        fits = not value & ~width or value | width == (1 << 64) - 1
        if fits and not mask & taken and not (number & mask ^ value) & width:
            found.append(prefix + name)
            taken |= mask
    rest = number & width & ~taken
    return (
        "|".join([*found, _REST.get(names.format, hex)(rest)] if rest and found else found) or None
    )


def bit_names(enum: SourceType) -> ConstantSet:
    """Return an enum's members as flags: each by itself, and then those that are one bit."""
    from bpfload.formats.abi.constants import ALL_BITS, Constant, ConstantSet

    members = [(name, value & ALL_BITS) for value, name in enum.enumerators.items()]
    bits = sorted((value & (1 << 8 * enum.size) - 1, name) for name, value in members)
    return ConstantSet(
        "hex",
        (
            *(Constant(name, ALL_BITS, value) for name, value in members),
            *(Constant(name, bit, bit) for bit, name in bits if bit.bit_count() == 1),
        ),
    )


def flag_bits(enum: SourceType) -> int:
    """Return all of an enum's flags, or 0 if its members seem to count, and not to combine."""
    values = sorted(value & (1 << 8 * enum.size) - 1 for value in enum.enumerators)
    bits = [value for value in values if value.bit_count() == 1]
    counts = len(values) > 2 and values[-1] - values[0] < len(values)
    masks = sum(value.bit_count() > 1 for value in values)
    return 0 if counts or len(bits) <= max(2 * masks, 1) else sum(bits)


# The text of an address, by its type's reading. A host is IPv4 if it is mapped.
OF_READING: dict[str, Callable[[bytes], str | None]] = {
    "ip": ip_text,
    "host": lambda data: ip_text(data.removeprefix(MAPPED)),
    "sockaddr": socket_text,
}
