"""Views of the C++ standard library's types, as libstdc++ and libc++ lay them out.

Members are searched for by name, as each release wraps them in other bases and pairs. Where a
function takes two names, the first is libstdc++'s and the second libc++'s.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from functools import partial

from bpfload.errors import ResolveError
from bpfload.lang import access, ir
from bpfload.lang.access import Object
from bpfload.lang.ir import Const, Value, binary
from bpfload.lang.locations import InMemory
from bpfload.lang.types import MAX_DEPTH, SourceType, array_of, integer
from bpfload.lang.views.contents import (
    BIT,
    Alternative,
    Alternatives,
    Components,
    Contents,
    Elements,
    Nodes,
    TextRun,
    TypeView,
    address,
    checked,
    checked_length,
    in_memory,
    number,
    overlaid,
    unknown_layout,
)
from bpfload.lang.views.cpp_nodes import MOST_OF_A_TREE, TreeLinks, along_chain, through_tree

_WORD, _BYTE = integer(8), integer(1)
_ENCODINGS = {1: "", 2: "utf-16-le", 4: "utf-32-le"}
_CHARACTERS = {"char": 1, "char8_t": 1, "char16_t": 2, "char32_t": 4, "wchar_t": 4}
_NO_EXTENT = (1 << 64) - 1  # std::dynamic_extent
_SIZE_PAIRS = "__pair3_", "__p2_", "__size_alloc_"
_OF_NODES = (
    "list", "map", "multimap", "set", "multiset",
    "unordered_map", "unordered_multimap", "unordered_set", "unordered_multiset",
)  # fmt: skip
_NODE_TYPES = (
    "std::_List_node", "std::_Rb_tree_node", "std::_Hash_node",
    "std::__list_node", "std::__tree_node", "std::__hash_node",
)  # fmt: skip
_KEYED_VALUES = "__value_type<", "__hash_value_type<"  # in which libc++ wraps a map's pairs
_NEXT = "_M_next", "_M_nxt", "__next_"
_OLD_HEADER = 24  # bytes in front of a shared string's text: its length, capacity and owners


def view_of(type_: SourceType) -> TypeView | None:
    return _VIEWS.get(type_.template.removeprefix("std::"))


def _string(string: Object) -> Contents:
    """Its layout is part of the library's ABI. clang leaves it out of the debug info."""
    type_ = string.type
    character = re.match(r"basic_string<(\w+), .*std::(\w+::)?allocator<\1> ?>", type_.tag)
    width = _CHARACTERS.get(character[1], 0) if character else 0
    if not width and type_.arguments and isinstance(unit := type_.arguments[0], SourceType):
        width = unit.size
    if width not in _ENCODINGS:
        raise unknown_layout(type_)
    if character and type_.scopes == ("std",):
        start, length = _shared_string(string)
    elif type_.scopes[-1] == "__cxx11":
        start, length = _gnu_string(string if character else _find(string, "_M_p"), width)
    elif character and _has_usual_order(string):
        start, length = _llvm_string(string, width)
    else:
        raise unknown_layout(type_)

    def is_ended(size: Value) -> Value:
        return binary("==", ir.Load(binary("+", start, size), width, True), 0)

    return TextRun(start, checked(binary("*", length, width), is_ended), _ENCODINGS[width])


def _gnu_string(words: Object, width: int) -> tuple[Value, Value]:
    """A pointer, a length, and then the text itself if it is short, or else its capacity."""
    start, length, capacity = (overlaid(words, _WORD, at) for at in (0, 8, 16))
    room: Value = number(capacity)
    if not ir.gap_in(inside := address(capacity)):
        room = ir.Choice(binary("==", number(start), inside), Const(15 // width), room)
        return number(start), checked_length(number(length), room)
    return number(start), checked_length(number(length))


def _shared_string(string: Object) -> tuple[Value, Value]:
    """The form of libstdc++ before C++11, which -D_GLIBCXX_USE_CXX11_ABI=0 still gives."""
    start = number(overlaid(string, _WORD))
    length, capacity = (
        number(in_memory(string, _WORD, binary("-", start, _OLD_HEADER - at))) for at in (0, 8)
    )
    return start, checked_length(length, capacity)


def _llvm_string(string: Object, width: int) -> tuple[Value, Value]:
    """With its lowest bit set: capacity, length and pointer. Else a byte of length, and text."""
    capacity, length, start = (number(overlaid(string, _WORD, at)) for at in (0, 8, 16))
    first = number(overlaid(string, _BYTE))
    is_long = binary("&", first, 1)
    short = checked_length(binary(">>", first, 1), Const(23 // width - 1))
    return (
        ir.Choice(is_long, start, binary("+", address(string), width)),
        ir.Choice(is_long, checked_length(length, capacity), short),
    )


def _has_usual_order(string: Object) -> bool:
    """libc++'s unstable ABI, which has another namespace, puts the pointer first."""
    if not string.type.members:
        return string.type.scopes[-1] == "__1"
    return _find(_find(string, "__l"), "__data_").start > string.start


def _string_view(view: Object) -> Contents:
    start = _find(view, "_M_str", "__data_", "__data")
    length, width = _find(view, "_M_len", "__size_", "__size"), start.type.target.size
    if width not in _ENCODINGS:
        raise unknown_layout(view.type)
    size = binary("*", checked_length(number(length)), width)
    return TextRun(number(start), size, _ENCODINGS[width])


def _vector(vector: Object) -> Contents:
    if vector.type.tag.startswith("vector<bool,"):
        return _bit_vector(vector)
    first = _find(vector, "_M_start", "__begin_")
    if first.type.kind != "pointer" or not first.type.target.size:
        raise unknown_layout(vector.type)
    start, end, limit = (number(overlaid(first, _WORD, at)) for at in (0, 8, 16))
    item = first.type.target

    def length(begin: Value) -> Value:
        # Optimised code may keep no capacity.
        room = None if ir.gap_in(limit) else binary("-", limit, begin)
        size = checked_length(binary("-", end, begin), room)
        whole = checked(size, lambda n: binary("==", binary("%", n, item.size), 0))
        return binary("/", whole, item.size)

    return Elements(item, start, ir.let(start, length))


def _bit_vector(vector: Object) -> Contents:
    if vector.type.member("_M_impl"):
        start, end = (_find(vector, name) for name in ("_M_start", "_M_finish"))
        words = binary("-", number(end, "_M_p"), first := number(start, "_M_p"))
        bits = binary("+", binary("*", words, 8), number(end, "_M_offset"))
    else:
        first, bits = number(_find(vector, "__begin_")), number(_find(vector, "__size_"))
    return Elements(BIT, first, checked_length(bits))


def _array(array: Object) -> Contents:
    if re.search(r", 0(UL)?>$", array.type.tag):
        return Components(())
    found = _find(array, "_M_elems", "__elems_")
    if found.type.target.is_char:  # it is a list like any other, and need hold no text
        return overlaid(found, array_of(integer(1, found.type.target.signed), found.type.length))
    return found


def _span(span: Object) -> Contents:
    start = _find(span, "_M_ptr", "__data_", "__data")
    extent = (*span.type.arguments, None, None)[1]
    if isinstance(extent, int) and extent % (1 << 64) != _NO_EXTENT:
        return Elements(start.type.target, number(start), Const(extent), extent)
    length = _find(span, "_M_extent_value", "__size_", "__size")
    return Elements(start.type.target, number(start), checked_length(number(length)))


def _initializer_list(items: Object) -> Contents:
    start, length = _find(items, "_M_array", "__begin_"), _find(items, "_M_len", "__size_")
    return Elements(start.type.target, number(start), checked_length(number(length)))


def _optional(optional: Object) -> Contents:
    is_set, value = (
        _find(optional, "_M_engaged", "__engaged_"),
        _find(optional, "_M_value", "__val_"),
    )
    nothing = Alternative("nullopt", is_false=True)
    return Alternatives(number(is_set), {0: nothing, 1: Alternative("value", value)})


def _variant(variant: Object) -> Contents:
    index, union = _find(variant, "_M_index", "__index"), _find(variant, "_M_u", "__data")
    types = variant.type.arguments or _union_members(union.type)
    cases: dict[int | None, Alternative] = {
        (1 << 8 * index.type.size) - 1: Alternative("valueless")
    }
    for tag, type_ in enumerate(types):
        if not isinstance(type_, SourceType):
            raise unknown_layout(variant.type)
        is_empty = type_.template == "std::monostate"
        held = None if is_empty else overlaid(union, type_)
        cases[tag] = Alternative("monostate" if is_empty else str(tag), held)
    if len(cases) == 1:
        raise unknown_layout(variant.type)
    return Alternatives(number(overlaid(index, integer(index.type.size))), cases)


def _union_members(union: SourceType) -> list[SourceType | int]:
    """gcc may leave a template's pack of types empty. Each level of the union names one."""
    found: list[SourceType | int] = []
    while (first := union.member("_M_first")) and len(found) < MAX_DEPTH**2:
        rest = union.member("_M_rest")
        if not (rest and first.type.arguments):
            raise unknown_layout(union)
        found.append(first.type.arguments[0])
        union = rest.type
    return found


def _pair(pair: Object) -> Contents:
    names = "first", "second"
    return Components([access.referent(access.member_named(pair, n)) for n in names], names)


def _tuple(whole: Object) -> Contents:
    """Each item is in a base of its own, whose first argument is the item's number."""
    items: dict[int, Object] = {}
    for holder in _levels(whole, lambda holder: not _place_in_tuple(holder.type)):
        if place := _place_in_tuple(holder.type):
            data = [m for m in holder.type.members if not m.is_base] or holder.type.members
            if not data:
                raise unknown_layout(holder.type)
            items[int(place[1])] = access.referent(access.part(holder, data[0]))
    if sorted(items) != [*range(len(items))] or (not items and whole.type.tag != "tuple<>"):
        raise unknown_layout(whole.type)
    return Components([items[place] for place in sorted(items)])


def _place_in_tuple(type_: SourceType) -> re.Match[str] | None:
    return re.match(r"(?:_Head_base|__tuple_leaf)<(\d+)", type_.tag)


def _unique_pointer(owner: Object) -> Contents:
    if not owner.type.member("_M_t"):
        inner = _find(owner, "__ptr_")
        return inner if inner.type.kind == "pointer" else _find(inner, "__value_")
    tuples = (each for each in _levels(owner) if each.type.template == "std::tuple")
    items = _tuple(next(tuples, owner))
    assert isinstance(items, Components)
    return items.parts[0]


def _size(nodes: Object) -> Value:
    """Older releases of libc++ keep it as the first of a pair."""
    size = _find(nodes, "_M_node_count", "_M_element_count", "_M_size", "__size_", *_SIZE_PAIRS)
    return checked_length(number(overlaid(size, _WORD)))


def _only_size(nodes: Object) -> Contents:
    """This is what expressions see of a tree, a hash table or a linked list."""
    return Components([nodes.computed(_WORD, _size(nodes))], ["size"])


def _items_or_size(nodes: Object) -> Contents:
    """The debug info may only declare the type of a node, or of its item."""
    try:
        return _items(nodes)
    except ResolveError:
        return _only_size(nodes)


def _items(nodes: Object) -> Nodes:
    node = Object(_node_type(nodes), InMemory(Const(0), True), user=True)

    def offset(*names: str) -> int:
        return _find(node, *names).start // 8

    held = _find(node, "_M_storage", "__value_")
    item = next(iter(held.type.arguments), None) if node.type.member("_M_storage") else held.type
    if isinstance(item, SourceType) and item.tag.startswith(_KEYED_VALUES):
        item = _find(overlaid(held, item), "__cc_", "__cc").type
    if not isinstance(item, SourceType) or not item.size or item.kind == "opaque":
        raise unknown_layout(node.type)
    size, item_at = _size(nodes), held.start // 8
    if "tree" not in node.type.tag.partition("<")[0]:
        first = number(_find(nodes, *_NEXT))
        return Nodes(item, size, partial(along_chain, first, offset(*_NEXT), item_at))
    links = TreeLinks(*(offset(f"_M_{name}", f"__{name}_") for name in TreeLinks._fields))
    first = number(_find(nodes, "_M_left", "__begin_node_"))
    return Nodes(item, size, partial(through_tree, first, links, item_at), MOST_OF_A_TREE, True)


def _node_type(nodes: Object) -> SourceType:
    """The container's allocator makes them, and so has their type as an argument."""
    for holder in _levels(nodes, lambda each: each is nodes or not _holds_nodes(each.type)):
        for argument in holder.type.arguments if "allocator" in holder.type.template else ():
            if isinstance(argument, SourceType) and argument.template in _NODE_TYPES:
                return argument
    raise unknown_layout(nodes.type)


def _holds_nodes(type_: SourceType) -> bool:
    return type_.template.removeprefix("std::") in _OF_NODES


def _member(*names: str) -> TypeView:
    return TypeView(lambda whole: _find(whole, *names))


def _referred(wrapper: Object) -> Contents:
    return access.pointee(_find(wrapper, "_M_data", "__f_"))


def _find(whole: Object, *names: str) -> Object:
    """Return the nearest member, at any depth, that has one of these names."""
    for holder in _levels(whole):
        for member in holder.type.members:
            if member.name in names and not member.is_base:
                return access.part(holder, member)
    raise unknown_layout(whole.type)


def _levels(whole: Object, enters: Callable[[Object], bool] = bool) -> Iterator[Object]:
    """Yield an object and the structs within it, nearest first."""
    pending = [whole]
    for holder in pending:
        yield holder
        if len(pending) < MAX_DEPTH**2 and enters(holder):
            pending += [access.part(holder, m) for m in holder.type.members if m.type.is_composite]


_VIEWS = {
    **dict.fromkeys(_OF_NODES, TypeView(_only_size, owns=True, shown=_items_or_size, length=_size)),
    "basic_string": TypeView(_string, owns=True),
    "basic_string_view": TypeView(_string_view),
    "vector": TypeView(_vector, owns=True),
    "array": TypeView(_array),
    "span": TypeView(_span),
    "initializer_list": TypeView(_initializer_list),
    "optional": TypeView(_optional),
    "variant": TypeView(_variant),
    "pair": TypeView(_pair),
    "tuple": TypeView(_tuple),
    "unique_ptr": TypeView(_unique_pointer, owns=True),
    "shared_ptr": _member("_M_ptr", "__ptr_")._replace(owns=True),
    "atomic": _member("_M_i", "_M_p", "_M_fp", "_M_ptr", "__a_value"),
    "reference_wrapper": TypeView(_referred),
    "filesystem::path": _member("_M_pathname", "__pn_"),
}
