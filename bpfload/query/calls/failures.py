"""Tells from a result that a call has failed. Each way to fail is a row of RULES."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from bpfload.asm.encoding import signed
from bpfload.formats.abi.constants import error_names
from bpfload.lang.access import Object
from bpfload.lang.render import render
from bpfload.tuples import NamedTuple

MINUS_ONE, EXCEPTION = "-1", "unwound"
_MOST_ERRNO = 4095
# These return an error because they were asked to make one.
_ERROR_MAKERS = "errors.New", "errors.Join", "errors.Unwrap", "fmt.Errorf", "fmt.errorf"


class FailureRule(NamedTuple):
    language: str  # "c" stands for C++ and assembly too
    fits: Callable[[Object], bool]  # the result
    error: Callable[[Any], str | None]  # from its value, unless that is a success
    # For a result that is no number: the condition, which the kernel tests on a part of it.
    test: str = ""

    @property
    def is_errno(self) -> bool:
        return not self.test


def _errno(number: int) -> str | None:
    number = signed(number, 64)
    if not -_MOST_ERRNO <= number < 0:
        return None
    return error_names().get(-number, [f"errno {-number}"])[0]


def _in_program(number: int) -> str | None:
    """There -1 mostly means that `errno` has the cause, and seldom EPERM."""
    return MINUS_ONE if signed(number, 64) == -1 else _errno(number)


def _in_register(word: int) -> str | None:
    """Without debug info, the result may be an int, which leaves zeros above it."""
    return _in_program(signed(word, 32) if word < 1 << 32 else word)


def _is_signed_or_pointer(result: Object) -> bool:
    type_ = result.type
    return type_.kind == "pointer" or (type_.is_integer and type_.signed and type_.size >= 4)


def _is_kernel_word(result: Object) -> bool:
    """The kernel returns an error in an unsigned long too, in place of an address."""
    return _is_signed_or_pointer(result) or (result.type.is_integer and result.type.size == 8)


def _is_go_error(result: Object) -> bool:
    return result.type.name == "error"


def _ends_with_go_error(result: Object) -> bool:
    from bpfload.lang.views import go

    return go.is_failure(result) is not None


def _is_result(result: Object) -> bool:
    return result.type.template == "core::result::Result"


def _last(results: list[Any] | None) -> str:
    return render(results and results[-1])


ERRNO = FailureRule("kernel", _is_kernel_word, _errno)
RULES = (
    ERRNO,
    FailureRule("c", lambda result: result.type.is_hex, _in_register),
    FailureRule("c", _is_signed_or_pointer, _in_program),
    FailureRule("go", _is_go_error, render, "$retval != nil"),
    FailureRule("go", _ends_with_go_error, _last, "$retval[{last}] != nil"),
    FailureRule("rust", _is_result, render, "$retval == Err"),
)


def rule_for(function: str, result: Object, language: str) -> FailureRule | None:
    rules = () if function in _ERROR_MAKERS else RULES
    return next((rule for rule in rules if rule.language == language and rule.fits(result)), None)
