"""What `bpfload step` does: it runs one program in the interpreter, an instruction at a time."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from bpfload import api
from bpfload.asm.insn import Insn
from bpfload.errors import CommandLineError
from bpfload.formats.abi.arch import by_name
from bpfload.formats.elf.file import read_file
from bpfload.formats.elf.headers import is_elf
from bpfload.objects.listing.assembler import listing_name, read_listing
from bpfload.objects.listing.runnable import code_or_object
from bpfload.objects.reader import read_object
from bpfload.objects.source import is_c, is_script
from bpfload.objects.spec import ObjectSpec
from bpfload.tuples import NamedTuple
from bpfload.vm.contexts import pt_regs
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import DEFAULT_LIMIT, Executed, LinkedCode, Machine

if TYPE_CHECKING:
    from bpfload.api.script_step import HandlerCall
    from bpfload.planner.plan import Options
    from bpfload.target import Target
    from bpfload.vm.launch import Launcher


class _Inputs(NamedTuple):
    context: bytes | None
    packet: bytes | None
    registers: Mapping[str, int]
    memory: Mapping[int, bytes]


class _Subject(NamedTuple):
    """One program of an object, at one of its sites."""

    spec: ObjectSpec
    name: str
    site: int
    target: Target
    options: Options


class Execution:
    """One run of a listing's plain code, or of an object's program. Iterating takes its steps.

    program, site  which program to run, and for a probe, which site's prologue
    context        what r1 points to; r2 is its length. In its place: a `packet`, or `registers`
    memory         what the probe_read helpers find at each address
    args           for a script's handler, values by name, such as {"r.size": 9, "task.pid": 7}

    The other options are those of `bpfload.plan`.
    """

    def __init__(
        self,
        source: api.Source,
        target: Target | None = None,
        *,
        program: str | None = None,
        site: int = 0,
        context: bytes | None = None,
        packet: bytes | None = None,
        registers: Mapping[str, int] = {},
        memory: Mapping[int, bytes] = {},
        args: Mapping[str, object] = {},
        limit: int = DEFAULT_LIMIT,
        **options: Any,
    ) -> None:
        self.launcher: Launcher | None = None
        self.handler: HandlerCall | None = None
        self._limit = limit
        found = _read(source, target, options.get("constants"))
        inputs = _Inputs(context, packet, registers, memory)
        is_handler = isinstance(found, ObjectSpec) and bool(found.script)
        if args and not is_handler:
            raise CommandLineError("only a handler takes values by name", remedy="--reg and --poke")
        if is_handler and not (context is None and packet is None):
            raise CommandLineError("a handler's context is made up for it", remedy="--arg")
        if isinstance(found, list):
            if program or any(options.get(name) for name in ("constants", "attach", "tail_calls")):
                what = "the listing is plain code, with no programs or variables to name"
                raise CommandLineError(what)
            self.machine = _started_listing(found, target, inputs)
            return
        subject = _subject(found, program, site, target, options)
        if is_handler:
            self.handler = _handler_call(subject, inputs, args)
            self.launcher, self._steps = self.handler.call.launcher, self.handler.call.start(limit)
        else:
            self.launcher = _started_program(subject, inputs)
        self.machine = self.launcher.machine

    def __iter__(self) -> Iterator[Executed]:
        return self._steps if self.handler else self._plain_steps()

    @property
    def result(self) -> int:
        """Give r0 at the end, after taking any steps that are left."""
        for _ in self:
            pass
        return self.machine.result

    def _plain_steps(self) -> Iterator[Executed]:
        if self.machine.frames:
            yield from self.machine.steps(self._limit)
        if self.launcher:
            self.launcher.finish()


def _started_listing(insns: list[Insn], target: Target | None, inputs: _Inputs) -> Machine:
    machine = Machine(Helpers().table())
    for address, data in inputs.memory.items():
        machine.memory.place("", address, data)
    machine.packet = inputs.packet or b""
    context = inputs.context or machine.packet
    if inputs.registers:
        context = pt_regs(target.arch if target else by_name(), inputs.registers)
    start = machine.memory.allocate("ctx", context).start
    machine.start(LinkedCode("main", insns), start, len(context))
    return machine


def _subject(
    spec: ObjectSpec, program: str | None, site: int, target: Target | None, options: dict[str, Any]
) -> _Subject:
    from bpfload.kernel.host.target import live_target
    from bpfload.vm.launch import choose

    chosen = api.plan_options(spec, "all", **options)
    name = choose(spec, program or next(iter(chosen.only), None)).name
    if name in chosen.skip:
        raise CommandLineError(f"{name} is both to run and to be skipped")
    return _Subject(spec, name, site, target or live_target(), chosen)


def _handler_call(subject: _Subject, inputs: _Inputs, args: Mapping[str, object]) -> HandlerCall:
    from bpfload.api.script_step import HandlerCall

    handler = HandlerCall(*subject, inputs.registers, inputs.memory)
    api.warn_of(handler.call.launcher.plan)
    for text, value in args.items():
        handler.give(text, value)
    return handler


def _started_program(subject: _Subject, inputs: _Inputs) -> Launcher:
    from bpfload.vm.launch import Launcher

    launcher = Launcher(subject.spec, subject.target, subject.options._replace(only=()))
    api.warn_of(launcher.plan)
    for address, data in inputs.memory.items():
        launcher.put(data, address)
    planned = launcher.runnable(subject.name, subject.site)
    if inputs.packet is not None:
        launcher.start(planned, b"", packet=inputs.packet)
    elif inputs.context is not None:
        launcher.start(planned, inputs.context, [len(inputs.context)])
    elif inputs.registers:
        launcher.start(planned, launcher.registers(inputs.registers))
    else:
        launcher.start(planned, launcher.context(subject.name, ()))
    return launcher


def _read(
    source: api.Source, target: Target | None, constants: Mapping[str, object] | None
) -> list[Insn] | ObjectSpec:
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    is_built = path is None or is_c(path) or is_script(path) or path.endswith(".o")
    if path is None or is_built or (path != "-" and is_elf(read_file(path))):
        return api.read(source, arch=target.arch.name if target else None, constants=constants)
    found = code_or_object(read_listing(path), listing_name(path))
    return found if isinstance(found, list) else read_object(found, listing_name(path))
