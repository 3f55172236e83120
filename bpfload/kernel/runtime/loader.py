"""Carries out a plan's first half: its BTF, its maps and its programs."""

from __future__ import annotations

import errno
import os
import re
import struct
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from functools import partial

from bpfload import text
from bpfload.errors import BpfWarning, ResolveError, UsageError, VerifierError, within
from bpfload.formats.abi import arch
from bpfload.formats.abi.bpf import BpfCommand, MapType
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Closeable, Fd, make_room
from bpfload.kernel.linux.refusals import LOCKED_DOWN, explained, privileges, refusal
from bpfload.kernel.runtime import mapfile, nested, pins
from bpfload.kernel.runtime.drop_counters import DropCounters
from bpfload.kernel.runtime.mapfile import MapFile
from bpfload.kernel.runtime.maps import Map, SharedMemory
from bpfload.kernel.runtime.programs import Program, capture_log
from bpfload.kernel.runtime.variables import Named
from bpfload.objects.spec import MapSpec
from bpfload.planner import drops
from bpfload.planner.plan import Plan, PlannedProgram

_NOT_THE_VERIFIER = (errno.EMFILE, errno.ENFILE, errno.ENOMEM, errno.ENOSYS)
_OUR_LICENSE = "Dual BSD/GPL"
_BTF_LOG_SIZE = 1 << 22
_NO_KERNEL_READS = r"(unknown func|cannot use helper) bpf_probe_read(?!_user)"


class Loader(Closeable):
    """Creates a plan's maps at once, and loads programs on request. It owns them all.

    With `pin`, each declared map is pinned in that folder, or taken from it if already there.
    `borrowed` has the maps that others own: the plan's lent maps, and any in place of its own.
    """

    def __init__(
        self,
        plan: Plan,
        *,
        pin: str | os.PathLike[str] | None = None,
        borrowed: Mapping[str, Fd | Map] = {},
    ) -> None:
        self.plan, self.borrowed = plan, dict(borrowed)
        self.maps: Named[Map] = Named("map")
        self.files: dict[str, MapFile] = {}
        self._owned, self._new_pins = ExitStack(), ExitStack()
        self._pin_folder = pin
        self._reused: set[str] = set()
        self._modules: dict[str, Fd] = {}
        self._counters = DropCounters(plan, self.files)
        try:
            self._check_plan()
            make_room(len(plan.maps))
            self._btf = self._load_btf()
            for spec in plan.maps.values():
                if spec.name not in borrowed:
                    self._create(mapfile.sized(spec))
            self._fill()
        except BaseException:
            self.close()
            raise

    def load(self, planned: PlannedProgram) -> Program:
        """What we have added can be the last straw, as for a full stack. It is then left out."""
        try:
            return self._load(planned)
        except VerifierError as error:
            parts, reason = {insn.part for insn in planned.insns}, error.cause or error.what
            if parts.isdisjoint(("timer", "cookie", "drops")):
                raise
        if "timer" in parts:
            return self.load(planned.without("timer"))
        if "cookie" in parts:
            return self.load(planned.asking_for_cookies())
        program = self._load(planned.without("drops"))
        warnings.warn(drops.uncounted(planned.name, reason), BpfWarning, stacklevel=2)
        return program

    def verifier_log(self, planned: PlannedProgram, level: int = 1) -> str:
        """What the verifier says, whether or not it accepts the program."""
        with self._request(planned) as load:
            return capture_log(load, level)

    def keep_pins(self) -> None:
        """Until this is called, closing removes the pins that this loader made."""
        self._new_pins.pop_all()

    def close(self) -> None:
        with self._owned:
            self._new_pins.close()

    def _load(self, planned: PlannedProgram) -> Program:
        with self._request(planned) as load:
            try:
                fd = load()
            except OSError as error:
                log = "" if error.errno in _NOT_THE_VERIFIER else capture_log(load, 1)
                if not log:
                    raise refusal(f"cannot load program {planned.name!r}", error) from None
                from bpfload.planner.diagnose.verifier import explain_rejection

                rejection = explain_rejection(planned, self.plan, log, error.errno or 0)
                if re.search(_NO_KERNEL_READS, log) and privileges().lockdown == "confidentiality":
                    rejection.cause, rejection.remedy = LOCKED_DOWN
                raise rejection from None
        return self._owned.enter_context(Program(planned, fd, self.load))

    def _check_plan(self) -> None:
        if self.plan.target.arch != arch.by_name():
            cause = f"it was made for {self.plan.target.arch.name}"
            raise UsageError("cannot load this plan here", cause, "plan for the running kernel")
        for spec in self.plan.maps.values():
            if spec.type == MapType.STRUCT_OPS:
                from bpfload.planner.struct_ops import check_loadable

                check_loadable(spec, self.plan.scope)

    def _load_btf(self) -> Fd | None:
        if not self.plan.btf:
            return None
        try:
            return self._owned.enter_context(bpf.load_btf(self.plan.btf))
        except OSError as error:
            if error.errno in (*_NOT_THE_VERIFIER, errno.EPERM):
                raise refusal("cannot load the object's BTF", error) from None
        # Most programs work without it, and the verifier will speak for those that do not.
        log = bytearray(_BTF_LOG_SIZE)
        with suppress(OSError):
            return self._owned.enter_context(bpf.load_btf(self.plan.btf, log))
        reason = text.printable(text.c_string(bytes(log)).strip().rpartition("\n")[2])
        message = f"the kernel refused the object's BTF, so it goes without: {reason}"
        warnings.warn(message, BpfWarning, stacklevel=2)
        return None

    def _create(self, spec: MapSpec) -> None:
        module = spec.kernel_value and spec.kernel_value.module
        create = partial(mapfile.create, spec, self._btf, self._module_fd(module) if module else 0)
        if path := self._pin_path(spec):
            fd, was_there = pins.reuse_or_pin(spec, path, create, self._new_pins)
            if was_there:
                self._reused.add(spec.name)
        else:
            fd = create()
        made = self._owned.enter_context(nested.wrap(spec, fd))
        self.files[spec.name] = made._file
        if spec.name not in drops.MAPS:
            self.maps[spec.name] = made
        if isinstance(made, nested.MapOfMaps | nested.RingMap):
            made.counters = self._counters
        if isinstance(made, nested.MapOfMaps):
            made.btf = self._btf
        if isinstance(made, SharedMemory):
            made.types = self.plan.spec.btf

    def _pin_path(self, spec: MapSpec) -> str | None:
        # A dot marks data sections and our own maps. A buffer serves one reader only,
        # and what libbpf's usdt.bpf.h declares describes the sites of one run.
        is_buffer = spec.type in (MapType.RINGBUF, MapType.USER_RINGBUF, MapType.PERF_EVENT_ARRAY)
        is_ours = "." in spec.name or spec.name.startswith("__bpf_usdt_")
        is_state = not (is_ours or is_buffer) and spec.data is None
        if spec.pin_path:
            return spec.pin_path
        if spec.pinned or (self._pin_folder and is_state):
            return pins.path_in(self._pin_folder or pins.DEFAULT_FOLDER, spec.name)
        return None

    def _fill(self) -> None:
        for name, file in self.files.items():
            spec = file.spec
            file.fill(is_new=name not in self._reused)
            for key, value in self.plan.entries.get(name, {}).items():
                file.update(key, value)
            if spec.frozen:
                file.freeze()
            if spec.inner and name not in self._reused:
                for index, inner in spec.slots.items():
                    self.maps[name][index] = self.maps[inner]

    @contextmanager
    def _request(self, planned: PlannedProgram) -> Iterator[Callable[..., Fd]]:
        """The load, ready to be made with or without a log."""
        with within(planned.section), ExitStack() as borrowed:
            attach_fd = self._module_fd(planned.attach_module) if planned.attach_module else 0
            if planned.attach_program_id:
                with explained(f"cannot open program {planned.attach_program_id}"):
                    other = bpf.open_by_id(BpfCommand.PROG_GET_FD_BY_ID, planned.attach_program_id)
                attach_fd = borrowed.enter_context(other).fileno()
            modules = [0, *map(self._module_fd, planned.kfunc_modules)]
            btf = self._btf if planned.func_info else None
            yield partial(
                bpf.load_program,
                planned.name,
                planned.prog_type,
                planned.code(self._map_fd, self._module_fd),
                license=_OUR_LICENSE if planned.is_internal else self.plan.spec.license,
                attach_type=planned.attach_type or planned.member_index,
                flags=planned.flags,
                version=self.plan.spec.version,
                btf_fd=btf.fileno() if btf else 0,
                func_info=planned.func_info if btf else b"",
                line_info=planned.line_info if btf else b"",
                attach_btf_id=planned.attach_btf_id,
                attach_fd=attach_fd,
                fd_array=struct.pack(f"={len(modules)}i", *modules) if modules[1:] else None,
            )

    def _map_fd(self, name: str) -> int:
        return (self.borrowed[name] if name in self.borrowed else self.files[name].fd).fileno()

    def _module_fd(self, module: str) -> int:
        if module not in self._modules:
            with explained(f"cannot open the BTF of module {module!r}"):
                self._modules[module] = self._owned.enter_context(_module_btf(module))
        return self._modules[module].fileno()


def _module_btf(module: str) -> Fd:
    for btf_id in bpf.ids(BpfCommand.BTF_GET_NEXT_ID):
        with suppress(FileNotFoundError), ExitStack() as undo:
            fd = undo.enter_context(bpf.open_by_id(BpfCommand.BTF_GET_FD_BY_ID, btf_id))
            if bpf.kernel_btf_name(fd.fileno()) == module:
                undo.pop_all()
                return fd
    raise ResolveError(f"module {module!r} is not loaded", remedy=f"modprobe {module}")
