"""Debian 12's packages, fetched through a private apt state and unpacked, never installed."""

from __future__ import annotations

import os
import re
import tempfile
import textwrap
import time
from pathlib import Path

from guests.store import GuestError, once, output, say

SUITE = "bookworm"
_KEYRING = "/usr/share/keyrings/debian-archive-keyring.gpg"
_DEBOOTSTRAP = Path("/usr/sbin/debootstrap")


class Archive:
    """The archive for one Debian architecture. A package is named as `name=version`."""

    def __init__(self, architecture: str) -> None:
        self._architecture = architecture

    def target_of(self, meta_package: str) -> str:
        """The versioned package that a meta-package stands for today."""
        record = self._apt("apt-cache", "show", "--no-all-versions", meta_package)
        match = re.search(r"^Depends: (\S+) \(= (\S+)\)", record, re.MULTILINE)
        if match is None:
            raise GuestError(f"{meta_package} does not depend on one exact version")
        return f"{match[1]}={match[2]}"

    def closure(self, *packages: str) -> list[str]:
        """`packages` and all that they depend on."""
        plan = self._apt("apt-get", "install", "--simulate", "--no-install-recommends", *packages)
        return re.findall(r"^Inst (\S+)", plan, re.MULTILINE)

    def unpack(self, folder: Path, *packages: str) -> None:
        say(f"downloading {textwrap.shorten(' '.join(packages), 200, placeholder=' and more')}")
        with tempfile.TemporaryDirectory(dir=folder.parent) as scratch:
            self._apt("apt-get", "download", *packages, cwd=Path(scratch))
            for deb in sorted(Path(scratch).glob("*.deb")):
                output("dpkg-deb", "-x", deb, folder)

    def _apt(self, program: str, *arguments: str, cwd: Path | None = None) -> str:
        # Mirrors drop superseded packages, so an index serves for one day only.
        state = once(f"apt/{self._architecture}-{time.strftime('%F')}", self._fetch_index)
        return output(program, *self._options(state), *arguments, cwd=cwd)

    def _fetch_index(self, state: Path) -> None:
        mirror = _mirror()
        (state / "lists/partial").mkdir(parents=True)
        (state / "empty").mkdir()
        (state / "status").touch()
        (state / "sources.list").write_text(
            f"deb [signed-by={_KEYRING}] {mirror} {SUITE} main\n"
            f"deb [signed-by={_KEYRING}] {mirror}-security {SUITE}-security main\n"
        )
        output("apt-get", *self._options(state), "update", "--error-on=any")

    def _options(self, state: Path) -> list[str]:
        settings = {
            "APT::Architecture": self._architecture,
            "APT::Architectures": self._architecture,
            "APT::Sandbox::User": "root",
            "Acquire::Languages": "none",
            "Acquire::Retries": 3,
            "Dir::Cache": state,
            "Dir::Cache::pkgcache": "pkgcache.bin",
            "Dir::State": state,
            "Dir::State::status": state / "status",
            "Dir::Etc::sourcelist": state / "sources.list",
            "Dir::Etc::sourceparts": state / "empty",
            "Dir::Etc::preferencesparts": state / "empty",
        }
        return [f"-o{name}={value}" for name, value in settings.items()]


def _mirror() -> str:
    """$DEBIAN_MIRROR, or else debootstrap's default, which is Debian's on Ubuntu too."""
    if chosen := os.environ.get("DEBIAN_MIRROR"):
        return chosen.rstrip("/")
    script = _DEBOOTSTRAP.read_text() if _DEBOOTSTRAP.exists() else ""
    if default := re.search(r'^DEF_MIRROR="(\S+)"', script, re.MULTILINE):
        return default[1]
    raise GuestError("no Debian mirror is known\n  try: make setup, or set DEBIAN_MIRROR")
