"""The container, pod and unit that a cgroup stands for, from its path and the node's own files.

No runtime is asked, so this works while one is stuck, and needs no access to its socket.
"""

from __future__ import annotations

import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from glob import glob
from typing import Any

from bpfload import proc
from bpfload.tuples import NamedTuple

NODE_ROOT = "BPFLOAD_NODE_ROOT"  # where the node's files are, for a bpfload in a container
SHORT_ID = 12
# Docker, containerd, CRI-O and Podman, under either cgroup driver. conmon is outside the container.
_BY_ID = re.compile(r"(?!.*conmon)(?:.*[-:])?([0-9a-f]{64})(?:\.scope)?")
_BY_NAME = re.compile(
    r"lxc\.payload\.(.+)|machine-(?!qemu)(.+)\.scope|systemd-nspawn@(.+)\.service"
)
_POD = re.compile(r"pod([0-9a-f_-]{32,36})")
_BUNDLES = (
    "run/containerd/io.containerd.runtime.v2.task/*/{}/config.json",
    "run/k3s/containerd/io.containerd.runtime.v2.task/*/{}/config.json",
    "run/containers/storage/overlay-containers/{}/userdata/config.json",
)
_RUNTIMES = (
    "run/containerd", "run/k3s", "run/containers", "run/docker", "run/user/*/containers",
    "run/lxc", "var/lib/machines/*", "var/log/pods",
)  # fmt: skip
_ANNOTATIONS = {
    "container": ("io.kubernetes.cri.container-name", "io.kubernetes.container.name", "name"),
    "pod": ("io.kubernetes.cri.sandbox-name", "io.kubernetes.pod.name"),
    "namespace": ("io.kubernetes.cri.sandbox-namespace", "io.kubernetes.pod.namespace"),
}


class Membership(NamedTuple):
    """What a cgroup's tasks belong to. Whatever does not apply is empty."""

    container: str = ""  # its name, or else the start of its id
    pod: str = ""
    namespace: str = ""
    unit: str = ""
    container_id: str = ""


def membership(path: str) -> Membership:
    """`path` is a cgroup's, below the root of its hierarchy."""
    parts = path.strip("/").split("/")
    unit = _unit(parts)
    for part in parts:  # the outermost, as the node knows nothing of those within
        if named := _BY_NAME.fullmatch(part):
            name = next(filter(None, named.groups())).replace("\\x2d", "-")
            return Membership(name, unit=unit, container_id=name)
        if identified := _BY_ID.fullmatch(part):
            number, pod = identified[1], _POD.search(path)
            known = _merged(_descriptions(number, pod[1].replace("_", "-") if pod else ""))
            known.setdefault("container", number[:SHORT_ID])
            return Membership(**known, unit=unit, container_id=number)
    return Membership(unit=unit)


def has_runtime() -> bool:
    """Whether the node has the folders of anything that runs containers."""
    return any(map(_files, _RUNTIMES))


def _unit(parts: list[str]) -> str:
    """The outermost service or scope; or one that a user's own manager has started within that."""
    units = [part for part in parts if part.endswith((".service", ".scope"))]
    return units[1] if units[1:] and units[0].startswith("user@") else next(iter(units), "")


def _merged(descriptions: Iterator[Mapping[str, Any]]) -> dict[str, str]:
    known: dict[str, str] = {}
    for description in descriptions:
        for field, names in _ANNOTATIONS.items():
            for value in map(description.get, names):
                if value and isinstance(value, str):
                    known.setdefault(field, value)
    return known


def _descriptions(number: str, pod_uid: str) -> Iterator[Mapping[str, Any]]:
    """What each runtime, and then the kubelet, has written about a container."""
    for path in (path for pattern in _BUNDLES for path in _files(pattern.format(number))):
        annotations = _part(_json(path), "annotations")
        yield {**annotations, "name": annotations.get("nerdctl/name")}
    for path in _files(f"var/lib/docker/containers/{number}/config.v2.json"):
        docker = _part(_json(path))
        name = str(docker.get("Name") or "").lstrip("/")
        yield {**_part(docker, "Config", "Labels"), "name": name}
    for path in _files("var/lib/containers/storage/overlay-containers/*containers.json"):
        for entry in map(_part, listed if isinstance(listed := _json(path), list) else ()):
            if entry.get("id") == number and isinstance(names := entry.get("names"), list):
                yield from ({"name": name} for name in names)
    for path in _files(f"var/log/containers/*_*_*-{number}.log"):
        pod, namespace, name = os.path.basename(path).rpartition("-")[0].split("_", 2)
        yield {
            "name": name,
            "io.kubernetes.pod.name": pod,
            "io.kubernetes.pod.namespace": namespace,
        }
    for path in _files(f"var/log/pods/*_*_{pod_uid}") if pod_uid else ():
        namespace, pod, _ = os.path.basename(path).split("_", 2)
        yield {"io.kubernetes.pod.name": pod, "io.kubernetes.pod.namespace": namespace}


def _files(pattern: str) -> list[str]:
    root = os.environ.get(NODE_ROOT) or "/"
    return [os.path.join(root, path) for path in sorted(glob(pattern, root_dir=root))]


def _json(path: str) -> object:
    with suppress(ValueError, RecursionError):  # it may be half written
        return json.loads(proc.read(path))
    return None


def _part(value: object, *path: str) -> Mapping[str, Any]:
    for name in path:
        value = value.get(name) if isinstance(value, dict) else None
    return value if isinstance(value, dict) else {}
