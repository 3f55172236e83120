"""Which calls to trace: `-e`."""

from __future__ import annotations

from collections.abc import Collection
from fnmatch import fnmatchcase

from bpfload.errors import UsageError, suggest
from bpfload.formats.abi import syscalls
from bpfload.trace.rules import ABI_SLOTS
from bpfload.trace.tables import slots

_CLASS_ALIASES = {"net": "network"}


def selected_slots(expressions: Collection[str], abis: tuple[str, ...]) -> Collection[int]:
    """Each expression is a list of names, globs and classes, which a leading `!` leaves out."""
    wanted: set[str] = set()
    unwanted: set[str] = set()
    has_class = False
    for expression in expressions:
        listed = expression.strip().removeprefix("trace=")
        names = unwanted if listed.startswith("!") else wanted
        for item in listed.removeprefix("!").split(","):
            calls = _calls_named(item.strip(), abis)
            names |= calls or _class_named(item.strip(), abis)
            has_class |= names is wanted and not calls
    if wanted:
        named = [slot for slot, name in slots(abis) if name in wanted and name not in unwanted]
        return [*named, *_unclassified(abis)] if has_class else named
    # Calls that we have no name for are among "all but these".
    left_out = {slot for slot, name in slots(abis) if name in unwanted} if unwanted else set()
    return [slot for slot in range(2 * ABI_SLOTS) if slot not in left_out]


def _unclassified(abis: tuple[str, ...]) -> list[int]:
    """The calls that may be in any class: those newer than our tables, and arm64's 32-bit ones."""
    newer = range(max(syscalls.numbers(abis[0]).values()) + 1, ABI_SLOTS - 1)
    compat = newer if len(abis) > 1 else range(ABI_SLOTS)
    return [*newer, *(ABI_SLOTS + number for number in compat)]


def _calls_named(item: str, abis: tuple[str, ...]) -> set[str]:
    pattern = "*" if item == "all" else item
    found = {name for _, name in slots(abis) if fnmatchcase(name, pattern)}
    return found or ({syscalls.TRACEFS_NAMES[item]} if item in syscalls.TRACEFS_NAMES else set())


def _class_named(item: str, abis: tuple[str, ...]) -> set[str]:
    from bpfload.trace.descriptions import classes

    members, name = classes(abis), item.removeprefix("%")
    if (name := _CLASS_ALIASES.get(name, name)) in members:
        return members[name]
    class_names = [f"%{name}" for name in members]
    if item.startswith("%"):
        raise UsageError(f"there is no class {item!r}", remedy=suggest(item, class_names))
    known = {name for _, name in slots(abis)}
    remedy = suggest(item, known, "a name such as openat, a glob such as '*stat*', or %file")
    raise UsageError(f"no system call of {abis[0]} matches {item!r}", remedy=remedy)
