"""The statements for one site: filter, fetch, and then send a hit or count it."""

from __future__ import annotations

from collections.abc import Sequence

from bpfload.asm.refs import MapRef
from bpfload.formats.abi.helpers import Helper
from bpfload.lang import builtins, ir
from bpfload.lang.conditions import only_if
from bpfload.lang.delivery import Slot, deliver
from bpfload.lang.ir import Buffer, Const, HelperCall, If, Local, Statements, Store, Value, binary
from bpfload.query.aggregates import COUNT_LOSS, UNDECIDED, aggregate
from bpfload.query.layout import HEADER, HitLayout
from bpfload.query.request import BoundSite, Request
from bpfload.query.stack_capture import capture_stacks, stacks_size
from bpfload.target import Target

HITS = "hits"
SITE = Local("the site's number")
_HIT = "this hit"
_DROP = COUNT_LOSS, ir.Leave(_HIT)


def hit_size(layout: HitLayout, request: Request) -> int:
    return HEADER.size + layout.size + stacks_size(request)


def site_code(place: BoundSite, layout: HitLayout, key_size: int, target: Target) -> ir.Block:
    test = only_if(place.site.condition, ir.Leave(_HIT), UNDECIDED)
    if not place.request.counts_in_kernel:
        return ir.Block(_HIT, (*test, *send(place, layout, target)))
    key = Buffer("the key", key_size)
    count = aggregate(key, layout.fields[-1] if place.measured else None, place.request)
    pid = builtins.task_id(target, of_process=True) if layout.points_to_program else None
    whose = [Store(binary("+", key, 4), 4, pid, "whose code the key points to")] if pid else []
    clear = ir.Clear(key, key_size, "the key, whose every byte counts")
    return ir.Block(_HIT, (*test, ir.Allot(key), clear, *_fill(key, layout), *whose, *count))


def send(
    place: BoundSite,
    layout: HitLayout,
    target: Target,
    trailer: Sequence[Value] = (),
    no_room: Statements = _DROP,
) -> Statements:
    """The words of `trailer` end the record."""
    record, size = Local("the hit's record"), hit_size(layout, place.request)
    arguments = ir.MapAddress(MapRef(HITS)), Const(size + 8 * len(trailer)), Const(0)
    payload = binary("+", record, HEADER.size)
    stacks = binary("+", payload, layout.size)
    return (
        ir.Assign(record, HelperCall(Helper.ringbuf_reserve, "making room", arguments)),
        If(binary("==", record, 0), "a full buffer", no_room),
        *(
            Store(binary("+", record, size + 8 * n), 8, word, str(word))
            for n, word in enumerate(trailer)
        ),
        Store(record, 8, builtins.TIME, "the hit's time"),
        Store(binary("+", record, 8), 4, builtins.task_id(target, of_process=True), "$pid"),
        Store(binary("+", record, 12), 4, builtins.task_id(target, of_process=False), "$tid"),
        builtins.copy_comm(binary("+", record, 16)),
        *_fill(payload, layout),
        *(capture_stacks(stacks, place, target.arch) if place.request.stacks else ()),
        HelperCall(Helper.ringbuf_submit, "handing the hit over", (record, Const(0))),
    )


def _fill(payload: Value, layout: HitLayout) -> Statements:
    missing = Local("the bits of the missing values")
    fetches = [field.fetch for field in layout.fields]
    slots = [Slot(field.offset, field.size) for field in layout.fields]
    fill = (
        Store(payload, 8, SITE, SITE.name),
        *deliver(fetches, slots, payload, missing=missing),
        Store(binary("+", payload, 8), 8, missing, missing.name),
    )
    return (ir.Block("the payload", fill),)
