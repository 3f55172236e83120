"""bcc as a front end: its compiler makes the instructions, and bpfload loads and attaches them."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from bpfload.kernel.session import Session
    from bpfload.objects.spec import ObjectSpec

__all__ = ["load", "read"]


def read(
    path: str | os.PathLike[str] | None = None,
    *,
    text: str | None = None,
    attach: Mapping[str, str | Collection[str]] | None = None,
    cflags: Sequence[str] = (),
) -> ObjectSpec:
    """Compile a file, or `text`, in bcc's dialect of C. This needs root, as bcc creates the maps.

    `attach` decides the type of each function that it names, and how that gets its arguments,
    so give the same to `bpfload.plan` or `bpfload.load`.
    """
    from bpfload.bcc.front import compile_bcc

    hooks = {name: [h] if isinstance(h, str) else list(h) for name, h in (attach or {}).items()}
    return compile_bcc(path, text, hooks, cflags)


def load(
    path: str | os.PathLike[str] | None = None,
    *,
    text: str | None = None,
    attach: Mapping[str, str | Collection[str]] | None = None,
    cflags: Sequence[str] = (),
    **options: Any,
) -> Session:
    """`read`, and then `bpfload.load` with the other options."""
    from bpfload import api

    spec = read(path, text=text, attach=attach, cflags=cflags)
    return api.load(spec, attach=attach or {}, **options)
