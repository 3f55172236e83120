"""The text of a probe definition, as docs/probes.md gives it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from bpfload.errors import UsageError, suggest
from bpfload.lang.model import MAX_ARGUMENTS, Accessor, Argument, Probe, Where

GROUP = "perf_bpf_probe"
EXPANDING = ("$params", "$vars")
MAX_LENGTH = 4096
MAX_STEPS = 32

# Each key, and the values that it takes; none listed means any.
_KEYS = {
    "exec": (),
    "module": (),
    "inlines": ("yes", "no"),
    "force": ("yes", "no"),
    "doubtful": ("yes", "no"),
    "args": ("struct",),
}
_SPECIAL = ("$retval", *EXPANDING)
_NAME = r"[^\W\d]\w*"
_NUMBER = r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20}"
_ROOT = rf"[%$]\w+|@[\w.]+(?:::[\w.]+)*|(?:::)?{_NAME}(?:::{_NAME})*"
_STEP = rf"(->|\.)(\w+)|\[(-?(?:{_NUMBER}))\]"
_LOOSE = r" ?(->|[=.[]|(?<!:):(?!:)) ?| (])"  # a space that does not end an argument
_CAST = r"[usx](?:8|16|32|64)?|u?string|b([0-9]{1,2})@([0-9]{1,2})/(8|16|32|64)"
_CASTS = "u8 to u64, s8 to s64, x8 to x64, string, ustring or bWIDTH@OFFSET/CONTAINER"
_POINTS = "FUNC, FUNC+OFFSET, FUNC:LINE, FUNC%return, FUNC@FILE, FILE:LINE or 0xADDRESS"


def parse_probe(text: str) -> Probe:
    """A whole section name: `[KEY=VALUE;]...EVENT=POINT [ARG]...`."""
    return _parse(text, needs_name=True)


def parse_definition(text: str, *, binary: str | None = None, module: str | None = None) -> Probe:
    """The same from a command line, where `EVENT=` is optional and the point then names it."""
    probe = _parse(text, needs_name=False)
    return _checked(probe._replace(binary=probe.binary or binary, module=probe.module or module))


def parse_argument(text: str) -> Argument:
    """`[NAME=]SOURCE[:TYPE][@user]`."""
    name, rest = text.split("=", 1) if "=" in text else (None, text)
    user = rest.endswith("@user") and rest != "@user"
    rest = rest.removesuffix("@user") if user else rest
    root = re.match(_ROOT, rest)
    if not root or (name is not None and not re.fullmatch(_NAME, name)):
        raise _bad_argument(text, "it must start with a variable, %REG, @SYMBOL or $retval")
    steps, at = [], root.end()
    while step := re.compile(_STEP).match(rest, at):
        steps.append(Accessor(step[1], step[2]) if step[1] else Accessor("[", _number(step[3])))
        at = step.end()
    if rest[at:] and rest[at] != ":":
        raise _bad_argument(text, f"{rest[at:]!r} is not ->MEMBER, .MEMBER or [NUMBER]")
    cast = rest[at + 1 :] if rest[at:] else None
    members = [str(step.key) for step in steps if step.operator != "["]
    default = members[-1] if members else root[0].lstrip("%$@").rpartition("::")[2]
    argument = Argument(name or default, root[0], tuple(steps), cast, user, name is not None)
    _check_argument(argument, text)
    return argument


def distinct_names(arguments: Sequence[Argument]) -> tuple[Argument, ...]:
    """Where default names collide, as in `a->id b->id`, the whole text serves as the name."""
    uses = Counter(argument.name for argument in arguments)
    named = [
        a if uses[a.name] == 1 or a.is_named else a._replace(name=str(a)) for a in arguments
    ]  # fmt: skip
    seen: Counter[str] = Counter()
    for index, argument in enumerate(named):
        seen[argument.name] += 1
        if seen[argument.name] > 1:
            if argument.is_named:
                raise UsageError(f"two arguments are named {argument.name!r}", remedy="rename one")
            named[index] = argument._replace(name=f"{argument.name}#{seen[argument.name]}")
    if len(named) > MAX_ARGUMENTS:
        cause = f"a probe takes at most {MAX_ARGUMENTS}"
        raise UsageError(f"{len(named)} arguments are too many", cause, "name those that you need")
    return tuple(named)


def _parse(text: str, needs_name: bool) -> Probe:
    if len(text) > MAX_LENGTH:
        raise UsageError(
            "the probe definition is too long", f"the limit is {MAX_LENGTH} characters"
        )
    *settings, definition = re.split(r"(?<!\\);", text)
    keys = dict(map(_parse_key, settings))
    name = None
    if named := re.match(r"\s*([^\s=\\]*)\s*=", definition):
        name, definition = _parse_event(named[1]), definition[named.end() :]
    elif needs_name:
        raise UsageError(f"bad probe {text!r}", "it has no name", "NAME=POINT [ARG]...")
    words = re.findall(r"(?:\\.|\S)+", definition)
    if not words:
        raise UsageError(f"bad probe {text!r}", "it does not say where to probe", _POINTS)
    words[1:] = re.sub(_LOOSE, r"\1\2", " ".join(words[1:])).split()
    probe = Probe(
        name or words[0],
        _parse_point(words[0]),
        distinct_names([parse_argument(word) for word in words[1:]]),
        binary=keys.get("exec"),
        module=keys.get("module"),
        inlines=keys.get("inlines") != "no",
        args_struct="args" in keys,
        force=keys.get("force") == "yes",
        doubtful=keys.get("doubtful") == "yes",
    )
    return _checked(probe)


def _checked(probe: Probe) -> Probe:
    if probe.binary and probe.module:
        raise UsageError("a probe cannot be in both a program and a module", remedy="drop one")
    for argument in probe.args:
        if argument.root == "$retval" and not probe.point.is_return:
            remedy = f"{probe.point.function or 'FUNC'}%return"
            raise UsageError("$retval needs a return probe", remedy=remedy)
        if probe.point.is_return and argument.root != "$retval" and argument.root[0] not in "%@":
            raise UsageError(
                f"cannot fetch {argument.root!r} at {probe.point}",
                "a function's variables are gone when it returns",
                "$retval, @GLOBAL, or a second probe at the entry",
            )
    return probe


def _parse_key(setting: str) -> tuple[str, str]:
    key, _, value = (part.strip() for part in setting.partition("="))
    if key not in _KEYS:
        raise UsageError(f"unknown key {key!r} in a probe", remedy=suggest(key, _KEYS))
    choices = _KEYS[key]
    if choices:
        value = value.lower()
    if not value or (choices and value not in choices):
        remedy = " or ".join(f"{key}={choice};" for choice in choices or ["NAME"])
        raise UsageError(f"bad value {value!r} for {key}=", remedy=remedy)
    return key, value.replace("\\;", ";")


def _parse_event(text: str) -> str:
    group, colon, name = text.rpartition(":")
    if colon and group != GROUP:
        raise UsageError(f"bad probe group {group!r}", f"the only group is {GROUP}", f"{name}=...")
    if not re.fullmatch(_NAME, name):
        raise UsageError(f"bad probe name {name!r}", "it must be a C identifier")
    return name


def _parse_point(text: str) -> Where:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text):
        return Where(address=int(text, 16), text=text)
    # A file's name may hold a + that no number follows, as in libstdc++/x.h or f.c++.
    pieces = re.split(r"(?<!\\)(@@?|%|\+(?=[0-9]|$)|(?<!:):(?!:))", text)
    head, *rest = (re.sub(r"\\(.)", r"\1", piece) for piece in pieces)
    suffixes = {mark[0]: value for mark, value in zip(rest[::2], rest[1::2], strict=True)}
    if not head or 2 * len(suffixes) != len(rest) or not all(suffixes.values()):
        raise _bad_point(text, "a part of it is empty or repeated")
    if len(suffixes.keys() - {"@"}) > 1:
        raise _bad_point(text, "only one of +OFFSET, :LINE and %return can apply")
    if suffixes.get("%", "return") != "return":
        raise _bad_point(text, "only `return` can follow %")
    numbers = {}
    for mark in suffixes.keys() & {"+", ":"}:
        if not re.fullmatch(_NUMBER, suffixes[mark]):
            raise _bad_point(text, f"{suffixes[mark]!r} is not a number")
        numbers[mark] = _number(suffixes[mark])
    if suffixes.keys() == {":"} and "." in head:
        return Where(file=head, line=numbers[":"], text=text)
    line, offset = numbers.get(":"), numbers.get("+")
    return Where(head, suffixes.get("@"), line, offset, None, "%" in suffixes, text)


def _check_argument(argument: Argument, text: str) -> None:
    root, cast = argument.root, argument.cast
    if root[0] == "$" and root not in _SPECIAL:
        raise UsageError(f"unknown argument {root!r}", remedy=suggest(root, _SPECIAL))
    if root in EXPANDING and text != root:
        raise _bad_argument(text, f"{root} takes no name, member or type")
    if root[0] == "%" and argument.steps:
        raise _bad_argument(text, "a register has no members")
    if len(argument.steps) > MAX_STEPS:
        raise _bad_argument(text, f"it takes more than {MAX_STEPS} steps")
    if cast is not None:
        form = re.fullmatch(_CAST, cast)
        if not form:
            raise UsageError(f"unknown type {cast!r} in {text!r}", remedy=_CASTS)
        if form[1] and not 0 < int(form[1]) <= int(form[3]) - int(form[2]):
            raise _bad_argument(text, "the bits do not lie within their container")


def _number(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def _bad_point(text: str, cause: str) -> UsageError:
    return UsageError(f"bad probe point {text!r}", cause, _POINTS)


def _bad_argument(text: str, cause: str) -> UsageError:
    return UsageError(f"bad argument {text!r}", cause, "[NAME=]VAR[->MEMBER|.MEMBER|[N]]...[:TYPE]")
