"""Gathers the sites' code into programs, and plans them like any object's.

Sites in one file share a program, and so can share a link: removing a uprobe's link makes the
kernel wait. Each site's cookie holds its number, and says which part of the program is its own.
"""

from __future__ import annotations

import os
from collections.abc import Hashable, Iterator, Sequence
from typing import Protocol

from bpfload.asm.builder import R0, R1, R6, R7, W0, W7, Listing
from bpfload.asm.insn import Function
from bpfload.asm.refs import Label
from bpfload.errors import within
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, codegen, ir
from bpfload.lang.flow import passes_of
from bpfload.lang.model import Site
from bpfload.lang.nodes import walk
from bpfload.objects.hooks import Kprobe, Uprobe
from bpfload.objects.section_table import program_type
from bpfload.objects.spec import BPF_F_SLEEPABLE, MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner import sleeping
from bpfload.planner.plan import HookAtSite, Options, Plan, Scope
from bpfload.planner.planner import plan
from bpfload.planner.points import point_of
from bpfload.planner.scratch import scratch_for
from bpfload.query.aggregates import COUNT_LOSS, LOST, UNDECIDED, table_maps
from bpfload.query.code import HITS, SITE, site_code
from bpfload.query.layout import HitLayout, lay_out
from bpfload.query.request import BoundSite, Request
from bpfload.target import Target
from bpfload.tuples import NamedTuple

# Of one program. Jumps reach 32,767 instructions, and each variant before a site's costs it a jump.
MAX_INSNS, MAX_VARIANTS = 20_000, 64
_PASSES_FOR_AN_INSN = 3  # the verifier follows each pass of a loop, and stops at a million
_DONE = ir.Return(ir.Const(0), "nothing for perf to record")
_PASSED_ON = ir.Return(ir.Const(1), "1, as 0 would hide a tracepoint's hit from other tracers")


class Generated(NamedTuple):
    plan: Plan
    places: Sequence[BoundSite]  # by site number
    layouts: Sequence[HitLayout]


class SiteCoder(Protocol):
    """A tool that chooses a request's sites, and writes their code, in its own way."""

    def find_places(
        self, request: Request, target: Target, first: int
    ) -> tuple[list[BoundSite], list[str]]:
        """Asked again whenever a probed file changes. `first` is the number of the first site."""

    def code(self, number: int, place: BoundSite, layout: HitLayout) -> ir.Statement: ...

    def rank(self, number: int) -> int:
        """Of the sites at one address, the one with the lowest runs first."""

    def maps(self) -> list[MapSpec]: ...

    def options(self, usual: Options) -> Options: ...


class _Variant(NamedTuple):
    code: Listing
    registers: frozenset[str]  # those that it reads
    sites: list[int]


def generate(
    places: Sequence[BoundSite],
    target: Target,
    scope: Scope,
    earlier: Sequence[HitLayout] = (),
    coder: SiteCoder | None = None,
) -> Generated:
    """`earlier` are the layouts of sites that use the same maps; the numbers go on from theirs."""
    places = with_sleep(places, target)
    places = places if coder else _with_fentry(places, target)
    spec, hooks, layouts = gather(places, target, scope, earlier, coder)
    # The code counts its own drops, and copies stacks without the helpers that walk them.
    options = Options(
        scope,
        attach=hooks,
        count_drops=False,
        max_overhead=places[0].request.max_overhead,
        stacks="dwarf" if places[0].request.stacks else None,
        unguarding="-a sees every task, beside a command or in place of -p or --cgroup",
    )
    return Generated(
        plan(spec, target, coder.options(options) if coder else options), places, layouts
    )


def _with_fentry(places: list[BoundSite], target: Target) -> list[BoundSite]:
    """Stacks keep their kprobes, as only those start at the function on every kernel."""
    if places[0].request.stacks or not any(place.site.is_kprobe for place in places):
        return places
    from bpfload.planner.fentry import entry_probes

    sites = [place.site._replace(fetches=place.all_fetches) for place in places]
    return [
        place._replace(site=place.site._replace(by_fentry=bool(how and how.kind == "fentry")))
        for place, how in zip(places, entry_probes(sites, target), strict=True)
    ]


def with_sleep(places: Sequence[BoundSite], target: Target) -> list[BoundSite]:
    """Let the reads in a program's memory wait for their pages, where the kernel allows that."""
    return [p._replace(site=p.site._replace(may_sleep=_may_sleep(p, target))) for p in places]


def _may_sleep(place: BoundSite, target: Target) -> bool:
    if place.request.stacks and not place.site.binary:  # walking the kernel's stack must not wait
        return False
    parts = (part for fetch in place.all_fetches for part in walk((fetch.source,)))
    return sleeping.serves_at(place.site, parts, target)


def gather(
    places: Sequence[BoundSite],
    target: Target,
    scope: Scope,
    earlier: Sequence[HitLayout] = (),
    coder: SiteCoder | None = None,
) -> tuple[ObjectSpec, dict[str, list[HookAtSite]], list[HitLayout]]:
    """Make the object that holds the sites' code, with each program's hooks and each layout."""
    request = places[0].request
    models = _models_of(places)
    laid_out = {model: lay_out(places[model]) for model in dict.fromkeys(models)}
    layouts = [laid_out[model] for model in models]
    key_size = max(layout.size for layout in (*earlier, *layouts))
    has_cookies = target.has("bpf_cookie") is not False

    families: dict[object, dict[object, _Variant]] = {}
    numbered = [*enumerate(zip(places, layouts, strict=True), len(earlier))]
    if coder:  # programs run in the order of their families
        numbered.sort(key=lambda each: coder.rank(each[0]))
    written: dict[int, tuple[ir.Statement, int]] = {}  # with the number of its shape
    shapes: dict[Hashable, int] = {}
    for number, (place, layout) in numbered:
        if (key := number if coder else models[number - len(earlier)]) not in written:
            code = (
                coder.code(number, place, layout)
                if coder
                else site_code(place, layout, key_size, target)
            )
            written[key] = code, shapes.setdefault(ir.shape(code), len(shapes))
        code, shape = written[key]
        site = place.site
        # A trampoline's program serves one function, and a tracepoint's is fitted to its record.
        shares = has_cookies and (site.binary or (site.is_kprobe and not site.by_fentry))
        kin = (coder.rank(number), bool(site.binary)) if coder else site.binary
        family = (kin, site.is_return) if shares else number
        variants = families.setdefault(family, {})
        if shape not in variants:
            registers = frozenset(part.name for part in walk(code) if isinstance(part, ir.Reg))
            variants[shape] = _Variant(_compiled(code, place.site, target), registers, [])
        variants[shape].sites.append(number)

    sites = {
        number: place.site._replace(owner=place.probe) if request.max_overhead else place.site
        for number, place in enumerate(places, len(earlier))
    }
    functions: dict[str, Function] = {}
    programs: dict[str, ProgramSpec] = {}
    hooks: dict[str, list[HookAtSite]] = {}
    for batch in (batch for family in families.values() for batch in _batches([*family.values()])):
        name = f"probe_{len(functions)}"
        first = sites[batch[0].sites[0]]
        kind = SectionKind(
            program_type(first.event), flags=BPF_F_SLEEPABLE if first.may_sleep else 0
        )
        functions[name] = _dispatch(batch, kind.prog_type, target, scope).function(name)
        programs[name] = ProgramSpec(name, kind.prog_type.name.lower(), kind)
        hooks[name] = [
            _hook(sites[number], index << 32 | number if has_cookies else 0, variant.registers)
            for index, variant in enumerate(batch)
            for number in variant.sites
        ]

    maps = _maps(request, key_size) | {spec.name: spec for spec in (coder.maps() if coder else ())}
    maps |= scratch_for(functions.values())
    return ObjectSpec("probe", programs, functions, maps, license="GPL"), hooks, layouts


def _models_of(places: Sequence[BoundSite]) -> list[int]:
    """Give for each site the first one whose hits have the same layout and the same statements."""

    def needs(place: BoundSite) -> Hashable:
        site = place.site
        fetches = site.fetches, site.condition, tuple(place.keys), place.measured
        return (site if place.request.stacks else site.binary), site.event, fetches

    first: dict[Hashable, int] = {}
    return [first.setdefault(needs(place), index) for index, place in enumerate(places)]


def _compiled(code: ir.Statement, site: Site, target: Target) -> Listing:
    with within(str(site)):
        return codegen.generate(
            [code],
            target.arch,
            part="probe",
            may_sleep=site.may_sleep,
            bound={ir.CONTEXT: R6, SITE: R7},
            no_scratch=(COUNT_LOSS,),
        ).listing


def _maps(request: Request, key_size: int) -> dict[str, MapSpec]:
    results = [MapSpec(HITS, MapType.RINGBUF, max_entries=request.buffer_size)]
    if request.counts_in_kernel:
        results = table_maps(request, key_size)
    counters = (MapSpec(name, MapType.ARRAY, 4, 8, 1) for name in (LOST, UNDECIDED))
    return {spec.name: spec for spec in (*results, *counters)}


def _batches(variants: Sequence[_Variant]) -> Iterator[list[_Variant]]:
    batch: list[_Variant] = []
    size = 0
    for variant in variants:
        unrolled = sum(passes_of(variant.code.function().insns))
        weight = max(len(variant.code), unrolled // _PASSES_FOR_AN_INSN)
        if batch and (len(batch) == MAX_VARIANTS or size + weight > MAX_INSNS):
            yield batch
            batch, size = [], 0
        batch.append(variant)
        size += weight
    yield batch


def _dispatch(
    batch: Sequence[_Variant], prog_type: ProgType, target: Target, scope: Scope
) -> Listing:
    done = _PASSED_ON if prog_type == ProgType.TRACEPOINT else _DONE
    a, end = Listing("probe"), Label("end")
    a.mov(R6, R1, why="keep ctx, as calls clobber r1")
    if scope == "all":
        is_reader = ir.binary("==", builtins.task_id(target, of_process=True), os.getpid())
        skip = ir.If(is_reader, "printing a hit must not cause another", (done,))
        code = codegen.generate([skip], target.arch, part="probe", bound={ir.CONTEXT: R6})
        a.include(code.listing)
    if len(batch) == 1 and len(batch[0].sites) == 1:
        a.mov(R7, batch[0].sites[0], why="the number of the only site")
    else:
        a.mov(R1, R6, why="the cookie is found through ctx")
        a.call(Helper.get_attach_cookie, why="which site is this?")
        a.mov(W7, W0, why="the cookie's lower half is the site's number")
        a.rsh(R0, 32, why="its upper half says which code is the site's own")
    for index, variant in enumerate(batch[:-1]):
        other = Label("other_site")
        a.jne(R0, index, other, why="is this another site's code?")
        a.include(variant.code)
        a.goto(end, why="skip the other sites' code")
        a.place(other)
    a.include(batch[-1].code)
    a.place(end)
    a.include(codegen.generate([done], target.arch, part="probe").listing)
    return a


def _hook(site: Site, cookie: int, registers: frozenset[str]) -> HookAtSite:
    point = point_of(site)
    if isinstance(point, Uprobe):
        point = point._replace(cookie=cookie, reads=registers)
    elif isinstance(point, Kprobe):
        point = point._replace(cookie=cookie)
    return HookAtSite(point, site)
