"""bpfload doctor: what this kernel and this user can do, and how to get the rest."""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from typing import TYPE_CHECKING

from bpfload.cli.output import add_output_arguments, open_output
from bpfload.table import table

if TYPE_CHECKING:
    from bpfload.kernel.host.checkup import Check

EXAMPLES = "bpfload doctor\nsudo bpfload doctor --json"

_ANSWERS = {True: "yes", False: "no", None: "unknown"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    from bpfload.kernel.host.checkup import LOADING, checks

    found = {check.name: check for check in checks()}
    rows = ({"kind": "check", **check._asdict()} for check in found.values())
    with open_output(args) as output:
        output.results(rows, table([], (row for check in found.values() for row in _cells(check))))
    return 0 if found[LOADING].ok else 1


def _cells(check: Check) -> Iterator[list[str]]:
    yield [check.name, _ANSWERS[check.ok], check.detail]
    if check.ok is False:
        yield ["", "", f"needed for: {check.needed_for}"]
        yield ["", "", f"try: {check.remedy}"]
