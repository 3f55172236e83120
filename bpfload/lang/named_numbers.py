"""The formats that give a number its name: `:errno`, `:flags`, `:symbol` and the kernel's sets."""

from __future__ import annotations

from functools import cache, partial, reduce

from bpfload.errors import ResolveError
from bpfload.formats.abi.constants import ALL_BITS, Constant, ConstantSet, constants, error_names
from bpfload.lang import access, arithmetic, c_types, ir, labels
from bpfload.lang.access import Object
from bpfload.lang.ir import Value
from bpfload.lang.locations import RegisterValue
from bpfload.lang.syntax import Formatted, Name
from bpfload.lang.types import VOID, SourceType, integer, pointer_to, read_as

_RESULT = Name("$retval")
_OTHER_ERRORS = {"EWOULDBLOCK": 11, "EDEADLOCK": 35, "ENOTSUP": 95}


def errno(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    """Only a program's small integers, such as errno itself, hold errors that are positive."""
    type_ = _number(found, syntax).type
    is_word = type_.kind == "pointer" or type_.is_hex
    is_small = type_.size < 8 or (type_.is_hex and syntax.operand != _RESULT)
    names = _errors(found.user and is_small, type_.is_hex and type_.size == 8)
    plain = integer(type_.size, type_.signed or type_.size >= 4, is_hex=type_.kind == "pointer")
    shown = read_as(plain if is_word or not type_.signed else type_, "errno", names)
    return arithmetic.converted(found, shown)


def flags(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    type_ = _number(found, syntax).type
    names = type_.names or (labels.bit_names(type_) if type_.kind == "enum" else None)
    if names is None:
        remedy = f"a set, as in :open_flags, or a cast, as in (enum NAME){syntax.operand}:flags"
        raise ResolveError(f"cannot fetch {syntax}", f"{type_} has no names for its bits", remedy)
    return found._replace(type=read_as(type_, "names", names))


def of_set(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    type_, names = _number(found, syntax).type, constants(arch)[syntax.format]
    if type_.is_hex and type_.size == 8:  # a register, whose upper half an int leaves undefined
        is_wide = any(1 << 32 <= each.value < 1 << 63 for each in names.constants)
        if not is_wide and syntax.format not in ("handler", "limit"):
            type_ = c_types.INT if names.format == "signed" else c_types.UNSIGNED_INT
    return arithmetic.converted(found, read_as(type_, "names", names))


def system_call(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    type_ = _number(found, syntax).type
    return arithmetic.converted(found, read_as(type_, "names", _system_calls(arch)))


def symbol(found: Object, syntax: Formatted, length: Value | None, arch: str) -> Object:
    if _number(found, syntax).type.size != 8:
        raise ResolveError(f"cannot fetch {syntax}", f"{found.type} is too small for an address")
    type_ = read_as(found.type if found.type.kind == "pointer" else pointer_to(VOID), "symbol")
    type_.is_user = found.user
    return found._replace(type=type_)


def constants_of(type_: SourceType) -> dict[str, int]:
    """Return the names of a type's values. An error's is positive, as in C."""
    if type_.reading == "errno":
        return _error_numbers()
    if type_.names and type_.kind != "enum":
        return {each.prefix + each.name: each.value for each in type_.names.constants}
    return dict(type_.constants) if type_.kind == "enum" else {}


def member(type_: SourceType, name: str) -> Object | None:
    """Return the value of this type that has this name."""
    if (value := constants_of(type_).get(name)) is None:
        return None
    return Object(type_, RegisterValue(ir.const(c_types.wrapped(value, type_))))


@cache
def kernel_constants(arch: str) -> dict[str, int]:
    """Return the macros that debug info lacks, such as ENOENT and O_CREAT."""
    every = (each for names in constants(arch).values() for each in names.constants)
    return {each.prefix + each.name: each.value for each in every} | _error_numbers()


def equals(symbol: str, found: Object, other: Object) -> Object:
    """Apply == or !=. An error equals its name, whatever the sign of either."""
    type_, number = found.type, arithmetic.or_unknown(lambda: access.scalar(other))
    error = error_names().get(abs(number.value)) if isinstance(number, ir.Const) else None
    if not (type_.reading == "errno" and type_.names and error):
        return arithmetic.operation(symbol, found, other)
    values = [each.value for each in type_.names.constants if each.name == error[0]]

    def test(value: Value) -> Value:
        matches = (ir.binary("==", value, c_types.wrapped(each, type_)) for each in values)
        return ir.binary(symbol, reduce(partial(ir.binary, "|"), matches), 1)

    value = arithmetic.or_unknown(lambda: access.scalar(found))
    return found.computed(c_types.INT, ir.let(value, test))


@cache
def _error_numbers() -> dict[str, int]:
    return {name: number for number, (name, _) in error_names().items()} | _OTHER_ERRORS


@cache
def _errors(also_positive: bool, is_register: bool) -> ConstantSet:
    """A register that holds a negative int has zeros in its upper half."""
    found = []
    for number, (name, _) in error_names().items():
        values = [-number & ALL_BITS]
        values += [number] if also_positive else []
        values += [(1 << 32) - number] if is_register else []
        found += [Constant(name, ALL_BITS, value) for value in values]
    return ConstantSet("signed", tuple(found))


@cache
def _system_calls(arch: str) -> ConstantSet:
    from bpfload.formats.abi.syscalls import numbers

    named = (Constant(name, ALL_BITS, number) for name, number in numbers(arch).items())
    return ConstantSet("signed", tuple(named))


def _number(found: Object, syntax: Formatted) -> Object:
    if not arithmetic.is_number(found.type):
        raise ResolveError(f"cannot fetch {syntax}", f"it is {found.type}, and not a number")
    return found
