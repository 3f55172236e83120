"""Gathers the sites' code into programs, and plans them like any object's.

Sites in one file share a program, and so can share a link: removing a uprobe's link makes the
kernel wait. Each site's cookie holds its number, and says which part of the program is its own.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from bpfload.asm.builder import FP, R0, R1, R6, R7, U32, U64, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import Label
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang.model import Site
from bpfload.objects.hooks import Hook, Kprobe, Uprobe
from bpfload.objects.spec import BPF_F_SLEEPABLE, MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner import sleeping
from bpfload.planner.plan import Options, Plan, Scope
from bpfload.planner.planner import plan
from bpfload.planner.points import point_of
from bpfload.planner.program import fingerprint
from bpfload.query.code import COUNTS, HITS, LOST, SITE, SiteCode
from bpfload.query.evaluate import UNDECIDED
from bpfload.query.expression import names
from bpfload.query.layout import HitLayout, lay_out
from bpfload.query.request import BoundSite, Request
from bpfload.query.task import TASK_VALUES, Caller, fill_task_values
from bpfload.target import Target

# Of one program. Jumps reach 32,767 instructions, and each variant before a site's costs it a jump.
MAX_INSNS, MAX_VARIANTS = 20_000, 64


class Generated(NamedTuple):
    plan: Plan
    places: Sequence[BoundSite]  # by site number
    layouts: Sequence[HitLayout]


class _Variant(NamedTuple):
    code: Listing
    sites: list[int]


def generate(
    places: Sequence[BoundSite],
    target: Target,
    scope: Scope,
    caller: Caller,
    earlier: Sequence[HitLayout] = (),
) -> Generated:
    """`earlier` are the layouts of sites that use the same maps; the numbers go on from theirs."""
    request = places[0].request
    if sleeping.can_sleep(target):
        places = [p._replace(site=p.site._replace(may_sleep=bool(p.site.binary))) for p in places]
    layouts = [lay_out(place) for place in places]
    key_size = max(layout.size for layout in (*earlier, *layouts))
    has_cookies = target.has("bpf_cookie") is not False

    families: dict[object, dict[bytes, _Variant]] = {}
    for number, (place, layout) in enumerate(zip(places, layouts, strict=True), len(earlier)):
        code = SiteCode(place, layout, key_size, target.arch).generate()
        # An fexit program serves one function.
        shares = has_cookies and (place.site.binary or not place.site.is_return)
        family = (place.site.binary, place.site.is_return) if shares else number
        variants = families.setdefault(family, {})
        variants.setdefault(fingerprint(code), _Variant(code, [])).sites.append(number)

    wanted = _task_values(places, scope)
    sites = {number: place.site for number, place in enumerate(places, len(earlier))}
    functions: dict[str, Function] = {}
    programs: dict[str, ProgramSpec] = {}
    hooks: dict[str, list[Hook]] = {}
    for batch in (batch for family in families.values() for batch in _batches([*family.values()])):
        name = f"probe_{len(functions)}"
        a = _entry(batch)
        fill_task_values(a, wanted, caller, target.btf() if caller.namespace else None)
        _dispatch(a, batch, caller.pid if scope == "all" else None)
        functions[name] = a.function(name)
        flags = BPF_F_SLEEPABLE if sites[batch[0].sites[0]].may_sleep else 0
        programs[name] = ProgramSpec(name, "kprobe", SectionKind(ProgType.KPROBE, flags=flags))
        hooks[name] = [
            _hook(sites[number], index << 32 | number if has_cookies else 0)
            for index, variant in enumerate(batch)
            for number in variant.sites
        ]

    spec = ObjectSpec("probe", programs, functions, _maps(request, key_size), license="GPL")
    # The code counts its own drops, and copies stacks without the helpers that walk them.
    options = Options(
        scope,
        attach=hooks,
        count_drops=False,
        stacks="dwarf" if request.stacks else None,
        are_checked=True,
        unguarding="-a sees every task, beside a command or in place of -p or --cgroup",
    )
    return Generated(plan(spec, target, options), places, layouts)


def _maps(request: Request, key_size: int) -> dict[str, MapSpec]:
    results = MapSpec(HITS, MapType.RINGBUF, max_entries=request.buffer_size)
    if request.counts_in_kernel:
        results = MapSpec(COUNTS, MapType.HASH, key_size, 8, request.max_keys)
    counters = (MapSpec(name, MapType.ARRAY, 4, 8, 1) for name in (LOST, UNDECIDED))
    return {spec.name: spec for spec in (results, *counters)}


def _task_values(places: Sequence[BoundSite], scope: Scope) -> set[str]:
    wanted = {name for place in places for node in place.request.nodes for name in names(node)}
    if not places[0].request.counts_in_kernel:
        wanted |= {"$pid", "$tid", "$comm"}
    return wanted | {"$pid"} if scope == "all" else wanted


def _batches(variants: Sequence[_Variant]) -> Iterator[list[_Variant]]:
    batch: list[_Variant] = []
    size = 0
    for variant in variants:
        if batch and (len(batch) == MAX_VARIANTS or size + len(variant.code) > MAX_INSNS):
            yield batch
            batch, size = [], 0
        batch.append(variant)
        size += len(variant.code)
    yield batch


def _entry(batch: Sequence[_Variant]) -> Listing:
    """Leave ctx in r6, and the variant's number in r7."""
    a = Listing()
    a.mov(R6, R1, why="calls clobber r1; keep ctx")
    if len(batch) == 1 and len(batch[0].sites) == 1:
        a.store(U64, SITE, batch[0].sites[0], why="the only site's number")
        return a
    a.call(Helper.get_attach_cookie, why="which site is this?")
    a.mov(R7, R0, why="the upper half")
    a.rsh(R7, 32, why="says which code is its own")
    a.extend(U32, R0, why="the lower half")
    a.store(U64, SITE, R0, why="is the site's number")
    return a


def _dispatch(a: Listing, batch: Sequence[_Variant], reader: int | None) -> None:
    end = Label("end")
    if reader is not None:
        a.load(U64, R0, FP[TASK_VALUES["$pid"].offset], why="the current process")
        a.jeq(R0, reader, end, why="printing a hit must not cause another")
    for index, variant in enumerate(batch[:-1]):
        other = Label("other_site")
        a.jne(R7, index, other, why="another site's code?")
        a.include(variant.code)
        a.goto(end, why="finished")
        a.place(other)
    a.include(batch[-1].code)
    a.place(end)
    a.mov(R0, 0, why="nothing for perf to record")
    a.exit(why="done")


def _hook(site: Site, cookie: int) -> Hook:
    point = point_of(site)
    assert isinstance(point, Kprobe | Uprobe)
    return point._replace(cookie=cookie)
