"""The instructions that turn `f(ctx)` into `f(ctx, err, a, b, c)` or `f(ctx, err, &args)`."""

from __future__ import annotations

from bpfload.asm.builder import FP, R1, R2, R3, R4, R5, R6, R7, R8, U64, Listing
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.formats.abi.arch import Arch
from bpfload.formats.btf.types import BtfMember, Kind, Type
from bpfload.lang.btf_types import BtfType
from bpfload.lang.codegen import NO_VALUE, Emitter, Slot, cannot_fail, scratch_size
from bpfload.lang.ir import Copy, CString, Words
from bpfload.lang.model import Fetch, Site

MISSING = "__missing"

_ARGUMENTS = (R3, R4, R5)
_USE_STRUCT = "args=struct; before the probe's name, and a pointer to a struct as third parameter"


def prologue(site: Site, arch: Arch, args_struct: Type | None = None, frame: int = 0) -> Listing:
    """Starts with r1 = ctx, and falls through with r1 to r5 set.

    `frame` is how many bytes of stack the user's function takes. The struct goes below them.
    """
    a = Listing("prologue")
    if args_struct is None:
        _in_registers(a, site, arch)
    else:
        _in_struct(a, site, arch, args_struct, frame)
    return a


def _in_registers(a: Listing, site: Site, arch: Arch) -> None:
    fetches = site.fetches
    if len(fetches) > len(_ARGUMENTS):
        cause = f"a function receives at most {len(_ARGUMENTS)} in registers"
        raise UsageError(f"{len(fetches)} arguments are too many", cause, _USE_STRUCT)
    for fetch in fetches:
        if fetch.type.kind == "string" or fetch.type.size > 8:
            cause = f"it is {'a ' * (fetch.type.kind == 'string')}{fetch.type}"
            raise UsageError(f"{fetch.expression} does not fit in a register", cause, _USE_STRUCT)
    # What can fail waits on the stack, as helpers clobber r1 to r5. The rest goes straight there.
    slots = [None if _is_direct(f) else Slot(-8 * n, 8) for n, f in enumerate(fetches, 1)]
    if any(fetch.source is not None and slot for fetch, slot in zip(fetches, slots, strict=True)):
        a.mov(R6, R1, why="calls clobber r1; keep ctx")
        for fetch, slot in zip(fetches, slots, strict=True):
            if slot and not fetch.type.is_scalar:
                a.store(U64, FP[slot.offset], 0, why=f"clear the bytes that {fetch.name} leaves")
        Emitter(a, arch, R6, 8 * len(slots), site.may_sleep).fetches(fetches, slots, FP, bits=False)
        a.mov(R1, R6, why="hand ctx back")
        a.mov(R2, R8, why="and err")
    elif any(slots):
        a.mov(R2, NO_VALUE, why="err: an argument has no value here")
    else:
        a.mov(R2, 0, why="err: nothing here can fail")
    direct = Emitter(a, arch, R1, 8 * len(slots))
    for register, fetch, slot in zip(_ARGUMENTS, fetches, slots, strict=False):
        if fetch.source is None:
            a.mov(register, 0, why=f"{fetch.name} is zero: {fetch.reason}")
        elif slot:
            a.load(U64, register, FP[slot.offset], why=f"pass {fetch.name}")
        elif not isinstance(fetch.source, Copy | Words | CString):
            direct.compute(fetch, fetch.source, register)
    for register in _ARGUMENTS[len(fetches) :]:
        a.mov(register, 0, why="no argument, but the verifier wants it set")


def _is_direct(fetch: Fetch) -> bool:
    return fetch.source is not None and fetch.type.is_scalar and cannot_fail(fetch.source)


def _in_struct(a: Listing, site: Site, arch: Arch, declared: Type, frame: int) -> None:
    struct = declared.resolved
    struct = struct.target.resolved if struct.kind == Kind.PTR else struct
    if struct.kind != Kind.STRUCT:
        cause = f"it points to {struct}"
        raise UsageError("with args=struct; the third parameter must point to a struct", cause)
    # Scratch slots may overlap the function's frame, which holds nothing yet.
    above = _rounded(max(frame, scratch_size(site, arch)))
    start = -above - _rounded(struct.size)
    if -start > STACK_SIZE:
        raise UsageError(
            f"{struct} does not fit on the stack",
            f"it has {struct.size} bytes, and the function leaves {STACK_SIZE - above}",
            "shorter strings, fewer members, or fewer local variables",
        )
    members = [_member_for(fetch, struct) for fetch in site.fetches]
    missing = _missing_member(struct, site)
    a.mov(R6, R1, why="calls clobber r1; keep ctx")
    for offset in range(start, -above, 8):
        a.store(U64, FP[offset], 0, why=f"clear {struct}")
    slots = [Slot(start + member.bit_offset // 8, member.type.size) for member in members]
    Emitter(a, arch, R6, 0, site.may_sleep).fetches(
        site.fetches, slots, FP, bits=missing is not None
    )
    if missing:
        a.store(U64, FP[start + missing.bit_offset // 8], R7, why=f"fill in {MISSING}")
    a.mov(R1, R6, why="hand ctx back")
    a.mov(R2, R8, why="and err")
    a.mov(R3, FP, why="and the struct,")
    a.add(R3, start, why="which lies below the function's own frame")
    for register in (R4, R5):
        a.mov(register, 0, why="no argument, but the verifier wants it set")


def _member_for(fetch: Fetch, struct: Type) -> BtfMember:
    member = struct.member(fetch.name)
    if member is None:
        others = [m.name for m in struct.members if m.name != MISSING]
        remedy = suggest(fetch.name, others, f"add it, or name one: MEMBER={fetch.expression}")
        raise ResolveError(f"{struct} has no member {fetch.name!r}", remedy=remedy)
    if need := _mismatch(fetch, member):
        have = "a bitfield" if member.bit_size else member.type
        raise UsageError(
            f"member {member.name!r} of {struct} cannot hold {fetch.expression}",
            f"the member is {have}, and the argument is {fetch.type}",
            need,
        )
    return member


def _mismatch(fetch: Fetch, member: BtfMember) -> str:
    """What the member should be, if it could not hold every value of the argument."""
    have, want = BtfType(member.type), fetch.type
    is_text = have.kind == "array" and have.target.size == 1 and have.size > 0
    if want.kind == "string":
        return "" if is_text else f"char {member.name}[64];"
    if want.kind == "void":
        return ""  # no such variable at this site
    if is_text and want.kind == "pointer":
        return f"{fetch.expression}:string"
    if not want.is_scalar:
        return (
            ""
            if have.size == want.size and not member.bit_size
            else f"a member of {want.size} bytes"
        )
    if member.bit_size or not have.is_scalar:
        return f"an integer of {want.size} bytes"
    if have.kind == "float" and (want.kind, want.size) != ("float", have.size):
        return f"a member of type {want}"
    if have.size < want.size:
        return f"a wider member, or {fetch.expression}:{'us'[have.signed]}{8 * have.size} to cut it"
    return ""


def _missing_member(struct: Type, site: Site) -> BtfMember | None:
    member = struct.member(MISSING)
    if member and (member.type.size != 8 or member.bit_offset % 64 or member.bit_size):
        raise UsageError(f"{MISSING} in {struct} must be an aligned __u64")
    names = {fetch.name for fetch in site.fetches} | {MISSING, ""}
    for unfilled in struct.members:
        if unfilled.name not in names and not unfilled.name.startswith("_"):
            raise ResolveError(
                f"no argument fills member {unfilled.name!r} of {struct}",
                "it would always be zero",
                f"add {unfilled.name}=... to the probe, or start the member's name with _",
            )
    return member


def _rounded(size: int) -> int:
    return (size + 7) // 8 * 8
