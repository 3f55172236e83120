"""What the BPF programs copy for each call. The layouts are those of native/bpf/state.h."""

from __future__ import annotations

import struct
from collections.abc import Iterable

from bpfload.tuples import NamedTuple

ABI_SLOTS, SLOTS, MAX_VARIANTS = 512, 1280, 24
MAX_STEPS = 12
NO_STEP, STACK_STEP = MAX_STEPS, MAX_STEPS - 1
CAPTURE_MAX = 32768
SELECTED, FORKS, EXECUTES, STARTS_WITH_BUFFER = 1, 2, 4, 8
MOMENTS = ENTERING, SUCCEEDED, INTERRUPTED, REPEATABLE, EXITING = 1, 2, 4, 8, 16
ITEMS, BITS, CAPABILITY_VERSION = range(3)  # how a count is given

# The shapes of steps, in order.
AUGMENTERS = (
    "copy_string",
    "copy_bytes",
    "copy_strings",
    "copy_iovec",
    "copy_fd_path",
    "copy_stack",
    "copy_messages",
)

_HEAD = struct.Struct("<BBHH5HII")
_STEP = struct.Struct("<IHH" + "4BI" * 3)
RULE_SIZE = _HEAD.size + MAX_STEPS * _STEP.size


def shapes_in(table: bytes, slots: Iterable[int]) -> int:
    """The set of the augmenters that these rules or their variants use, and perhaps the first."""
    shapes: set[int] = set()
    for slot in slots:
        first, count = _HEAD.unpack_from(table, slot * RULE_SIZE)[2:4]
        for each in (slot, *range(first, first + count)):
            shapes.update(
                table[each * RULE_SIZE + _HEAD.size : (each + 1) * RULE_SIZE : _STEP.size]
            )
    return sum(1 << shape for shape in shapes)


class RuleOperand(NamedTuple):
    """An argument plus `offset`; or, if `indirect`, what lies at that address."""

    source: int
    indirect: bool = False
    width: int = 8
    form: int = ITEMS
    offset: int = 0


RESULT = RuleOperand(6)


def constant(value: int) -> RuleOperand:
    return RuleOperand(7, offset=value)


UNBOUNDED = constant(0xFFFFFFFF)
_BUFFER = ("copy_bytes", 1, 0)  # the augmenter, the unit and the limit


class CopyStep(NamedTuple):
    augmenter: str
    when: int
    address: RuleOperand = constant(0)
    items: RuleOperand = constant(1)
    bound: RuleOperand = UNBOUNDED
    unit: int = 1
    limit: int = 0  # in bytes; 0 is the user's string length

    def as_buffer(self) -> CopyStep | None:
        """The same step with a register for each operand, if it copies such a buffer."""
        step = self._replace(bound=self.items) if self.bound == UNBOUNDED else self
        registers = (step.address, step.items, step.bound)
        is_plain = all(r == RuleOperand(r.source, width=max(r.width, 4)) for r in registers)
        return step if is_plain and (step.augmenter, step.unit, step.limit) == _BUFFER else None


class CopyRule:
    def __init__(self, flags: int = 0, match: int = 0) -> None:
        self.flags, self.match = flags, match
        self.selector = self.mask = self.first_variant = self.variants = 0
        self.steps: dict[int, CopyStep] = {}

    def add(self, step: CopyStep) -> int:
        """Paths of fds fill the table from its end, so that an execve's own steps come first."""
        free = [index for index in range(STACK_STEP) if index not in self.steps]
        index = free[-1 if step.augmenter == "copy_fd_path" else 0]
        self.steps[index] = step
        return index

    def pack(self) -> bytes:
        sets = [
            sum(1 << index for index, step in self.steps.items() if step.when & moment)
            for moment in MOMENTS
        ]
        packed = bytearray(RULE_SIZE)
        flags, steps = self.flags, self.steps
        if buffer := 0 in steps and steps[0].as_buffer():
            flags, steps = flags | STARTS_WITH_BUFFER, {**steps, 0: buffer}
        head = flags, self.selector, self.first_variant, self.variants
        _HEAD.pack_into(packed, 0, *head, *sets, self.mask, self.match)
        for index, step in steps.items():
            _STEP.pack_into(
                packed,
                _HEAD.size + index * _STEP.size,
                *(AUGMENTERS.index(step.augmenter), step.unit, step.limit),
                *(*step.address, *step.items, *step.bound),
            )
        return bytes(packed)

    @classmethod
    def at(cls, table: bytes, slot: int) -> CopyRule:
        """The reverse of `pack`, for the rule in one slot."""
        start, rule = slot * RULE_SIZE, cls()
        *head, rule.mask, rule.match = _HEAD.unpack_from(table, start)
        rule.flags, rule.selector, rule.first_variant, rule.variants, *sets = head
        steps = _STEP.iter_unpack(table[start + _HEAD.size : start + RULE_SIZE])
        for index, (shape, unit, limit, *words) in enumerate(steps):
            when = sum(m for m, members in zip(MOMENTS, sets, strict=True) if members >> index & 1)
            address, items, bound = (RuleOperand(*words[at : at + 5]) for at in (0, 5, 10))
            if when:
                rule.steps[index] = CopyStep(
                    AUGMENTERS[shape], when, address, items, bound, unit, limit
                )
        return rule
