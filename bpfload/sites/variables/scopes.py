"""What a name means at a spot: a local variable, a member of `this`, or a global."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from functools import cached_property, partial

from bpfload.errors import ResolveError
from bpfload.formats.dwarf import lists
from bpfload.formats.dwarf.index import DebugInfo
from bpfload.formats.dwarf.lists import LAST_VIEW
from bpfload.formats.dwarf.units import Entry
from bpfload.formats.elf.source_names import last_component
from bpfload.lang.dwarf_types import scope_names
from bpfload.sites import go_convention
from bpfload.sites.positions import position_of
from bpfload.sites.spots import instances
from bpfload.sites.spots.entries import Spot

_CLASSES = ("structure_type", "class_type")
_TAGS = {
    "struct": _CLASSES,
    "class": _CLASSES,
    "union": ("union_type",),
    "enum": ("enumeration_type",),
}
_VARIABLES = ("formal_parameter", "variable")


class Scope:
    def __init__(self, spot: Spot, instance: Entry) -> None:
        self._spot, self._instance = spot, instance

    @cached_property
    def variables(self) -> dict[str, Entry]:
        """The function's own: parameters first, and an inner one in place of what it shadows."""
        return self._declared_in(self._instance)

    @cached_property
    def parameters(self) -> list[Entry]:
        """In the order of the source. Go lists its results too, which are left out."""
        declared = (v for v in _variables(self._instance) if v.tag == "formal_parameter")
        passed = (variable for variable in declared if not go_convention.is_result(variable))
        return [variable for variable in passed if variable.name != go_convention.DICTIONARY]

    def own(self, name: str) -> Entry | None:
        """Find one of the function's variables, or else a parameter by its position, as `arg0`."""
        position = position_of(name)
        if name in self.variables or position is None or position >= len(self.parameters):
            return self.variables.get(name)
        return self.parameters[position]

    def find(self, name: str) -> Entry | None:
        if name in self.variables or self._spot.position.view != LAST_VIEW:
            return self.variables.get(name)
        # A bare address belongs as much to each of the functions that are inlined there.
        inner = instances.innermost(instances.outermost(self._instance), self._spot.address)
        others = (self._declared_in(each) for each in (inner, *instances.enclosing(inner)))
        return next((variables[name] for variables in others if name in variables), None)

    def is_before(self, variable: Entry) -> bool:
        """Whether the spot comes before a local variable's declaration."""
        if variable.tag != "variable" or self._spot.position.view == LAST_VIEW:
            return False
        return self._spot.is_entry or (variable.number("decl_line") or 0) > (self._spot.line or 0)

    def is_on_line_of(self, variable: Entry) -> bool:
        return variable.tag == "variable" and variable.number("decl_line") == self._spot.line

    def _declared_in(self, instance: Entry) -> dict[str, Entry]:
        found: dict[str, Entry] = {}
        blocks = [instance]
        for block in blocks:
            for name, variable in _named(list(_variables(block))):
                if name and not (name in found and self.is_before(variable)):
                    found[name] = variable
            blocks += filter(self._is_open, block.children("lexical_block"))
        return dict(sorted(found.items(), key=lambda item: item[1].tag == "variable"))

    def _is_open(self, block: Entry) -> bool:
        position, spans = self._spot.position, lists.ranges(block)
        if self._spot.is_entry:
            return False
        if any(start <= position.address < end for start, end in spans):
            return True
        if position.view == LAST_VIEW:
            return False
        # A statement may have no code of its own, and so lie outside the ranges of its block.
        listed = (v for v in block.children("variable") if lists.single_location(v) is None)
        is_live = any(
            start <= position < end for v in listed for start, end, _ in lists.locations(v)
        )
        return is_live and (
            not spans or any(start <= position.address <= end for start, end in spans)
        )


def _named(variables: list[Entry]) -> Iterator[tuple[str, Entry]]:
    """clang gives all the members of a parameter pack its name, so they are numbered."""
    if variables and go_convention.is_go(variables[0]):
        named = (variable for variable in variables if not go_convention.is_unnamed(variable))
        yield from ((variable.name.removeprefix("&"), variable) for variable in named)
        return
    names = [v.name if v.tag == "formal_parameter" else "" for v in variables]
    for at, (name, variable) in enumerate(zip(names, variables, strict=True)):
        is_packed = name and names.count(name) > 1
        yield f"{name}_{names[:at].count(name)}" if is_packed else variable.name, variable


def _variables(scope: Entry) -> Iterator[Entry]:
    """In the order of the source, with those that this copy of the scope leaves out."""
    own = {instances.origin_of(variable): variable for variable in scope.children(*_VARIABLES)}
    for declared in instances.origin_of(scope).children(*_VARIABLES):
        yield own.pop(declared, declared)
    yield from own.values()


def find_global(info: DebugInfo, name: str, user: Entry | None, anywhere: bool) -> Entry | None:
    """The variable as the function `user` sees it. It is a declaration if no unit defines it.

    Another file's static is found only with `anywhere`, so that a mistaken name finds nothing.
    """
    if user and go_convention.is_go(user) and (in_go := _go_global(info, name, user)):
        return in_go
    return _remembered(user, (name, anywhere), lambda: _global(info, name, user, anywhere))


def _remembered(
    user: Entry | None, question: object, search: Callable[[], Entry | None]
) -> Entry | None:
    """Functions of one unit and one namespace see the same. Each site of a glob asks again."""
    if user is None:
        return search()
    known: dict[object, Entry | None] = user.unit.memo.setdefault("found by name", {})
    key = question, instances.origin_of(user).unit, *scope_names(user)
    if key not in known:
        known[key] = search()
    return known[key]


def _global(info: DebugInfo, name: str, user: Entry | None, anywhere: bool) -> Entry | None:
    last = last_component(name)
    named = (variable for variable in info.find("variables", last) if variable.name == last)
    defined = [variable for variable in named if instances.is_called(variable, name)]
    if user is not None and "::" not in name:
        defined = _nearest(defined, scope_names(user)) or (defined if anywhere else [])
    home = instances.origin_of(user).unit if user else None
    own = [v for v in defined if instances.origin_of(v).unit is home or _is_beside(v, user)]
    exported = [variable for variable in defined if variable.number("external")]
    if not own and home:
        declared = next((v for v in home.root.children("variable") if v.name == name), None)
        if declared and not (declared.number("external") and exported):
            return declared
    found = own or exported or (defined if anywhere or "::" in name else [])
    # The linker makes one of all the external definitions of a name.
    distinct = {instances.full_name(v) if v in exported else _described(v) for v in found}
    if len(distinct) > 1:
        cause = f"it may be {' or '.join(sorted(distinct)[:4])}"
        raise ResolveError(f"the name {name!r} is ambiguous", cause)
    return next(iter(found), None)


def find_type(info: DebugInfo, name: str, user: Entry | None) -> Entry | None:
    """Find `struct file` or `pid_t` as the function `user` sees it.

    A tag may be left out, and so may the last arguments of a template.
    """
    return _remembered(user, ("type", name), lambda: _type(info, name, user))


def _type(info: DebugInfo, name: str, user: Entry | None) -> Entry | None:
    head, bracket, arguments = name.partition("<")
    tag, _, qualified = head.rpartition(" ")
    last, home = last_component(qualified), instances.origin_of(user).unit if user else None
    for kind in ("typedefs", "types"):
        entries = (
            entry for entry in info.find(kind, last) if _is_named(entry, last, bracket + arguments)
        )
        found = [
            e
            for e in entries
            if e.tag in _TAGS.get(tag, (e.tag,)) and instances.is_called(e, qualified)
        ]
        found = [entry for entry in found if entry.unit is home] or found
        # Each unit has its own copy of a header's type, from the same line.
        if (
            len({(*scope_names(e), e.name, e.own("byte_size"), e.own("decl_line")) for e in found})
            > 1
        ):
            units = sorted({f"{instances.full_name(e)} in {e.unit.root.name}" for e in found})
            raise ResolveError(
                f"the type {name!r} is ambiguous", f"it may be {' or '.join(units[:4])}"
            )
        if found:
            return found[0]
    return None


def _is_named(entry: Entry, name: str, arguments: str) -> bool:
    whole, wanted = entry.name.replace(" ", ""), (name + arguments).replace(" ", "")
    if not arguments:
        return entry.name == name
    return whole == wanted or whole.startswith(wanted.removesuffix(">") + ",")


def find_enum(enumerator: str, user: Entry) -> Entry | None:
    """Find the enum with this member, of those at the top of the function `user` and its unit."""
    function = instances.origin_of(user)
    in_unit = partial(_enum_in, function.unit.root, enumerator)
    return _enum_in(function, enumerator) or _remembered(user, ("enum", enumerator), in_unit)


def _enum_in(scope: Entry, enumerator: str) -> Entry | None:
    for enum in scope.children("enumeration_type"):
        is_visible = not enum.own("enum_class")
        if is_visible and any(each.name == enumerator for each in enum.children("enumerator")):
            return enum
    return None


def _go_global(info: DebugInfo, name: str, user: Entry) -> Entry | None:
    """A variable or constant is of the function's own package, or has its package's name."""
    from bpfload.formats.elf.go_names import package_of

    whole = name if "." in name else f"{package_of(user.name)}.{name}"
    found = [*info.exactly("variables", whole)] or [*info.find("variables", f"*/{whole}")]
    if not found:  # the index has no constants
        package, _, last = whole.rpartition(".")
        units = (u for u in info.units() if f"/{u.root.name}".endswith(f"/{package}"))
        constants = (each for unit in units for each in unit.root.children("constant"))
        found = [
            *{each.name: each for each in constants if each.name.endswith(f".{last}")}.values()
        ]
    if len(found) > 1:
        cause = f"it may be {' or '.join(variable.name for variable in found[:4])}"
        raise ResolveError(f"the name {name!r} is ambiguous", cause)
    return next(iter(found), None)


def _nearest(variables: list[Entry], around: list[str]) -> list[Entry]:
    """Those in the innermost of the namespaces `around` that has any."""
    for depth in range(len(around), -1, -1):
        if found := [variable for variable in variables if scope_names(variable) == around[:depth]]:
            return found
    return []


def _is_beside(variable: Entry, user: Entry | None) -> bool:
    """After link-time optimisation, one unit holds the variables of many files."""
    is_original = "abstract_origin" not in variable.attributes
    return user is not None and variable.unit is user.unit and is_original


def _described(variable: Entry) -> str:
    return f"{instances.full_name(variable)} in {instances.origin_of(variable).unit.root.name}"
