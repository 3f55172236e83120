"""Types as NumPy dtypes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from bpfload.errors import UnsupportedError
from bpfload.lang import decoding
from bpfload.lang.types import SourceType

try:
    import numpy
except ImportError:
    raise UnsupportedError("arrays need NumPy", remedy="pip install 'bpfload[numpy]'") from None

if TYPE_CHECKING:
    from numpy.typing import NDArray


def dtype(type_: SourceType) -> numpy.dtype[Any]:
    """NumPy has no bitfields, so those are left out."""
    decoding.decoder(type_)  # refuses types that contain themselves
    try:
        found: numpy.dtype[Any] = type_.once("dtype", lambda: numpy.dtype(_describe(type_)))
    except (ValueError, TypeError, OverflowError) as error:
        raise UnsupportedError(f"NumPy cannot hold {type_}", str(error)) from None
    return found


def view(data: bytes, element: numpy.dtype[Any]) -> NDArray[Any]:
    array = numpy.frombuffer(data, element)
    if not _has_text(element):
        return array
    array = array.copy()
    _cut_text(array)
    return array


def _has_text(element: numpy.dtype[Any]) -> bool:
    fields = (element.base[name] for name in element.base.names or ())
    return element.base.kind == "S" or any(map(_has_text, fields))


def _cut_text(array: NDArray[Any]) -> None:
    """Clear what follows each string's NUL: NumPy would take those stale bytes for text."""
    for name in array.dtype.names or ():
        _cut_text(array[name])
    if array.dtype.kind == "S":
        letters: NDArray[Any] = array.view(numpy.dtype((numpy.uint8, array.dtype.itemsize)))
        letters *= numpy.logical_and.accumulate(letters != 0, axis=-1)


def _describe(type_: SourceType) -> Any:
    size = type_.size
    if type_.is_composite:
        members = [m for m in decoding.members(type_) if m.type.size and not m.bit_size]
        return {
            "names": [member.name for member in members],
            "formats": [dtype(member.type) for member in members],
            "offsets": [decoding.start_of(member) for member in members],
            "itemsize": size,
        }
    if type_.kind == "array":
        return f"S{size}" if type_.is_text else (dtype(type_.target), type_.length)
    if decoding.float_layout(type_):
        return f"f{size}"
    if type_.is_integer and size in decoding.NUMBER_CODES:
        return "?" if type_.kind == "bool" else f"{'i' if type_.signed else 'u'}{size}"
    return f"V{size}"
