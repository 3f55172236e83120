"""The three steps: read, plan, load. Each module here is a command that builds on them."""

from __future__ import annotations

import os
import re
import warnings
from collections.abc import Callable, Collection, Mapping, Sequence
from types import ModuleType
from typing import TYPE_CHECKING, Any, cast

from bpfload.errors import BpfWarning, FormatError, UsageError
from bpfload.kernel.tracee import Path, scope_of
from bpfload.objects.source import is_script, object_bytes
from bpfload.objects.spec import ObjectSpec
from bpfload.planner.plan import Options, Plan, Scope
from bpfload.target import Target

if TYPE_CHECKING:
    from bpfload.kernel.session import Session

Handlers = Callable[..., Any] | Sequence[Callable[..., Any]] | ModuleType
Source = Path | bytes | Sequence[Path | bytes] | ObjectSpec | Handlers
_WITH_TERMS = re.compile(r"(.+?)/(map:.*?)/?", re.DOTALL)


def read(
    source: Source, *, arch: str | None = None, constants: Mapping[str, object] | None = None
) -> ObjectSpec:
    """Read a `.o` or its bytes, a listing (`.s`), a `.c` compiled for `arch`, or a script.

    Several objects in a list are linked. A script is a `.py`, which is run with these `constants`;
    or handlers, or their module. It gets its maps and its code only in a plan. None of this needs
    root.
    """
    if isinstance(source, ObjectSpec):
        return source
    files = [file if isinstance(file, bytes) else _split_terms(file)[0] for file in _files(source)]
    if files and not (len(files) == 1 and isinstance(files[0], str) and is_script(files[0])):
        return _read_objects(files, arch)
    from bpfload.script import loading
    from bpfload.script.compiler.compilation import spec_of

    if files:
        return spec_of(loading.run_file(os.fsdecode(files[0]), constants or {}))
    return spec_of(loading.of_functions(cast("Handlers", source), constants or {}))


def plan(
    source: Source,
    target: Target | None = None,
    *,
    constants: Mapping[str, object] | None = None,
    only: Collection[str] = (),
    skip: Collection[str] = (),
    attach: Mapping[str, str | Collection[str]] | None = None,
    tail_calls: Mapping[tuple[str, int], str] | None = None,
    map_sizes: Mapping[str, int] | None = None,
    system_wide: bool = False,
    cgroup: Path | None = None,
    btf: Path | None = None,
    vmlinux: Path | None = None,
    pid: int | None = None,
    name_stacks: bool = False,
    command: Sequence[Path] = (),
    max_overhead: float | None = None,
    sums: bool = False,
) -> Plan:
    """Find every site and generate every instruction, without loading anything.

    target       a kernel to plan for; by default the running one
    constants    initial values of global variables, by name
    only, skip   programs to attach, and programs not to load
    attach       for a program, one hook or several, in place of its section's
    tail_calls   {(PROG_ARRAY, index): program}
    map_sizes    max_entries, by map; "MAP.key_size" and "MAP.value_size" set those, in bytes
    system_wide  leave out the scope guard
    cgroup       guard by this cgroup, instead of by process
    btf          the kernel's types for CO-RE, where it has none of its own
    vmlinux      the kernel's debug info
    pid          the process whose root folder and libraries decide what a binary's name means
    name_stacks  note whose each user stack is, so that a Runner's `stacks` can name its frames
    command      one in whose files to look for the functions of handlers that name no binary
    max_overhead the percent of a CPU that the programs may cost, beyond which some are taken off
    sums         let a script's Histograms add up their values too, as metrics need
    """
    from bpfload.planner.planner import plan as make_plan
    from bpfload.planner.stack_owners import add_owners

    if target is None:
        from bpfload.kernel.host.target import live_target

        target = live_target(btf=btf, vmlinux=vmlinux, pid=pid)
    elif btf or vmlinux or pid:
        raise UsageError("btf, vmlinux and pid describe the running kernel, and a target is given")
    options = plan_options(
        source, scope_of(system_wide, cgroup), constants=constants, only=only, skip=skip,
        attach=attach, tail_calls=tail_calls, map_sizes=map_sizes, command=command,
        extensions=[add_owners] if name_stacks else (),
    )  # fmt: skip
    options = options._replace(max_overhead=max_overhead, sums=sums)
    return make_plan(read(source, arch=target.arch.name, constants=constants), target, options)


def load(
    source: Source | Plan,
    *,
    cgroup: Path | None = None,
    pin: Path | None = None,
    partial: bool = False,
    **options: Any,
) -> Session:
    """Create the maps and load the programs. Nothing is attached until the session says so.

    It takes `plan`'s options, and:

    pin      a folder on bpffs where the maps are kept, and taken from if they are there
    partial  skip a site that the kernel refuses, instead of attaching nothing
    """
    from bpfload.kernel.session import Session

    if isinstance(source, Plan) and options:
        raise UsageError(f"{', '.join(options)} cannot change a plan", remedy="give it to plan()")
    planned = source if isinstance(source, Plan) else plan(source, cgroup=cgroup, **options)
    warn_of(planned)
    if planned.spec.script:
        from bpfload.api.script_session import ScriptSession

        return ScriptSession(planned, cgroup=cgroup, pin=pin, partial=partial)
    return Session(planned, cgroup=cgroup, pin=pin, partial=partial)


def plan_options(
    source: Source, scope: Scope, command: Sequence[Path] = (), **choices: Any
) -> Options:
    """Make the planner's options from `plan`'s keywords, and from any other of their fields."""
    given = {name: value for name, value in choices.items() if value is not None}
    find_files = (lambda: _files_of(command)) if command else None
    options = Options(scope, terms=terms_of(source), find_files=find_files, **given)
    attach = {program: _names(hooks) for program, hooks in given.get("attach", {}).items()}
    return options._replace(only=_names(options.only), skip=_names(options.skip), attach=attach)


def warn_of(planned: Plan) -> None:
    for warning in planned.warnings:
        warnings.warn(warning, BpfWarning, stacklevel=3)


def expect_programs(spec: ObjectSpec) -> None:
    """For a command. `load` takes any object, as it may be wanted for its maps."""
    if spec.functions and not spec.programs:
        remedy = 'put SEC("...") in front of a function'
        what = f"{spec.path}: the object has no program"
        raise FormatError(what, "all its code is in .text", remedy)
    if not spec.programs:
        warnings.warn(f"{spec.path} has no program", BpfWarning, stacklevel=3)


def terms_of(source: Source) -> str:
    terms = (_split_terms(file)[1] for file in _files(source) if not isinstance(file, bytes))
    return ",".join(filter(None, terms))


def _files(source: Source) -> list[Path | bytes]:
    """The paths and the objects' bytes that it consists of. Handlers have none."""
    is_list = isinstance(source, list | tuple) and not isinstance(source, ObjectSpec)
    parts = cast("Sequence[object]", source if is_list else [source])
    found = [part for part in parts if isinstance(part, str | bytes | os.PathLike)]
    if 0 < len(found) < len(parts):
        raise UsageError("only objects can be linked", remedy="a list of their paths or bytes")
    return found


def _read_objects(files: Sequence[str | bytes], arch: str | None) -> ObjectSpec:
    from bpfload.objects.reader import read_object

    name = " + ".join(file if isinstance(file, str) else "<object>" for file in files)
    if len(files) > 1:
        from bpfload.objects.linking.linker import link

        return read_object(link(files, arch=arch), name)
    return read_object(files[0] if isinstance(files[0], bytes) else object_bytes(name, arch), name)


def _split_terms(source: Path) -> tuple[str, str]:
    """perf's `obj.o/map:NAME.value=1/` is a path and its terms."""
    path = os.fspath(source)
    match = _WITH_TERMS.fullmatch(path)
    return (match[1], match[2]) if match and not os.path.exists(path) else (path, "")


def _files_of(command: Sequence[Path]) -> list[str]:
    from bpfload.kernel.command_files import files_of

    return files_of(command)


def _names(names: Collection[str]) -> tuple[str, ...]:
    return (names,) if isinstance(names, str) else tuple(names)
