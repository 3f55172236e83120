"""Values pass from a call's entry to its own return, through the planner alone."""

import struct
import warnings

import pytest

import bpfload
from bpfload.asm.refs import MapRef
from bpfload.formats.abi.bpf import MapType, ProgType
from bpfload.formats.abi.helpers import Helper
from bpfload.kernel.host.target import live_target
from bpfload.lang import builtins, codegen, ir, kept
from bpfload.lang.definitions import parse_probe
from bpfload.objects.spec import MapSpec, ObjectSpec, ProgramSpec, SectionKind
from bpfload.planner import planner
from bpfload.planner.calls import tables
from bpfload.planner.plan import HookAtSite, Options
from bpfload.planner.points import point_of
from bpfload.sites.resolve import resolve
from support import compile_go
from tests.planner.calls.helpers import HERE, build

pytestmark = pytest.mark.root
MISSING = -99


def planned(definitions, values, **options):
    """A program that sends each return's result, and the first word of each kept value."""
    target = live_target()
    entered = tuple(ir.AtEntry(source, 8) for source in values)
    words = [ir.Reg(target.arch.result)]
    words += [ir.otherwise(ir.DirectLoad(value), ir.Const(MISSING)) for value in entered]
    hit = ir.Buffer("the hit", 8 * len(words))
    sending = ir.MapAddress(MapRef("hits")), hit, ir.Const(hit.size), ir.Const(0)
    statements = (
        ir.Allot(hit),
        *(ir.Store(ir.binary("+", hit, 8 * n), 8, word, "") for n, word in enumerate(words)),
        ir.HelperCall(Helper.ringbuf_output, "sending", sending),
        ir.Return(ir.Const(0), "0"),
    )
    code = codegen.generate(kept.reading(statements, entered), target.arch).listing
    program = ProgramSpec("sends", "kprobe", SectionKind(ProgType.KPROBE))
    maps = {"hits": MapSpec("hits", MapType.RINGBUF, max_entries=1 << 20)}
    spec = ObjectSpec(
        "kept", {"sends": program}, {"sends": code.function("sends")}, maps, license="GPL"
    )
    sites = [site for text in definitions for site in resolve(parse_probe(text), target).sites]
    hooks = [HookAtSite(point_of(site), site._replace(kept=entered)) for site in sites]
    return planner.plan(spec, target, Options(attach={"sends": hooks}, **options))


def run(plan, *commands):
    """Each hit as ints, and the number of returns without their entry's values."""
    with warnings.catch_warnings(), bpfload.load(plan) as session:
        warnings.simplefilter("ignore", bpfload.BpfWarning)
        reader = session.events("hits", bytes)
        for command in commands:
            assert session.spawn(command).wait() == 0
        session.detach()
        hits = [tuple(n for (n,) in struct.iter_unpack("i4x", hit)) for hit in reader]
        return hits, sum(gap.count for gap in session.gaps if gap.kind == "unentered")


def argument(number=0):
    return ir.Reg(live_target().arch.arguments[number])


def returns_of(program, *functions, keys=""):
    return [f"{keys}exec={program};x={function}%return" for function in functions]


@pytest.mark.also_guest("6.1", "arm64")
def test_a_return_gets_its_own_argument_however_calls_end():
    program = build("stacks.cc", "-pthread", compiler="g++")
    cases = {
        "risky exceptions": [(7 * n, n) for n in (0, 1, 3, 4)],
        "quits thread_exit": [(5, 0)],
        "yields migrating_fibers": [(n + 100, n) for n in range(3)],
        "leaps long_jump": [(0, 0), (2, 2)],
        "descends recursion": [(n, n) for n in range(1, 301)],
    }
    functions, names = zip(*map(str.split, cases), strict=True)
    plan = planned(returns_of(program, *functions), [argument()])
    hits, unentered = run(plan, *([program, name] for name in names))
    assert hits == [hit for expected in cases.values() for hit in expected] and not unentered


def test_each_of_a_chain_of_tail_calls_has_its_own_values():
    program = build("tails.c")
    hits, _ = run(
        planned(returns_of(program, "first", "middle", "is_even"), [argument()]), [program]
    )
    assert hits == [(1111, 11), (1111, 1), (2, 2), *[(1, n) for n in (0, 2, 4, 6)]]


@pytest.mark.parametrize(("function", "keys"), [("last", ""), ("middle", "force=yes;")])
def test_the_kernels_return_probe_gets_them_too(function, keys):
    program = build("tails.c")
    plan = planned(returns_of(program, function, keys=keys), [argument()])
    assert sorted(attachment.point.is_return for attachment in plan.attachments) == [False, True]
    expected = {"last": [(1000 + n, n) for n in (111, 2, 1, 1)], "middle": [(1111, 11)]}
    assert run(plan, [program]) == (expected[function], 0)


def test_each_value_is_missing_on_its_own():
    program = build("tails.c")
    text, nothing = ir.CString(argument(), True), ir.Load(ir.Const(8), 8, True)
    plan = planned(returns_of(program, "length"), [nothing, text, ir.Copy(argument(), 4, True)])
    [four] = struct.unpack("i", b"four")
    assert run(plan, [program]) == ([(4, MISSING, four, four)], 0)


def test_a_child_that_returns_from_its_parents_call_is_counted():
    program = build("stacks.cc", "-pthread", compiler="g++")
    hits, unentered = run(planned(returns_of(program, "forks"), [ir.Const(7)]), [program, "child"])
    assert (sorted(hits), unentered) == ([(1, 7), (2, MISSING)], 1)


def test_calls_that_find_no_room_are_counted():
    program = build("stacks.cc", "-pthread", compiler="g++")
    plan = planned(returns_of(program, "descends"), [argument()])
    small = {**plan.maps, tables.KEPT: plan.maps[tables.KEPT]._replace(max_entries=100)}
    hits, unentered = run(plan._replace(maps=small), *[[program, "recursion"]] * 2)
    assert hits == [(n, n if n > 200 else MISSING) for n in range(1, 301)] * 2 and unentered == 400


def test_stacks_that_move():
    program = compile_go(HERE / "moving.go")
    first = ir.Reg(live_target().arch.result)  # Go passes and returns in the same register
    hits, unentered = run(planned(returns_of(program, "main.climb"), [first]), [program])
    assert sorted(hits) == sorted([(n, n) for n in range(50)] * 4) and not unentered


@pytest.mark.guest("6.1", "6.12", "arm64")
@pytest.mark.parametrize("fexit", [True, False], ids=["fexit", "kretprobe"])
def test_in_the_kernel(fexit):
    """Forty threads are in vfs_read at once, and each gets as many bytes as it asked for."""
    program = build(HERE.parents[1] / "kernel/readers.c", "-pthread")
    tid = builtins.task_id(live_target(), of_process=False)
    plan = planned(["x=vfs_read%return"], [argument(2), tid], fexit=fexit)
    kinds = {str(attachment.point).partition("/")[0] for attachment in plan.attachments}
    assert kinds == ({"fentry", "fexit"} if fexit else {"kprobe", "kretprobe"})
    hits, unentered = run(plan, [program])
    sevens = [(result, tid) for result, count, tid in hits if count == 7]
    assert len(set(sevens)) == len(sevens) == 40 and {result for result, _ in sevens} == {7}
    assert all(result <= count for result, count, _ in hits) and not unentered
