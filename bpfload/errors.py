"""Every failure that bpfload reports: what failed, why, and what to try."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager

_LONGEST_TYPO = 256  # comparing names takes quadratic time


class BpfError(Exception):
    """Base of all bpfload errors. `where` runs from the object down to the failing part.

    `excerpt` is the caller's text, with a line of carets under the place that is meant.
    """

    def __init__(self, what: str, cause: str = "", remedy: str = "") -> None:
        super().__init__(what)
        self.what, self.cause, self.remedy = what, cause, remedy
        self.where: list[str] = []
        self.excerpt = ""

    def __str__(self) -> str:
        lines = [": ".join([*self.where, self.what])]
        lines += (f"    {line}" for line in self.excerpt.splitlines())
        if self.cause:
            lines.append(f"  cause: {self.cause}")
        if self.remedy:
            lines.append(f"  try: {self.remedy}")
        return "\n".join(lines)


class UsageError(BpfError):
    """An argument, option or value that the caller gave cannot be used."""


class CommandLineError(UsageError):
    """The words of the command line do not fit together: exit status 2."""


class FormatError(BpfError):
    """A file or record is damaged, too large, or not of the expected kind."""


class ResolveError(BpfError):
    """A function, variable, member or hook does not exist, or has no value there."""


class NotThereYet(ResolveError):
    """A `binary` or a container does not exist, but may come later, or be found elsewhere."""

    def __init__(self, what: str, cause: str = "", remedy: str = "", *, binary: str = "") -> None:
        super().__init__(what, cause, remedy)
        self.binary = binary


class FunctionNotFound(ResolveError):
    """No function has this `name` in `binary`, or with None in the kernel.

    With `is_elsewhere`, one of that file's libraries has it.
    """

    def __init__(
        self,
        what: str,
        cause: str = "",
        remedy: str = "",
        *,
        name: str = "",
        binary: str | None = None,
        is_elsewhere: bool = False,
    ) -> None:
        super().__init__(what, cause, remedy)
        self.name, self.binary, self.is_elsewhere = name, binary, is_elsewhere


class RelocationError(BpfError):
    """An instruction refers to something that cannot be supplied."""


class UnsupportedError(BpfError):
    """This kernel, architecture or installation lacks something that the request needs."""


class KernelError(BpfError):
    """The kernel refused a request."""

    def __init__(self, what: str, cause: str = "", remedy: str = "", *, errno: int = 0) -> None:
        super().__init__(what, cause, remedy)
        self.errno = errno


class VerifierError(KernelError):
    """The verifier rejected a program. `log` is all that it said."""

    def __init__(
        self, what: str, cause: str = "", remedy: str = "", *, errno: int = 0, log: str = ""
    ) -> None:
        super().__init__(what, cause, remedy, errno=errno)
        self.log = log


class BpfWarning(UserWarning):
    """The request goes ahead, but its result may not be what the caller expects."""


class GapWarning(BpfWarning):
    """Tracing has ended, and its results may be short."""


@contextmanager
def within(place: str) -> Iterator[None]:
    """Name the file, section or program in any BpfError that passes through."""
    try:
        yield
    except BpfError as error:
        if place not in error.where:
            error.where.insert(0, place)
        raise


def suggest(name: str, known: Iterable[str], otherwise: str = "") -> str:
    """A remedy for a wrong name: close matches, else `otherwise`, else a few known names."""
    from difflib import get_close_matches

    names = sorted(set(known))
    if len(name) <= _LONGEST_TYPO and (close := get_close_matches(name, names, n=3)):
        return " or ".join(close)
    if otherwise or not names:
        return otherwise
    return "one of " + ", ".join(names[:12]) + (", ..." if len(names) > 12 else "")
