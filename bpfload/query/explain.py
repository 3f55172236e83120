"""`bpfload explain DEF`, for Python: from definitions to the lines that show their programs."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from bpfload.api.explain import View, lines_of, target_for
from bpfload.kernel.tracee import Path, scope_of
from bpfload.lang.model import Site
from bpfload.query.preview import Preview
from bpfload.query.request import BoundSite


def explain_probe(
    *definitions: str,
    view: View = "text",
    support: bool = False,
    command: Sequence[Path] = (),
    arch: str | None = None,
    system_wide: bool = False,
    cgroup: Path | None = None,
    btf: Path | None = None,
    vmlinux: Path | None = None,
    pid: int | None = None,
    **options: Any,
) -> list[str]:
    """Give the lines that show every program that `bpfload.probe` would load.

    It takes those of its options that change the code, and `explain_programs`'s `view`, `support`
    and `arch`. `command` is not run, and only says where to look for a function.
    """
    target = target_for(view, btf=btf, vmlinux=vmlinux, pid=pid, arch=arch)
    preview = Preview(definitions, target, command, attaching=view == "jit", **options)
    plan = preview.plan(scope_of(system_wide, cgroup))
    shown = {_identity(place.site): _with_all_values(place) for place in preview.places}
    attachments = tuple(
        each._replace(site=each.site and shown.get(_identity(each.site), each.site))
        for each in plan.attachments
    )
    spec = plan.spec._replace(path=", ".join(definitions))
    return lines_of(plan._replace(spec=spec, attachments=attachments), view, support)


def _identity(site: Site) -> object:
    return site.binary, site.function, site.address, site.is_return, site.all_fetches


def _with_all_values(place: BoundSite) -> Site:
    """An aggregate fetches its keys and its measure, and none of the definition's arguments."""
    request, site = place.request, place.site
    if not request.counts:
        return site
    fetches = [key._replace(name=f"--by {key.name}") for key in place.keys]
    if measured := place.measured:
        fetches.append(measured._replace(name=f"--{request.aggregate} {request.measure}"))
    return site._replace(fetches=tuple(fetches))
