"""Downloads debug info from the servers that DEBUGINFOD_URLS names."""

from __future__ import annotations

import os
import tempfile
import warnings
from contextlib import suppress
from http.client import HTTPException
from typing import IO
from urllib.error import HTTPError
from urllib.request import urlopen

from bpfload import cache, text
from bpfload.errors import BpfError, BpfWarning, FormatError
from bpfload.formats.elf.file import ElfFile
from bpfload.progress import Progress

_SCHEMES = ("http", "https", "file")
_DEFAULTS = {"DEBUGINFOD_TIMEOUT": 90, "DEBUGINFOD_MAXSIZE": 8 << 30}


def fetch(build_id: bytes) -> ElfFile | None:
    """The debug file, from the cache or else the first server that has it."""
    servers = _servers()
    if not servers:
        return None  # what the cache holds was not checked for a signature either
    folder = cache.directory("debuginfod")
    kept = folder and os.path.join(folder, build_id.hex())
    with suppress(BpfError):
        if kept and (elf := ElfFile.open(kept)).build_id == build_id:
            return elf
    for server in servers:
        try:
            with tempfile.NamedTemporaryFile(dir=folder, prefix=".") as file:
                _download(f"{server.rstrip('/')}/buildid/{build_id.hex()}/debuginfo", file)
                elf = ElfFile.open(file.name)
                if elf.build_id != build_id:
                    raise FormatError("it sent the file of another build")
                if kept:
                    with suppress(OSError):
                        os.unlink(kept)
                    with suppress(OSError):
                        os.link(file.name, kept)
                        elf.path = kept
                return elf
        except (OSError, ValueError, HTTPException, BpfError) as error:
            if not (isinstance(error, HTTPError) and error.code == 404):
                _warn(server, str(error))
    return None


def _servers() -> list[str]:
    """Return the URLs that may be asked. As in elfutils, an `ima:` word governs those after it."""
    servers, policy = [], "ima:ignore"
    for word in os.environ.get("DEBUGINFOD_URLS", "").split():
        scheme, separator, _ = word.partition("://")
        if word.startswith("ima:") and not word[4:5].isdecimal():  # ima:8002 is a host and port
            policy = word
        elif policy != "ima:ignore":
            _warn(
                word,
                f"it is refused, as {policy} asks for signed files and bpfload cannot check"
                " signatures; install the debug package, or put ima:ignore before the URL",
            )
        elif not separator:
            servers.append(("file://" if word.startswith("/") else "http://") + word)
        elif scheme.lower() in _SCHEMES:
            servers.append(word)
        else:
            _warn(word, f"its scheme is not one of {', '.join(_SCHEMES)}")
    return servers


def _warn(server: str, problem: str) -> None:
    message = text.printable(f"no debug info from {server}: {problem}")
    warnings.warn(message, BpfWarning, stacklevel=2)


def _download(url: str, file: IO[bytes]) -> None:
    most = _setting("DEBUGINFOD_MAXSIZE")
    with urlopen(url, timeout=_setting("DEBUGINFOD_TIMEOUT")) as response:
        expected = int(response.headers.get("Content-Length") or 0)
        progress = Progress("downloading debug info", expected)
        while chunk := response.read(1 << 18):
            file.write(chunk)
            if file.tell() > most:
                raise FormatError(f"the file is larger than DEBUGINFOD_MAXSIZE ({most} bytes)")
            progress.reach(file.tell())
        progress.finish()
    if file.tell() < expected:
        raise FormatError("the download was cut short")
    file.flush()


def _setting(name: str) -> int:
    given = os.environ.get(name, "")
    return (int(given) if given.isdecimal() else 0) or _DEFAULTS[name]
