"""What an instruction can refer to before it has a number.

These are tuples, so two of different kinds can compare equal: tell them apart with isinstance.
"""

from __future__ import annotations

from bpfload.tuples import NamedTuple

# A helper that no kernel has, which gives the number of the thread's Python stack. The planner
# puts a call of the walker in its place, which takes so many bytes of the stack on Linux 6.1.
PYTHON_STACK, WALKER_STACK_SIZE = 0x7079, 160
# The maps from a cgroup's id to one of its names, by the built-in that gives that name.
CGROUP_TABLES = {name: f"bpfload.{name}s" for name in ("container", "pod", "namespace", "unit")}


class Label:
    """A place to jump to. Labels are equal only to themselves; the name is for listings."""

    __slots__ = ("name",)

    def __init__(self, name: str = "") -> None:
        self.name = name

    def __repr__(self) -> str:
        return f"Label({self.name!r})"


class FunctionRef(NamedTuple):
    """A BPF function: called, or loaded as a callback."""

    name: str


class MapRef(NamedTuple):
    name: str


class MapValueRef(NamedTuple):
    """An address inside a one-entry array, such as a global variable."""

    map: str
    offset: int = 0
    variable: str = ""


class ExternRef(NamedTuple):
    """A `__kconfig` or `__ksym` name. Linking replaces it."""

    name: str
    offset: int = 0


class KernelRef(NamedTuple):
    """A kfunc or typed ksym. `btf_id` is None where the target could not be asked."""

    name: str
    btf_id: int | None
    module: str | None = None


class CoreRef(NamedTuple):
    """A CO-RE relocation, in terms of the object's own BTF. Linking replaces it."""

    kind: int
    type_id: int
    access: str


class Poison(NamedTuple):
    """Stands for what could not be linked. It is an error only if the verifier reaches it."""

    what: str
    cause: str
    remedy: str


Ref = Label | FunctionRef | MapRef | MapValueRef | ExternRef | KernelRef | CoreRef | Poison
