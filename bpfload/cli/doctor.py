"""bpfload doctor: what this kernel and this user can do, and how to get the rest."""

from __future__ import annotations

import argparse
import sys

from bpfload.cli.output import add_output_arguments, open_output
from bpfload.errors import UnsupportedError

EXAMPLES = "bpfload doctor\nsudo bpfload doctor --json"

_ANSWERS = {True: "yes", False: "no", None: "unknown"}


def configure(parser: argparse.ArgumentParser) -> None:
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if sys.platform != "linux":
        remedy = "sites, inspect, explain, asm, disasm, step and report, which run anywhere"
        raise UnsupportedError("BPF programs can be loaded only on Linux", remedy=remedy)
    from bpfload.kernel.host.checkup import LOADING, checks

    found = {check.name: check for check in checks()}
    with open_output(args) as output:
        rows = []
        for check in found.values():
            if output.json:
                output.row("check", **check._asdict())
                continue
            rows.append([check.name, _ANSWERS[check.ok], check.detail])
            if check.ok is False:
                rows.append(["", "", f"needed for: {check.needed_for}"])
                rows.append(["", "", f"try: {check.remedy}"])
        output.table([], rows)
    return 0 if found[LOADING].ok else 1
