"""A node of the test's own: a cgroup, containers in it, and the files that runtimes would write."""

import json
import os
import re
import secrets
import shutil
import subprocess
from contextlib import ExitStack, contextmanager
from pathlib import Path

from bpfload.kernel.host.containers import NODE_ROOT
from bpfload.kernel.host.processes import descendants
from support import require
from tests.metrics.helpers import Served, eventually

PROGRAM = "/bpfload-test/server"  # in each image, and not on the host
# As runc does it: the cgroup first, then the namespaces, and an overlay as the root.
_ENTER = 'echo $$ > "$1/cgroup.procs"; shift; exec "$@"'
_START = """set -e; mount -t tmpfs none "$2"; cd "$2"; mkdir -p upper/old work root
mount -t overlay -o "lowerdir=$1,upperdir=upper,workdir=work" none root
cd root; pivot_root . old; exec "$3"
"""


class Node:
    def __init__(self, folder):
        require("unshare", "findmnt", root=True)
        mounts = subprocess.check_output(["findmnt", "-no", "TARGET", "-t", "cgroup2"], text=True)
        self.folder, self.files = folder, folder / "node"
        self.cgroup = f"{mounts.split()[0]}/bpfload-test-{secrets.token_hex(4)}"
        self.env = {**os.environ, NODE_ROOT: str(self.files)}
        for name in ("node", "own"):
            (folder / name).mkdir(parents=True)
        os.mkdir(self.cgroup)

    def image(self, program, at=PROGRAM):
        """A layer with a program, which must be linked statically."""
        layer = self.folder / f"layer-{secrets.token_hex(4)}"
        (layer / str(at)[1:]).parent.mkdir(parents=True)
        shutil.copy(program, layer / str(at)[1:])
        return layer

    def write(self, path, value):
        (self.files / path).parent.mkdir(parents=True, exist_ok=True)
        (self.files / path).write_text(json.dumps(value))

    @contextmanager
    def container(self, image, name, pod=None, at=PROGRAM):
        """As Docker runs one, or with a pod as containerd does. Its `id` is an attribute."""
        number = secrets.token_hex(32)
        if pod:
            names = {"container-name": name, "sandbox-name": pod, "sandbox-namespace": "shop"}
            annotations = {f"io.kubernetes.cri.{key}": value for key, value in names.items()}
            bundle = f"run/containerd/io.containerd.runtime.v2.task/k8s.io/{number}"
            self.write(f"{bundle}/config.json", {"annotations": annotations})
        else:
            self.write(f"var/lib/docker/containers/{number}/config.v2.json", {"Name": f"/{name}"})
        unshare = ["unshare", "--mount", "--pid", "--fork", "--uts", "--ipc", "--net"]
        places = [image, self.folder / "own", at]
        scope = f"{'cri-containerd' if pod else 'docker'}-{number}.scope"
        with self.unit(scope, *unshare, "sh", "-c", _START, "sh", *places) as served:
            served.id = number
            yield served

    @contextmanager
    def unit(self, name, *command):
        """Runs served.c in a new cgroup, which is removed after it."""
        os.mkdir(cgroup := f"{self.cgroup}/{name}")
        with ExitStack() as owned:
            owned.callback(_remove, cgroup)
            yield owned.enter_context(Served(*entering(cgroup), *command))

    def close(self):
        _remove(self.cgroup)


def entering(cgroup):
    """The words that run a command in a cgroup."""
    return ["sh", "-c", _ENTER, "sh", cgroup]


def until_armed(container):
    """Wait, without making a call, until the container's program has a breakpoint.

    The keeper arms a newcomer at once, unless the kernel is busy with another session's uprobes.
    """

    def has_private_code(pid):
        mappings = Path(f"/proc/{pid}/smaps").read_text()
        return re.search(rf" r-xp .*{PROGRAM}\n(?:[A-Z].*\n)*?Anonymous: +[1-9]", mappings)

    eventually(lambda: any(map(has_private_code, descendants(container.pid))))


def _remove(cgroup):
    def is_empty():
        with open(f"{cgroup}/cgroup.events") as events:
            return "populated 0" in events.read()

    eventually(is_empty)
    os.rmdir(cgroup)
