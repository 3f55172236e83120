"""An object's global variables, read and written while its programs run."""

from __future__ import annotations

import ctypes
from collections.abc import Iterator, Mapping
from typing import Any, TypeVar

from bpfload._native import add_atomically
from bpfload.errors import KernelError, UsageError, suggest, within
from bpfload.kernel.linux.refusals import ENOTSUPP
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.lang import codec
from bpfload.objects.spec import VariableSpec

T = TypeVar("T")
_ONLY_KEY = bytes(4)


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
        file, span = self._files[spec.map], slice(spec.offset, spec.offset + spec.size)
        try:
            data = file.memory()[span]
        except KernelError as error:
            if error.errno != ENOTSUPP:
                raise
            data = (file.lookup(_ONLY_KEY) or b"")[span]  # the section holds a lock, or the like
        return codec.decode(spec.type, data)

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
            data = codec.encode(spec.type, value, spec.size)
            # Storing the whole section instead would undo what programs write meanwhile.
            file.memory()[spec.offset : spec.offset + len(data)] = data

    def add(self, name: str, amount: int) -> None:
        """Add to a number of 64 bits, and lose nothing that programs add meanwhile."""
        spec = self._specs[name]
        word = ctypes.c_uint64.from_buffer(self._files[spec.map].memory(), spec.offset)
        add_atomically(ctypes.addressof(word), amount)

    def __iter__(self) -> Iterator[str]:
        return iter(self._specs)

    def __len__(self) -> int:
        return len(self._specs)
