"""The files in deploy/, judged by those who read them, and run with their capabilities."""

import json
import re
import secrets
import shlex
import socket
import ssl
import subprocess
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPSConnection

import pytest
import yaml

from guests.store import conda_package
from support import CHECKOUT, require
from tests.metrics.helpers import SERVED, eventually, exporting, prometheus_programs, until_traced

DEPLOY = CHECKOUT / "deploy"
NAMESPACE, CONFIG_MAP, DAEMON_SET = yaml.safe_load_all((DEPLOY / "kubernetes.yaml").read_text())
[CONTAINER] = DAEMON_SET["spec"]["template"]["spec"]["containers"]
UNIT = dict(re.findall(r"^(\w+)=(.*)", (DEPLOY / "bpfload@.service").read_text(), re.M))
COUNT = "bpfload_http_duration_seconds_count"


def as_a_service():
    """The words that run a command as the unit does: as nobody, with only its capabilities."""
    added = ",".join(f"+{name[4:].lower()}" for name in UNIT["AmbientCapabilities"].split())
    sets = (f"--{kind}=-all,{added}" for kind in ("inh-caps", "ambient-caps", "bounding-set"))
    return [require("setpriv"), "--reuid=65534", "--regid=65534", "--clear-groups", "--nnp", *sets]


def test_systemd_accepts_the_unit():
    command = [require("systemd-analyze"), "verify", f"{DEPLOY}/bpfload@.service:bpfload@a.service"]
    verdict = subprocess.run(command, text=True, capture_output=True)
    assert verdict.returncode == 0
    assert "bpfload" not in verdict.stdout + verdict.stderr  # a bad setting is only a warning


def test_prometheus_accepts_its_settings(tmp_path):
    settings = yaml.safe_load((DEPLOY / "prometheus.yml").read_text())
    del settings["scrape_configs"][0]["kubernetes_sd_configs"]  # Debian builds it without that
    (path := tmp_path / "prometheus.yml").write_text(json.dumps(settings))
    subprocess.run([prometheus_programs() / "promtool", "check", "config", path], check=True)


def test_the_unit_and_the_pod_have_the_same_capabilities():
    added = [f"CAP_{name}" for name in CONTAINER["securityContext"]["capabilities"]["add"]]
    assert added == UNIT["AmbientCapabilities"].split() == UNIT["CapabilityBoundingSet"].split()


def trace_two_versions(node, compile_native, words, label):
    """Give the calls by label, of containers that come after bpfload has started."""
    programs = (compile_native(SERVED, "-static", f"-DVERSION={n}") for n in (1, 2))
    old, new = (node.image(program, at="/app/server") for program in programs)
    with ExitStack() as running:
        exporter = running.enter_context(exporting(*words, prefix=as_a_service(), env=node.env))
        servers = []
        for name, image in (("old", old), ("twin", old), ("new", new)):
            started = node.container(image, name, pod=f"{name}-1", at="/app/server")
            servers.append(running.enter_context(started))
            if name != "twin":
                until_traced(exporter, servers[-1], COUNT)
        before = exporter.scrape().by(COUNT, label)
        for calls, served in enumerate(servers, 10):
            served.ask(calls)
        after = exporter.scrape().by(COUNT, label)
    return {key: count - before.get(key, 0) for key, count in after.items()}


@pytest.mark.root
def test_the_units_question_with_its_capabilities(node, compile_native):
    [arguments] = re.findall(r"^ARGUMENTS='(.*)'", (DEPLOY / "http.conf").read_text(), re.M)
    words = [*arguments.partition(" -a ")[0].split(), "--cgroup", node.cgroup]
    calls = trace_two_versions(node, compile_native, words, "container")
    assert calls == {"old": 10, "twin": 11, "new": 12}


@pytest.mark.slow
@pytest.mark.guest("6.12")
def test_the_config_maps_question_on_the_whole_system(node, compile_native):
    words = shlex.split(CONFIG_MAP["data"]["probes.sh"].replace("\\\n", ""))
    assert [*words[:2], *words[-2:]] == ["exec", "bpfload", "-a", "$@"]
    calls = trace_two_versions(node, compile_native, words[2:-1], "pod")
    assert calls == {"old-1": 10, "twin-1": 11, "new-1": 12}


@contextmanager
def api_server(folder):
    """Gives a function that creates an object, and gives the status and the answer."""
    require("micromamba", "openssl")
    with ExitStack() as free:
        listeners = [free.enter_context(socket.create_server(("127.0.0.1", 0))) for _ in range(3)]
        port, client, peer = (listener.getsockname()[1] for listener in listeners)
    token, store, peers = (
        secrets.token_hex(),
        f"http://127.0.0.1:{client}",
        f"http://127.0.0.1:{peer}",
    )
    (folder / "tokens").write_text(f"{token},test,test,system:masters\n")
    subprocess.run(["openssl", "genrsa", "-out", "key"], cwd=folder, check=True)
    etcd = [
        conda_package("etcd") / "bin/etcd", "--unsafe-no-fsync", f"--listen-client-urls={store}",
        f"--advertise-client-urls={store}", f"--listen-peer-urls={peers}",
        f"--initial-advertise-peer-urls={peers}", f"--initial-cluster=default={peers}",
    ]  # fmt: skip
    server = [
        conda_package("kubernetes-server") / "bin/kube-apiserver", f"--etcd-servers={store}",
        "--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", f"--secure-port={port}",
        "--endpoint-reconciler-type=none", "--cert-dir=certs", "--token-auth-file=tokens",
        "--service-account-key-file=key", "--service-account-signing-key-file=key",
        "--service-account-issuer=test", "--service-cluster-ip-range=10.0.0.0/24",
        "--disable-admission-plugins=ServiceAccount",
    ]  # fmt: skip

    def request(method, path, body=None):
        context = ssl.create_default_context(cafile=folder / "certs/apiserver.crt")
        connection = HTTPSConnection("127.0.0.1", port, context=context)
        headers = {"Authorization": f"Bearer {token}", "Content-Type": "application/json"}
        try:
            connection.request(method, path, body and json.dumps(body), headers)
            answer = connection.getresponse()
            return answer.status, answer.getheader("Warning"), answer.read().decode()
        finally:
            connection.close()

    def is_ready():
        with suppress(OSError):
            return request("GET", "/readyz")[0] == 200

    with ExitStack() as running, open(folder / "log", "w") as log:
        for command in (etcd, server):
            process = running.enter_context(subprocess.Popen(command, cwd=folder, stderr=log))
            running.callback(process.kill)
        eventually(is_ready, 180)
        yield lambda path, body: request("POST", f"{path}?fieldValidation=Strict", body)


@pytest.mark.slow
def test_kubernetes_accepts_the_manifests(tmp_path):
    template = DAEMON_SET["spec"]["template"]
    pod = {"metadata": {**template["metadata"], "name": "one"}, "spec": template["spec"]}
    with api_server(tmp_path) as create:
        for path, body in (
            ("/api/v1/namespaces", NAMESPACE),
            ("/api/v1/namespaces/bpfload/configmaps", CONFIG_MAP),
            ("/apis/apps/v1/namespaces/bpfload/daemonsets", DAEMON_SET),
            ("/api/v1/namespaces/bpfload/pods", pod),  # admission judges only a pod
        ):
            status, warning, answer = create(path, body)
            assert (status, warning) == (201, None), answer
        misspelt = json.loads(json.dumps(pod).replace("hostPID", "hostPid"))
        assert "unknown field" in create("/api/v1/namespaces/bpfload/pods", misspelt)[2]
