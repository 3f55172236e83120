"""`--container`, and the keys that tell containers, pods and units apart."""

import json
import secrets
import select
import subprocess

import pytest

from bpfload.kernel.host.containers import NODE_ROOT, Membership, membership
from support.cli import BPFLOAD
from support.live import probing
from tests.metrics.helpers import eventually, exporting
from tests.metrics.node import PROGRAM, until_armed

ID, UID = "0123456789ab" + "f" * 52, "5f9a1c2e-0b7d-4c3a-9e21-7d6b8a4f0c11"
POD = f"kubepods.slice/kubepods-pod{UID.replace('-', '_')}.slice"
OLD_STYLE = {
    "io.kubernetes.container.name": "web",
    "io.kubernetes.pod.name": "web-1",
    "io.kubernetes.pod.namespace": "shop",
}


@pytest.mark.parametrize(
    ("cgroup", "file", "contents", "expected"),
    [
        ("/", "", "", ()),
        ("/system.slice/nginx.service/worker", "", "", ("", "", "", "nginx.service")),
        ("/user.slice/user@1000.service/app.slice/a.scope", "", "", ("", "", "", "a.scope")),
        ("/lxc.payload.db/system.slice", "", "", ("db", "", "", "", "db")),
        (f"/crio-conmon-{ID}.scope", "", "", ("", "", "", f"crio-conmon-{ID}.scope")),
        (f"/docker/{ID}", f"var/lib/docker/containers/{ID}/config.v2.json", "{", (ID[:12],)),
        (
            f"/docker/{ID}/init",
            f"var/lib/docker/containers/{ID}/config.v2.json",
            {"Name": "/k8s_web_web-1", "Config": {"Labels": OLD_STYLE}},
            ("web", "web-1", "shop"),
        ),
        (
            f"/{POD}/crio-{ID}.scope",
            f"run/containers/storage/overlay-containers/{ID}/userdata/config.json",
            {"annotations": OLD_STYLE},
            ("web", "web-1", "shop"),
        ),
        (
            f"/machine.slice/libpod-{ID}.scope/container",
            "var/lib/containers/storage/overlay-containers/containers.json",
            [7, {"id": "a", "names": ["no"]}, {"id": ID, "names": ["cache"]}],
            ("cache",),
        ),
        (
            f"/kubepods/pod{UID}/{ID}",
            f"var/log/containers/web-1_shop_side-car-{ID}.log",
            "",
            ("side-car", "web-1", "shop"),
        ),
        (
            f"/{POD}/x-{ID}.scope",
            f"var/log/pods/shop_web-1_{UID}/x",
            "",
            (ID[:12], "web-1", "shop"),
        ),
    ],
)
def test_what_a_cgroup_stands_for(tmp_path, monkeypatch, cgroup, file, contents, expected):
    monkeypatch.setenv(NODE_ROOT, str(tmp_path))
    if file:
        (tmp_path / file).parent.mkdir(parents=True)
        (tmp_path / file).write_text(
            contents if isinstance(contents, str) else json.dumps(contents)
        )
    known = len(expected) or len(Membership._fields)
    assert membership(cgroup)[:known] == Membership(*expected)[:known]


@pytest.mark.root
def test_a_container_is_traced_by_its_id_and_labelled(node, images):
    keys = ("container", "pod", "namespace", "unit")
    with (
        node.container(images[0], "web", pod="web-1") as traced,
        node.container(images[0], "web", pod="web-2") as other,
    ):
        by = ("--by", ",".join(f"${key}" for key in keys))
        with exporting("probe", "handle", *by, "--container", traced.id[:12], env=node.env) as it:
            traced.ask(7)
            other.ask(100)
            scrape = it.scrape()
    labels = ("web", "web-1", "shop", f"cri-containerd-{traced.id}.scope")
    assert scrape.by("bpfload_handle_total", *keys) == {labels: 7}
    assert it.warnings == []


@pytest.mark.root
def test_a_wrong_or_ambiguous_name_is_refused(cli, node, images):
    name = f"web{secrets.token_hex(4)}"
    with node.container(images[0], name, pod="a") as one, node.container(images[0], name, pod="b"):
        said = cli("probe", "handle", "--container", name, status=1, env=node.env).stderr
        assert "2 containers are" in said
        assert f"{one.id[:12]} in a" in said
        said = cli("trace", "--container", f"{name}s", status=1, env=node.env).stderr
        assert "there is no container" in said
        assert f"try: {name}" in said


@pytest.mark.root
def test_containers_of_one_image_count_once_and_keep_their_names(node, images, monkeypatch):
    monkeypatch.setenv(NODE_ROOT, str(node.files))
    question = ("-x", PROGRAM, "handle", "--by", "$container", "--cgroup", node.cgroup)
    with (
        node.container(images[0], "first") as first,
        node.container(images[1], "next") as second,
        probing(*question, warnings=["may not have been seen"]) as rows,
    ):
        first.ask(1)
        second.ask(20)
        with node.container(images[0], "brief") as brief:  # it is gone when it is counted
            until_armed(brief)
            brief.ask(300)
            first.ask(1)
    counts = {row["key"]["$container"]: row["count"] for row in rows if row["kind"] == "count"}
    assert counts == {"first": 2, "next": 20, "brief": 300}


@pytest.mark.root
def test_system_calls_of_a_container_by_its_name(node, images):
    name = f"web{secrets.token_hex(4)}"
    command = [*BPFLOAD, "trace", "--json", "-e", "write", "--container", f"shop/a/{name}"]
    with (
        node.container(images[0], name, pod="a") as traced,
        node.container(images[0], name, pod="b") as other,
        subprocess.Popen(command, env=node.env, stderr=subprocess.PIPE, text=True) as tracer,
    ):
        try:
            other.ask(7000)
            while not select.select([tracer.stderr], [], [], 0.1)[0]:
                other.ask(0)
                traced.ask(0)
        finally:
            tracer.terminate()
        written = {row["args"]["buf"] for row in map(json.loads, tracer.stderr) if "args" in row}
    assert written == {"0\n"}


@pytest.mark.root
def test_a_script_counts_by_unit(node, app, tmp_path):
    (script := tmp_path / "units.py").write_text(f"""
from bpfload.script import Counter, on, task
calls = Counter()

@on("handle", binary="{app}")
def enter():
    if task.unit in ("a.service", "c.service") and task.container != "web":
        calls[task.unit, task.container] += 1
""")
    with (
        node.unit("a.service", app) as served,
        node.unit("b.service", app) as other,
        exporting("run", script, "--cgroup", node.cgroup, env=node.env) as exporter,
    ):
        served.ask(4)
        other.ask(5)
        scrape = exporter.scrape()
    assert scrape.by("bpfload_calls_total", "unit", "container") == {("a.service", ""): 4}


@pytest.mark.root
def test_conditions_on_containers_that_were_there_and_that_come_later(node, images):
    condition = '$namespace == "shop" && $pod ~ "web-*" && $container != "side"'
    question = ("-x", PROGRAM, "handle", "--by", "$pod", "--sum", "r->size", "--if", condition)
    with (
        node.container(images[0], "web", pod="web-1") as first,
        exporting("probe", *question, "--cgroup", node.cgroup, env=node.env) as exporter,
    ):
        first.ask(1)
        for calls, name, pod in ((20, "web", "web-2"), (300, "side", "web-3"), (40, "db", None)):
            with node.container(images[0], name, pod=pod) as later:
                until_armed(later)
                eventually(lambda: not _is_untested(exporter, later))
                later.ask(calls, 1, "/a")
        scrape = exporter.scrape()
    assert scrape.by("bpfload_handle_size_total", "pod") == {"web-1": 1, "web-2": 20}


def _is_untested(exporter, served):
    before = exporter.scrape().total("bpfload_lost_hits_total")
    served.ask(1, 0)
    return exporter.scrape().total("bpfload_lost_hits_total") > before
