"""Arguments by position: arg0, arg1 and so on, where no debug info names them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bpfload.errors import ResolveError
from bpfload.formats.abi.arch import Arch
from bpfload.lang.access import Object
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.types import VOID, SourceType, integer
from bpfload.sites import convention

WORD = integer(8, is_hex=True)
_NAME = re.compile(r"arg(0|[1-9][0-9]?)")


def position_of(name: str) -> int | None:
    match = _NAME.fullmatch(name)
    return int(match[1]) if match else None


def passed_word(
    arch: Arch,
    position: int,
    user: bool,
    declared: Sequence[SourceType] = (),
    result: SourceType = VOID,
) -> Object:
    """Return an argument as C passes it. Those after the `declared` ones are taken for words."""
    types = [*declared, *[WORD] * (position + 1 - len(declared))]
    return Object(WORD, convention.parameter_places(arch, types, result, user)[position])


def unplaced(reason: str) -> Object:
    """Return an argument for which the calling convention does not hold."""
    return Object(WORD, Absent(Reason.UNCERTAIN, reason))


def beyond_last(function: str, position: int, parameters: Sequence[str]) -> ResolveError:
    cause = f"its parameters are {', '.join(parameters)}" if parameters else "it takes none"
    return ResolveError(f"{function} has no arg{position}", cause, "counting from arg0")
