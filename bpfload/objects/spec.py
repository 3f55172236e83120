"""What an object file says. It is frozen, and the same on every host."""

from __future__ import annotations

from collections.abc import Collection, Mapping, Sequence
from typing import TYPE_CHECKING, Any, Literal, Protocol

from bpfload.asm.insn import Function
from bpfload.errors import BpfError
from bpfload.formats.abi.bpf import AttachType, ProgType
from bpfload.formats.btf.table import Btf
from bpfload.formats.btf.types import Type
from bpfload.objects.hooks import Hook
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.lang.model import Site
    from bpfload.target import Target

MISHAPS = "bpfload.mishaps"  # an array of one value, which has a count for each Mishap
EMITTED = "bpfload.emitted"  # the PERF_EVENT_ARRAY that takes a script's events to a recording
UNSENT_STOP = "unsent_stop"  # the kind of a Mishap that is no gap, as the reader makes up for it
KCONFIG = ".kconfig"  # the data section of the externs that a kernel's config fills
MAX_DATA_SIZE = 1 << 30  # of any data section
CONTEXT_TAG = "arg:ctx"  # what __arg_ctx puts on a parameter
BPF_F_RDONLY_PROG, BPF_F_MMAPABLE = 1 << 7, 1 << 10
BPF_F_SLEEPABLE, BPF_F_XDP_HAS_FRAGS = 1 << 4, 1 << 5
TRACING_MULTI = (
    AttachType.TRACE_FENTRY_MULTI,
    AttachType.TRACE_FEXIT_MULTI,
    AttachType.TRACE_FSESSION_MULTI,
)


class SectionKind(NamedTuple):
    """What a section name means."""

    prog_type: ProgType
    attach_type: AttachType | None = None
    flags: int = 0
    hook: Hook | None = None  # None where the name leaves the place out
    tail_call_only: bool = False  # "!"
    optional: bool = False  # "?"
    refusal: BpfError | None = None  # why the name cannot be used; it is raised only on loading
    any_task: bool = False  # it gets no guard


class ProgramSpec(NamedTuple):
    name: str
    section: str
    kind: SectionKind


class KernelValue(NamedTuple):
    """A struct_ops as one kernel lays it out. Only the programs' fds are missing."""

    type: Type  # its bpf_struct_ops_T
    module: str | None
    data: bytes


class MapSpec(NamedTuple):
    name: str
    type: int  # a MapType, or a number newer than this release
    key_size: int = 0
    value_size: int = 0
    max_entries: int = 0
    flags: int = 0
    numa_node: int = 0
    extra: int = 0
    key_type: Type | None = None
    value_type: Type | None = None
    pinned: bool = False  # LIBBPF_PIN_BY_NAME
    inner: MapSpec | None = None  # the shape of the maps that a map of maps holds
    slots: Mapping[int, str] = {}  # index -> the map or program that starts there
    # A data section (.data*, .rodata*, .bss*, .kconfig) is an array of one value.
    # An arena and a struct_ops hold variables too.
    data: bytes | None = None  # its contents; b"" means all zeros
    frozen: bool = False
    pin_path: str = ""  # where bcc's BPF_TABLE_PINNED keeps it
    optional: bool = False  # a struct_ops in a "?" section
    kernel_value: KernelValue | None = None  # in a plan, if the kernel has such a struct_ops


class VariableSpec(NamedTuple):
    name: str
    map: str
    offset: int
    size: int
    type: Type | None = None
    constant: bool = False


class ExternSpec(NamedTuple):
    name: str
    section: Literal[".kconfig", ".ksyms"]
    declaration: Type  # a VAR or a FUNC
    weak: bool = False
    offset: int = 0  # in the .kconfig map


class Variant(NamedTuple):
    """A function that stands for a program at some sites, as it was compiled for those."""

    function: str
    kind: SectionKind
    sites: Sequence[Site]


class Mishap(NamedTuple):
    """Something that can go wrong at one line of a program, which counts how often it does."""

    file: str
    line: int
    kind: str  # as a Gap has it
    message: str  # it follows the count


class Compilable(Protocol):
    """A script. Its types come from the probed code, so it has no code until there is a Target."""

    target: Target | None

    def compiled(self, target: Target, options: Any) -> ObjectSpec: ...


class ObjectSpec(NamedTuple):
    path: str
    programs: Mapping[str, ProgramSpec]
    functions: Mapping[str, Function]  # the programs' own, and their callees
    maps: Mapping[str, MapSpec] = {}
    variables: Mapping[str, VariableSpec] = {}
    externs: Mapping[str, ExternSpec] = {}
    license: str = ""
    version: int = 0
    btf: Btf | None = None
    byte_order: Literal["little", "big"] = "little"
    warnings: tuple[str, ...] = ()
    # For bcc's dialect: the maps that count by its bpf_log2l, each with the member of the key that
    # holds the slot, or "" for the whole key. With None, names say which maps are histograms.
    histograms: Mapping[str, str] | None = None
    # The C type that text output gives a buffer's events, though programs and JSON get bytes.
    shown_as: Mapping[str, str] = {}
    script: Compilable | None = None
    variants: Mapping[str, Sequence[Variant]] = {}  # by program
    mishaps: Collection[Mishap] = ()  # in the order of their counts
    assumptions: tuple[str, ...] = ()
