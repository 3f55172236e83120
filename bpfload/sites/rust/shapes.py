"""Whether rustc treats a value as one number, as a pair of numbers, or as memory.

Debug info does not say, so this follows rustc's rules of layout as far as all its versions agree.
"""

from __future__ import annotations

from bpfload.lang.types import MAX_DEPTH, Member, SourceType, Variants
from bpfload.tuples import NamedTuple

# The standard library's wrappers of one number that surely lack repr(C), which its atomics have.
_PLAIN_WRAPPERS = (
    "core::num::", "core::time::", "core::cell::", "core::ptr::", "core::pin::", "core::option::",
    "alloc::", "std::io::error::", "(",
)  # fmt: skip


class Scalar(NamedTuple):
    offset: int  # in bytes
    type: SourceType
    is_bit: bool = False  # it is 0 or 1, and the rest of its register may hold anything

    @property
    def is_float(self) -> bool:
        return self.type.kind == "float"


class RustShape(NamedTuple):
    scalars: tuple[Scalar, ...] | None  # one or two, in order; None for memory
    is_sure: bool = True  # if not, it may be the other of the two


_MEMORY = RustShape(None)


def shape_of(type_: SourceType, depth: int = 0) -> RustShape:
    if depth > MAX_DEPTH or type_.kind in ("opaque", "void"):
        return RustShape(None, is_sure=False)
    return type_.once("Rust's shape", lambda: _shape(type_, depth + 1))


def _shape(type_: SourceType, depth: int) -> RustShape:
    if type_.kind == "array":
        return _MEMORY
    if not type_.is_composite:
        is_two_valued = type_.kind == "enum" and {*type_.enumerators} == {0, 1} and type_.size == 1
        return RustShape((Scalar(0, type_, type_.kind == "bool" or is_two_valued),))
    if type_.variants:
        return _fitted(_of_enum(type_.variants, depth), type_)
    fields = _fields(type_)
    if type_.kind == "union" and len(fields) > 1:
        return RustShape(None, is_sure=False)
    shape = _fitted(_joined(fields, depth), type_)
    # With repr(C), which nothing shows, a struct around one number is memory.
    is_wrapper = len(shape.scalars or ()) == 1 and not type_.template.startswith(_PLAIN_WRAPPERS)
    return shape._replace(is_sure=False) if is_wrapper else shape


def _fields(type_: SourceType) -> list[Member]:
    return sorted((m for m in type_.members if m.type.size), key=lambda m: m.bit_offset or 0)


def _joined(fields: list[Member], depth: int) -> RustShape:
    scalars, is_sure = [], True
    for field in fields:
        inner = shape_of(field.type, depth)
        if inner.scalars is None:
            return inner if len(fields) <= 2 else _MEMORY
        start = (field.bit_offset or 0) // 8
        scalars += [each._replace(offset=start + each.offset) for each in inner.scalars]
        is_sure &= inner.is_sure
    return RustShape(tuple(scalars), is_sure) if len(scalars) <= 2 else _MEMORY


def _of_enum(variants: Variants, depth: int) -> RustShape:
    tag, by_tag = variants.tag, variants.by_tag
    fields = {value: _fields(variant.type) for value, variant in by_tag.items()}
    if tag is None:
        return _joined(fields[None], depth) if None in fields else RustShape(None, is_sure=False)
    start = (tag.bit_offset or 0) // 8
    if None in fields:  # the other variants lie in a niche of this one
        if any(others for value, others in fields.items() if value is not None):
            return _MEMORY
        scalars, is_sure = _joined(fields[None], depth)
        widened = (s._replace(is_bit=s.is_bit and s.offset != start) for s in scalars or ())
        return RustShape(scalars and tuple(widened), is_sure)
    first = Scalar(start, tag.type, tag.type.size == 1 and {*by_tag} == {0, 1})
    shapes = [_joined(each, depth) for each in fields.values() if each]
    if any(shape.is_sure and len(shape.scalars or ()) != 1 for shape in shapes):
        return _MEMORY
    if any(len(shape.scalars or ()) != 1 for shape in shapes):
        return RustShape(None, is_sure=all(shape.scalars for shape in shapes))
    held = [shape.scalars[0] for shape in shapes if shape.scalars]
    if len({(each.offset, each.type.size, each.is_float) for each in held}) > 1:
        return _MEMORY
    # Older versions take an enum for memory unless its numbers are of just one kind.
    kinds = {(each.type.kind == "pointer", each.type.signed) for each in held}
    is_sure = len(kinds) <= 1 and all(shape.is_sure for shape in shapes)
    return RustShape((first, *(each._replace(is_bit=False) for each in held[:1])), is_sure)


def _fitted(shape: RustShape, type_: SourceType) -> RustShape:
    """A type that is packed, or aligned more than its numbers ask, is memory."""
    if shape.scalars is None:
        return shape
    end = 0
    for scalar in shape.scalars:
        if scalar.offset != end + -end % (scalar.type.size or 1):
            # Before 1.77, a 128-bit number is aligned to eight bytes.
            return RustShape(None, is_sure=scalar.type.size < 16)
        end = scalar.offset + scalar.type.size
    widest = max((scalar.type.size for scalar in shape.scalars), default=1) or 1
    return shape if type_.size == end + -end % widest else RustShape(None, is_sure=widest < 16)
