"""The syntax tree of an expression. `str` gives a node's text in one standard spelling."""

from __future__ import annotations

from collections.abc import Iterator
from typing import TypeVar

from bpfload import text
from bpfload.errors import BpfError
from bpfload.lang.nodes import node, walk
from bpfload.tuples import NamedTuple

AnyError = TypeVar("AnyError", bound=BpfError)
ANY_FUNCTION = "function()"
_EXCERPT = 40  # characters shown on each side of the place of an error


class Span(NamedTuple):
    """Where a node stood in the user's text."""

    source: str = ""
    start: int = 0
    end: int = 0

    def marking(self, error: AnyError) -> AnyError:
        """Make an error point here, unless it points at a smaller part already."""
        if self.source and not error.excerpt:
            before = text.printable(self.source[: self.start])[-_EXCERPT:]
            marked = text.printable(self.source[self.start : self.end])[: 2 * _EXCERPT]
            after = text.printable(self.source[self.end :])[:_EXCERPT]
            error.excerpt = (
                f"{before}{marked}{after}\n{' ' * len(before)}{'^' * max(len(marked), 1)}"
            )
        return error


@node
class Number(NamedTuple):
    value: int
    type: str = "int"  # the one that C gives it
    span: Span = Span()

    def __str__(self) -> str:
        return str(self.value)


@node
class Quoted(NamedTuple):
    """A string. One byte in single quotes is a character, but beside text it is text."""

    value: bytes
    is_character: bool = False
    span: Span = Span()

    def __str__(self) -> str:
        quote = "'" if self.is_character else '"'
        escaped = text.decode(self.value).replace("\\", "\\\\").replace(quote, "\\" + quote)
        return quote + text.printable(escaped) + quote


@node
class Name(NamedTuple):
    """A variable or enumerator; or with its mark, a %register, an @symbol or a $built-in."""

    text: str
    is_local: bool = False  # it comes from $params or $vars, and so never means a global
    span: Span = Span()

    def __str__(self) -> str:
        return self.text


@node
class TypeName(NamedTuple):
    base: str  # such as "unsigned long" or "struct file"; for any function's type, ANY_FUNCTION
    pointers: int = 0
    lengths: tuple[int, ...] = ()
    is_pointed_to: bool = False  # as in `int (*)[3]`
    span: Span = Span()

    def __str__(self) -> str:
        stars = " " + "*" * self.pointers if self.pointers else ""
        lengths = "".join(f"[{length}]" for length in self.lengths)
        return self.base + stars + (" (*)" if self.is_pointed_to else "") + lengths


@node
class MemberOf(NamedTuple):
    base: Node
    operator: str  # "->" or "."
    name: str
    span: Span = Span()

    def __str__(self) -> str:
        return f"{_tight(self.base)}{self.operator}{self.name}"


@node
class Index(NamedTuple):
    """An element. `*p` is `p[0]`."""

    base: Node
    subscript: Node
    is_star: bool = False  # so it follows a pointer, even one that stands for a list
    span: Span = Span()

    def __str__(self) -> str:
        return f"{_tight(self.base)}[{self.subscript}]"


@node
class RawOffset(NamedTuple):
    """perf's `+8(%di)`: the memory that far from an address."""

    offset: int
    base: Node
    span: Span = Span()

    def __str__(self) -> str:
        return f"{self.offset:+}({self.base})"


@node
class Unary(NamedTuple):
    operator: str
    operand: Node
    span: Span = Span()

    def __str__(self) -> str:
        return self.operator + _tight(self.operand)


@node
class Operation(NamedTuple):
    operator: str
    left: Node
    right: Node
    span: Span = Span()

    def __str__(self) -> str:
        return f"{_grouped(self.left)} {self.operator} {_grouped(self.right)}"


@node
class Conditional(NamedTuple):
    condition: Node
    then: Node
    otherwise: Node
    span: Span = Span()

    def __str__(self) -> str:
        return f"{_grouped(self.condition)} ? {_tight(self.then)} : {_grouped(self.otherwise)}"


@node
class Cast(NamedTuple):
    type: TypeName
    operand: Node
    span: Span = Span()

    def __str__(self) -> str:
        return f"({self.type}){_tight(self.operand)}"


@node
class Call(NamedTuple):
    """A call of one of the built-in functions. A member's path starts from the Name ""."""

    function: str
    arguments: tuple[Node | TypeName, ...]
    span: Span = Span()

    def __str__(self) -> str:
        arguments = (str(argument).removeprefix(".") for argument in self.arguments)
        return f"{self.function}({', '.join(arguments)})"


@node
class Formatted(NamedTuple):
    """An operand with a suffix such as `:u32`, `:string[n]` or `@user`."""

    operand: Node
    format: str  # empty if there is only @user
    length: Node | None = None
    user: bool = False
    span: Span = Span()

    def __str__(self) -> str:
        parts = [
            _tight(self.operand),
            f":{self.format}" if self.format else "",
            "" if self.length is None else f"[{self.length}]",
            "@user" if self.user else "",
        ]
        return "".join(parts)


Node = (
    Number | Quoted | Name | MemberOf | Index | RawOffset | Unary | Operation | Conditional | Cast
    | Call | Formatted
)  # fmt: skip


def names(tree: Node) -> list[str]:
    return list(dict.fromkeys(part.text for part in walk(tree) if isinstance(part, Name)))


def root_of(tree: Node) -> Name | None:
    """Return the name at the start of a path: members, constant indexes, and perhaps a format."""
    if isinstance(tree, Formatted) and tree.length is None:
        tree = tree.operand
    while isinstance(tree, MemberOf) or (
        isinstance(tree, Index) and isinstance(tree.subscript, Number)
    ):
        tree = tree.base
    return tree if isinstance(tree, Name) and tree.text else None


def paths(tree: object) -> Iterator[tuple[Node, Name]]:
    """Yield the longest paths whose values an expression uses, each with its root."""
    if isinstance(tree, Node) and (root := root_of(tree)):
        yield tree, root
    elif isinstance(tree, tuple) and not (isinstance(tree, Call) and tree.function == "sizeof"):
        for part in tree:
            yield from paths(part)


def _grouped(tree: Node) -> str:
    return f"({tree})" if isinstance(tree, Operation | Conditional) else str(tree)


def _tight(tree: Node) -> str:
    return f"({tree})" if isinstance(tree, Unary | Cast | Formatted) else _grouped(tree)
