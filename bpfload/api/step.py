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
from bpfload.vm.contexts import pt_regs
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import DEFAULT_LIMIT, Executed, LinkedCode, Machine

if TYPE_CHECKING:
    from bpfload.api.script_step import HandlerCall
    from bpfload.target import Target
    from bpfload.vm.launch import Launcher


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
        is_handler = isinstance(found, ObjectSpec) and bool(found.script)
        if args and not is_handler:
            raise CommandLineError("only a handler takes values by name", remedy="--reg and --poke")
        if is_handler and not (context is None and packet is None):
            raise CommandLineError("a handler's context is made up for it", remedy="--arg")
        if isinstance(found, list):
            if program or any(options.get(name) for name in ("constants", "attach", "tail_calls")):
                what = "the listing is plain code, with no programs or variables to name"
                raise CommandLineError(what)
            self.machine = machine = Machine(Helpers().table())
            for address, data in memory.items():
                machine.memory.place("", address, data)
            machine.packet, context = packet or b"", context or packet or b""
            if registers:
                context = pt_regs(target.arch if target else by_name(), registers)
            start = machine.memory.allocate("ctx", context).start
            machine.start(LinkedCode("main", found), start, len(context))
            return

        from bpfload.kernel.host.target import live_target
        from bpfload.vm.launch import Launcher, choose

        chosen = api.plan_options(found, "all", **options)
        name = choose(found, program or next(iter(chosen.only), None)).name
        if name in chosen.skip:
            raise CommandLineError(f"{name} is both to run and to be skipped")
        target = target or live_target()
        if is_handler:
            from bpfload.api.script_step import HandlerCall

            self.handler = HandlerCall(found, name, site, target, chosen, registers, memory)
            self.launcher = self.handler.call.launcher
            self.machine = self.launcher.machine
            api.warn_of(self.launcher.plan)
            for text, value in args.items():
                self.handler.give(text, value)
            self._steps = self.handler.call.start(limit)
            return
        self.launcher = launcher = Launcher(found, target, chosen._replace(only=()))
        self.machine = launcher.machine
        api.warn_of(launcher.plan)
        for address, data in memory.items():
            launcher.put(data, address)
        planned = launcher.runnable(name, site)
        if packet is not None:
            launcher.start(planned, b"", packet=packet)
        elif context is not None:
            launcher.start(planned, context, [len(context)])
        elif registers:
            launcher.start(planned, launcher.registers(registers))
        else:
            launcher.start(planned, launcher.context(name, ()))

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


def _read(
    source: api.Source, target: Target | None, constants: Mapping[str, object] | None
) -> list[Insn] | ObjectSpec:
    path = os.fspath(source) if isinstance(source, str | os.PathLike) else None
    is_built = path is None or is_c(path) or is_script(path) or path.endswith(".o")
    if path is None or is_built or (path != "-" and is_elf(read_file(path))):
        return api.read(source, arch=target.arch.name if target else None, constants=constants)
    found = code_or_object(read_listing(path), listing_name(path))
    return found if isinstance(found, list) else read_object(found, listing_name(path))
