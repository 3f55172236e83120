"""bpfload check"""

from __future__ import annotations

import argparse
from collections.abc import Iterator
from contextlib import ExitStack
from typing import NamedTuple

from bpfload import api
from bpfload.cli.objects import add_kernel_arguments, pairs
from bpfload.cli.output import add_output_arguments, open_output, report_error, warn
from bpfload.errors import BpfError
from bpfload.kernel.host.target import live_target
from bpfload.kernel.runtime.loader import Loader
from bpfload.planner.plan import Options, Plan
from bpfload.planner.planner import plan

EXAMPLES = """\
bpfload check *.bpf.o
bpfload check -v probe.bpf.c"""


class CheckResult(NamedTuple):
    name: str
    section: str
    tag: str | None = None
    error: BpfError | None = None
    skipped: bool = False  # it is optional, and of a type that bpfload cannot load


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("objects", nargs="+", metavar="OBJ", help="a .o, or a .c to compile")
    text = "give a global variable its value before loading"
    parser.add_argument("--set", action="append", default=[], metavar="NAME=VALUE", help=text)
    parser.add_argument("-v", "--verbose", action="store_true", help="print the verifier's log")
    add_kernel_arguments(parser)
    add_output_arguments(parser)


def run(args: argparse.Namespace) -> int:
    target = live_target(btf=args.btf, vmlinux=args.vmlinux)
    constants = dict(pairs(args.set, "--set NAME=VALUE"))
    failed = False
    with open_output(args) as out:
        for path in args.objects:
            try:
                options = Options("all", constants, terms=api.terms_of(path), verify_only=True)
                verdicts = list(verify(plan(api.read(path), target, options)))
            except BpfError as unreadable:
                report_error(unreadable)
                failed = True
                continue
            for name, section, tag, error, skipped in verdicts:
                if out.json:
                    outcome = {"loaded": not error, "tag": tag, "error": error and str(error)}
                    out.row("program", object=path, name=name, section=section, **outcome)
                else:
                    word = "skip" if skipped else "FAIL" if error else "ok"
                    out.line(f"{word:4}  {tag or '':16}  {path}: {name}")
                if error and (args.verbose or not out.json):
                    out.flush()
                    report_error(error, verbose=args.verbose)
                failed |= error is not None and not skipped
    return int(failed)


def verify(planned: Plan) -> Iterator[CheckResult]:
    """Load each program on its own. One with several prologues passes only if all of them do."""
    for warning in planned.warnings:
        warn(warning)
    if not planned.spec.programs:
        warn(f"{planned.spec.path} has no program")
    with ExitStack() as stack:
        failures = dict(planned.failures)
        tags: dict[str, str] = {}
        try:
            loader = stack.enter_context(Loader(planned))
        except BpfError as error:
            failures = dict.fromkeys(planned.spec.programs, error) | failures
        for program in planned.programs:
            if program.name not in failures:
                try:
                    with loader.load(program) as loaded:
                        tags.setdefault(program.name, loaded.tag)
                except BpfError as error:
                    failures[program.name] = error
    for name, section, kind in planned.spec.programs.values():
        if name not in failures:
            yield CheckResult(name, section, tags[name])
            continue
        if planned.spec.path not in failures[name].where:
            failures[name].where.insert(0, planned.spec.path)
        skipped = kind.optional and kind.refusal is not None
        yield CheckResult(name, section, error=failures[name], skipped=skipped)
