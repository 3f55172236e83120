"""What `bpfload check` does: it asks the verifier about each program, and attaches nothing."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from contextlib import ExitStack

from bpfload import api
from bpfload.errors import BpfError, UnsupportedError
from bpfload.kernel.host.target import live_target
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.tracee import Path
from bpfload.planner import planner
from bpfload.planner.plan import Plan
from bpfload.target import Target
from bpfload.tuples import NamedTuple


class CheckResult(NamedTuple):
    """The verdict on one program: its `tag` if it loads, and else the `error`."""

    name: str
    section: str
    tag: str | None = None
    error: BpfError | None = None
    skipped: bool = False  # it is optional, and of a type that bpfload or this kernel cannot load


def check(
    source: api.Source,
    target: Target | None = None,
    *,
    constants: Mapping[str, object] = {},
    command: Sequence[Path] = (),
) -> list[CheckResult]:
    """Load each program on its own. One with several prologues passes only if all of them do.

    `command` is not run, and only says where to look for the functions of a script's handlers.
    """
    options = api.plan_options(source, "all", command, constants=constants, verify_only=True)
    plan = planner.plan(api.read(source, constants=constants), target or live_target(), options)
    api.warn_of(plan)
    api.expect_programs(plan.spec)
    tags, failures = _load_each(plan)
    results = []
    for name, section, kind in plan.spec.programs.values():
        if (error := failures.get(name)) is None:
            results.append(CheckResult(name, section, tags[name]))
            continue
        if plan.spec.path not in error.where:
            error.where.insert(0, plan.spec.path)
        skipped = kind.optional and (
            kind.refusal is not None or isinstance(error, UnsupportedError)
        )
        results.append(CheckResult(name, section, error=error, skipped=skipped))
    return results


def _load_each(plan: Plan) -> tuple[dict[str, str], dict[str, BpfError]]:
    tags, failures = dict[str, str](), dict(plan.failures)
    with ExitStack() as stack:
        try:
            loader = stack.enter_context(Loader(plan))
        except BpfError as error:
            return tags, dict.fromkeys(plan.spec.programs, error) | failures
        for program in plan.programs:
            if program.name not in failures:
                try:
                    with loader.load(program) as loaded:
                        tags.setdefault(program.name, loaded.tag)
                except BpfError as error:
                    failures[program.name] = error
    return tags, failures
