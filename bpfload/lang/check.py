"""The checker: gives a syntax tree its meaning at one site, as a typed object in the IR's terms."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from typing import cast

from bpfload.errors import BpfError, ResolveError, UsageError
from bpfload.lang import (
    access,
    arithmetic,
    buffers,
    c_types,
    comparisons,
    containers,
    formats,
    ir,
    named_numbers,
    network,
    on_entry,
    syntax,
)
from bpfload.lang.access import Object
from bpfload.lang.ir import Value
from bpfload.lang.locations import Captured, InMemory, Literal, Pieces, RegisterValue
from bpfload.lang.missing import Absent, Reason, Unavailable
from bpfload.lang.model import KEY_ROOM, USUAL_BOUNDS, Argument, Bounds, Fetch, withholding
from bpfload.lang.naming import NameFinder, Names, trusted
from bpfload.lang.nodes import rewritten, walk
from bpfload.lang.shared_fetches import SharedFetches
from bpfload.lang.syntax import Call, Formatted, Name, Node, Number, Operation, Quoted, TypeName
from bpfload.lang.types import (
    CHAR,
    RAW_MEMORY,
    STRING,
    VOID,
    SourceType,
    array_of,
    pointer_to,
)
from bpfload.target import Target

_MIRRORED = {"<": ">", "<=": ">=", ">": "<", ">=": "<=", "==": "==", "!=": "!="}
_NEGATIVE = ir.Unknown(Absent(Reason.UNDEFINED, "the length is negative"))


class Checker(NameFinder):
    """Checks expressions at one site.

    strings   a `char *` needs no format to be text
    doubtful  the values that may be wrong are given too
    settled   paths whose objects the provider has chosen already
    bounds    how much of a container is shown
    shared    the fetches of the probe's other sites, which have the same `strings` and `bounds`
    """

    def __init__(
        self,
        names: Names,
        target: Target,
        strings: bool = False,
        doubtful: bool = True,
        settled: Mapping[Node, Object] | None = None,
        bounds: Bounds = USUAL_BOUNDS,
        shared: SharedFetches | None = None,
    ) -> None:
        super().__init__(names, target)
        self.strings, self.bounds, self._shared = strings, bounds, shared
        self._doubtful, self._settled = doubtful, settled or {}
        self._errors: dict[str, ResolveError] = {}

    def given(self, settled: Mapping[Node, Object], *, doubtful: bool = True) -> Checker:
        """Return a checker for which some paths have their objects already."""
        names, target = self._names, self._target
        return Checker(names, target, self.strings, doubtful, settled, self.bounds, self._shared)

    def fetch(self, argument: Argument) -> Fetch:
        """Say how to get an argument. One that means nothing here has its `errors`."""
        if self._shared is None or self._settled:
            return self._fetch(argument)
        request = argument, self._doubtful, self._names.user
        return self._shared.fetch(request, self._names, partial(self._fetch_among, argument))

    def _fetch_among(self, argument: Argument, names: Names) -> Fetch:
        checker = Checker(names, self._target, self.strings, self._doubtful, bounds=self.bounds)
        return checker._fetch(argument)

    def _fetch(self, argument: Argument) -> Fetch:
        tree, self._errors, self._warnings = argument.expression, {}, []
        shown = partial(self._shown, is_key=argument.is_key)
        number = self._tested if argument.is_truth else self._amount
        found = self._or_absent(tree, number if argument.is_number else shown)
        plain = tree.operand if isinstance(tree, Formatted) and tree.length is None else tree
        fetch = Fetch(argument.name, str(plain), found.type, None)
        fetch = fetch._replace(errors=tuple(self._errors.items()), warnings=tuple(self._warnings))
        try:
            fetch = fetch._replace(source=access.whole(found), doubt=found.doubt)
        except Unavailable as lack:
            return fetch._replace(missing=lack.absent)
        return fetch if self._doubtful else fetch.withheld()

    def check(self, tree: Node) -> Object:
        if tree in self._settled:
            return self._settled[tree]
        try:
            return access.referent(self._meaning(tree))
        except BpfError as error:
            raise tree.span.marking(error) from None

    def _meaning(self, tree: Node) -> Object:
        match tree:
            case Number():
                return self._constant(c_types.named(tree.type), tree.value)
            case Quoted(value, is_character=True):
                return self._constant(c_types.INT, c_types.wrapped(value[0], self._char))
            case Quoted(value):
                return Object(array_of(CHAR, len(value) + 1), Literal(value + b"\0"))
            case Name():
                return self._name(tree)
            case syntax.MemberOf(base, operator, name):
                if qualified := self._in_package(tree):
                    return qualified
                whole = self._alone(base)
                inner = containers.member(whole, name, is_arrow=operator == "->")
                if inner is None and (error := containers.no_member(whole, name)):
                    raise error
                return inner or access.member(whole, tree)
            case syntax.Index(base, index):
                return containers.indexed(self._alone(base), self._number(index), tree)
            case syntax.RawOffset(offset, base):
                address = arithmetic.converted(self._number(base), pointer_to(RAW_MEMORY))
                return access.pointee(address)._replace(start=8 * offset)
            case syntax.Unary("&", operand):
                if isinstance(operand, Name) and not self._is_variable(operand):
                    return self._address_of_symbol(operand.text) or self._alone(operand)
                found = self._alone(operand)
                if found.bit_size:
                    raise UsageError(f"{operand} is a bitfield, and so has no address")
                return access.address_of(trusted(found), found.type)
            case syntax.Unary(symbol, operand):
                read = self._tested if symbol == "!" else self._amount
                return arithmetic.unary(symbol, read(operand))
            case Operation("&&" | "||" as symbol, left, right):
                holds = arithmetic.logical(symbol, self._truth(left), self._truth(right))
                return self._here(Object(c_types.INT, RegisterValue(holds)))
            case Operation():
                return self._operation(tree)
            case syntax.Conditional():
                return self._conditional(tree)
            case syntax.Cast(name, operand):
                found = trusted(self._number(operand))
                type_ = self._type(name, found)
                if type_.kind == "float":
                    raise UsageError(f"cannot cast to {name}", "the kernel has no floating point")
                if not arithmetic.is_number(type_):
                    pointer = name._replace(is_pointed_to=True) if name.lengths else f"{name} *"
                    remedy = f"a pointer, as in *({pointer})&{operand}"
                    raise UsageError(
                        f"cannot cast to {name}", "it is no integer or pointer", remedy
                    )
                return arithmetic.converted(found, type_)
            case Call():
                return self._call(tree)
            case Formatted():
                return self._formatted(tree)

    def _operation(self, tree: Operation) -> Object:
        symbol = tree.operator
        for side, other in ((tree.left, tree.right), (tree.right, tree.left)):
            if isinstance(other, Quoted) and (inner := _inside_entry(side)):  # its text as it was
                return self._entered(self.check, rewritten(tree, {side: inner}.get))
        if holds := self._alternative_test(tree):
            return holds
        left, right = self._among(tree.left, tree.right), self._among(tree.right, tree.left)
        for literal, text in ((tree.right, left), (tree.left, right)):
            if isinstance(literal, Quoted) and (not literal.is_character or _may_be_text(text)):
                return containers.with_text(symbol, text, literal.value)
        if symbol == "~":
            raise comparisons.bad_text_test()
        for one, another in ((left, right), (right, left)):
            if holds := containers.equality(symbol, one, another):
                return holds
        first, second = _operand(symbol, left, right), _operand(symbol, right, left)
        self._warn_if_null_test(tree, tree.left, first, tree.right)
        self._warn_if_null_test(tree, tree.right, second, tree.left)
        result = self._computed(tree, first, second)
        if symbol not in _MIRRORED:
            return result
        wholes = (None if first is left else left), (None if second is right else right)
        return containers.compared(symbol, *wholes, result)

    def _computed(self, tree: Operation, left: Object, right: Object) -> Object:
        symbol = tree.operator
        left, right = _numeric(left, tree.left), _numeric(right, tree.right)
        for error, other, its in ((left, tree.right, right), (right, tree.left, left)):
            if error.type.reading == "errno" and symbol in ("==", "!=") and _is_name(other):
                return named_numbers.equals(symbol, error, its)
        if symbol in _MIRRORED:
            self._warn_if_foregone(symbol, tree.left, left, tree.right, right)
            self._warn_if_foregone(_MIRRORED[symbol], tree.right, right, tree.left, left)
        return arithmetic.operation(symbol, left, right)

    def _alternative_test(self, tree: Operation) -> Object | None:
        """Check `o == None` or `err != nil`, where the name is one of the value's alternatives."""
        for side, name in ((tree.left, tree.right), (tree.right, tree.left)):
            if tree.operator in ("==", "!=") and isinstance(name, Name):
                with suppress(ResolveError):
                    whole, last = self._alone(side), name.text.rpartition("::")[2]
                    if last in containers.names_of_alternatives(whole.type):
                        holds = containers.is_alternative(whole, last)
                        return holds if tree.operator == "==" else arithmetic.unary("!", holds)
        return None

    def _warn_if_null_test(self, tree: Node, path: Node, found: Object, other: Node) -> None:
        is_zero = other.span.source[other.span.start : other.span.end] == "0"
        if is_zero and found.type.kind == "pointer" and containers.amount(found) is not found:
            self._warnings.append(f"'{tree}' tests for NULL, and '+{path}' is its number")

    def _warn_if_foregone(
        self, symbol: str, path: Node, variable: Object, other: Node, constant: Object
    ) -> None:
        if not (syntax.root_of(path) and isinstance(other, Number | Quoted)):
            return
        value = cast(ir.Const, access.scalar(constant)).value
        if (holds := arithmetic.foregone(symbol, variable, value, constant.type)) is not None:
            type_, bits = variable.type, variable.bit_size or 8 * variable.type.size
            warning = (
                f"'{path} {symbol} {other}' is {'always' if holds else 'never'} true, "
                f"as {path} ({type_}) has {bits} bits and {'a' if type_.signed else 'no'} sign"
            )
            if value <= 0 and not type_.signed:
                warning += f"; the cast (s{8 * type_.size}) gives it one"
            self._warnings.append(warning)

    def _conditional(self, tree: syntax.Conditional, is_shown: bool = False) -> Object:
        """Text stays text where an arm has no address, or an array's end would be forgotten."""
        condition, trees = self._tested(tree.condition), (tree.then, tree.otherwise)
        arms = [containers.up_to_nul(self.check(arm)) for arm in trees]
        has_no_address = any(isinstance(arm.place, Literal | Captured | Pieces) for arm in arms)
        are_text = all(buffers.is_text(arm.type) and not arm.type.is_counted for arm in arms)
        if are_text and (has_no_address or (is_shown and any(a.type.length for a in arms))):
            return buffers.either_text(condition, *arms)
        return arithmetic.conditional(condition, *map(_numeric, arms, trees))

    def _call(self, tree: Call) -> Object:
        match tree.function, tree.arguments:
            case "sizeof", [operand]:
                return self._constant(c_types.UNSIGNED_LONG, self._sized(operand).size)
            case "len", [operand]:
                return self._length(cast(Node, operand))
            case "offsetof", [TypeName() as name, syntax.MemberOf() | syntax.Index() as path]:
                return self._constant(c_types.UNSIGNED_LONG, self._offset(self._type(name), path))
            case "container_of", [
                operand,
                TypeName() as name,
                syntax.MemberOf() | syntax.Index() as path,
            ]:
                inner = arithmetic.converted(self._number(cast(Node, operand)), pointer_to(VOID))
                type_ = self._type(name, inner)
                offset = self._constant(c_types.LONG, self._offset(type_, path))
                return arithmetic.operation("-", inner, offset)._replace(type=pointer_to(type_))
        return self._entered(self.check, cast(Node, _inside_entry(tree)))

    def _length(self, tree: Node) -> Object:
        found = self._alone(tree)
        if length := containers.length(found):
            return length
        if found.type.length and not found.type.is_text:
            return self._constant(c_types.LONG, found.type.length)
        cause = f"it is {found.type}, and len() takes a list, an array or a text that has a length"
        raise ResolveError(f"{tree} has no length", cause, f"sizeof({tree}), for its bytes")

    def _entered(self, check: Callable[[Node], Object], tree: Node) -> Object:
        """Check a tree at the call's entry, and have its value kept."""
        names, self._names = self._names, self._names.at_entry()
        try:
            return names.kept(check(tree))
        finally:
            self._names = names

    def _sized(self, operand: Node | TypeName) -> SourceType:
        if isinstance(operand, TypeName):
            type_ = self._type(operand)
        elif isinstance(operand, Name) and not self._is_variable(operand):
            type_ = self._type(TypeName(operand.text, span=operand.span))
        else:
            type_ = self._alone(operand).type
        if not type_.size and type_.kind not in ("struct", "union"):
            raise ResolveError(f"{type_} has no known size")
        return type_

    def _offset(self, type_: SourceType, path: Node) -> int:
        start = {cast(Node, Name("")): Object(type_, InMemory(ir.Const(0), False))}
        found = self.given(start).check(path)
        if found.place != start[Name("")].place or found.bit_size:
            raise UsageError(f"{str(path)[1:]} has no fixed offset in {type_}")
        return found.start // 8

    def _formatted(self, tree: Formatted) -> Object:
        # entry(p):string is the text on entry, unless only the return knows its length.
        if (inner := _inside_entry(tree.operand)) and not any(
            map(on_entry.is_of_return, walk(tree))
        ):
            return self._entered(self.check, tree._replace(operand=inner))
        outer, self._user = self._user, self._user or tree.user
        try:
            found = self._alone(tree.operand)
        finally:
            self._user = outer
        found = found._replace(user=found.user or tree.user)
        if not tree.format:
            return found
        if tree.format != "raw":
            takes_bytes = tree.format in formats.TAKE_LENGTH
            found = containers.buffer(found) if takes_bytes else containers.number(found)
        size = None if tree.length is None else self._number(tree.length)
        found = found._replace(doubt=found.doubt or (size.doubt if size else ""))
        return formats.format_of(tree)(found, tree, size and _length(size), self._names.arch.name)

    def _shown(self, tree: Node, is_key: bool = False) -> Object:
        if inner := _inside_entry(tree):
            return self._entered(partial(self._shown, is_key=is_key), inner)
        found = self.check(tree)
        if isinstance(tree, syntax.Unary) and tree.operator == "&":
            return found  # even that of a char is an address
        if isinstance(tree, syntax.Conditional) and self.strings:
            found = self._conditional(tree, is_shown=True)
        if self.strings:
            found = containers.shown(found, self.bounds, KEY_ROOM if is_key else self.bounds.room)
        type_ = found.type
        if self.strings and type_.kind != "array" and buffers.is_text(type_):
            return buffers.as_text(found)
        if not type_.size and found.extent:
            return buffers.as_bytes(found, found.extent)
        if not type_.size and type_.kind not in ("struct", "union", "string"):
            remedy = f"{tree}[0]" if type_.kind == "array" else "a type, such as :u64"
            error = ResolveError(f"cannot fetch {tree}", f"{type_} has no known size", remedy)
            raise tree.span.marking(error)
        return network.with_note(found, is_key) if self.strings else found

    def _truth(self, tree: Node) -> Value:
        """Check one half of && or ||, which the other half may make up for."""
        outer, self._beside = self._beside, ()
        found = self._or_absent(tree, self._tested)
        self._beside = outer
        if found.doubt and not self._doubtful:
            return ir.Unknown(withholding(found.doubt))
        return arithmetic.or_unknown(lambda: arithmetic.truth(found))

    def _or_absent(self, tree: Node, check: Callable[[Node], Object]) -> Object:
        try:
            return check(tree)
        except ResolveError as error:
            self._errors[str(tree)] = error
            detail = f"{error.what} ({error.cause})" if error.cause else error.what
            return Object(VOID, Absent(Reason.NO_SUCH_NAME, detail))

    def _number(self, tree: Node) -> Object:
        return _numeric(self.check(tree), tree)

    def _amount(self, tree: Node) -> Object:
        return _numeric(containers.amount(self.check(tree)), tree)

    def _tested(self, tree: Node) -> Object:
        found = self.check(tree)
        return _numeric(containers.truth(found) or found, tree)


def _numeric(found: Object, tree: Node) -> Object:
    """As in C, an array stands for its address. So does text, as in `name != NULL`."""
    found = containers.number(found)
    type_, place = found.type, found.place
    if isinstance(place, Captured) and isinstance(place.source, ir.CString):
        return found.computed(pointer_to(CHAR), on_entry.address_of_text(place.source))
    if type_ is STRING and isinstance(place, Absent):
        return found._replace(type=pointer_to(CHAR))
    if type_.kind == "array" and not isinstance(place, Literal | Captured):
        return access.address_of(found, type_.target)
    if not arithmetic.is_number(type_):
        error = UsageError(
            f"cannot compute with {tree}, which is {type_}",
            "the kernel computes only with integers, enums and pointers",
            'comparing it with "text"'
            if _may_be_text(found) or type_.reading
            else "a member, or a cast",
        )
        raise tree.span.marking(error)
    return found


def _operand(symbol: str, found: Object, other: Object) -> Object:
    """Beside a number, a pointer with a view stands for its number. `== 0` tests for NULL."""
    is_null = other.place == RegisterValue(ir.Const(0)) and symbol in ("==", "!=")
    is_address = other.type.kind == "pointer" or other.type.is_hex
    return containers.number(found) if is_null or is_address else containers.amount(found)


def _may_be_text(found: Object) -> bool:
    type_ = containers.plain(found).type
    return buffers.is_text(type_) or type_.is_counted


def _inside_entry(tree: Node) -> Node | None:
    is_entry = isinstance(tree, Call) and tree.function == "entry"
    return cast(Node, cast(Call, tree).arguments[0]) if is_entry else None


def _length(size: Object) -> Value:
    """A negative length, such as the result of a read that failed, leaves no value."""
    length = arithmetic.or_unknown(lambda: access.scalar(size))
    if isinstance(length, ir.Const) and size.type.signed and length.value < 0:
        raise UsageError(f"the length {length.value} is negative")
    if isinstance(length, ir.Const) or not (size.type.signed or size.type.is_hex):
        return length
    return ir.let(length, lambda n: ir.Choice(ir.binary("s>=", n, 0), n, _NEGATIVE))


def _is_name(tree: Node) -> bool:
    return isinstance(tree.operand if isinstance(tree, syntax.Unary) else tree, Name)
