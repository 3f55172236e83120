"""The values of `__kconfig` externs."""

from __future__ import annotations

import re
from collections.abc import Callable

from bpfload import text
from bpfload.asm.encoding import signed
from bpfload.errors import RelocationError
from bpfload.formats.btf.types import ENUMS, Kind, Type
from bpfload.objects.spec import ExternSpec
from bpfload.target import Target

_COMPUTED: dict[str, Callable[[Target], int]] = {
    "LINUX_KERNEL_VERSION": lambda target: target.version(),
    "LINUX_HAS_BPF_COOKIE": lambda target: int(target.has("bpf_cookie") is not False),
    "LINUX_HAS_SYSCALL_WRAPPER": lambda target: int(target.has("syscall_wrapper") is not False),
}
_TRISTATE = {"n": 0, "y": 1, "m": 2}


def kconfig_value(extern: ExternSpec, target: Target, warn: Callable[[str], None]) -> bytes | None:
    """Return the extern's bytes, or None if the kernel's config cannot be read."""
    declared, name = extern.declaration.target.resolved, extern.name
    if name in _COMPUTED:
        return _convert(name, str(_COMPUTED[name](target)), declared, warn)
    config = target.config() if name.startswith("CONFIG_") else {}
    if config and name in config:
        return _convert(name, config[name], declared, warn)
    if config is None:
        return None
    if not extern.weak:
        raise RelocationError(
            f"__kconfig {name} has no value",
            "this kernel's config does not set it",
            "declare it __weak, and it will be 0",
        )
    return bytes(declared.size)


def given_value(extern: ExternSpec, value: object, warn: Callable[[str], None]) -> bytes:
    """Return the bytes of a value that the user gives, spelt as in a config file."""
    declared = extern.declaration.target.resolved
    spelt = str(int(value) if isinstance(value, bool) else value)
    if declared.kind == Kind.ARRAY and not spelt.startswith('"'):
        spelt = f'"{spelt}"'
    return _convert(extern.name, spelt, declared, warn)


def _convert(name: str, value: str, declared: Type, warn: Callable[[str], None]) -> bytes:
    size, number = declared.size, None
    if value.startswith('"'):
        if declared.kind == Kind.ARRAY and declared.target.size == 1 and size:
            data = text.encode(value[1:-1])
            if len(data) >= size:
                warn(f"__kconfig {name} is cut from {len(data)} to {size - 1} characters")
            return data[: size - 1].ljust(size, b"\0")
    elif value in _TRISTATE:
        if declared.kind in ENUMS or (declared.is_bool and value != "m"):
            number = _TRISTATE[value]
        elif declared.kind == Kind.INT and size == 1 and not declared.is_bool:
            number = ord(value)
    elif declared.kind == Kind.INT and (value in ("0", "1") or not declared.is_bool):
        number = _number(value, declared.signed)
    if number is not None and size <= 16:
        try:
            return number.to_bytes(size, "little", signed=declared.signed)
        except OverflowError:
            pass
    cause = f"its value is {value}, and it is declared as {declared}"
    raise RelocationError(f"__kconfig {name} does not fit its type", cause, "change the type")


def _number(value: str, is_signed: bool) -> int | None:
    """Read a number as C does, into 64 bits whose sign is that of the declaration."""
    try:
        number = int(value, 8 if re.fullmatch(r"-?0\d+", value) else 0)
    except ValueError:
        return None
    if abs(number) >> 64:
        return None
    return signed(number, 64) if is_signed else number % (1 << 64)
