"""Where a program is to run, as a section name or `--attach` says it."""

from __future__ import annotations

from bpfload.lang.model import Probe
from bpfload.lang.nodes import node
from bpfload.tuples import NamedTuple


@node
class Tracepoint(NamedTuple):
    group: str
    event: str

    def __str__(self) -> str:
        return f"{self.group}:{self.event}"


@node
class RawTracepoint(NamedTuple):
    name: str

    def __str__(self) -> str:
        return f"raw_tp/{self.name}"


@node
class BtfHook(NamedTuple):
    """A hook that BTF names. `kind` is its section's name, such as fentry, lsm or iter."""

    kind: str
    name: str
    module: str | None = None
    program_id: int = 0  # a loaded BPF program that holds the function
    map: str | None = None  # what a map iterator walks
    cgroup: str = ""  # the folder that an lsm_cgroup program rules over
    type_id: int = 0  # of one function that a multi link's glob has matched

    def __str__(self) -> str:
        return f"{self.kind}/{self.name}"


@node
class Kprobe(NamedTuple):
    """By symbol and offset; or by `address` alone, where that is not 0."""

    symbol: str
    offset: int = 0
    is_return: bool = False
    address: int = 0
    cookie: int = 0

    def __str__(self) -> str:
        offset = f"+{self.offset:#x}" if self.offset else ""
        return f"{'kretprobe' if self.is_return else 'kprobe'}/{self.symbol}{offset}"


@node
class Ksyscall(NamedTuple):
    name: str
    is_return: bool = False

    def __str__(self) -> str:
        return f"{'kretsyscall' if self.is_return else 'ksyscall'}/{self.name}"


@node
class UprobeByName(NamedTuple):
    binary: str
    symbol: str
    offset: int = 0
    is_return: bool = False
    force: bool = False  # as in Uprobe

    def __str__(self) -> str:
        return f"{'uretprobe' if self.is_return else 'uprobe'}/{self.binary}:{self.symbol}"


@node
class Uprobe(NamedTuple):
    path: str
    file_offset: int
    is_return: bool = False
    semaphore: int = 0  # the file offset of a USDT probe's reference counter
    cookie: int = 0
    # Planning acts on these. The attach layer has no use for them.
    function: str = ""  # its name in the source, for messages
    force: bool = False  # use the kernel's return probe, even where it may do harm
    loop_head: int = 0  # the file offset of its function, if a loop there is not to count as calls
    reads: frozenset[str] | None = None  # the registers that a query's code reads at this site
    moved_by: int = 0  # it lies so many bytes from the place that was asked for, to cost less

    @property
    def named_place(self) -> tuple[str, int]:
        """The file and the offset that were asked for."""
        return self.path, self.file_offset - self.moved_by

    def __str__(self) -> str:
        return f"{'uretprobe' if self.is_return else 'uprobe'}/{self.path}:{self.file_offset:#x}"


@node
class Usdt(NamedTuple):
    binary: str
    provider: str
    name: str

    def __str__(self) -> str:
        return f"usdt/{self.binary}:{self.provider}:{self.name}"


@node
class PerfEvent(NamedTuple):
    """A sampled event such as cpu-clock: `frequency` times a second, or once in `period`."""

    event: str
    frequency: int = 0
    period: int = 0

    def __str__(self) -> str:
        return f"perf_event/{self.event}"


@node
class Socket(NamedTuple):
    """An open socket's fd, or else a packet socket of ours on `interface`."""

    interface: str = ""
    fd: int = -1

    def __str__(self) -> str:
        return f"socket/{self.interface or self.fd}"


@node
class Xdp(NamedTuple):
    interface: str

    def __str__(self) -> str:
        return f"xdp/{self.interface}"


@node
class Tc(NamedTuple):
    interface: str
    egress: bool = False

    def __str__(self) -> str:
        return f"tc/{self.interface}:{'egress' if self.egress else 'ingress'}"


@node
class Cgroup(NamedTuple):
    path: str

    def __str__(self) -> str:
        return f"cgroup/{self.path}"


@node
class OpsMember(NamedTuple):
    """A member of a struct_ops that is a function."""

    map: str
    member: str
    # Planning finds these in the kernel's types.
    offset: int = 0  # in the map's value
    type_id: int = 0  # of the struct
    module: str | None = None
    position: int = 0  # among the struct's members

    def __str__(self) -> str:
        return f"struct_ops/{self.map}.{self.member}"


@node
class Netkit(NamedTuple):
    interface: str  # the primary one, also for a program on its peer

    def __str__(self) -> str:
        return f"netkit/{self.interface}"


@node
class Netfilter(NamedTuple):
    family: str
    chain: str
    priority: int | None = None  # by default the first free one

    def __str__(self) -> str:
        return f"netfilter/{self.family}:{self.chain}"


@node
class NetworkNamespace(NamedTuple):
    path: str

    def __str__(self) -> str:
        return f"netns:{self.path}"


@node
class SocketMap(NamedTuple):
    """The sockets in one of the object's maps. `role` is "msg", or an sk_skb program's."""

    map: str
    role: str

    def __str__(self) -> str:
        return f"sockmap/{self.map}:{self.role}"


@node
class ReusePort(NamedTuple):
    """The sockets that share a port with this one. A `pid` of 0 is the caller's."""

    pid: int
    fd: int

    def __str__(self) -> str:
        return f"sk_reuseport/{self.pid or 'self'}:{self.fd}"


_OnPackets = Socket | Xdp | Tc | Netkit | Netfilter | NetworkNamespace | SocketMap | ReusePort
# One exact place, with no globs or names left to look up. The attach layer takes only these.
Point = (
    Tracepoint | RawTracepoint | BtfHook | Kprobe | Uprobe | PerfEvent | Cgroup | _OnPackets
    | OpsMember
)  # fmt: skip
Hook = Point | Ksyscall | UprobeByName | Usdt | Probe
