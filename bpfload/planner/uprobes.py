"""Checks the uprobes that an object names by symbol or offset, as a definition's are checked."""

from __future__ import annotations

from collections.abc import Sequence

from bpfload.asm.insn import Function, calls_helper
from bpfload.errors import ResolveError, UnsupportedError
from bpfload.formats.abi.helpers import Helper
from bpfload.formats.elf.file import ElfFile
from bpfload.objects.hooks import Uprobe
from bpfload.planner.context import registers_read
from bpfload.planner.notes import Notes
from bpfload.sites.code import harmless, placement, sites
from bpfload.sites.code.hazards import hazard_at, x86_hazard
from bpfload.sites.code.library import NativeFunction, library_of
from bpfload.target import Target

_READS_MEMORY = (
    Helper.probe_read, Helper.probe_read_str, Helper.probe_read_user, Helper.probe_read_user_str,
    Helper.copy_from_user, Helper.copy_from_user_task, Helper.get_stack, Helper.get_stackid,
    Helper.probe_write_user,
)  # fmt: skip


class UprobeChecker:
    def __init__(
        self, program: Sequence[Function], target: Target, notes: Notes, *, is_session: bool = False
    ) -> None:
        self._is_session = is_session
        self._program, self._target, self._notes = program, target, notes

    def checked(self, points: Sequence[Uprobe], are_entries: bool) -> list[Uprobe]:
        """Of several points, those that cannot be probed are left out, with a warning."""
        kept, errors = [], []
        for point in points:
            try:
                kept.append(self._checked(point, are_entries))
            except ResolveError as error:
                errors.append(error)
        if errors and not kept:
            raise errors[0]
        for refusal in errors:
            self._notes.warn(f"{refusal.what}: {refusal.cause}")
        return kept

    def _checked(self, point: Uprobe, is_entry: bool) -> Uprobe:
        try:
            text = library_of(self._target).text(point.path)
        except UnsupportedError:
            return _in_other_code(point, point.is_return or self._is_session)
        address = text.image.elf.address_of(point.file_offset)
        if address is None:
            raise ResolveError(f"cannot probe {point}", "there is no code there", "a function")
        here = NativeFunction(text, address)
        placement.check_boundary(*here)
        if self._is_session:
            self._check_session(here, point.force)
            return point
        if point.is_return:
            sites.check_entry(here)
            return point
        if (
            is_entry
            and self._target.has("bpf_cookie") is not False
            and sites.starts_with_loop(here, self._target)
        ):
            point = point._replace(loop_head=point.file_offset)
        if hazard_at(*here) is None:
            return point
        needs, kernel = self._needs(point), self._target.version()
        safe = placement.safe_address(*here, needs, kernel, force=point.force)
        return point._replace(file_offset=text.offset_of(safe))

    def _check_session(self, function: NativeFunction, force: bool) -> None:
        """A session is the kernel's return probe, which replaces the return address."""
        what, text = f"cannot put a session on {function}", function.text
        remedy = "a uprobe and a uretprobe, which watches the exits"
        if hazard := hazard_at(*function):
            raise ResolveError(
                what, f"it has to be on the first instruction: {hazard.cause}", remedy
            )
        if not harmless.survives_return_probe(text, self._target):
            raise ResolveError(what, "the kernel's return probe would crash the program", remedy)
        if force:
            return
        remedy += "; or force=yes; in front of the binary"
        if sites.starts_with_loop(function, self._target):
            raise ResolveError(what, "it starts with a loop, and each pass would be a call", remedy)
        if not harmless.keeps_to_its_stack(text):
            cause = (
                "the kernel's return probe crashes a program that unwinds or switches stacks,"
                " and this is a library, or has exceptions, long jumps or signal handlers"
            )
            raise ResolveError(what, cause, remedy)

    def _needs(self, point: Uprobe) -> placement.Needs:
        arch = self._target.arch
        registers = registers_read(self._program, arch)
        if point.loop_head or calls_helper(self._program, Helper.get_stack, Helper.get_stackid):
            registers.add(arch.stack_pointer)
        is_pinned = arch.instruction_pointer in registers
        is_pinned |= calls_helper(self._program, Helper.get_func_ip)
        return placement.Needs(registers, calls_helper(self._program, *_READS_MEMORY), is_pinned)


def _in_other_code(point: Uprobe, sees_return: bool) -> Uprobe:
    """In a 32-bit program, whose instructions we cannot follow."""
    what = f"cannot probe {point}"
    if sees_return:
        cause = "its exits cannot be found, and the kernel's return probe could crash it"
        raise ResolveError(what, cause, "a 64-bit build")
    code = ElfFile.open(point.path).data[point.file_offset : point.file_offset + 15]
    if (hazard := x86_hazard(code)) and hazard.kernels:
        raise ResolveError(what, hazard.cause, "another offset")
    return point
