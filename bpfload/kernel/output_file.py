"""The files that tools write: private, never an input, and replaced only when there is cause."""

from __future__ import annotations

import io
import os
import stat
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING

from bpfload.errors import CommandLineError, UsageError
from bpfload.formats.elf.headers import MAGIC
from bpfload.kernel.tracee import Path

if TYPE_CHECKING:
    from _typeshed import ReadableBuffer

Input = tuple[Path | int, str]  # a file or a descriptor, and what it is, such as "the object"
_FLAGS = os.O_WRONLY | os.O_CREAT | os.O_NOCTTY
_PRIVATE = 0o600


class OutputFile(io.RawIOBase):
    """An output that is opened at once, and loses its old contents only at `begin`.

    The first `write` calls `begin`, and so does the end of a `with` block that raised nothing.
    A file that never began is left as it was found. With `keep_old`, for a recording, the data goes
    to a new file, which `begin` puts in place after moving the old one to PATH.old.
    It is refused if it is one of the `inputs`, or an ELF file while it is not to be one itself.
    """

    def __init__(
        self,
        path: Path,
        inputs: Collection[Input] = (),
        *,
        keep_old: bool = False,
        is_elf: bool = False,
    ) -> None:
        self.name, self._fd, self._begun = os.fspath(path), -1, False
        self._created: str | None = None
        self._is_draft = self._has_old_contents = False
        for endangered in (self.name, f"{self.name}.old") if keep_old else (self.name,):
            _refuse_input(endangered, inputs, is_elf)
        with self._failing():
            if keep_old:
                self._open_draft()
            else:
                self._open()

    def begin(self) -> None:
        """Give up the old contents. Call it once tracing has begun."""
        if self._begun:
            return
        with self._failing():
            if self._is_draft and self._created:
                with suppress(FileNotFoundError):
                    os.replace(self.name, f"{self.name}.old")
                os.replace(self._created, self.name)
            elif self._has_old_contents:
                os.ftruncate(self._fd, 0)
        self._begun = True

    def write(self, data: ReadableBuffer) -> int:
        """Write all of `data`."""
        self.begin()
        rest = whole = memoryview(data)
        with self._failing():
            while rest:
                rest = rest[os.write(self._fd, rest) :]
        return len(whole)

    def writable(self) -> bool:
        return True

    def fileno(self) -> int:
        return self._fd

    def isatty(self) -> bool:
        return os.isatty(self._fd)

    def close(self) -> None:
        super().close()
        fd, self._fd = self._fd, -1
        if fd >= 0:
            with self._failing():
                os.close(fd)
                if self._created and not self._begun:
                    os.unlink(self._created)

    def __exit__(self, failure: type[BaseException] | None, *details: object) -> None:
        try:
            if not failure:
                self.begin()
        finally:
            self.close()

    def _open(self) -> None:
        # Opened anew, /dev/stdout would lose what `>>` keeps, and overwrite the command's output.
        for stream in (1, 2):
            if is_same_file(self.name, stream, any_kind=True):
                self._fd = os.dup(stream)
                return
        if os.path.exists(self.name):
            self._fd = os.open(self.name, _FLAGS, _PRIVATE)
            self._has_old_contents = stat.S_ISREG(os.fstat(self._fd).st_mode)
        else:
            self._create(self.name, 0 if os.path.islink(self.name) else os.O_EXCL)

    def _open_draft(self) -> None:
        if os.path.exists(self.name) and not os.path.isfile(self.name):
            if not stat.S_ISCHR(os.stat(self.name).st_mode):
                cause = "it is not a regular file"
                raise UsageError(f"cannot write {self.name}", cause, "another -o FILE")
            self._open()
        elif any(is_same_file(self.name, stream) for stream in (1, 2)):
            self._open()
        else:
            self._is_draft = True
            draft = f".bpfload-{os.urandom(6).hex()}"
            self._create(os.path.join(os.path.dirname(self.name), draft), os.O_EXCL)

    def _create(self, path: str, flags: int) -> None:
        self._fd = os.open(path, _FLAGS | flags, _PRIVATE)
        self._created = os.path.realpath(path)
        if os.geteuid() == 0:
            # Not under sudo, or on a file system that has no owners.
            with suppress(KeyError, ValueError, OverflowError, OSError):
                os.fchown(self._fd, int(os.environ["SUDO_UID"]), int(os.environ["SUDO_GID"]))

    @contextmanager
    def _failing(self) -> Iterator[None]:
        try:
            yield
        except BrokenPipeError:
            raise
        except OSError as error:
            remedy = "another file, or make room for this one" if self._fd >= 0 else "another name"
            raise UsageError(f"cannot write {self.name}", error.strerror or "", remedy) from None


def command_inputs(argv: Sequence[Path]) -> list[Input]:
    """The files that a command may be about to run or to read."""
    if not argv:
        return []
    program, *arguments = (os.fspath(word) for word in argv)
    folders = [""] if "/" in program else os.get_exec_path()
    return [
        *((os.path.join(folder, program), "the command") for folder in folders),
        *((word, "the command's argument") for word in arguments),
        (0, "the command's input"),
    ]


def _refuse_input(path: str, inputs: Collection[Input], is_elf: bool) -> None:
    if not os.path.isfile(path):
        return
    for source, role in inputs:
        if is_same_file(path, source):
            raise CommandLineError(f"{path} is {role} itself", remedy="another name for the output")
    # Sections, debug links and the dynamic linker lead to files that no argument names.
    with suppress(OSError), open(path, "rb") as file:
        if not is_elf and file.read(4) == MAGIC:
            what = f"{path} is a program, a library or an object"
            raise CommandLineError(what, "the output would destroy it", "another name")


def is_same_file(path: str, other: Path | int | None, *, any_kind: bool = False) -> bool:
    """Whether both are one regular file, by whatever links. `other` may be a descriptor."""
    with suppress(OSError, ValueError):
        if other is not None and os.path.samestat(found := os.stat(path), os.stat(other)):
            return any_kind or stat.S_ISREG(found.st_mode)
    return False
