"""The archive that a guest boots from: busybox, a few drivers, and what to run."""

from __future__ import annotations

import lzma
import shlex
import shutil
import subprocess
from collections.abc import Mapping, Sequence
from pathlib import Path

from guests.kernels import Kernel
from guests.store import output, tool

_DRIVERS = ("virtio_pci", "virtiofs", "virtio_console", "overlay")
_HERE = Path(__file__).parent


def write_initramfs(
    scratch: Path, kernel: Kernel, busybox: Path, files: Mapping[str, bytes]
) -> Path:
    """`files` go beside the scripts, which read layout.sh, command.sh and end-mark."""
    tree = scratch / "initramfs"
    (tree / "guest").mkdir(parents=True)
    (tree / "modules").mkdir()
    shutil.copy(_HERE / "init.sh", tree / "init")
    (tree / "init").chmod(0o755)
    shutil.copy(_HERE / "supervise.sh", tree / "guest")
    shutil.copy(busybox, tree / "guest/busybox")
    for name, content in files.items():
        (tree / "guest" / name).write_bytes(content)
    for order, module in enumerate(_modules(kernel)):
        data = module.read_bytes()
        image = lzma.decompress(data) if module.suffix == ".xz" else data
        (tree / f"modules/{order:02}.ko").write_bytes(image)

    names = "".join(f"{path.relative_to(tree)}\n" for path in sorted(tree.rglob("*")))
    archive = scratch / "initramfs.cpio"
    cpio = [tool("cpio"), "--create", "--format=newc", "--quiet", f"--file={archive}"]
    subprocess.run(cpio, input=names.encode(), cwd=tree, check=True)
    return archive


def script(commands: Sequence[Sequence[str | Path]]) -> bytes:
    lines = (shlex.join(map(str, command)) + "\n" for command in commands)
    return "".join(lines).encode(errors="surrogateescape")


def _modules(kernel: Kernel) -> list[Path]:
    """The drivers that are not built in, each after those that it needs."""
    root = kernel.modules.parents[2]
    plan = output("modprobe", "-d", root, "-S", kernel.release, "--show-depends", "-a", *_DRIVERS)
    lines = (line.strip() for line in plan.splitlines() if line.startswith("insmod "))
    return [Path(line.removeprefix("insmod ")) for line in dict.fromkeys(lines)]
