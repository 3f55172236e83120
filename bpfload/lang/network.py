"""The formats of the network's values, `:ip`, `:port` and `:sockaddr`, and tests of addresses."""

from __future__ import annotations

from collections.abc import Callable
from functools import reduce

from bpfload import text
from bpfload.errors import ResolveError, UsageError
from bpfload.lang import access, buffers, ir, locations
from bpfload.lang.access import Object
from bpfload.lang.ir import Choice, Const, Counted, CString, Load, Value, Words, binary, extend
from bpfload.lang.labels import AF_INET, AF_INET6, AF_UNIX, MAPPED, OF_READING
from bpfload.lang.locations import Captured, InMemory
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.syntax import Formatted
from bpfload.lang.types import COUNT_SIZE, Member, SourceType, array_of, integer, read_as

_IN6_SIZE, _UNIX_SIZE = 28, 110
_NOT_IP = ir.Unknown(Absent(Reason.UNDEFINED, "the address is neither IPv4 nor IPv6"))
_MAPPING = int.from_bytes(MAPPED[8:], "little")  # the low half of a mapped address's second word

IP = {4: read_as(integer(4, name="ip"), "ip"), 16: read_as(array_of(integer(1), 16), "ip")}
HOST = read_as(IP[16], "host")
PORT = integer(2, name="port")


def _counted(name: str, most: int, reading: str) -> SourceType:
    made = read_as(SourceType("string", name, COUNT_SIZE + most), reading)
    made.is_counted = True
    return made


SOCKET_ADDRESS = _counted("sockaddr", _UNIX_SIZE, "sockaddr")
_NOTES = {"sockaddr": SOCKET_ADDRESS, "ip": _counted("ip", 16, "ip")}


def ip(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    type_ = found.type
    if length is not None:
        if not (isinstance(length, Const) and length.value in IP):
            raise UsageError(f"cannot fetch {syntax}", "an address has 4 or 16 bytes")
        return buffers.first_bytes(found, syntax, IP[length.value])
    if _is_socket_address(type_):
        return _from_socket_address(found, HOST, _host)
    if type_.kind == "pointer" and type_.target.size in IP:
        found = access.pointee(found)
    elif type_.kind == "int" and type_.size == 8:  # a register, or memory of no type
        return found._replace(type=IP[4])
    if found.type.size not in IP or found.bit_size:
        cause = f"it is {type_}, and an address has 4 or 16 bytes"
        raise ResolveError(f"cannot fetch {syntax}", cause, ":ip[4] or :ip[16], for a pointer")
    return found._replace(type=IP[found.type.size])


def port(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    """The kernel turns it round, so that it is a plain number in conditions and aggregates too."""
    if _is_socket_address(found.type):
        return _from_socket_address(found, PORT, _port)
    if found.type.kind != "int" or found.type.size < 2:
        cause = f"it is {found.type}, and neither a number of 16 bits nor a socket address"
        raise ResolveError(f"cannot fetch {syntax}", cause)
    try:
        return found.computed(PORT, _swapped(access.scalar(found._replace(type=PORT))))
    except Unavailable as lack:
        return found.at(PORT, lack.absent)


def sockaddr(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    try:
        return found.at(SOCKET_ADDRESS, Captured(_socket_address(found, syntax, length)))
    except Unavailable as lack:
        return found.at(SOCKET_ADDRESS, lack.absent)


def with_note(found: Object, is_key: bool) -> Object:
    """Add the address that a pointer leads to, or that overflows a plain sockaddr, for text."""
    type_ = found.type
    inner = type_.target if type_.kind == "pointer" and not type_.reading else type_
    is_generic = inner.reading == "sockaddr" and inner.tag in ("sockaddr", "sockaddr_unsized")
    if not (inner.is_composite and inner.reading in _NOTES and (is_generic or inner is not type_)):
        return found
    note_type = _NOTES[inner.reading]
    try:
        value = access.whole(found)
        if inner.reading == "ip":
            note = Counted(CString(*buffers.memory_at(found), Const(inner.size)))
        else:
            note = _socket_address(found, None, None)
    except Unavailable:
        return found
    if is_key:  # equal addresses are one key, wherever they lie
        return found.at(note_type, Captured(note))
    size = -(-type_.size // 8) * 8
    noted = read_as(type_, "noted", is_asked=False)
    noted.size, noted.note = size + note_type.size, Member("", note_type, 8 * size)
    noted.kind = "opaque" if type_.kind == "pointer" else type_.kind
    return found.at(noted, Captured(ir.Noted(value, size, note)))


def is_address(type_: SourceType) -> bool:
    return type_.reading in OF_READING


def is_within(found: Object, literal: bytes) -> Value:
    """Test an address against one in text, or against a network such as `10.0.0.0/8`."""
    import ipaddress

    if found.type.reading == "sockaddr":
        remedy = "its parts, as in 'sa:ip == \"10.0.0.1\" && sa:port == 80'"
        raise UsageError("cannot compare a socket address with a string", remedy=remedy)
    try:
        network = ipaddress.ip_network(text.decode(literal), strict=False)
    except ValueError:
        what = f"{text.decode(literal)!r} is no IP address"
        raise UsageError(what, remedy='"127.0.0.1", "::1" or "10.0.0.0/8"') from None
    wanted, mask = network.network_address.packed, network.netmask.packed
    if len(wanted) < found.type.size:
        wanted, mask = MAPPED + wanted, b"\xff" * len(MAPPED) + mask
    elif len(wanted) > found.type.size:
        raise UsageError(f"cannot compare an IPv4 address with {network}, which is IPv6")
    differences = (
        binary("&", binary("^", word, _number(wanted[at : at + 8])), _number(mask[at : at + 8]))
        for at, word in zip((0, 8), _words(found), strict=False)
    )
    return binary("==", reduce(lambda whole, part: binary("|", whole, part), differences), 0)


def _words(found: Object) -> tuple[Value, ...]:
    if isinstance(found.place, Captured) and isinstance(found.place.source, Words):
        return found.place.source.words
    bits = 8 * found.type.size
    starts = range(found.start, found.start + bits, 64)
    return tuple(locations.read(found.place, start, min(bits, 64)) for start in starts)


def _is_socket_address(type_: SourceType) -> bool:
    """Tracepoints keep one in an array of the size of the largest."""
    is_room = type_.kind == "array" and type_.size == _IN6_SIZE
    return is_room or (type_.target if type_.kind == "pointer" else type_).reading == "sockaddr"


def _from_socket_address(
    found: Object, type_: SourceType, part: Callable[[InMemory], Value | Words]
) -> Object:
    try:
        source = part(buffers.memory_at(found))
    except Unavailable as lack:
        return found.at(type_, lack.absent)
    if isinstance(source, Words):
        return found.at(type_, Captured(source))
    return found.computed(type_, source)


def _host(memory: InMemory) -> Words:
    """Both families take 16 bytes, so an IPv4 address is mapped."""
    mapped = binary("|", binary("<<", _load(memory, 4, 4), 32), _MAPPING)
    first = _by_family(memory, {AF_INET: Const(0), AF_INET6: _load(memory, 8, 8)}, _NOT_IP)
    second = _by_family(memory, {AF_INET: mapped, AF_INET6: _load(memory, 16, 8)}, _NOT_IP)
    return Words((first, second), 16)


def _port(memory: InMemory) -> Value:
    is_ip = _by_family(memory, {AF_INET: Const(1), AF_INET6: Const(1)}, Const(0))
    return Choice(is_ip, _swapped(_load(memory, 2, 2)), _NOT_IP)


def _socket_address(found: Object, syntax: Formatted | None, length: Value | None) -> Counted:
    """Only the bytes that count are read, as the others may be unset, or not be there."""
    memory, type_ = buffers.memory_at(found, syntax), found.type
    inner = type_.target if type_.kind == "pointer" else type_
    path: Value = Const(_UNIX_SIZE)
    if length is None and inner.tag != "sockaddr_un":
        # Only the length tells where an abstract name ends, or a path that the kernel has copied.
        is_ours = Const(1) if memory.user else binary("s>=", memory.address, 0)
        path = ir.choice(is_ours, Choice(_load(memory, 2, 1), path, Const(2)), Const(2))
    sizes = {AF_INET: Const(8), AF_INET6: Const(_IN6_SIZE), AF_UNIX: path}
    needed = _by_family(memory, sizes, Const(2))
    most = buffers.extent(found) if length is None and type_.kind == "array" else length
    return Counted(CString(*memory, needed), most)


def _by_family(memory: InMemory, values: dict[int, Value], otherwise: Value) -> Value:
    def chosen(family: Value) -> Value:
        value = otherwise
        for number, its in values.items():
            value = Choice(binary("==", family, number), its, value)
        return value

    return ir.let(_load(memory, 0, 2), chosen)


def _load(memory: InMemory, offset: int, size: int) -> Value:
    """A pointer in the kernel may be a program's, which only its top bit tells."""

    def either(address: Value) -> Value:
        is_kernels = binary("s<", address, 0)
        return Choice(is_kernels, Load(address, size, False), Load(address, size, True))

    address = binary("+", memory.address, offset)
    return Load(address, size, True) if memory.user else ir.let(address, either)


def _swapped(value: Value) -> Value:
    def swapped(half: Value) -> Value:
        return extend(binary("|", binary("<<", half, 8), binary(">>", half, 8)), 16, False)

    return ir.let(value, swapped)


def _number(data: bytes) -> int:
    return int.from_bytes(data, "little")
