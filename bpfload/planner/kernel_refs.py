"""Replaces CO-RE and extern references with what they mean on one kernel."""

from __future__ import annotations

from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property

from bpfload.asm import opcodes as op
from bpfload.asm.encoding import signed
from bpfload.asm.insn import Insn
from bpfload.asm.refs import CoreRef, ExternRef, KernelRef, MapValueRef, Poison
from bpfload.errors import FormatError, RelocationError
from bpfload.formats.btf.compare import essential, types_compatible
from bpfload.formats.btf.types import MAX_DEPTH, Kind, Type
from bpfload.objects.spec import KCONFIG, ExternSpec, ObjectSpec
from bpfload.planner.core import Answer, CoreResolver, Question
from bpfload.planner.kconfig import given_value, kconfig_value
from bpfload.planner.kernel_types import NO_BTF, find_in_kernel, module_tables
from bpfload.planner.notes import Notes
from bpfload.target import Target

# A helper that no kernel has. It is libbpf's number, so that program tags agree.
POISON_HELPER = 0xBAD2310
_FIRST_ABSENT_KFUNC = 2_002_000_000  # likewise; libbpf adds the extern's index
_U64 = (1 << 64) - 1


class KernelRefs:
    def __init__(
        self, spec: ObjectSpec, target: Target, notes: Notes, constants: Mapping[str, object]
    ) -> None:
        self._spec, self._target, self._notes, self._constants = spec, target, notes, constants
        self._kconfig: dict[int, bytes] = {}  # offset -> value, for the externs in use
        self.is_foreign = False  # is the object for a part of the kernel that this one lacks?

    @property
    def kconfig(self) -> dict[int, bytes]:
        """The values by offset. An extern that no program reads needs none, and gives no error."""
        values = {}
        for extern in self._spec.externs.values():
            if extern.section == KCONFIG and extern.offset not in self._kconfig:
                with suppress(RelocationError):
                    values[extern.offset] = self._config_value(extern, Notes()) or b""
        return values | self._kconfig

    def resolved(self, insn: Insn, ref: CoreRef | ExternRef | Poison) -> list[Insn]:
        """Give the instructions that take the place of this one."""
        if isinstance(ref, Poison):
            raise RelocationError(*ref)
        if isinstance(ref, ExternRef):
            return self._extern(insn, ref)
        if ref.kind == Question.LOCAL_TYPE_ID:
            return _patch(insn, Answer("local type id", ref.type_id))
        if self._core is None:
            self._notes.assume(f"CO-RE relocations are left undone: {NO_BTF}")
            return _poison(insn, "a CO-RE relocation cannot be done", NO_BTF, "--btf FILE")
        return _patch(insn, self._core.answer(ref))

    @cached_property
    def _core(self) -> CoreResolver | None:
        local, kernel = self._spec.btf, self._target.btf()
        if local is None or kernel is None:
            return None
        return CoreResolver(local, kernel, lambda: [btf for _, btf in module_tables(self._target)])

    def _extern(self, insn: Insn, ref: ExternRef) -> list[Insn]:
        extern = self._spec.externs.get(ref.name)
        if extern is None:
            raise RelocationError(
                f"{ref.name} is not defined",
                "the object only declares it, and its BTF marks it as neither __ksym nor __kconfig",
                "define it, or link the object that does; for a kernel's name, __ksym and -g",
            )
        if insn.is_call and extern.declaration.kind != Kind.FUNC:
            raise FormatError(f"{ref.name} is called, and is not a function", remedy="rebuild")
        if extern.section == KCONFIG:
            if not 0 <= ref.offset < extern.declaration.size:
                raise RelocationError(f"offset {ref.offset} lies outside {ref.name}")
            return self._configured(insn, extern, ref.offset)
        if extern.declaration.kind == Kind.VAR and extern.declaration.target.resolved.id == 0:
            return self._address(insn, extern, ref.offset)
        if ref.offset:
            cause = "the kernel gives only the start of a typed __ksym"
            raise RelocationError(f"cannot take the address of {ref.name} + {ref.offset}", cause)
        return self._typed(insn, extern)

    def _configured(self, insn: Insn, extern: ExternSpec, offset: int) -> list[Insn]:
        name = extern.name
        if (value := self._config_value(extern, self._notes)) is None:
            cause = "the kernel's config is in neither /boot nor /proc/config.gz"
            self._notes.assume(f"__kconfig {name} is left open: {cause}")
            return _poison(insn, f"__kconfig {name} has no value", cause, f"--set {name}=VALUE")
        self._kconfig[extern.offset] = value
        return [insn._replace(ref=MapValueRef(KCONFIG, extern.offset + offset, name))]

    def _config_value(self, extern: ExternSpec, notes: Notes) -> bytes | None:
        if extern.name in self._constants:
            return given_value(extern, self._constants[extern.name], notes.warn)
        return kconfig_value(extern, self._target, notes.warn)

    def _address(self, insn: Insn, extern: ExternSpec, offset: int) -> list[Insn]:
        name, kallsyms = extern.name, self._target.kallsyms()
        addresses = {symbol.address for symbol in kallsyms.named(name)} if kallsyms else set()
        if kallsyms is None or (addresses and kallsyms.hides_addresses):
            cause = "/proc/kallsyms hides addresses from this user"
            self._notes.assume(f"the address of {name} is left open: {cause}")
            return _poison(insn, f"cannot find {name}", cause, "root, and kernel.kptr_restrict < 2")
        if len(addresses) > 1:
            raise RelocationError(f"__ksym {name} is ambiguous", "several symbols have that name")
        if not addresses:
            return self._absent(insn, extern, "/proc/kallsyms does not list it")
        return [insn._replace(ref=None, imm=addresses.pop() + offset & _U64, why=f"&{name}")]

    def _typed(self, insn: Insn, extern: ExternSpec) -> list[Insn]:
        declared = extern.declaration
        name = essential(extern.name) if declared.kind == Kind.FUNC else extern.name
        if self._target.hook_btf() is None and not extern.weak:
            self._notes.assume(f"{name} is left unresolved: {NO_BTF}")
            return _poison(insn, f"cannot find __ksym {name}", NO_BTF, "a kernel with BTF")
        found = find_in_kernel(self._target, name, declared.kind)
        if found is None and self.is_foreign and not extern.weak:
            return _poison(insn, f"cannot find __ksym {name}", "it is another kernel's", "")
        if found is None:
            if not (extern.weak or self._is_marked_ksym(declared)):
                raise RelocationError(
                    f"{name} is not defined",
                    "the object only declares it, and the kernel has no such function",
                    "link the object that defines it, as in bpfload run a.o b.o",
                )
            return self._absent(
                insn, extern, "the BTF of the kernel and its modules does not have it"
            )
        if not types_compatible(declared.target, found[0].target):
            cause = (
                f"the kernel's is {_signature(found[0])}, and the object's {_signature(declared)}"
            )
            if extern.weak and declared.kind == Kind.FUNC:
                return self._absent(insn, extern, cause)
            raise RelocationError(f"__ksym {name} has another type", cause, "declare the kernel's")
        return [insn._replace(ref=KernelRef(name, found[0].id, found[1]))]

    def _absent(self, insn: Insn, extern: ExternSpec, cause: str) -> list[Insn]:
        name, what = extern.name, f"cannot find __ksym {extern.name}"
        if not extern.weak:
            raise RelocationError(what, cause, "declare it __weak, and test it before use")
        if not insn.is_call:
            return [insn._replace(ref=None, src=0, imm=0, why=f"{name} is weak and absent")]
        index = sum(e.section == KCONFIG or e.name < name for e in self._spec.externs.values())
        remedy = f"call it only under if (bpf_ksym_exists({name}))"
        return _poison(insn, what, cause, remedy, _FIRST_ABSENT_KFUNC + index)

    def _is_marked_ksym(self, declared: Type) -> bool:
        tables = self._spec.btf.find(".ksyms", Kind.DATASEC) if self._spec.btf else []
        return any(p.variable is declared for table in tables for p in table.placements)


def _signature(declared: Type) -> str:
    if declared.kind != Kind.FUNC:
        return str(declared.target)
    prototype = declared.target
    return f"{prototype.target} ({', '.join(str(p.type) for p in prototype.parameters)})"


def _poison(
    insn: Insn, what: str, cause: str, remedy: str, helper: int = POISON_HELPER
) -> list[Insn]:
    """As many slots as it replaces. Code that tests before use never reaches it, and loads."""
    call = Insn(op.JMP | op.CALL, imm=helper, ref=Poison(what, cause, remedy), why=what)
    return [call._replace(labels=insn.labels, source=insn.source), call][: insn.slots]


def _patch(insn: Insn, answer: Answer) -> list[Insn]:
    value, kind = answer.value, insn.opcode & op.CLASS_MASK
    what = f"cannot relocate the {answer.subject}"
    if value is None:
        remedy = "test first with bpf_core_field_exists or bpf_core_enum_value_exists"
        hint = f"{answer.hint}; or " if answer.hint else ""
        return _poison(insn, what, "this kernel does not have it", hint + remedy)
    insn = insn._replace(ref=None, why=f"CO-RE: {answer.subject} is {value}")
    if insn.opcode == op.LOAD_WIDE:
        return [insn._replace(imm=value & _U64)]
    if kind in (op.ALU, op.ALU64) and not insn.opcode & op.X:
        if signed(value, 32) != value and (kind == op.ALU64 or value >> 32):
            raise RelocationError(what, f"{value} does not fit in the instruction's 32 bits")
        return [insn._replace(imm=signed(value, 32))]
    if kind not in (op.LDX, op.ST, op.STX):
        raise FormatError(what, f"it points at opcode {insn.opcode:#x}", "rebuild the object")
    if signed(value, 16) != value:
        raise RelocationError(what, f"{value} is too far for a direct load", "BPF_CORE_READ")
    return _resize(insn._replace(offset=value), answer, what)


def _resize(insn: Insn, answer: Answer, what: str) -> list[Insn]:
    """A direct load follows a field that changed its size, where zero extension is right."""
    if answer.local is None or answer.target is None:
        return [insn]
    ours, theirs = _element(answer.local), _element(answer.target)
    if ours.size == theirs.size:
        return [insn]
    unsigned = all(t.kind == Kind.INT and not t.signed for t in (ours, theirs))
    whole = op.SIZES[insn.opcode & op.SIZE_MASK] == ours.size
    if not (unsigned and whole and theirs.size in op.SIZE_CODES):
        cause = f"it is {theirs} in this kernel, and {ours} in the object"
        return _poison(insn, what, cause, "declare it as the kernel does")
    return [insn._replace(opcode=insn.opcode & ~op.SIZE_MASK | op.SIZE_CODES[theirs.size])]


def _element(declared: Type) -> Type:
    for _ in range(MAX_DEPTH):
        if declared.kind != Kind.ARRAY:
            return declared
        declared = declared.target.resolved
    raise declared.too_deep()
