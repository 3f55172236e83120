"""Turns one call's description into the steps that copy its arguments and the nodes that show them.

Both come from the same walk, so what is copied and what is shown cannot disagree.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator, Mapping

from bpfload.formats.abi.constants import ALL_BITS, constants
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import COMPOSITES
from bpfload.lang.btf_types import from_btf
from bpfload.lang.decoding import start_of
from bpfload.lang.types import Member, SourceType
from bpfload.trace import nodes, rules
from bpfload.trace.descriptions import Signature, descriptions
from bpfload.trace.nodes import OMIT_ZERO, NamedConstant, Node
from bpfload.trace.rules import (
    ENTERING,
    INTERRUPTED,
    REPEATABLE,
    SUCCEEDED,
    CopyRule,
    CopyStep,
    RuleOperand,
)
from bpfload.tuples import NamedTuple

PATH_MAX = 4096
MAX_ITEMS = 32  # of an array
_LONG = 0  # as a size: that of the ABI's word
_NUMBERS = {
    "int": Node(nodes.SIGNED, 4),
    "uint": Node(nodes.UNSIGNED, 4),
    "long": Node(nodes.SIGNED, _LONG),
    "size": Node(nodes.UNSIGNED, _LONG),
    "s64": Node(nodes.SIGNED, 8),
    "u64": Node(nodes.UNSIGNED, 8),
    "hex": Node(nodes.HEX, _LONG),
    "bits": Node(nodes.HEX, 4, OMIT_ZERO),
    "optional": Node(nodes.UNSIGNED, _LONG, OMIT_ZERO),
    "ptr": Node(nodes.ADDRESS, _LONG, OMIT_ZERO),
    "mode": Node(nodes.OCTAL, 2),
    "fd": Node(nodes.FD, 4),
    "wait_status": Node(nodes.WAIT_STATUS, 4),
    "ready": Node(nodes.SIGNED, _LONG, names=(NamedConstant(ALL_BITS, 0, "0 (Timeout)"),)),
    # On i386 these take two arguments.
    "loff": Node(nodes.SIGNED, 8, nodes.SPLIT),
    "hex64": Node(nodes.HEX, 8, nodes.SPLIT),
    "halves": Node(nodes.HEX, 4, nodes.HALVES),
}
_FORMATS = {
    "signed": nodes.SIGNED,
    "unsigned": nodes.UNSIGNED,
    "hex": nodes.HEX,
    "octal": nodes.OCTAL,
}
_MOMENTS = {
    "in": ENTERING | REPEATABLE,
    "out": SUCCEEDED,
    "inout": ENTERING,
    "filled": ENTERING | SUCCEEDED,
    "left": INTERRUPTED,
}
_TIME64_STRUCTS = ("timespec", "itimerspec", "timex")
_POINTER = re.compile(r"(?:(\w+) )?(\w+)(?:\[([=?^]?)([^<\]]+)(?:<(.+))?\])?")
_UNSHOWN_MEMBER = re.compile(r"^_|pad|reserved|spare|unused")

# The operand for a name in a description, or None where BPF cannot reach it.
Scope = Callable[[str], "RuleOperand | None"]


class Dialect(NamedTuple):
    abi: str
    time64: bool = True  # do an i386 call's times have the 64-bit layout?
    short_ids: bool = False  # has it 16-bit uids?

    @property
    def word(self) -> int:
        return 4 if self.abi == "i386" else 8


def names_of(abi: str, set_name: str) -> tuple[NamedConstant, ...]:
    return tuple(NamedConstant(c.mask, c.value, c.name) for c in constants(abi)[set_name].constants)


class CallCompiler:
    """Adds steps to `rule` as it makes nodes."""

    def __init__(self, btf: Btf, dialect: Dialect, rule: CopyRule, fd_paths: bool) -> None:
        self._btf, self._dialect, self._rule, self._fd_paths = btf, dialect, rule, fd_paths
        self._structs = descriptions().structs

    def arguments(self, signature: Signature) -> Node:
        return self._fields(signature.arguments, None)

    def result(self, type_name: str) -> Node:
        node = self._number(type_name or "long")
        assert node, type_name
        return self._with_path(node, rules.RESULT, SUCCEEDED)._replace(name="ret")

    def _fields(self, fields: Mapping[str, str], base: RuleOperand | None) -> Node:
        """Arguments in registers, or in the words that `base` points to."""
        laid_out: list[tuple[str, str, Node | None, int]] = []
        operands: dict[str, RuleOperand] = {}
        position, word = 0, self._dialect.word
        for name, given in fields.items():
            type_name = given or (name if name == "path" or self._number(name) else "int")
            number = self._number(type_name)
            width = min(number.size, word) if number else word
            if base:
                operands[name] = RuleOperand(base.source, True, width, offset=position * word)
            else:
                operands[name] = RuleOperand(position, width=width)
            if type_name != "-":
                laid_out.append((name, type_name, number, position * (word if base else 8)))
            position += 2 if number and number.options & nodes.SPLIT else 1
        children = []
        for name, type_name, number, offset in laid_out:
            if number is None:
                node = self._pointer(type_name, "in", operands[name], operands.get)
            else:
                node = number if base else self._with_path(number, operands[name], ENTERING)
            children.append(node._replace(name=name, offset=offset))
        return Node(nodes.STRUCT, position * (word if base else 8), children=tuple(children))

    def _with_path(self, node: Node, operand: RuleOperand, moment: int) -> Node:
        if node.kind != nodes.FD or not self._fd_paths:
            return node
        may_be_cwd = bool(node.names)
        step = CopyStep("copy_fd_path", moment, operand, unit=may_be_cwd)
        return node._replace(step=self._rule.add(step))

    def _number(self, type_name: str, size: int = 0) -> Node | None:
        abi, word = self._dialect.abi, self._dialect.word
        if node := _NUMBERS.get(type_name):
            options = node.options if word == 4 else node.options & ~nodes.SPLIT
            return node._replace(size=size or node.size or word, options=options)
        if type_name not in constants(abi):
            return None
        kind = nodes.FD if type_name == "dirfd" else _FORMATS[constants(abi)[type_name].format]
        short = type_name == "file_mode" or (type_name == "uid" and self._dialect.short_ids)
        size = size or (2 if short else word if type_name == "handler" else 4)
        names = names_of(abi, type_name)
        if kind == nodes.UNSIGNED:  # -1 is then as many ones as fit
            names = tuple(name._replace(value=name.value % (1 << 8 * size)) for name in names)
        says_nothing = kind == nodes.HEX and all(name.value for name in names)
        return Node(kind, size, OMIT_ZERO if says_nothing else 0, names)

    def _pointer(self, text: str, direction: str, address: RuleOperand, scope: Scope) -> Node:
        """The bare address serves where the kernel lacks the struct, or BPF cannot reach it."""
        bare = Node(nodes.ADDRESS, self._dialect.word, OMIT_ZERO)
        parsed = _POINTER.fullmatch(text)
        assert parsed, text
        given, name, form, count_text, bound_text = parsed.groups()
        direction = "in" if given == "words" else given or direction
        if given == "words":
            target: Node | None = self._fields(
                descriptions().signatures["", name].arguments, address
            )
        else:
            target = self._target(name, direction, address)
        items = _operand(count_text, scope) if count_text else rules.constant(1)
        bound = _operand(bound_text, scope) if bound_text and direction != "in" else rules.UNBOUNDED
        if target is None or items is None or bound is None:
            return bare
        step = CopyStep("copy_bytes", _MOMENTS[direction], address, items, bound, target.size or 1)
        if name in ("path", "string"):
            step = step._replace(augmenter="copy_string")
        elif target.kind in (nodes.STRINGS, nodes.IOVECS):
            augmenter = "copy_strings" if target.kind == nodes.STRINGS else "copy_iovec"
            step = step._replace(augmenter=augmenter, unit=self._dialect.word)
        elif not target.size:
            items = items if count_text else rules.constant(8)  # a sigset
            items = items._replace(form=rules.BITS if name == "fd_set" else rules.ITEMS)
            step = step._replace(items=items, limit=_BYTE_LIMITS[target.kind])
        elif form == "^":
            items = items._replace(form=rules.CAPABILITY_VERSION)
            step = step._replace(items=items, limit=2 * target.size)
        elif form == "=":
            step = step._replace(unit=1, limit=target.size)
        elif count_text and name == "mmsghdr" and not address.indirect:
            target = Node(nodes.MESSAGES, children=(target,), step=self._one_message(step, target))
            step = step._replace(augmenter="copy_messages")
        elif count_text and not form:
            step = step._replace(limit=target.size * MAX_ITEMS)
            target = Node(nodes.ARRAY, children=(target,))
        else:
            step = step._replace(limit=target.size)
        if target.kind == nodes.SOCKADDR and direction == "out":
            room = CopyStep("copy_bytes", ENTERING, items._replace(indirect=False, width=8), unit=4)
            target = target._replace(step=self._rule.add(room._replace(limit=4)))
        node = bare._replace(kind=nodes.POINTER, children=(target,), step=self._rule.add(step))
        if direction == "inout":
            node = node._replace(later_step=self._rule.add(step._replace(when=SUCCEEDED)))
        return node

    def _one_message(self, messages: CopyStep, header: Node) -> int:
        """copy_messages runs the three steps before its own: the address, the data, the header."""
        steps, size = self._rule.steps, header.size
        address, data = (member.step for member in header.children)
        for index in (address, data):
            steps[index] = steps[index]._replace(when=0)
        own = self._rule.add(CopyStep("copy_bytes", 0, messages.address, unit=size, limit=size))
        assert (address, data) == (own - 2, own - 1)
        return own

    def _target(self, name: str, direction: str, address: RuleOperand) -> Node | None:
        abi, word = self._dialect.abi, self._dialect.word
        if name in _PLAIN_TARGETS:
            return _PLAIN_TARGETS[name]
        if name == "dirents":
            return Node(nodes.DIRENTS, detail=2 * word + 2)
        if name == "sockaddr":
            return Node(nodes.SOCKADDR, names=names_of(abi, "family"))
        if name == "sigset":
            return Node(nodes.BITSET, names=names_of(abi, "signal"), detail=1)
        if name not in self._structs:
            number = self._number(name)
            assert number, name
            return number
        described = self._structs[name]
        wide = word == 8 or (self._dialect.time64 and name in _TIME64_STRUCTS)
        found = self._btf.first(described.btf_name if wide else described.btf_name_32, *COMPOSITES)
        if found is None:
            return None
        return self._struct(from_btf(found), described.members, direction, address)

    def _struct(
        self, struct: SourceType, wanted: Mapping[str, str], direction: str, base: RuleOperand
    ) -> Node:
        def operand(path: str) -> RuleOperand | None:
            member = _member(struct, path)
            if member is None or base.indirect:
                return None
            return RuleOperand(base.source, True, member.type.size, offset=start_of(member))

        children = []
        for path, type_name in wanted.items():
            member = _member(struct, path)
            if path == "*":
                others = (m for m in _flattened(struct) if m.name not in wanted)
                # The rest of a long struct is mostly zeros.
                options = OMIT_ZERO if len(wanted) > 1 else 0
                children += [n._replace(options=options) for m in others if (n := _by_type(m))]
            elif member and not type_name:
                children += filter(None, [_by_type(member)])
            elif member:
                node = self._number(type_name, member.type.size)
                if type_name == "sigset":
                    node = self._target(type_name, direction, base)
                elif node is None and (address := operand(path)):
                    node = self._pointer(type_name, direction, address, operand)
                children.append(_placed(node or _NUMBERS["ptr"], member))
        return Node(nodes.STRUCT, struct.size, children=tuple(children))


_PLAIN_TARGETS = {
    "path": Node(nodes.TEXT),
    "string": Node(nodes.TEXT),
    "text": Node(nodes.TEXT),
    "strings": Node(nodes.STRINGS),
    "buffer": Node(nodes.BUFFER),
    "iovec": Node(nodes.IOVECS),
    "fd_set": Node(nodes.BITSET),
    "cpu_set": Node(nodes.BITSET),
    "dirents64": Node(nodes.DIRENTS, detail=19),
}
_BYTE_LIMITS = {
    nodes.TEXT: PATH_MAX,
    nodes.BUFFER: 0,
    nodes.BITSET: 512,
    nodes.SOCKADDR: 128,
    nodes.DIRENTS: 512,
}


def _operand(text: str, scope: Scope) -> RuleOperand | None:
    if text.isdecimal():
        return rules.constant(int(text))
    if text == "ret":
        return rules.RESULT
    if not text.startswith("*"):
        return scope(text)
    name, _, offset = text[1:].partition("+")
    pointer = scope(name)
    if pointer is None or pointer.indirect:
        return None
    return RuleOperand(pointer.source, True, 4, offset=int(offset or 0))


def _member(struct: SourceType, path: str) -> Member | None:
    found = Member("", struct, 0)
    for name in path.split("."):
        inner = found.type.member(name)
        if inner is None:
            return None
        found = inner.within(found)
    # statx's "stx_mtime.tv_sec" is better known by its first part.
    return found._replace(name=path.split(".")[0] if name == "tv_sec" else name.lstrip("_"))


def _flattened(struct: SourceType) -> Iterator[Member]:
    """The members, with those of anonymous ones; of a union, only the first."""
    for member in struct.members[: 1 if struct.kind == "union" else None]:
        if not member.name:
            yield from (inner.within(member) for inner in _flattened(member.type))
        elif not _UNSHOWN_MEMBER.search(member.name):
            yield member


def _placed(node: Node, member: Member) -> Node:
    size = member.type.size
    if member.bit_size:
        unit, bit = divmod(member.bit_offset or 0, 8 * size)
        node = node._replace(detail=bit, bits=member.bit_size)
        return node._replace(name=member.name, offset=unit * size, size=size)
    return node._replace(name=member.name, offset=start_of(member), size=size)


def _by_type(member: Member) -> Node | None:
    type_ = member.type
    if type_.is_composite:
        children = filter(None, map(_by_type, _flattened(type_)))
        node = Node(nodes.STRUCT, children=tuple(children))
    elif type_.kind == "array":
        item = _by_type(Member("", type_.target, 0))
        if item is None or not type_.size:
            return None
        node = Node(nodes.TEXT) if type_.is_text else Node(nodes.ARRAY, children=(item,))
    elif not 0 < type_.size <= 8:
        return None
    elif type_.kind == "pointer":
        node = Node(nodes.ADDRESS)
    else:
        node = Node(nodes.SIGNED if type_.signed else nodes.UNSIGNED)
    return _placed(node, member)
