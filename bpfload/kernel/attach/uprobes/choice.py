"""Chooses the way in which a plan's uprobes are attached."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import closing, suppress

from bpfload import proc
from bpfload.file_version import FileVersion, version_of
from bpfload.formats.abi.bpf import AttachType
from bpfload.kernel.attach.uprobes.probed import Way
from bpfload.kernel.host import processes
from bpfload.kernel.runtime.loader import Loader
from bpfload.kernel.tracee import Path
from bpfload.objects.hooks import Uprobe
from bpfload.planner.plan import Plan

# The kernel compares each new definition in tracefs with all the others. So 4,000 take it 0.15 s,
# and 16,000 take 8 s.
MANY_UPROBES = 5000
_MANY_SINGLE_EVENTS = 16  # the kernel takes 0.1 s to remove each
_FOR_EVERYONE = (
    "so many uprobes are set for every process: one that starts {path} meanwhile is slowed,"
    f" though it is not traced. Up to {MANY_UPROBES} are set for the traced processes alone"
)


def way_for(loader: Loader, cgroup: Path | None) -> Way | None:
    plan = loader.plan
    uprobes = [each.point for each in plan.attachments if isinstance(each.point, Uprobe)]
    # The caller may have given up its privileges since it planned.
    can_define = plan.defines_uprobes and plan.target.has("sys_admin")
    if can_define and not (len(uprobes) > MANY_UPROBES and _links_serve(plan, uprobes)):
        from bpfload.kernel.attach.uprobes.inherited import InheritedUprobes

        return InheritedUprobes(loader, cgroup)
    if uprobes:
        from bpfload.kernel.attach.uprobes.plain import PlainUprobes

        if not can_define:
            return PlainUprobes()
        return PlainUprobes(_FOR_EVERYONE if plan.scope == "process" else "", MANY_UPROBES)
    return None


def _links_serve(plan: Plan, uprobes: Sequence[Uprobe]) -> bool:
    """Whether multi links, which are quick but not inherited, would slow no untraced process."""
    kinds = (
        plan.programs[each.program].attach_type
        for each in plan.attachments
        if isinstance(each.point, Uprobe)
    )
    if sum(kind != AttachType.TRACE_UPROBE_MULTI for kind in kinds) > _MANY_SINGLE_EVENTS:
        return False
    versions = [*filter(None, map(version_of, {point.path for point in uprobes}))]
    if _is_probed_as_it_was(versions):  # the keeper's way waits for that to end
        return False
    if plan.scope == "all":
        return True
    if plan.scope == "cgroup" or proc.in_pid_namespace():  # other containers may run these files
        return False
    pid = plan.target.pid
    running = processes.running_inodes(but={pid, *processes.descendants(pid)} if pid else ())
    return not any(version.inode[1] in running for version in versions)


def _is_probed_as_it_was(versions: Sequence[FileVersion]) -> bool:
    """The kernel would then run its copy of an old instruction in place of the new one."""
    from bpfload.kernel.attach.uprobes.definitions import Definitions

    with suppress(OSError), closing(Definitions()) as definitions:
        return any(map(definitions.has_outdated, versions))
    return False
