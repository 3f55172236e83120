"""Boot one guest, run one command in it, and end it."""

from __future__ import annotations

import os
import re
import socket
import subprocess
import tempfile
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from pathlib import Path

from guests.initramfs import script, write_initramfs
from guests.kernels import Kernel
from guests.relay import relay
from guests.share import die_with_parent, start_share
from guests.store import GuestError, say, tool
from guests.userland import Userland, environment, kernel_layout

_PORTS = ("stdin", "stdout", "stderr", "signals", "helper")
# For each machine: QEMU's board, its emulated CPU, and the console's name.
_BOARDS = {
    "x86_64": ("pc", "max,la57=off", "ttyS0"),
    "aarch64": ("virt,gic-version=3", "max,pauth-impdef=on,sve=off", "ttyAMA0"),
}
# QEMU keeps translated code by address, so norandmaps spares each new process the translation.
_KERNEL_ARGUMENTS = "quiet panic=-1 mitigations=off norandmaps cryptomgr.notests no_timer_check"
# With a thread for each CPU, QEMU 7 can go on running code that the kernel has patched, and the
# guest then dies on a stale breakpoint. Every kprobe and tracepoint patches code.
_EMULATOR = "tcg,thread=single"
_KERNEL_TROUBLE = re.compile(r"^.*\] (BUG:|Oops|int3:|Internal error|general protection)", re.M)
_CONSOLE_LINES = 60


@dataclass
class Guest:
    kernel: Kernel
    userland: Userland
    debug: bool = False
    cpus: int = 2
    memory: str = "3G"
    kvm: bool = False
    kernel_arguments: Sequence[str] = ()
    variables: Mapping[str, str] = field(default_factory=dict)

    def run(self, command: Sequence[str], *, helper: Sequence[str] = (), stdin: bool = True) -> int:
        """The exit status of `command`; an empty one gives a shell on the console.

        `helper` runs on the host, and the guest talks to it through $BPFLOAD_GUEST_HELPER.
        """
        end_mark = b"\xff" + os.urandom(16).hex().encode()
        with ExitStack() as stack:
            scratch = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="guest-")))
            initramfs = self._initramfs(scratch, command, end_mark, has_helper=bool(helper))
            log = stack.enter_context(open(scratch / "console", "ab"))
            _own(stack, start_share(scratch / "share", log))

            pairs = {name: socket.socketpair() for name in _PORTS}
            ours = {name: stack.enter_context(pair[0]) for name, pair in pairs.items()}
            theirs = {name: pair[1].detach() for name, pair in pairs.items()}
            qemu = subprocess.Popen(
                self._qemu(scratch / "share", initramfs, theirs),
                stdin=subprocess.DEVNULL if command else None,
                stdout=log if command else None,
                stderr=log if command else None,
                pass_fds=list(theirs.values()),
                start_new_session=bool(command),
                preexec_fn=die_with_parent,
            )
            _own(stack, qemu)
            for fd in theirs.values():
                os.close(fd)
            if not command:
                return qemu.wait()
            if helper:
                port = ours["helper"].fileno()
                _own(stack, subprocess.Popen(helper, stdin=port, stdout=port))
            status = relay(ours, end_mark, stdin=stdin)
            return _checked(status, (scratch / "console").read_text(errors="replace"))

    def _initramfs(
        self, scratch: Path, command: Sequence[str], end_mark: bytes, *, has_helper: bool
    ) -> Path:
        variables = {**environment(self.kernel, self.userland), **self.variables}
        if has_helper:
            variables["BPFLOAD_GUEST_HELPER"] = "/run/guest/ports/helper"
        settings = [f"{name}={value}" for name, value in variables.items()]
        # The guest's own env, since busybox would prefer its applets to the real programs.
        start = ["exec", "/usr/bin/env", "-i", "-C", os.getcwd(), *settings]
        layout = [*self.userland.layout, *kernel_layout(self.kernel, debug=self.debug)]
        files = {
            "layout.sh": script(layout),
            "command.sh": script([[*start, *(command or ["bash", "--norc"])]]),
            "end-mark" if command else "interactive": end_mark,
        }
        return write_initramfs(scratch, self.kernel, self.userland.busybox, files)

    def _qemu(self, share: Path, initramfs: Path, ports: Mapping[str, int]) -> list[str]:
        board, cpu, console = _BOARDS[self.kernel.machine]
        arguments = " ".join([f"console={console}", _KERNEL_ARGUMENTS, *self.kernel_arguments])
        options = [
            ("-machine", f"{board},memory-backend=memory"),
            ("-accel", "kvm" if self.kvm else _EMULATOR),
            ("-cpu", "host" if self.kvm else cpu),
            ("-smp", self.cpus),
            ("-m", self.memory),
            ("-object", f"memory-backend-memfd,id=memory,size={self.memory},share=on"),
            ("-kernel", self.kernel.image),
            ("-initrd", initramfs),
            ("-append", arguments),
            ("-display", "none"),
            ("-chardev", "stdio,id=console,signal=off"),
            ("-serial", "chardev:console"),
            ("-chardev", f"socket,id=share,path={share}"),
            ("-device", "vhost-user-fs-pci,chardev=share,tag=host"),
            ("-device", f"virtio-serial-pci,max_ports={len(ports) + 1}"),
        ]
        for name, fd in ports.items():
            options.append(("-chardev", f"socket,id={name},fd={fd}"))
            options.append(("-device", f"virtserialport,chardev={name},name={name}"))
        words = [str(word) for option in options for word in option]
        return [tool(f"qemu-system-{self.kernel.machine}"), "-nodefaults", "-no-reboot", *words]


def _own(stack: ExitStack, process: subprocess.Popen[bytes]) -> None:
    stack.callback(process.wait)
    stack.callback(process.kill)


def _checked(status: int | None, console: str) -> int:
    fault = _KERNEL_TROUBLE.search(console)
    lines = console[fault.start() :].splitlines() if fault else console.splitlines()
    words = "\n".join(lines[:_CONSOLE_LINES] if fault else lines[-_CONSOLE_LINES:])
    if status is None:
        raise GuestError(f"the guest ended before its command did. Its console says:\n{words}")
    if fault:
        say(f"the guest's kernel reported a fault:\n{words}")
    return status
