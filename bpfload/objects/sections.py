"""What a section name, or the HOOK of `--attach PROG=HOOK`, means."""

from __future__ import annotations

import re
from contextlib import suppress

from bpfload.errors import BpfError, FormatError, UnsupportedError, UsageError, suggest
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.lang.model import Probe
from bpfload.objects.hook_forms import CGROUP, Incomplete
from bpfload.objects.hooks import BtfHook, Hook
from bpfload.objects.section_table import (
    PERF_PROBE,
    PERF_TRACEPOINT,
    RULES,
    SectionRule,
    program_type,
    spellings,
)
from bpfload.objects.spec import ProgramSpec, SectionKind

_BY_NAME = {name: (rule, flags) for rule in RULES for name, flags in spellings(rule).items()}


def section_kind(name: str) -> SectionKind:
    """Parse an object's section name, and keep any error for whoever loads that program."""
    try:
        return parse_section(name)
    except BpfError as error:
        marks = _marks(name)
        return SectionKind(ProgType.UNSPEC, None, 0, None, "!" in marks, "?" in marks, error)


def parse_section(name: str) -> SectionKind:
    marks, rule, flags, rest = _split(name)
    hook = None
    if rest and not (rule.place and rule.place.in_section):
        kind = name.removesuffix("/" + rest)
        remedy = f'SEC("{kind}")' + (f" with --attach PROG={rule.place.form}" if rule.place else "")
        raise FormatError("unknown section name", f"nothing may follow {kind!r}", remedy)
    if rest:
        hook = _parse_place(rule, rest, whole=False)
    if "!" in marks and isinstance(hook, Probe) and hook.expressions:
        raise FormatError(
            "a tail-call target cannot have arguments or a condition",
            "only ctx survives a tail call",
            "fetch them in the calling program, and pass them through a map",
        )
    prog_type = program_type(hook.point.event) if isinstance(hook, Probe) else rule.prog_type
    return SectionKind(prog_type, rule.attach_type, flags, hook, "!" in marks, "?" in marks)


def parse_attach(program: ProgramSpec, text: str) -> SectionKind:
    """`text` is a whole section name of the program's type, or what its own section leaves out."""
    kind, text = program.kind, text.strip()
    with suppress(BpfError):
        _, rule, flags, rest = _split(text)
        if rest and rule.place and rule.prog_type == kind.prog_type:
            return _attached(kind, rule, rest, flags)
    own = _split(program.section)[1]
    if lacks_cgroup(kind) and isinstance(kind.hook, BtfHook) and text.startswith(("/", ".")):
        text = f"{kind.hook.name}:{text}"
    # A mistake in a probe definition should be reported as one, whatever the section says.
    is_definition = kind.prog_type in (ProgType.KPROBE, ProgType.TRACEPOINT) and "=" in text
    is_definition &= kind.attach_type != AttachType.TRACE_UPROBE_SESSION
    if not own.place:
        raise UnsupportedError(
            f"cannot attach a {kind.prog_type.name.lower()} program",
            "bpfload only loads this type",
            "Program.pin() from Python, then attach it with the tool for that hook",
        )
    return _attached(kind, PERF_PROBE if is_definition else own, text, 0)


def lacks_cgroup(kind: SectionKind) -> bool:
    """An lsm_cgroup program loads for the hook that its section names, and then needs a cgroup."""
    is_lsm = kind.attach_type == AttachType.LSM_CGROUP
    return is_lsm and isinstance(kind.hook, BtfHook) and not kind.hook.cgroup


def attach_form(program: ProgramSpec) -> str | None:
    """What `--attach` takes for this program, or None if bpfload cannot attach it."""
    if lacks_cgroup(program.kind):
        return CGROUP.form
    place = _split(program.section)[1].place
    return place.form if place else None


def _attached(kind: SectionKind, rule: SectionRule, rest: str, flags: int) -> SectionKind:
    try:
        hook = _parse_place(rule, rest, whole=True)
    except FormatError as error:
        raise UsageError(error.what, error.cause, error.remedy) from None
    if isinstance(hook, Probe) and (needed := program_type(hook.point.event)) != kind.prog_type:
        what = f"cannot attach a {kind.prog_type.name.lower()} program to {hook.point}"
        cause = f"that takes a {needed.name.lower()} program, whose context differs"
        raise UsageError(what, cause, "a section name of that kind")
    if isinstance(hook, BtfHook) and hook.kind == "lsm_cgroup" and not hook.cgroup:
        raise UsageError(f"{rest!r} names no cgroup", remedy=f"{hook.name}:CGROUP_PATH")
    # A cgroup program's attach type is its own, whichever spelling names the cgroup.
    attach_type = rule.attach_type if rule.place and rule.place.in_section else kind.attach_type
    return SectionKind(kind.prog_type, attach_type, kind.flags | flags, hook)


def _marks(name: str) -> str:
    return name.strip().removesuffix(name.strip().lstrip("?!"))


def _split(name: str) -> tuple[str, SectionRule, int, str]:
    """The leading marks, the rule, its flags, and the text that names the place."""
    marks = _marks(name)
    bare = name.strip().removeprefix(marks)
    separator = re.search("[/:=]", bare)
    if separator and separator[0] != "/":
        last = re.sub(r"""(?<=\s)(["']).*""", "", bare).rpartition(";")[2]  # not a ; in a string
        # "=" decides: "f=open.c:12" has a colon too.
        if "=" in last or ":" not in last:
            return marks, PERF_PROBE, 0, bare
        if not bare.startswith(last):
            remedy = "remove the keys, or write EVENT=POINT for a probe"
            raise FormatError("keys such as exec= apply only to probes", f"{last!r} is not", remedy)
        return marks, PERF_TRACEPOINT, 0, bare
    first, _, rest = bare.partition("/")
    for known, place in ((bare, ""), (first, rest)):
        if known in _BY_NAME:
            return marks, *_BY_NAME[known], place
    raise FormatError(
        "unknown section name",
        "it is neither EVENT=POINT, GROUP:EVENT nor one of libbpf's names",
        suggest(
            bare if first == "cgroup" else first, _BY_NAME, "a name from docs/reference/sections.md"
        ),
    )


def _parse_place(rule: SectionRule, text: str, *, whole: bool) -> Hook | None:
    assert rule.place
    try:
        return rule.place.parse(text.strip())
    except ValueError as error:
        if isinstance(error, Incomplete) and not whole:
            return None
        raise FormatError(f"{text!r} names no place", remedy=f"write {rule.place.form}") from None
