"""Spells names and values as Prometheus wants them."""

from __future__ import annotations

import re
from collections.abc import Sequence

from bpfload import text
from bpfload.lang.render import PROBE_STYLE, render_bare
from bpfload.lang.values import Duration

LONGEST_LABEL = 256  # characters
_RESERVED = ("le", "quantile")


def snake_case(name: str) -> str:
    """`Server::handleRequest%return` gives `server_handle_request_return`."""
    apart = re.sub(r"(?<=[a-z])(?=[A-Z])", "_", name)
    return "_".join(re.findall(r"[a-z0-9]+", apart.lower()))


def metric_name(*parts: str) -> str:
    return snake_case(" ".join(["bpfload", *parts]))


def last_member(expression: str) -> str:
    """`r->peer.port:port` gives `port`. Any other expression is named by all its words."""
    plain = re.sub(r"(?<!:):\w+(\[.*\])?$", "", expression)
    path = re.fullmatch(r"(?:entry\()?[*$@]?(?:\w+(?:\[[^]]*\])*(?:->|\.))*(\w+)\)?", plain)
    return snake_case(path[1] if path else plain)


def label_names(keys: Sequence[str]) -> list[str]:
    """Keys whose last members are the same go by their whole text, and then by a number."""
    short, names = [*map(last_member, keys)], list[str]()
    for key, name in zip(keys, short, strict=True):
        name = name if short.count(name) == 1 else snake_case(key)
        if name in _RESERVED or not name[:1].isalpha():
            name = f"key_{name}".rstrip("_")
        while name in names:
            name += f"_{len(names) + 1}"
        names.append(name)
    return names


def label_value(value: object) -> str:
    """A value as text output shows it. One that could not be had is `<missing>`."""
    shown = render_bare(int(value) if isinstance(value, Duration) else value, PROBE_STYLE)
    return shown if len(shown) <= LONGEST_LABEL else text.fitted(shown, LONGEST_LABEL)
