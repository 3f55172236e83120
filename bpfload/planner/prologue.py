"""The instructions that turn `f(ctx)` into `f(ctx, err, a, b, c)` or `f(ctx, err, &args)`."""

from __future__ import annotations

from collections.abc import Sequence

from bpfload.asm.builder import Listing
from bpfload.asm.opcodes import STACK_SIZE
from bpfload.errors import ResolveError, UsageError, suggest
from bpfload.formats.abi.arch import Arch
from bpfload.formats.btf.types import BtfMember, Kind, Type
from bpfload.lang import ir
from bpfload.lang.btf_types import from_btf
from bpfload.lang.codegen import Code, generate
from bpfload.lang.conditions import only_if
from bpfload.lang.delivery import NO_VALUE, Slot, attempt, deliver
from bpfload.lang.frame import aligned
from bpfload.lang.ir import Assign, Const, Local, Statement, Statements, Value
from bpfload.lang.model import Fetch, Site
from bpfload.lang.types import COUNTED_STRING, integer
from bpfload.lang.views.table import view_of
from bpfload.planner.plan import UNTESTED

MISSING = "__missing"

_IN_REGISTERS = 3
_USE_STRUCT = "args=struct; before the probe's name, and a pointer to a struct as third parameter"


def prologue(site: Site, arch: Arch, args_struct: Type | None = None, frame: int = 0) -> Listing:
    """Starts with r1 = ctx, and falls through with r1 to r5 set, unless the condition fails.

    `frame` is how many bytes of stack the user's function takes. The struct goes below them.
    """
    code = Listing()
    if site.condition:
        code.include(_test(site, arch))
    code.include(_fetching(site, arch, args_struct, frame))
    return code


def _test(site: Site, arch: Arch) -> Listing:
    leave = ir.Return(Const(0), "nothing, as the condition does not hold")
    if site.event and site.event.kind == "tracepoint":
        leave = ir.Return(Const(1), "1, as 0 would hide a tracepoint's hit from other tracers")
    statements = *only_if(site.condition, leave, UNTESTED), ir.Pass((ir.CONTEXT,), ("ctx",))
    return generate(statements, arch, part="prologue", may_sleep=site.may_sleep).listing


def _fetching(site: Site, arch: Arch, args_struct: Type | None, frame: int) -> Listing:
    def compiled(statements: Statements) -> Code:
        return generate(statements, arch, part="prologue", may_sleep=site.may_sleep)

    if args_struct is None:
        return compiled(_in_registers(site)).listing
    struct = _struct_of(args_struct)
    # The generator's own stack may overlap the function's frame, which holds nothing yet.
    above = aligned(max(frame, compiled(_in_struct(site, struct, 0)).stack))
    if above + aligned(struct.size) > STACK_SIZE:
        raise UsageError(
            f"{struct} does not fit on the stack",
            f"it has {struct.size} bytes, and the function leaves {STACK_SIZE - above}",
            "shorter strings, fewer members, or fewer local variables",
        )
    return compiled(_in_struct(site, struct, -above - aligned(struct.size))).listing


def _in_registers(site: Site) -> Statements:
    fetches = site.fetches
    if len(fetches) > _IN_REGISTERS:
        cause = f"a function receives at most {_IN_REGISTERS} in registers"
        raise UsageError(f"{len(fetches)} arguments are too many", cause, _USE_STRUCT)
    for fetch in fetches:
        if fetch.type.kind == "string" or fetch.type.size > 8:
            cause = "it is a string" if fetch.type.kind == "string" else f"it is {fetch.type}"
            raise UsageError(f"{fetch.expression} does not fit in a register", cause, _USE_STRUCT)
    err, values = Local("err"), list[Value]()
    statements: list[Statement] = []
    for fetch in fetches:
        value = _as_word(fetch)
        if ir.can_fail(value):
            values.append(local := Local(fetch.expression))
            statements += [Assign(local, Const(0)), attempt(Assign(local, value), (), err)]
        else:
            values.append(value)
    lack = Const(NO_VALUE if any(fetch.source is None for fetch in fetches) else 0)
    names = [f"{f.name} is zero ({f.reason})" if f.missing else f.expression for f in fetches]
    if not statements:
        return (_passing(lack, values, names),)
    return (Assign(err, lack), *statements, _passing(err, values, names))


def _as_word(fetch: Fetch) -> Value:
    if fetch.source is None or isinstance(fetch.source, Value):
        return Const(0) if fetch.source is None else fetch.source
    word = ir.Buffer(fetch.expression, 8)
    fill = ir.Allot(word), ir.Clear(word, 8, ""), ir.Store(word, 8, fetch.source, "")
    return ir.Computed(fill, ir.DirectLoad(word))


def _struct_of(declared: Type) -> Type:
    struct = declared.resolved
    struct = struct.target.resolved if struct.kind == Kind.PTR else struct
    if struct.kind != Kind.STRUCT:
        cause = f"it points to {struct}"
        raise UsageError("with args=struct; the third parameter must point to a struct", cause)
    return struct


def _in_struct(site: Site, struct: Type, start: int) -> Statements:
    """`start` counts from the frame pointer."""
    members = [_member_for(fetch, struct) for fetch in site.fetches]
    slots = [Slot(member.bit_offset // 8, member.type.size) for member in members]
    fetches = list(map(_for_c, site.fetches))
    slots = [
        slot._replace(size=slot.size - 1) if fetch.type is COUNTED_STRING else slot  # for the NUL
        for fetch, slot in zip(fetches, slots, strict=True)
    ]
    base, err, bits = ir.binary("+", ir.FRAME, start), Local("err"), Local(MISSING)
    missing = _missing_member(struct, site)
    statements = [
        ir.Clear(base, aligned(struct.size), f"{struct} starts as zeros"),
        *deliver(fetches, slots, base, missing=bits if missing else None, err=err),
    ]
    if missing:
        statements.append(ir.Store(ir.binary("+", base, missing.bit_offset // 8), 8, bits, MISSING))
    return (*statements, _passing(err, [base], [f"{struct}, below the function's own frame"]))


def _for_c(fetch: Fetch) -> Fetch:
    """Bytes of a given length come with zeros after them, and without their count."""
    if isinstance(fetch.source, ir.Counted):
        return fetch._replace(source=fetch.source._replace(has_count=False))
    return fetch


def _passing(err: Value, values: Sequence[Value], names: Sequence[str]) -> ir.Pass:
    unused = _IN_REGISTERS - len(values)
    return ir.Pass(
        (ir.CONTEXT, err, *values, *[Const(0)] * unused),
        ("ctx", "err", *names, *["no argument, but the verifier wants it set"] * unused),
    )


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
    have, want = from_btf(member.type), fetch.type
    is_text = have.kind == "array" and have.target.size == 1 and have.size > 0
    if want.is_counted and want is not COUNTED_STRING and not have.is_scalar and have.size:
        return ""
    if want.kind == "string":
        return "" if is_text else f"char {member.name}[64];"
    if want.kind == "void":
        return ""  # no such variable at this site
    if is_text and (want.kind == "pointer" or (view_of(want) and have.size != want.size)):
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
        return f"a wider member, or {fetch.expression}:{integer(have.size, have.signed)} to cut it"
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
