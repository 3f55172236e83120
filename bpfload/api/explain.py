"""`bpfload explain`, for Python: from an object to the lines that show its programs."""

from __future__ import annotations

from typing import Any, Literal

from bpfload import api
from bpfload.errors import CommandLineError
from bpfload.explain.dot import draw
from bpfload.explain.text import explain
from bpfload.kernel.host.target import live_target
from bpfload.kernel.tracee import Path, scope_of
from bpfload.planner import planner
from bpfload.planner.plan import Plan
from bpfload.planner.stack_owners import add_owners
from bpfload.target import Target

View = Literal["text", "dot", "jit"]


def explain_programs(
    source: api.Source,
    *,
    view: View = "text",
    support: bool = False,
    arch: str | None = None,
    system_wide: bool = False,
    cgroup: Path | None = None,
    btf: Path | None = None,
    vmlinux: Path | None = None,
    pid: int | None = None,
    **options: Any,
) -> list[str]:
    """Give the lines that show every program that `bpfload run` would load.

    It takes `plan`'s options, and:

    view     "dot" draws the control flow; "jit" adds the kernel's code, and needs root
    support  show the instructions of the support programs too, and not only their list
    arch     plan for "x86_64" or "arm64"; by default for this machine
    """
    target = target_for(view, btf=btf, vmlinux=vmlinux, pid=pid, arch=arch)
    chosen = api.plan_options(
        source, scope_of(system_wide, cgroup), attaching=view == "jit", extensions=[add_owners],
        **options,
    )  # fmt: skip
    plan = planner.plan(
        api.read(source, arch=target.arch.name, constants=chosen.constants), target, chosen
    )
    return lines_of(plan, view, support)


def target_for(view: View, **facts: Any) -> Target:
    target = live_target(**facts)
    if view == "jit" and target.arch != live_target().arch:
        raise CommandLineError("--jit shows this kernel's work, and --arch names another's")
    return target


def lines_of(plan: Plan, view: View, support: bool) -> list[str]:
    api.warn_of(plan)
    api.expect_programs(plan.spec)
    if view == "jit":
        from bpfload.api.jit import kernel_code

        return list(explain(plan, kernel_code(plan, support), support))
    return list(draw(plan, support) if view == "dot" else explain(plan, {}, support))
