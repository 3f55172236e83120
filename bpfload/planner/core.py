"""CO-RE: answers a question about one of the object's types from the kernel's types.

local      a type as the object declares it
candidate  a kernel type of the same kind and name
path       the members and array indexes that lead from a type to a field
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from enum import IntEnum
from functools import cache

from bpfload.asm.encoding import signed
from bpfload.asm.refs import CoreRef
from bpfload.errors import FormatError, RelocationError
from bpfload.formats.btf.compare import Matcher, essential, fields_compatible, types_compatible
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import ENUMS, MAX_DEPTH, Kind, Type
from bpfload.tuples import NamedTuple


class Question(IntEnum):
    FIELD_OFFSET = 0
    FIELD_SIZE = 1
    FIELD_EXISTS = 2
    FIELD_SIGNED = 3
    FIELD_LEFT_SHIFT = 4
    FIELD_RIGHT_SHIFT = 5
    LOCAL_TYPE_ID = 6
    TARGET_TYPE_ID = 7
    TYPE_EXISTS = 8
    TYPE_SIZE = 9
    ENUMERATOR_EXISTS = 10
    ENUMERATOR_VALUE = 11
    TYPE_MATCHES = 12


_ABOUT_ENUMERATORS = (Question.ENUMERATOR_EXISTS, Question.ENUMERATOR_VALUE)
_ABOUT_TYPES = (
    Question.TARGET_TYPE_ID,
    Question.TYPE_EXISTS,
    Question.TYPE_SIZE,
    Question.TYPE_MATCHES,
)
_ZERO_IF_ABSENT = (*_ABOUT_TYPES, Question.FIELD_EXISTS, Question.ENUMERATOR_EXISTS)


class Answer(NamedTuple):
    subject: str  # "field offset of struct task_struct.tgid"
    value: int | None  # None: the kernel lacks the subject
    # For a plain field's offset: its type on either side, as a direct load may need resizing.
    local: Type | None = None
    target: Type | None = None
    hint: str = ""


class _Step(NamedTuple):
    member: str  # "" for an array index
    position: int
    type: Type


class _Field(NamedTuple):
    type: Type
    bit_offset: int
    bit_size: int


class CoreResolver:
    """`modules` is asked only for a type that vmlinux lacks."""

    def __init__(self, local: Btf, kernel: Btf, modules: Callable[[], Iterable[Btf]]) -> None:
        self._local, self._kernel, self._modules = local, kernel, modules
        self.answer = cache(self._work_out)

    def _work_out(self, ref: CoreRef) -> Answer:
        question, root, indexes = _parse(ref, self._local)
        subject = f"{question.name.lower().replace('_', ' ')} of {root}"
        if question == Question.LOCAL_TYPE_ID:
            return Answer(subject, root.id)
        candidates = self._candidates(root, subject)
        if question in _ABOUT_TYPES:
            answers = [Answer(subject, _about_type(question, root, c)) for c in candidates]
        elif question in _ABOUT_ENUMERATORS:
            name = _enumerator(root, indexes[0])
            subject += f" {name}"
            answers = [Answer(subject, _about_enum(question, root, name, c)) for c in candidates]
        else:
            path = _path(root, indexes)
            subject += f"[{indexes[0]}]" if indexes[0] else ""
            subject += "".join(f".{s.member}" if s.member else f"[{s.position}]" for s in path)
            answers = [_about_field(question, subject, indexes[0], path, c) for c in candidates]
        found = [answer for answer in answers if answer.value is not None]
        if len({answer.value for answer in found}) > 1:
            raise RelocationError(
                f"the {subject} is ambiguous",
                f"{len(found)} kernel types have that name, and they disagree",
                "a declaration with a member that only the one you mean has, or --btf FILE",
            )
        if found:
            return found[0]
        hint = next((answer.hint for answer in answers if answer.hint), "")
        return Answer(subject, 0 if question in _ZERO_IF_ABSENT else None, hint=hint)

    def _candidates(self, root: Type, subject: str) -> list[Type]:
        if not root.name:
            cause = "CO-RE finds a type by its name, and this one has none"
            raise RelocationError(f"cannot relocate the {subject}", cause, "name the type")
        name, kinds = essential(root.name), ENUMS if root.kind in ENUMS else (root.kind,)
        return self._kernel.find(name, *kinds, flavours=True) or [
            found
            for module in self._modules()
            for found in module.find(name, *kinds, flavours=True)
        ]


def _parse(ref: CoreRef, local: Btf) -> tuple[Question, Type, list[int]]:
    if ref.kind >= len(Question):
        cause = "the object is newer than this bpfload, or damaged"
        raise RelocationError(f"unknown CO-RE relocation kind {ref.kind}", cause, "upgrade bpfload")
    parts = ref.access.split(":")
    if len(parts) > MAX_DEPTH or not all(part.isdecimal() and len(part) < 11 for part in parts):
        raise _damaged(f"its access string is {ref.access[:40]!r}")
    return Question(ref.kind), local[ref.type_id], [int(part) for part in parts]


def _about_type(question: Question, local: Type, candidate: Type) -> int | None:
    alike = Matcher().matches if question == Question.TYPE_MATCHES else types_compatible
    if not alike(local, candidate):
        return None
    if question == Question.TYPE_SIZE:
        return candidate.size
    return candidate.id if question == Question.TARGET_TYPE_ID else 1


def _enumerator(root: Type, index: int) -> str:
    enumerators = root.resolved.enumerators
    if index >= len(enumerators):
        raise _damaged(f"{root} has no enumerator {index}")
    return essential(enumerators[index][0])


def _about_enum(question: Question, local: Type, name: str, candidate: Type) -> int | None:
    enum = candidate.resolved
    for theirs, value in enum.enumerators:
        if essential(theirs) == name:
            if question == Question.ENUMERATOR_EXISTS:
                return 1
            # BTF from before Linux 6.0 does not say which enums are signed.
            return signed(value, 32) if enum.kind == Kind.ENUM and local.resolved.signed else value
    return None


def _path(root: Type, indexes: Sequence[int]) -> list[_Step]:
    """Anonymous members are left out, as the kernel may nest them differently."""
    path, current, is_last = [], root.resolved, False
    for index in indexes[1:]:
        if current.kind == Kind.ARRAY:
            if not current.length and not is_last:
                raise RelocationError(
                    f"cannot relocate element {index} of an empty array in {root}",
                    "only an array at the end of a struct is flexible",
                    "declare the array with its length, or as the last member",
                )
            is_last = False
            current = current.target.resolved
            path.append(_Step("", index, current))
        elif index < len(current.members):
            member = current.members[index]
            current, is_last = member.type.resolved, index == len(current.members) - 1
            path += [_Step(member.name, index, current)] if member.name else []
        else:
            raise _damaged(f"{current} has no member {index}")
    return path


def _about_field(
    question: Question, subject: str, first: int, path: Sequence[_Step], candidate: Type
) -> Answer:
    field = _Field(candidate.resolved, 8 * first * candidate.size, 0)
    is_flexible = False
    for step in path:
        outer = field.type
        if not step.member:
            if outer.kind != Kind.ARRAY or not (is_flexible or step.position < outer.length):
                return Answer(subject, None)
            element, is_flexible = outer.target.resolved, False
            field = _Field(element, field.bit_offset + 8 * step.position * element.size, 0)
        elif (member := outer.member(step.member)) is None:
            return Answer(subject, None, hint=_similar_members(step.member, outer))
        elif not fields_compatible(step.type, member.type):
            return Answer(subject, None, hint=f"declare {member.name} as {member.type}")
        else:
            offset = field.bit_offset + member.bit_offset
            field = _Field(member.type.resolved, offset, member.bit_size)
            is_empty = field.type.kind == Kind.ARRAY and not field.type.length
            is_flexible = is_empty and outer.ends_with(step.member)
    value = _measure(question, field, subject)
    if question == Question.FIELD_OFFSET and path and not field.bit_size:
        return Answer(subject, value, path[-1].type, field.type)
    return Answer(subject, value)


def _similar_members(name: str, composite: Type) -> str:
    # Absent fields are routine, so this avoids importing difflib.
    bare = name.strip("_")
    similar = [m.name for m in composite.members if m.name and bare in m.name]
    return " or ".join(sorted(similar, key=len)[:3])


def _measure(question: Question, field: _Field, subject: str) -> int:
    size, offset = field.type.size, field.bit_offset // 8
    if field.bit_size:
        # The smallest aligned load that holds the whole bitfield.
        size = max(size, 1)
        while field.bit_offset % (8 * size) + field.bit_size > 8 * size:
            if size >= 8:
                cause = "the bitfield straddles two aligned 8-byte words"
                raise RelocationError(f"cannot relocate the {subject}", cause, "read its bytes")
            size *= 2
        offset -= offset % size
    bits = field.bit_size or 8 * size
    left = 64 - (field.bit_offset - 8 * offset + bits)
    if field.type.btf.byte_order == "big":
        left = 8 * (8 - size) + field.bit_offset - 8 * offset
    return {
        Question.FIELD_OFFSET: offset,
        Question.FIELD_SIZE: size,
        Question.FIELD_EXISTS: 1,
        Question.FIELD_SIGNED: int(field.type.signed),
        Question.FIELD_LEFT_SHIFT: left,
        Question.FIELD_RIGHT_SHIFT: 64 - bits,
    }[question]


def _damaged(cause: str) -> FormatError:
    return FormatError("a CO-RE relocation is damaged", cause, "rebuild the object")
