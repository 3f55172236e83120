"""What a name or a type's name means at one site. The checker builds on this."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from typing import Protocol

from bpfload.errors import ResolveError, suggest
from bpfload.formats.abi.arch import Arch
from bpfload.lang import (
    access,
    c_types,
    ir,
    named_numbers,
    on_entry,
    syntax,
)
from bpfload.lang.access import Object
from bpfload.lang.builtins import BUILT_INS
from bpfload.lang.locations import RegisterValue
from bpfload.lang.syntax import Name, Node, TypeName
from bpfload.lang.type_lookup import find_in_btf, find_in_kernel, names_in_btf
from bpfload.lang.types import (
    FUNCTION,
    UNTYPED,
    VOID,
    SourceType,
    array_of,
    integer,
    pointer_to,
)
from bpfload.target import Target

_BASIC = {
    "void": VOID,
    "float": SourceType("float", "float", 4),
    "double": SourceType("float", "double", 8),
    syntax.ANY_FUNCTION: FUNCTION,
}


class Names(Protocol):
    """What an expression can refer to at one site. Each provider supplies it."""

    arch: Arch
    user: bool  # the site is in a program, and so are the targets of its pointers

    def lookup(self, name: Name) -> Object:
        """Find a variable, an @symbol or $retval, or raise ResolveError."""

    def find_type(self, name: str) -> SourceType | None:
        """Find a type such as `struct file` or `pid_t`."""

    def find_enum(self, enumerator: str) -> SourceType | None:
        """Find the enum that has this member."""

    def type_names(self) -> set[str]:
        """List the names of the types, without their tags, for suggestions."""

    def at_entry(self) -> Names:
        """Return the names at the entry of the call that returns here, or else these."""

    def kept(self, found: Object) -> Object:
        """Take an object of that entry to this site."""


class NameFinder:
    """Finds variables, built-ins, constants and types. `check` is for the checker to supply."""

    def __init__(self, names: Names, target: Target) -> None:
        self._names, self._target = names, target
        self._user = False  # within a path that ends in @user
        self._beside: tuple[Node, ...] = ()  # the other operands of the operators around
        self._warnings: list[str] = []

    def check(self, tree: Node) -> Object:
        raise NotImplementedError

    def _name(self, name: Name) -> Object:
        arch, text = self._names.arch, name.text
        if text in BUILT_INS:
            found = BUILT_INS[text](self._target)
            is_kernels = found.type.kind == "pointer"
            return found._replace(user=self._user) if is_kernels else self._here(found)
        if text == "$duration":
            return self._here(on_entry.duration())
        if text.startswith("%"):
            register = arch.aliases.get(text[1:].lower(), text[1:].lower())
            if register not in arch.pt_regs:
                remedy = suggest(text, (f"%{known}" for known in (*arch.pt_regs, *arch.aliases)))
                raise ResolveError(f"{arch.name} has no register {text}", remedy=remedy)
            return self._here(Object(integer(8, is_hex=True), RegisterValue(ir.Reg(register))))
        enums = (
            []
            if text[0] in "$@"
            else [t for t in self._types_beside() if t.kind == "enum" or t.names]
        )
        for enum in enums:
            if constant := self._enumerator(enum, text.rpartition("::")[2]):
                return constant
        try:
            return self._variable(name)
        except ResolveError as error:
            if constant := self._not_variable(text):
                return constant
            if f"${text}" in (*BUILT_INS, "$retval", "$duration", "$goid"):
                error.remedy = f"${text}, in single quotes"
            if self._beside and text[0] not in "$@" and self._is_type(text):
                cause = "a cast's operand needs parentheses if it starts with *, &, + or -"
                raise ResolveError(f"{text} is a type", cause, f"({text})(...)") from None
            if not enums:
                raise
        known = [enumerator for enum in enums for enumerator in named_numbers.constants_of(enum)]
        what = f"{text!r} is neither a variable nor of {enums[0]}"
        raise ResolveError(what, remedy=suggest(text, known))

    def _not_variable(self, text: str) -> Object | None:
        """Find a constant or a function, but only where no mistaken variable is likely."""
        if text[0] in "$@":
            return None
        if not text.islower() and (enum := self._names.find_enum(text)):
            return self._enumerator(enum, text)
        if (value := named_numbers.kernel_constants(self._names.arch.name).get(text)) is not None:
            type_ = c_types.named(c_types.literal(hex(value))[1])
            return self._constant(c_types.INT if value >> 63 else type_, value)
        is_wanted = any(type_.reading == "symbol" for type_ in self._types_beside())
        return self._address_of_symbol(text) if is_wanted else None

    def _address_of_symbol(self, text: str) -> Object | None:
        with suppress(ResolveError):
            found = self._here(self._names.lookup(Name(f"@{text}")))
            is_typed = not found.type.is_hex
            return access.address_of(trusted(found), found.type if is_typed else FUNCTION)
        return None

    def _enumerator(self, type_: SourceType, name: str) -> Object | None:
        found = named_numbers.member(type_, name)
        return found and self._here(found)

    def _variable(self, name: Name) -> Object:
        """`@a.b` is a symbol of that name, or else a member of `@a`."""
        try:
            return self._here(self._names.lookup(name))
        except ResolveError:
            if "." not in name.text:
                raise
        symbol, _, member = name.text.rpartition(".")
        return self.check(syntax.MemberOf(Name(symbol), ".", member))

    def _in_package(self, tree: syntax.MemberOf) -> Object | None:
        """Find a global of Go, such as `io.EOF`."""
        if (
            isinstance(tree.base, Name)
            and tree.operator == "."
            and not self._is_variable(tree.base)
        ):
            with suppress(ResolveError):
                return self._here(self._names.lookup(Name(str(tree))))
        return None

    def _types_beside(self) -> Iterator[SourceType]:
        casts = (tree for tree in self._beside if isinstance(tree, syntax.Cast))
        for path in (*casts, *(path for path, _ in syntax.paths(self._beside[::-1]))):
            with suppress(ResolveError):
                yield self._alone(path).type

    def _type(self, name: TypeName, operand: Object | None = None) -> SourceType:
        found = self._base_type(name, is_kernels=operand is not None and not operand.user)
        for _ in range(name.pointers):
            found = pointer_to(found)
        for length in reversed(name.lengths):
            found = array_of(found, length)
        return pointer_to(found) if name.is_pointed_to else found

    def _base_type(self, name: TypeName, is_kernels: bool) -> SourceType:
        base = name.base
        if base == "char" or base in _BASIC:
            return _BASIC.get(base, self._char)
        if c_types.is_built_in(base):
            return c_types.named(base)
        # In a program, a pointer that came from $task leads to the kernel's types.
        if not (is_kernels and self._names.user) and (found := self._names.find_type(base)):
            return found
        if is_kernels or not self._names.user:
            if found := find_in_kernel(self._target, base) or self._names.find_type(base):
                return found
            known = names_in_btf(self._target.btf()) or self._names.type_names()
        elif found := find_in_btf(self._target.btf(), base):
            self._warnings.append(
                f"the program's debug info has no {base}, so the kernel's is used"
            )
            return found
        else:
            known = self._names.type_names()
        remedy = suggest(base.rpartition(" ")[2], {*known, *c_types.INTEGERS})
        raise name.span.marking(ResolveError(f"there is no type {base!r}", remedy=remedy))

    def _among(self, tree: Node, *others: Node) -> Object:
        outer, self._beside = self._beside, (*self._beside, *others) if others else ()
        try:
            return self.check(tree)
        finally:
            self._beside = outer

    def _alone(self, tree: Node) -> Object:
        """Check a tree in which no word is an enumerator of the operands around."""
        return self._among(tree)

    def _is_variable(self, name: Name) -> bool:
        with suppress(ResolveError):
            return bool(self._alone(name))
        return False

    def _is_type(self, name: str) -> bool:
        with suppress(ResolveError):
            return self._names.find_type(name) is not None
        return False

    def _constant(self, type_: SourceType, value: int) -> Object:
        return self._here(Object(type_, RegisterValue(ir.const(value))))

    def _here(self, found: Object) -> Object:
        return found._replace(user=found.user or self._names.user or self._user)

    @property
    def _char(self) -> SourceType:
        return integer(1, self._names.arch.name != "arm64", name="char")


def trusted(found: Object) -> Object:
    """A symbol without a type is in doubt only until the user says what it is."""
    return found._replace(doubt="") if found.type is UNTYPED else found
