"""The kernels that guests boot. Each part is downloaded when it is first asked for."""

from __future__ import annotations

import re
from functools import cached_property
from pathlib import Path

from guests.debian import Archive
from guests.store import once, output


class Kernel:
    def __init__(self, name: str, machine: str, meta_package: str) -> None:
        self.name = name
        self.machine = machine  # as `uname -m` prints it
        self.archive = Archive(meta_package.rpartition("-")[2])
        self._meta_package = meta_package

    @cached_property
    def release(self) -> str:
        """As `uname -r` prints it."""
        return self._package[0].removeprefix("linux-image-")

    @property
    def version(self) -> str:
        """Debian's, which the kernel's source package has too."""
        return self._package[1]

    @property
    def image(self) -> Path:
        return self._installed / "boot" / f"vmlinuz-{self.release}"

    @property
    def config(self) -> Path:
        return self._installed / "boot" / f"config-{self.release}"

    @property
    def modules(self) -> Path:
        """What is /lib/modules/RELEASE in the guest. These modules have BTF."""
        return self._installed / "lib/modules" / self.release

    @property
    def debug(self) -> Path:
        """What is /usr/lib/debug on a machine that has the -dbg package."""
        name, version = self._package

        def unpack(folder: Path) -> None:
            self.archive.unpack(folder, f"{name}-dbg={version}")

        return once(f"kernels/{self.name}/debug", unpack) / "usr/lib/debug"

    @property
    def vmlinux(self) -> Path:
        """The kernel as an ELF file, with DWARF and BTF."""
        return self.debug / "boot" / f"vmlinux-{self.release}"

    def debug_module(self, name: str) -> Path:
        """The module `name`, with DWARF."""
        return next((self.debug / "lib/modules" / self.release).rglob(f"{name}.ko"))

    @property
    def headers(self) -> Path:
        """What is /lib/modules/RELEASE/build: the configuration and the generated headers."""
        return self._sources / f"linux-headers-{self.release}"

    @property
    def common_headers(self) -> Path:
        """What is /lib/modules/RELEASE/source: the headers that every flavour shares."""
        return self._sources / self._common_package

    @property
    def _common_package(self) -> str:
        return "linux-headers-" + re.sub(r"(-cloud)?-[a-z0-9]+$", "-common", self.release)

    @property
    def _sources(self) -> Path:
        def unpack(folder: Path) -> None:
            names = (f"linux-headers-{self.release}", self._common_package)
            self.archive.unpack(folder, *(f"{name}={self._package[1]}" for name in names))

        return once(f"kernels/{self.name}/headers", unpack) / "usr/src"

    @property
    def _installed(self) -> Path:
        def unpack(folder: Path) -> None:
            self.archive.unpack(folder, "=".join(self._package))
            output("depmod", "--basedir", folder, self.release)

        return once(f"kernels/{self.name}/image", unpack)

    @cached_property
    def _package(self) -> tuple[str, str]:
        """Name and version, pinned on first use so that all parts are of one build."""

        def pin(folder: Path) -> None:
            (folder / "package").write_text(self.archive.target_of(self._meta_package))

        pinned = once(f"kernels/{self.name}/pin", pin) / "package"
        name, _, version = pinned.read_text().partition("=")
        return name, version


KERNELS = {
    kernel.name: kernel
    for kernel in (
        Kernel("6.1", "x86_64", "linux-image-cloud-amd64"),
        Kernel("6.12", "x86_64", "linux-image-6.12-cloud-amd64"),
        Kernel("arm64", "aarch64", "linux-image-6.12-cloud-arm64"),
    )
}
# Those that `make test` boots, and that a test means when it names none.
DEFAULT_KERNELS = ("6.1", "6.12")
