"""Loads a whole object, by libbpf or by bpfload, and asks the kernel what has come of it."""

import ctypes
import hashlib
import os
import re
import struct
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import bpfload
from bpfload.asm.refs import KernelRef, MapValueRef
from bpfload.kernel.attach.struct_ops import register_all
from bpfload.objects.hooks import BtfHook, OpsMember
from bpfload.planner.plan import Options
from bpfload.planner.planner import plan
from support import GUEST
from tests.planner.libbpf import describe, each, info, library, maps_of

PROG_ARRAY, ARRAY_OF_MAPS, HASH_OF_MAPS, STRUCT_OPS, ARENA = 3, 12, 13, 26, 33
MMAPABLE, LINK = 1 << 10, 1 << 13
ENTRIES = 64  # of each map. Beyond them, an initialiser could only fill a table of programs or maps
PINS = Path("/sys/fs/bpf")


def by_libbpf(libbpf, path):
    """Its state, or None. The optional programs are in it if the object loads with all of them."""
    with _removing_pins():
        return _by_libbpf(libbpf, path, optional=True)


def by_bpfload(path, target, theirs):
    """Its state, with the same choice of programs as in libbpf's."""
    optional = theirs["optional"]
    spec = _without_places(bpfload.read(path), optional)
    planned = plan(spec, target, Options(scope="all", count_drops=False))
    with _removing_pins(), bpfload.Session(planned) as session, ExitStack() as links:
        for name, found in session.maps.items():
            with suppress(bpfload.KernelError):  # some are not meant to be registered
                for link in register_all({name: found}, dict(enumerate(session.sites))):
                    links.callback(link.close)
        maps = {name: found.fileno() for name, found in session.maps.items()}
        arenas = {
            n: m.read(m.address, len(m.spec.data)) for n, m in _arenas(session) if m.spec.data
        }
        programs = {name: program.fd for name, program in session.programs.items()}
        state = _state(programs, maps, arenas, optional)
    for program in planned.programs:
        name = f"program {program.name}"
        if name in theirs and theirs[name]["tag"] in _tags_with_any_fd(program):
            state[name]["tag"] = theirs[name]["tag"]
    return state


def differences(ours, theirs):
    """Each part that differs, as {name: (ours, theirs)}."""
    names = sorted(ours.keys() | theirs.keys())
    return {n: (ours.get(n), theirs.get(n)) for n in names if ours.get(n) != theirs.get(n)}


def _without_places(spec, optional):
    """Nothing is attached, so a program keeps its hook only where the verifier looks at it."""

    def kind_of(program):
        hook = program.kind.hook if isinstance(program.kind.hook, BtfHook | OpsMember) else None
        return program.kind._replace(hook=hook, optional=program.kind.optional and not optional)

    programs = {name: p._replace(kind=kind_of(p)) for name, p in spec.programs.items()}
    return spec._replace(programs=programs)


def _tags_with_any_fd(program):
    """The address of a module's symbol is loaded by its BTF's fd, which thus gets into the tag."""
    if not any(
        isinstance(i.ref, KernelRef) and i.ref.module and not i.is_call for i in program.insns
    ):
        return []
    # The kernel hashes the instructions without their maps' fds and offsets.
    insns = [
        insn._replace(ref=insn.ref._replace(offset=0))
        if isinstance(insn.ref, MapValueRef)
        else insn
        for insn in program.insns
    ]
    codes = (program._replace(insns=insns).code(lambda _: 0, lambda _, n=n: n) for n in range(256))
    return [hashlib.sha1(code).hexdigest()[:16] for code in codes]


def _arenas(session):
    return [(name, found) for name, found in session.maps.items() if found.spec.type == ARENA]


def _by_libbpf(libbpf, path, optional):
    handle = libbpf.bpf_object__open_file(os.fsencode(path), None)
    if not handle:
        return None
    with ExitStack() as stack:
        stack.callback(libbpf.bpf_object__close, handle)
        programs = list(each(libbpf.bpf_object__next_program, handle))
        added = [p for p in programs if optional and not libbpf.bpf_program__autoload(p)]
        for program in added:
            libbpf.bpf_program__set_autoload(program, True)
        if libbpf.bpf_object__load(handle) == 0:
            return _state(*_parts(libbpf, programs, maps_of(libbpf, handle), stack), optional)
    return _by_libbpf(libbpf, path, optional=False) if added else None


def _parts(libbpf, programs, maps, stack):
    map_fds, arenas = {}, {}
    for name, found in maps.items():
        fd = libbpf.bpf_map__fd(found)
        if fd < 0 or "bpf-map" not in os.readlink(f"/proc/self/fd/{fd}"):  # it was not created
            continue
        map_fds[name], kind, size = fd, info(fd)[0], ctypes.c_size_t()
        if kind == STRUCT_OPS and (link := libbpf.bpf_map__attach_struct_ops(found)):
            stack.callback(libbpf.bpf_link__destroy, link)
        if kind == ARENA:
            start = libbpf.bpf_map__initial_value(found, ctypes.byref(size))
            arenas |= {name: ctypes.string_at(start, size.value)} if size.value else {}
    fds = {libbpf.bpf_program__name(p).decode(): libbpf.bpf_program__fd(p) for p in programs}
    return {name: fd for name, fd in fds.items() if fd >= 0}, map_fds, arenas


def _state(programs, maps, arenas, optional):
    state = {"optional": optional}
    program_names, map_names = _by_id(programs), _by_id(maps)
    for name, fd in programs.items():
        kind, hook = struct.unpack_from("I220xI", info(fd, size=232))
        tag, references = describe(fd, maps)
        state[f"program {name}"] = {
            "type": kind,
            "hook": hook,
            "tag": tag,
            "references": _digest(repr(references).encode()),
        }
    for name, fd in maps.items():
        fields = struct.unpack_from("I4x4I20xI20x2I4xQ", info(fd, size=88))
        kind, key_size, value_size, entries, flags, kernel_type, key_type, value_type, extra = (
            fields
        )
        # These differ on purpose: see "Differences from libbpf" in docs/reference/objects.md.
        flags |= LINK if kind == STRUCT_OPS else MMAPABLE if name.startswith(".") else 0
        frozen = re.search(r"frozen:\s*(\d)", Path(f"/proc/self/fdinfo/{fd}").read_text())[1]
        types = [kernel_type, key_type, value_type]
        state[f"map {name}"] = [kind, key_size, value_size, entries, flags, extra, *types, frozen]
        contents = _entries(fd, key_size, value_size, ENTRIES if kind != PROG_ARRAY else entries)
        if kind in (PROG_ARRAY, ARRAY_OF_MAPS, HASH_OF_MAPS):
            names = program_names if kind == PROG_ARRAY else map_names
            state[f"contents of {name}"] = {key.hex(): names[value] for key, value in contents}
        elif kind == STRUCT_OPS:
            state[f"contents of {name}"] = [_operations(v, program_names) for _, v in contents]
        else:
            data = arenas.get(name) or b"".join(key + value for key, value in sorted(contents))
            state[f"contents of {name}"] = _digest(data)
    return state


def _entries(fd, key_size, value_size, limit):
    key, following, found = None, ctypes.create_string_buffer(key_size or 1), []
    # There is room for each CPU's value, in case the map has one for each.
    value = ctypes.create_string_buffer((value_size + 8) * os.cpu_count())
    for _ in range(limit if key_size else 0):
        if library().bpf_map_get_next_key(fd, key, following):
            break
        key = following.raw
        if library().bpf_map_lookup_elem(fd, key, value) == 0:
            found.append((key, value.raw[:value_size]))
    return found


def _operations(value, program_names):
    """The words of a registered struct_ops, with names for the programs' ids."""
    words = enumerate(struct.unpack_from(f"{len(value) // 8}Q", value))
    return {
        str(index): program_names.get(struct.pack("Q", word)[:4], word) if word < 1 << 32 else word
        for index, word in words
        if word and index  # the first has a count of references, and how it was registered
    }


def _by_id(fds):
    return {info(fd)[4:8]: name for name, fd in fds.items()}


def _digest(data):
    return hashlib.sha256(data).hexdigest()[:12]


@contextmanager
def _removing_pins():
    """Else the second loader would take over the maps that the first has pinned."""
    assert GUEST, "these objects register struct_ops, and pin maps"
    before = set(PINS.iterdir())
    try:
        yield
    finally:
        for pin in set(PINS.iterdir()) - before:
            pin.unlink()
