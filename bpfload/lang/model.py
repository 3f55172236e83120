"""A probe as the user defines it, and the sites that it resolves to."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal

from bpfload.errors import ResolveError
from bpfload.lang.missing import Absent, Reason
from bpfload.lang.nodes import node
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:  # an object without definitions is loaded without the language
    from bpfload.lang.ir import AtEntry, Source
    from bpfload.lang.syntax import Node
    from bpfload.lang.types import SourceType

KEY_ROOM = 256  # bytes for all the strings in one key, and for the contents of each other value
MAX_ARGUMENTS = 64  # each has a bit in the word that says which are missing


@node
class ProbeEvent(NamedTuple):
    """A hook that is known by a name of its own, and not by its place in the code."""

    kind: Literal["tracepoint", "raw_tp", "usdt", "timer"]
    group: str  # a tracepoint's group, or a mark's provider. In a definition it may be a glob
    name: str  # likewise; for a timer, its rate as it was written
    period_ns: int = 0  # of a timer

    def __str__(self) -> str:
        return f"{'usdt:' if self.kind == 'usdt' else ''}{self.group}:{self.name}"

    @property
    def is_in_kernel(self) -> bool:
        return self.kind != "usdt"

    @property
    def has_registers(self) -> bool:
        return self.kind in ("usdt", "timer")


@node
class Where(NamedTuple):
    """Where to probe: a function, a line of a file, an address, or an event."""

    function: str | None = None  # may be a glob
    file: str | None = None  # after a function, it may also be a symbol version
    line: int | None = None  # after a function, it counts from the declaration
    offset: int | None = None
    address: int | None = None
    is_return: bool = False
    text: str = ""
    event: ProbeEvent | None = None

    def __str__(self) -> str:
        return self.text


@node
class Argument(NamedTuple):
    name: str
    expression: Node
    is_named: bool = False  # the user wrote NAME=
    is_number: bool = False  # it is computed with, so text stands for its address
    is_truth: bool = False  # it is only tested, so a container stands for whether it holds anything
    is_key: bool = False  # hits are counted by it, so a pointer stands for what it leads to

    def __str__(self) -> str:
        from bpfload.lang.syntax import Conditional, Operation

        text = str(self.expression)
        text = f"({text})" if isinstance(self.expression, Operation | Conditional) else text
        return f"{self.name}={text}" if self.is_named else text


@node
class Probe(NamedTuple):
    """A parsed probe definition: where to probe, and what to fetch. `str` gives its text back."""

    name: str
    point: Where
    args: tuple[Argument, ...] = ()
    binary: str | None = None  # exec=
    module: str | None = None
    inlines: bool = True
    args_struct: bool = False
    force: bool = False  # use a uretprobe even where it may do harm; in the kernel, no trampoline
    doubtful: bool = False  # give the values that may be wrong, too
    condition: Node | None = None  # after `if`

    def __str__(self) -> str:
        keys = {
            "exec": self.binary,
            "module": self.module,
            "inlines": None if self.inlines else "no",
            "force": "yes" if self.force else None,
            "doubtful": "yes" if self.doubtful else None,
            "args": "struct" if self.args_struct else None,
        }
        prefix = "".join(f"{key}={value};" for key, value in keys.items() if value)
        test = [] if self.condition is None else [f"if {self.condition}"]
        return " ".join([f"{prefix}{self.name}={self.point}", *map(str, self.args), *test])

    @property
    def expressions(self) -> list[Node]:
        """Those of the arguments, and then the condition."""
        arguments = [argument.expression for argument in self.args]
        return arguments if self.condition is None else [*arguments, self.condition]


class Bounds(NamedTuple):
    """How much of a value's contents is copied."""

    string_size: int = 256  # bytes of a text
    list_size: int = 32  # items of a list

    @property
    def room(self) -> int:
        """The bytes that all the texts and lists in one value share."""
        return max(self.string_size * self.list_size // 4, 2 * self.string_size)


USUAL_BOUNDS = Bounds()


class Fetch(NamedTuple):
    """How to get one argument at one site."""

    name: str
    expression: str  # as the user wrote it, without name or cast
    type: SourceType
    source: Source | None  # None where there is no value
    missing: Absent | None = None  # why there is none
    doubt: str = ""  # why the value may be wrong, whether it is given or withheld
    errors: tuple[tuple[str, ResolveError], ...] = ()  # the parts that mean nothing at this site
    warnings: tuple[str, ...] = ()

    @property
    def reason(self) -> str:
        return self.missing.detail if self.missing else ""

    @property
    def location(self) -> str | None:
        """The source for a reader, such as `*(u32 *)(%di + 20)`."""
        return None if self.source is None else str(self.source)

    def withheld(self) -> Fetch:
        """The same, but without a value if that may be wrong."""
        if not self.doubt or self.source is None:
            return self
        return self._replace(source=None, missing=withholding(self.doubt))


def withholding(doubt: str) -> Absent:
    return Absent(Reason.UNCERTAIN, f"{doubt}; doubtful=yes gives it anyway")


class ExitMark(NamedTuple):
    """A place in a function, whose probe notes by which exit the passing call may leave."""

    address: int
    register: str  # with the offset, it gives the stack pointer that the call began with
    offset: int
    number: int


class Site(NamedTuple):
    """One address that a probe resolves to, and how to fetch each argument there."""

    function: str
    address: int  # as the ELF file or kallsyms has it; 0 if unknown
    file: str | None = None
    line: int | None = None
    is_return: bool = False
    fetches: tuple[Fetch, ...] = ()
    # In a program: the binary's path as we can open it, and the offset in that file.
    binary: str | None = None
    file_offset: int = 0
    # The symbol that holds the address. In the kernel, attach there, unless the name is not
    # unique: then `kernel_address` is the run-time address.
    symbol: str | None = None
    symbol_offset: int = 0
    kernel_address: int = 0
    module: str | None = None
    # For an inlined copy: the function that calls it in the source, and where.
    caller: str | None = None
    call_file: str | None = None
    call_line: int | None = None
    force: bool = False  # as for Probe
    loop_head: int = 0  # the file offset of its function, if a loop there is not to count as calls
    kept: tuple[AtEntry, ...] = ()  # at a return: what the call's entry is to keep for it
    marks: tuple[ExitMark, ...] = ()  # at a return: the probes that tell which one it is
    by_fentry: bool = False  # fentry gives all that is wanted here, and is to replace the kprobe
    may_sleep: bool = False  # its program is sleepable, so a read may wait for a page
    # The reasons why its probe may fire less often than the source runs there, and more often.
    may_be_short: tuple[str, ...] = ()
    may_be_over: tuple[str, ...] = ()
    event: ProbeEvent | None = None  # then `function` is the event's whole name
    owner: str = ""  # the probe that it is charged to, where one program serves several
    semaphore: int = 0  # of a USDT mark: the file offset of its count of tracers
    condition: Fetch | None = None  # there is a hit only where this is neither 0 nor missing

    @property
    def is_kprobe(self) -> bool:
        """It is in the kernel's code, and no return."""
        return not (self.binary or self.event or self.is_return)

    @property
    def all_fetches(self) -> tuple[Fetch, ...]:
        """The arguments, and then the condition."""
        return (*self.fetches, self.condition) if self.condition else self.fetches

    def __str__(self) -> str:
        if self.event and self.event.is_in_kernel:
            return self.function
        place = f"{self.address:#x}"
        if self.symbol:
            place = self.symbol + (f"+{self.symbol_offset}" if self.symbol_offset else "")
        if self.event:
            return f"{self.function} (at {place})"
        return f"{self.function} (inlined at {place})" if self.caller else place

    @property
    def label(self) -> str:
        """As `str`, for people: a name is not mangled, and its line tells overloads apart."""
        if not (self.symbol or "").startswith(("_Z", "_R")):
            return str(self)
        from bpfload.formats.elf.demangle import demangle

        plain = str(self._replace(symbol=demangle(self.symbol or "")))
        if self.caller or self.symbol_offset or not (self.file and self.line):
            return plain
        return f"{plain} at {self.file.rpartition('/')[2]}:{self.line}"


class SiteWarning(NamedTuple):
    """A warning about one site. Those that differ only in `where` are given as one."""

    what: str
    where: str = ""  # the function that holds an inlined copy
    is_short: bool = False  # hits may be missed
    is_over: bool = False  # there may be hits that the source does not have


class Resolution(NamedTuple):
    """Every site has the same arguments in the same order, though their types may differ."""

    sites: tuple[Site, ...]
    warnings: tuple[str, ...] = ()
    assumptions: tuple[str, ...] = ()  # what could not be learned from the target


def listed(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more
