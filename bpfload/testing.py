"""Unit tests for BPF programs, in an interpreter: no root, and nothing is attached.

box = Sandbox("opens.bpf.c")
box.call("on_open", dfd=-100, path="/etc/passwd")
assert box.events("events", "struct open_event")[0].path == "/etc/passwd"
"""

from __future__ import annotations

import inspect
import os
import warnings
from collections.abc import Callable, Collection, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any

from bpfload import api, text
from bpfload.asm.builder import Listing
from bpfload.asm.encoding import lay_out, signed
from bpfload.asm.refs import CoreRef
from bpfload.errors import BpfWarning, UsageError, suggest, within
from bpfload.formats.abi.bpf import MapType
from bpfload.formats.btf.types import COMPOSITES, Kind, Type
from bpfload.kernel.host.target import live_target
from bpfload.lang import codec
from bpfload.lang.model import Probe, Site
from bpfload.planner.plan import Options, PlannedProgram
from bpfload.vm.helpers import Helpers
from bpfload.vm.launch import Launcher, choose
from bpfload.vm.machine import DEFAULT_LIMIT, MASK, HelperFunction, LinkedCode, Machine
from bpfload.vm.maps import ARRAYS, SimulatedMap, SimulatedVariables
from bpfload.vm.memory import Fault
from bpfload.vm.task import World

if TYPE_CHECKING:
    from bpfload.api.simulated_script import SimulatedScript
    from bpfload.kernel.attach.gaps import Gap

__all__ = ["Fault", "Sandbox", "World", "run_listing"]

_MAX_VALUES = 3  # r3 to r5


def run_listing(
    listing: Listing | str,
    context: bytes = b"",
    *,
    memory: Mapping[int, bytes] = {},
    limit: int = DEFAULT_LIMIT,
) -> list[int | None]:
    """Run code with r1 = `context` and r2 = its length. Gives r0 to r10, None for those not set.

    `memory` is what the probe_read helpers find at each address.
    """
    if isinstance(listing, str):
        from bpfload.objects.listing.runnable import plain_code

        insns = plain_code(listing)
    else:
        insns = lay_out([listing.function()])
    machine = Machine(Helpers().table())
    for address, data in memory.items():
        machine.memory.place("", address, data)
    start = machine.memory.allocate("ctx", context).start
    machine.run(LinkedCode("listing", insns), start, len(context), limit=limit)
    return machine.registers


class Sandbox:
    """An object's programs and maps. Maps keep their contents from one run to the next.

    `helpers` adds or replaces helpers and kfuncs: each function gets as many of r1 to r5 as it
    has parameters, and gives r0. The other options are those of `bpfload.plan`.
    """

    def __init__(
        self,
        source: api.Source,
        *,
        constants: Mapping[str, object] = {},
        attach: Mapping[str, str] = {},
        tail_calls: Mapping[tuple[str, int], str] = {},
        map_sizes: Mapping[str, int] = {},
        helpers: Mapping[str, Callable[..., int]] = {},
        btf: str | None = None,
        vmlinux: str | None = None,
        arch: str | None = None,
        limit: int = DEFAULT_LIMIT,
    ) -> None:
        spec = api.read(source, arch=arch, constants=constants)
        hooks = {choose(spec, name).name: [hook] for name, hook in attach.items()}
        options = Options(
            constants=constants, attach=hooks, tail_calls=tail_calls, map_sizes=map_sizes,
            results="values",
        )  # fmt: skip
        self._launcher = Launcher(spec, live_target(btf=btf, vmlinux=vmlinux, arch=arch), options)
        self._spec = spec = self._launcher.spec
        for warning in self._launcher.plan.warnings:
            warnings.warn(warning, BpfWarning, stacklevel=2)
        self._machine, self._limit = self._launcher.machine, limit
        self._machine.helpers |= {name: _adapt(function) for name, function in helpers.items()}
        self.world: World = self._launcher.helpers.world
        self.printed: list[str] = self._launcher.helpers.printed
        self.maps: Mapping[str, MutableMapping[Any, Any]] = {
            name: _Entries(found) for name, found in self._machine.maps.items()
        }
        self.variables: MutableMapping[str, Any] = SimulatedVariables(
            spec.variables, self._machine.maps
        )
        self._script: SimulatedScript | None = None
        if spec.script:
            from bpfload.api.simulated_script import SimulatedScript

            self._script = SimulatedScript(self._launcher)
            self.maps = self._script.maps

    @property
    def gaps(self) -> list[Gap]:
        """What has gone wrong in a script's handlers so far, by line, as a session reports it."""
        return self._script.gaps() if self._script else []

    def call(self, program: str, /, *arguments: object, err: int = 0, **named: object) -> Any:
        """Run a program as if its hook had fired with these arguments, and give its result.

        Text and bytes are put in memory and passed by address, except into an array in a struct.
        A program's result is an `int` of C, and a handler's is whatever it returns.
        """
        kind = self._launcher.kind(choose(self._spec, program).name)
        bare, hook = self._launcher.bare(program), kind.hook
        if (
            self._script
            and (context := self._script.context(program, arguments, named)) is not None
        ):
            return self._run(bare, context)
        if isinstance(hook, Probe) and not kind.tail_call_only:
            fetched = self._fetched(program, hook, arguments, named)
            return self._run(bare, self._launcher.registers({}), [err, *fetched])
        if named or err:
            raise UsageError(f"{program} is not a probe", remedy="give its arguments in order")
        return self._run(bare, self._launcher.context(program, list(map(self._word, arguments))))

    def run(
        self,
        program: str,
        /,
        context: bytes = b"",
        *,
        registers: Mapping[str, int] | None = None,
        packet: bytes | None = None,
        site: int = 0,
    ) -> Any:
        """Run a program on a context, on registers or on a packet, and give its result.

        A probe runs with the prologue of `sites(program)[site]`, which fetches its arguments.
        """
        choose(self._spec, program)
        if registers is not None:
            context = self._launcher.registers(registers)
        elif not context and packet is None:
            context = self._launcher.context(program, ())
        return self._run(self._launcher.runnable(program, site), context, packet=packet)

    def sites(self, program: str) -> list[Site]:
        """Where a probe would be placed, by address, with each argument's location there."""
        return [site for site, _ in self._launcher.sites(choose(self._spec, program).name)]

    def put(self, data: bytes | str, at: int | None = None) -> int:
        """Make up memory for the probe_read helpers, and give its address. Text gains a NUL."""
        return self._launcher.put(text.encode(data) + b"\0" if isinstance(data, str) else data, at)

    def new(self, type_name: str, /, **members: object) -> int:
        """Make up a struct, laid out as the programs will read it, and give its address."""
        return self.put(self.pack(type_name, **members))

    def pack(self, type_name: str, /, **members: object) -> bytes:
        """The bytes of a struct of the object or of the kernel. Members left out are zero."""
        return self._encode(self._type(type_name), members)

    def read(self, address: int, size: int) -> bytes:
        """Up to `size` bytes of any memory, for a helper of your own."""
        return self._machine.memory.peek(address, size)

    def write(self, address: int, data: bytes) -> None:
        """Write where a program could, for a helper of your own."""
        self._machine.memory.write(address, data)

    def events(self, map_name: str, type: str | None = None) -> list[Any]:
        """Take the events sent so far. They are bytes, unless a type is given or declared."""
        if self._script and map_name == "events":
            return self._script.take_events()
        if map_name not in self._machine.maps:
            remedy = suggest(map_name, self._machine.maps)
            raise UsageError(f"there is no map {map_name!r}", remedy=remedy)
        found = self._machine.maps[map_name]
        layout = self._type(type) if type else self._launcher.event_type(map_name)
        records, found.queue = found.queue, []
        if layout is None:
            return records
        # A record may end early, inside a string at its tail.
        return [codec.decode(layout, record.ljust(layout.size, b"\0")) for record in records]

    def _run(
        self,
        program: PlannedProgram,
        context: bytes,
        arguments: Collection[int] = (),
        packet: bytes | None = None,
    ) -> Any:
        self._launcher.start(program, context, list(arguments), packet)
        with within(program.name):
            for _ in self._machine.steps(self._limit):
                pass
            self._launcher.finish()
        return self._script.deliver() if self._script else signed(self._machine.result, 32)

    def _fetched(
        self, program: str, probe: Probe, arguments: tuple[object, ...], named: Mapping[str, object]
    ) -> list[int]:
        """What the prologue would leave in r3 to r5."""
        btf, type_id = self._spec.btf, self._spec.functions[program].type_id
        parameters = btf[type_id].target.parameters[2:] if btf and type_id else ()
        if probe.args_struct and not parameters:
            raise UsageError("args=struct needs the function's BTF", remedy="compile with -g")
        names = [argument.name for argument in probe.args]
        if len(arguments) > (len(names) if probe.args_struct else _MAX_VALUES):
            raise UsageError(f"too many arguments for {program}", f"it is {probe}")
        if probe.args_struct:
            members = dict(zip(names, arguments, strict=False)) | dict(named)
            data = self._encode(parameters[0].type.resolved.target, members)
            return [self._launcher.lend("args", data), 0, 0]
        words = [*map(self._word, arguments), *[0] * (_MAX_VALUES - len(arguments))]
        places = {name: index for index, name in enumerate(names[:_MAX_VALUES])}
        places |= {parameter.name: index for index, parameter in enumerate(parameters)}
        for name, value in named.items():
            if name not in places:
                raise UsageError(
                    f"{program} has no argument {name!r}", remedy=suggest(name, places)
                )
            words[places[name]] = self._word(value)
        return words

    def _word(self, value: object) -> int:
        if isinstance(value, str | bytes):
            return self.put(value)
        if not isinstance(value, int) or not -(1 << 63) <= value <= MASK:
            raise UsageError(f"cannot pass {value!r}", remedy="a 64-bit number, text or bytes")
        return value & MASK

    def _encode(self, layout: Type, members: Mapping[str, object]) -> bytes:
        def prepare(name: str, value: object) -> object:
            member = layout.member(name)
            points = member and member.type.resolved.kind == Kind.PTR
            return self._word(value) if points else value

        return codec.encode(layout, {name: prepare(name, v) for name, v in members.items()})

    def _type(self, name: str) -> Type:
        """The object's own, unless CO-RE moves its members to where the kernel has them."""
        own, bare = self._spec.btf, name.removeprefix("struct ").removeprefix("union ").strip()
        kinds = COMPOSITES if bare != name else (*COMPOSITES, Kind.TYPEDEF, Kind.INT)
        found = own.first(bare, *kinds) if own else None
        refs = (insn.ref for function in self._spec.functions.values() for insn in function.insns)
        if not found or any(isinstance(r, CoreRef) and r.type_id == found.id for r in refs):
            kernel = self._launcher.target.btf()
            found = (kernel.first(bare, *kinds) if kernel else None) or found
        if found is None:
            known = [f"struct {t.name}" for t in own.of_kind(Kind.STRUCT) if t.name] if own else []
            remedy = suggest(name, known, f"keep it in the BTF: const {name} *unused;")
            raise UsageError(f"neither the object nor the kernel has {name}", remedy=remedy)
        return found


def _adapt(function: Callable[..., int]) -> HelperFunction:
    parameters = inspect.signature(function).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):
        return lambda m: function(*(value or 0 for value in m.registers[1:6])) or 0
    count = sum(parameter.default is parameter.empty for parameter in parameters)
    return lambda m: function(*map(m.get, range(1, count + 1))) or 0


class _Entries(MutableMapping[Any, Any]):
    """A map, with keys and values as a session's maps have them. A per-CPU map has one value."""

    def __init__(self, found: SimulatedMap) -> None:
        self._map, self._spec = found, found.spec

    def _key(self, key: object) -> bytes:
        return codec.encode(self._spec.key_type, key, self._spec.key_size)

    def __getitem__(self, key: object) -> Any:
        region = self._map.lookup(self._key(key))
        if region is None:
            raise KeyError(key)
        return codec.decode(self._spec.value_type, bytes(region.data))

    def __setitem__(self, key: object, value: object) -> None:
        data = codec.encode(self._spec.value_type, value, self._spec.value_size)
        if error := self._map.update(self._key(key), data):
            cause = f"{os.strerror(-error)}; it holds at most {self._spec.max_entries} entries"
            raise UsageError(f"cannot store {key!r} in {self._spec.name}", cause)

    def __delitem__(self, key: object) -> None:
        if self._map.delete(self._key(key)):
            raise KeyError(key)

    def __iter__(self) -> Iterator[Any]:
        if self._spec.type in ARRAYS:
            return iter(range(self._spec.max_entries))
        return (codec.decode(self._spec.key_type, key) for key in list(self._map.values))

    def __len__(self) -> int:
        return self._spec.max_entries if self._spec.type in ARRAYS else len(self._map.values)

    def __repr__(self) -> str:
        keyless = self._spec.type in (MapType.RINGBUF, MapType.PERF_EVENT_ARRAY)
        return f"<map {self._spec.name}>" if keyless else repr(dict(self))
