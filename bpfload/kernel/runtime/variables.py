"""An object's global variables, read and written while its programs run."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from bpfload._native import add_atomically
from bpfload.errors import UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.lang import codec
from bpfload.objects.spec import VariableSpec

T = TypeVar("T")


class UnknownName(UsageError, KeyError):
    """Also a KeyError, as a mapping must raise."""


class Named(dict[str, T]):
    """A dict whose error for a wrong name offers the right ones."""

    def __init__(self, noun: str) -> None:
        super().__init__()
        self._noun = noun

    def __missing__(self, name: str) -> T:
        what = f"there is no {self._noun} named {name!r}"
        raise UnknownName(what, remedy=suggest(str(name), self))


class Variables(Mapping[str, Any]):
    """Reading gives a copy: to change one member, assign the whole variable."""

    def __init__(self, specs: Mapping[str, VariableSpec], files: Mapping[str, MapFile]) -> None:
        self._specs: Named[VariableSpec] = Named("variable")
        self._specs.update({name: spec for name, spec in specs.items() if spec.map in files})
        self._files = files

    def __getitem__(self, name: str) -> Any:
        spec = self._specs[name]
        return codec.decode(spec.type, self._files[spec.map].read(spec.offset, spec.size))

    def __setitem__(self, name: str, value: Any) -> None:
        spec = self._specs[name]
        file = self._files[spec.map]
        if spec.constant or file.spec.frozen:
            raise UsageError(
                f"cannot change {name!r}",
                "it is a constant, and the verifier has relied on its value",
                f"load(..., constants={{{name!r}: ...}})",
            )
        with within(name):
            file.write(spec.offset, codec.encode(spec.type, value, spec.size))

    def add(self, name: str, amount: int) -> None:
        """Add to a number of 64 bits, and lose nothing that programs add meanwhile."""
        spec = self._specs[name]
        add_atomically(self._files[spec.map].address() + spec.offset, amount)

    def address(self, name: str) -> int:
        """The pointer by which programs, and the arena's `read`, know a variable in an arena."""
        spec = self._specs[name]
        if self._files[spec.map].spec.type != MapType.ARENA:
            raise UsageError(f"{name} is not in an arena", remedy="declare it __arena")
        return self._files[spec.map].address() + spec.offset

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)
