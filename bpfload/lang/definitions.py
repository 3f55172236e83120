"""The text of a probe definition, as docs/reference/probe-language.md gives it."""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Sequence

from bpfload.errors import UsageError, suggest
from bpfload.lang import c_types
from bpfload.lang.builtins import BUILT_INS
from bpfload.lang.formats import format_of
from bpfload.lang.model import MAX_ARGUMENTS, Argument, Probe, ProbeEvent, Where
from bpfload.lang.nodes import walk
from bpfload.lang.on_entry import AT_RETURN, is_of_return
from bpfload.lang.parser import IDENTIFIER, Parser
from bpfload.lang.syntax import Call, Cast, Formatted, Index, MemberOf, Name, Node, TypeName

GROUP = "perf_bpf_probe"
EXPANDING = (Name("$params"), Name("$vars"))
MAX_LENGTH = 4096

# Each key, and the values that it takes; none listed means any.
_KEYS = {
    "exec": (),
    "module": (),
    "inlines": ("yes", "no"),
    "force": ("yes", "no"),
    "doubtful": ("yes", "no"),
    "args": ("struct",),
}
_NUMBER = r"0[xX][0-9a-fA-F]{1,16}|[0-9]{1,20}"
_ARGUMENT = "[NAME=]EXPRESSION[:FORMAT], such as r->id, path:string or kb=(r->size / 1024)"
_POINTS = (
    "FUNC, FUNC+OFFSET, FUNC:LINE, FUNC%return, FUNC@FILE, FILE:LINE, 0xADDRESS, GROUP:TRACEPOINT,"
    " raw_tp:TRACEPOINT, usdt:PROVIDER:NAME or profile:99hz"
)
_GLOB = r"[-\w*?\[\]!]+"
# A line's number may be mistyped, but a name that starts with a digit has a _ too: 9p_client_req.
_TRACEPOINT = re.compile(rf"({_GLOB}):(?!-|[0-9][^_]*$)({_GLOB})")
_MARK = re.compile(r"usdt:(?:([^:/]+):)?(?![0-9]+$)([^:/%]+)")
_TIMER = re.compile(r"profile:([0-9]{1,9})(hz|us|ms|s)", re.IGNORECASE)
# How bpftrace spells a point, and how that is written here.
_OF_BPFTRACE = {
    r"(?:t|tracepoint):([^:]+:[^:]+)": r"\1",
    r"(?:rt|rawtracepoint):([A-Za-z_*][\w*?]*)": r"raw_tp:\1",
    r"(?:k|kprobe|kfunc|fentry):([A-Za-z_*][\w*?.+]*)": r"\1",
    r"(?:kr|kretprobe|kretfunc|fexit):([A-Za-z_*][\w*?.]*)": r"\1%return",
    r"(?:u|uprobe):([^:]+):([^:].*)": r"-x \1 \2",
    r"(?:ur|uretprobe):([^:]+):([^:].*)": r"-x \1 \2%return",
    r"usdt:([^:]*/[^:]*):([^:]+)": r"-x \1 usdt:\2",
    r"usdt:([^:]+):([^:]+:[^:]+)": r"-x \1 usdt:\2",
    r"(?:p|profile):(hz|us|ms|s):([0-9]+)": r"profile:\2\1",
    r"(?:i|interval):s:([0-9]+)": r"--interval \1, or --duration \1",
}
_SHORTEST_PERIOD_NS = 10_000  # the kernel's


def parse_probe(text: str) -> Probe:
    """A whole section name: `[KEY=VALUE;]...EVENT=POINT [ARG]... [if CONDITION]`."""
    return _parse(text, needs_name=True)


def parse_definition(text: str, *, binary: str | None = None, module: str | None = None) -> Probe:
    """The same from a command line, where `EVENT=` is optional and the point then names it."""
    probe = _parse(text, needs_name=False)
    if probe.point.event and probe.point.event.is_in_kernel:
        return probe  # so one command can have both it and a function of the binary
    return _checked(probe._replace(binary=probe.binary or binary, module=probe.module or module))


def check_words(tree: Node, others: Sequence[str] = ()) -> None:
    """Refuse the formats and $names that no site has. `others` are $names that the caller knows."""
    known = (*BUILT_INS, *AT_RETURN, "$site", "$goid", *others)
    for part in walk(tree):
        if isinstance(part, Formatted) and part.format:
            format_of(part)
        elif part in EXPANDING:
            raise part.span.marking(UsageError(f"{part} can only stand alone, as an argument"))
        elif isinstance(part, Name) and part.text.startswith("$") and part.text not in known:
            remedy = suggest(part.text, (*known, *map(str, EXPANDING)))
            raise part.span.marking(UsageError(f"unknown value {part.text!r}", remedy=remedy))


def check_at_point(tree: Node, point: Where) -> None:
    for part in walk(tree):
        is_entry = isinstance(part, Call) and part.function == "entry"
        if (is_entry or is_of_return(part) or part == Name("$site")) and not point.is_return:
            remedy = f"{point.function or 'FUNC'}%return"
            if part == Name("$retval") and point.event and point.event.group.endswith("syscalls"):
                remedy = "the field `ret` of a sys_exit tracepoint"
            what = f"{'entry()' if is_entry else part} needs a return probe"
            raise part.span.marking(UsageError(what, remedy=remedy))
        if is_entry and (late := next(filter(is_of_return, walk(part)), None)):
            what, remedy = f"{late} is not known at a call's entry", "moving it out of entry()"
            raise late.span.marking(UsageError(what, remedy=remedy))
        if part == Name("$goid") and point.event:
            what, cause = f"cannot fetch {part} at {point}", "only a function of Go knows it"
            raise part.span.marking(UsageError(what, cause, "$tid"))
        is_register = isinstance(part, Name) and part.text.startswith("%")
        if is_register and point.event and not point.event.has_registers:
            what, cause = f"cannot fetch {part} at {point}", "a tracepoint saves no registers"
            raise part.span.marking(UsageError(what, cause, "one of its fields, or $params"))
        if part == Name("$vars") and point.is_return:
            what, cause = f"cannot fetch {part} at {point}", "locals are gone when it returns"
            raise part.span.marking(UsageError(what, cause, "$params"))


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
    at, keys, name = 0, dict[str, str](), None
    while setting := re.compile(
        r"""((?:\\;|[^;"'])*|\s*(?:exec|module)\s*=(?:\\;|[^;])*)(?<!\\);"""
    ).match(text, at):
        keys.update([_parse_key(setting[1])])
        at = setting.end()
    if named := re.compile(r"\s*([^\s=\\]*)\s*=").match(text, at):
        name, at = _parse_event(named[1]), named.end()
    elif needs_name:
        raise UsageError(f"bad probe {text!r}", "it has no name", "NAME=POINT [ARG]...")
    point = re.compile(r"(?:\\.|\S)+").search(text, at)
    if point is None:
        raise UsageError(f"bad probe {text!r}", "it does not say where to probe", _POINTS)
    where = _parse_point(point[0])
    arguments, condition = _parse_arguments(text, point.end())
    probe = Probe(
        name or point[0],
        where,
        distinct_names(arguments),
        binary=keys.get("exec"),
        module=keys.get("module"),
        inlines=keys.get("inlines") != "no",
        args_struct="args" in keys,
        force=keys.get("force") == "yes",
        doubtful=keys.get("doubtful") == "yes",
        condition=condition,
    )
    return _checked(probe)


def _checked(probe: Probe) -> Probe:
    if probe.binary and probe.module:
        raise UsageError("a probe cannot be in both a program and a module", remedy="drop one")
    if probe.binary and probe.point.event and probe.point.event.is_in_kernel:
        raise UsageError(
            f"{probe.point} is in the kernel, not in a program", remedy="dropping exec="
        )
    for tree in probe.expressions:
        check_at_point(tree, probe.point)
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
    if not re.fullmatch(IDENTIFIER, name):
        raise UsageError(f"bad probe name {name!r}", "it must be a C identifier")
    return name


def _parse_point(text: str) -> Where:
    if re.fullmatch(r"0[xX][0-9a-fA-F]{1,16}", text):
        return Where(address=int(text, 16), text=text)
    if event := _parse_hook(text):
        return Where(text=text, event=event)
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


def _parse_hook(text: str) -> ProbeEvent | None:
    """Return the timer, mark or tracepoint that a point names. `f.c:12` and `ns::f` name none."""
    for theirs, ours in _OF_BPFTRACE.items() if ":" in text else ():
        if spelt := re.fullmatch(theirs, text):
            cause = "that is bpftrace's spelling"
            raise UsageError(f"bad probe point {text!r}", cause, spelt.expand(ours))
    if timer := _TIMER.fullmatch(text):
        number, unit = int(timer[1]), timer[2].lower()
        if unit == "hz":
            period = number and 10**9 // number
        else:
            period = c_types.literal(f"{number}{unit}")[0]
        if period < _SHORTEST_PERIOD_NS:
            raise _bad_point(text, "a timer's rate must be above 0, and at most 100000hz")
        return ProbeEvent("timer", "profile", f"{number}{unit}", period)
    if mark := _MARK.fullmatch(text):
        return ProbeEvent("usdt", mark[1] or "*", mark[2])
    if tracepoint := _TRACEPOINT.fullmatch(text):
        group, name = tracepoint.groups()
        return ProbeEvent("raw_tp" if group == "raw_tp" else "tracepoint", group, name)
    return None


def _parse_arguments(text: str, at: int) -> tuple[list[Argument], Node | None]:
    """Return the arguments, and the condition that may follow them."""
    parser = Parser(text, at, arguments=True, subject="bad argument", remedy=_ARGUMENT)
    arguments = []
    while (condition := parser.condition()) is None and not parser.is_done():
        name, tree = parser.argument()
        if name and tree in EXPANDING:
            raise tree.span.marking(UsageError(f"{tree} takes no name"))
        if tree not in EXPANDING:
            check_words(tree)
        arguments.append(Argument(name or _default_name(tree), tree, name is not None))
    if condition is not None:
        check_words(condition)
    return arguments, condition


def _default_name(tree: Node) -> str:
    """A value is named after its last member, or else its variable, or else as it is spelt."""
    while isinstance(tree, Formatted):
        tree = tree.operand
    return _last_name(tree) or str(tree)


def _last_name(tree: Node) -> str | None:
    match tree:
        case MemberOf(name=name):
            return name
        case Name(text):
            return text.lstrip("%$@").rpartition("::")[2]
        case Index(base=inner) | Formatted(operand=inner) | Cast(operand=inner):
            return _last_name(inner)
        case Call("entry", [inner]) if not isinstance(inner, TypeName):
            return _last_name(inner)
    return None


def _number(text: str) -> int:
    return int(text, 16 if "x" in text.lower() else 10)


def _bad_point(text: str, cause: str) -> UsageError:
    return UsageError(f"bad probe point {text!r}", cause, _POINTS)
