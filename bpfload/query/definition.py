"""A probe definition as the command line gives it."""

from __future__ import annotations

import re

from bpfload.lang.definitions import parse_definition
from bpfload.lang.model import Probe


def read_definition(text: str, binary: str | None, module: str | None) -> Probe:
    """A definition from the command line, where `*p` stands for `p[0]`."""
    text = re.sub(r"(?<=[\s=])\*([\w.$@\[\]>-]+)", _first_element, text)
    return parse_definition(text, binary=binary, module=module)


def _first_element(match: re.Match[str]) -> str:
    before = match.string[: match.start()].rpartition(";")[2]
    is_point = re.fullmatch(r"\s*(?:[^\s=]+\s*=\s*)?", before)  # a glob, such as *_read
    return match[0] if is_point else f"{match[1]}[0]"
