"""Races that real CPUs seldom lose, played out at every instruction in the interpreter."""

import struct
from itertools import combinations, islice

import pytest

from bpfload.asm.encoding import lay_out
from bpfload.formats.abi.arch import X86_64
from bpfload.lang import ir
from bpfload.lang.codegen import generate
from bpfload.lang.types import integer
from bpfload.query import aggregates
from bpfload.query.layout import HitField
from bpfload.query.request import Request
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import LinkedCode, Machine


def hit(request, value):
    key = ir.Buffer("the key", 8)
    statements = (
        ir.Allot(key),
        ir.Store(key, 8, ir.Const(value), "the value"),
        *aggregates.aggregate(key, HitField("", integer(8), 0, 8, None), request),
        ir.Return(ir.Const(0), "nothing"),
    )
    return LinkedCode("hit", lay_out([generate(statements, X86_64).listing.function()]))


def cpus(request):
    """Two, which share their maps."""
    specs = aggregates.table_maps(request, 8)
    specs.append(specs[1]._replace(name=aggregates.LOST, value_size=8))
    first = Machine(Helpers().table(), {spec.name: spec for spec in specs})
    second = Machine(Helpers().table())
    second.memory, second.maps = first.memory, first.maps
    return first, second


def word(machine, name):
    return machine.maps[name].lookup(bytes(4)).data


def length(request, code):
    machine, _ = cpus(request)
    machine.start(code, 0)
    return len(list(machine.steps()))


@pytest.mark.parametrize("intruder", [1001, 1003])
def test_another_hit_may_come_between_any_two_instructions(intruder):
    request = Request([], aggregate="stats")
    ours, theirs = hit(request, 1002), hit(request, intruder)
    for moment in range(length(request, ours)):
        first, second = cpus(request)
        first.start(ours, 0)
        list(islice(first.steps(), moment))
        second.run(theirs, 0)
        list(first.steps())
        [row] = first.maps[aggregates.TABLES[0]].values.values()
        count, low, high, least, most, *slices = aggregates.ROWS["stats"].unpack(row.data)
        assert (count, sum(slices), low, high) == (2, 2, 1002 + intruder, 0)
        assert [2**64 - 1 - least, most] == sorted([1002, intruder])


def test_the_reader_may_turn_twice_between_any_instructions():
    request = Request([], aggregate="sum", interval=1)
    code = hit(request, 7)
    steps = length(request, code)
    for moments in combinations(range(steps + 1), 2):
        machine, _ = cpus(request)
        machine.start(code, 0)
        due, turn, awaited, rows = list(moments), 0, None, []
        for moment in range(3 * steps):
            if awaited is None and due and due[0] <= moment:
                awaited, turn, due = turn, 1 - turn, due[1:]
                word(machine, aggregates.TURN)[0] = turn
            writers = struct.unpack("=2I", word(machine, aggregates.WRITERS))
            if awaited is not None and not writers[awaited]:
                table = machine.maps[aggregates.TABLES[awaited]].values
                rows += [bytes(table.pop(key).data) for key in list(table)]
                awaited = None
            if machine.frames:
                machine.step()
        rows += [row.data for row in machine.maps[aggregates.TABLES[turn]].values.values()]
        assert (due, awaited, writers) == ([], None, (0, 0))
        assert list(map(aggregates.ROWS["sum"].unpack, rows)) == [(1, 7, 0)], moments
