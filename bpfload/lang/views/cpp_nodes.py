"""Walks the nodes of C++'s lists, hash tables and trees, in the order of their iterators."""

from __future__ import annotations

from bpfload.lang import ir
from bpfload.lang.ir import Assign, Buffer, Const, DirectLoad, Local, Store, Value, binary
from bpfload.lang.lowering import copying_or_zeros
from bpfload.lang.views.contents import DAMAGED, NodeWalk, is_nonzero
from bpfload.tuples import NamedTuple

MOST_OF_A_TREE = 255  # items. The verifier follows each step, of which an item takes two
_MOST_OF_A_SHORT_WALK = 24


class TreeLinks(NamedTuple):
    """The offsets of a node's pointers."""

    left: int
    right: int
    parent: int


def along_chain(first: Value, next_at: int, item_at: int, most: int, length: Value) -> NodeWalk:
    node, here = Local("the next node"), Local("the node")
    step = Assign(here, node), Assign(node, ir.Load(binary("+", here, next_at), 8, True))
    return NodeWalk((Assign(node, first),), lambda _: ir.Computed(step, binary("+", here, item_at)))


def through_tree(
    leftmost: Value, links: TreeLinks, item_at: int, most: int, length: Value
) -> NodeWalk:
    """One loop notes where the first items are. Each step follows one edge, and has no branch."""
    mask = (1 << most.bit_length()) - 1
    nodes = Buffer("the nodes in order", 8 * (mask + 1), is_opaque=True)
    copy = Buffer("the node's links", max(links) + 8, is_opaque=True)
    state = Buffer("the state of the walk", 40, is_opaque=True)  # so that all paths look alike
    node, before, count, wanted, is_sound = (
        DirectLoad(binary("+", state, at)) for at in range(0, state.size, 8)
    )
    left, right, parent = (DirectLoad(binary("+", copy, at)) for at in links)
    descends, visits = Local("whether to go left"), Local("whether it is next")

    def put(place: DirectLoad, value: Value) -> Store:
        return Store(place.address, 8, value, state.name)

    def noted(number: Value) -> Value:
        return binary("+", binary("<<", binary("&", number, mask), 3), nodes)

    def came_from(link: Value) -> Value:
        return _no(is_nonzero(binary("^", before, link)))

    def either(choice: Value, then: Value, otherwise: Value) -> Value:
        return binary("^", binary("*", binary("^", then, otherwise), choice), otherwise)

    is_done = binary("&", came_from(right), is_nonzero(right))
    is_linked = binary("|", binary("|", came_from(parent), came_from(left)), is_done)
    onward = either(descends, left, either(binary("&", visits, is_nonzero(right)), right, parent))
    is_wanted = binary(">>", binary("-", count, wanted), 63)
    # A short walk idles to its end, which spares the verifier a branch in each step.
    leaving = ir.If(is_wanted, "whether a node is still wanted", (), (ir.Leave("the walk"),))
    is_right = binary("|", binary("&", is_linked, is_nonzero(parent)), _no(is_wanted))
    step: ir.Statements = (
        *([leaving] if most > _MOST_OF_A_SHORT_WALK else []),
        copying_or_zeros(copy, copy.size, node),  # every true node has a parent
        put(is_sound, binary("&", is_right, is_sound)),
        Assign(descends, binary("&", came_from(parent), is_nonzero(left))),
        Assign(visits, _no(binary("|", is_done, descends))),
        Store(noted(count), 8, node, nodes.name),
        put(count, binary("+", binary("&", is_wanted, visits), count)),
        Assign(visits, onward),
        put(before, node),
        put(node, visits),
    )
    # It passes an edge twice at most, and the way down to the last item is short in such a tree.
    steps = 2 * most + 2 * most.bit_length() + 4
    walk = (
        ir.Allot(copy),
        ir.Allot(state),
        put(node, leftmost),
        put(before, Const(0)),
        put(count, Const(0)),
        put(is_sound, Const(1)),
        put(wanted, either(binary(">>", binary("-", length, most), 63), length, Const(most))),
        ir.Block("the walk", (ir.Repeat(Local("the step"), steps, step),)),
        # Another thread may have turned the tree meanwhile.
        ir.Require(is_sound, DAMAGED),
        ir.Require(binary(">=", count, wanted), DAMAGED),
    )
    return NodeWalk(
        (ir.Allot(nodes), ir.Block("", walk)),
        lambda number: binary("+", DirectLoad(noted(number)), item_at),
    )


def _no(truth: Value) -> Value:
    return binary("^", truth, 1)
