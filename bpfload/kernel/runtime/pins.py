"""Files in a BPF file system, which keep a map, program or link after its owner has gone."""

from __future__ import annotations

import errno
import os
from collections.abc import Callable
from contextlib import ExitStack, suppress

from bpfload.errors import KernelError, UsageError
from bpfload.formats.abi.bpf import MapType
from bpfload.kernel.linux import bpf
from bpfload.kernel.linux.fd import Fd
from bpfload.kernel.linux.refusals import explained
from bpfload.kernel.runtime.mapfile import is_map
from bpfload.objects.spec import BPF_F_RDONLY_PROG, MapSpec

DEFAULT_FOLDER = "/sys/fs/bpf"
_NOT_BPFFS = (
    "the folder is not in a BPF file system, or the name has a dot",
    "a path under /sys/fs/bpf, after `mount -t bpf bpf /sys/fs/bpf` if need be",
)
_HINTS = {
    errno.EPERM: _NOT_BPFFS,
    errno.ENOENT: _NOT_BPFFS,
    errno.EINVAL: ("the kernel has no link for this hook", "keep the session open instead"),
    errno.EEXIST: ("something is pinned there already", "remove that file, or use another name"),
}
_DESCRIPTOR_FLAGS = 1 << 3 | 1 << 4  # BPF_F_RDONLY and BPF_F_WRONLY
_SHAPE = ("type", "key_size", "value_size", "max_entries", "flags", "extra")


def path_in(folder: str | os.PathLike[str], name: str) -> str:
    """A BPF file system allows no dots in a name."""
    return os.path.join(folder, name.replace(".", "_").replace("/", "_"))


def pin(fd: int, path: str | os.PathLike[str], undo: ExitStack | None = None) -> None:
    """Pin, creating folders as needed. `undo` receives the steps that take it all back."""
    with ExitStack() as made, explained(f"cannot pin at {os.fspath(path)}", _HINTS):
        _make_folder(os.path.dirname(os.path.abspath(path)), made)
        bpf.pin(fd, path)
        made.callback(_remove, os.fspath(path))
        steps = made.pop_all()
        if undo is not None:
            undo.push(steps)


def open_map(path: str | os.PathLike[str]) -> Fd:
    hints = {
        errno.ENOENT: ("nothing is pinned there", "check the path"),
        errno.EACCES: ("it is not a pinned object, or this user may not open it", "check the path"),
    }
    with explained(f"cannot open the map at {os.fspath(path)}", hints), ExitStack() as undo:
        fd = undo.enter_context(bpf.open_pinned(path))
        if not is_map(fd):
            raise UsageError(f"what is pinned at {os.fspath(path)} is not a map")
        undo.pop_all()
        return fd


def reuse_or_pin(
    spec: MapSpec, path: str, create: Callable[[], Fd], undo: ExitStack
) -> tuple[Fd, bool]:
    """The map at `path`, and whether it was there already."""
    if not os.path.exists(path):
        with ExitStack() as ours:
            fd = ours.enter_context(create())
            try:
                pin(fd.fileno(), path, undo)
            except KernelError as error:
                if error.errno != errno.EEXIST:  # otherwise another run has just pinned its own
                    raise
            else:
                ours.pop_all()
                return fd, False
    return _reuse(spec._replace(flags=_lasting_flags(spec)), path), True


def _lasting_flags(spec: MapSpec) -> int:
    """The flags that the kernel reports for a map which was created with those of `spec`."""
    is_devmap = spec.type in (MapType.DEVMAP, MapType.DEVMAP_HASH)
    return spec.flags & ~_DESCRIPTOR_FLAGS | (BPF_F_RDONLY_PROG if is_devmap else 0)


def _reuse(spec: MapSpec, path: str) -> Fd:
    with explained(f"cannot ask about {path}"), ExitStack() as undo:
        fd = undo.enter_context(open_map(path))
        info = bpf.map_info(fd.fileno())
        for field in _SHAPE:
            theirs, ours = getattr(info, field), int(getattr(spec, field))
            if theirs != ours:
                raise UsageError(
                    f"the map pinned at {path} does not match {spec.name!r}",
                    f"its {field} is {theirs}, and the object's is {ours}",
                    "remove that file, or pin in another folder",
                )
        undo.pop_all()
        return fd


def _make_folder(folder: str, undo: ExitStack) -> None:
    if not os.path.isdir(folder):
        _make_folder(os.path.dirname(folder), undo)
        try:
            os.mkdir(folder, 0o700)
        except FileExistsError:
            return  # another run has just made it; if it is a file, pinning says so
        undo.callback(_remove, folder)


def _remove(path: str) -> None:
    with suppress(OSError):
        (os.rmdir if os.path.isdir(path) else os.unlink)(path)
