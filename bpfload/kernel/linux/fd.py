"""Owned descriptors, and room for as many as a session needs."""

from __future__ import annotations

import os
import resource
import warnings
from contextlib import ExitStack, suppress
from typing import TypeVar

_HEADROOM = 64  # for the files that Python and the caller open meanwhile
_original_limit: int | None = None
_Self = TypeVar("_Self")


class Closeable:
    """Something that a `with` block closes."""

    __slots__ = ()

    def close(self) -> None:
        raise NotImplementedError

    def __enter__(self: _Self) -> _Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()


class Fd(Closeable):
    """Sole owner of a descriptor; others borrow it through fileno()."""

    __slots__ = ("_number", "what")

    def __init__(self, number: int, what: str) -> None:
        self._number, self.what = number, what
        make_room(number)

    @property
    def closed(self) -> bool:
        return self._number < 0

    def fileno(self) -> int:
        if self._number < 0:
            raise ValueError(f"{self.what} is closed")
        return self._number

    def close(self) -> None:
        # Forget first: Linux frees the number even when close fails.
        number, self._number = self._number, -1
        if number >= 0:
            os.close(number)

    def __del__(self) -> None:
        if self._number >= 0:
            self.close()
            warnings.warn(f"unclosed {self.what}", ResourceWarning, stacklevel=1)

    def __repr__(self) -> str:
        return f"<fd {self._number}: {self.what}>"


def pipe(reader: ExitStack, writer: ExitStack) -> tuple[Fd, Fd]:
    """Its two ends, each owned by a stack."""
    out, into = os.pipe()
    return reader.enter_context(Fd(out, "pipe")), writer.enter_context(Fd(into, "pipe"))


def make_room(highest: int) -> None:
    """Lift the soft limit on open files once descriptor `highest` comes near it."""
    global _original_limit
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    if highest + _HEADROOM > soft != hard:
        with suppress(OSError, ValueError):
            resource.setrlimit(resource.RLIMIT_NOFILE, (hard, hard))
            _original_limit = soft


def restore_limit() -> None:
    """Undo `make_room`, for a command: one that uses select(2) relies on a low limit."""
    if _original_limit is not None:
        hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
        resource.setrlimit(resource.RLIMIT_NOFILE, (min(_original_limit, hard), hard))
