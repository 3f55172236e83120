"""`bpfload doctor`, against what the guests' kernels are known to have, and against bpftool.

With privilege it tries to load fentry and LSM programs, so those tests run in guests.
"""

import json
import subprocess

import pytest

from support import GUEST, require
from support.cli import BPFLOAD

pytestmark = pytest.mark.root


def checks(result):
    return {row["name"]: row for row in result.rows("check")}


@pytest.mark.guest("6.12")
def test_agrees_with_bpftool(cli):
    probed = json.loads(subprocess.check_output([require("bpftool"), "-j", "feature", "probe"]))
    found = checks(cli("doctor", "--json"))
    assert found["loading programs"]["ok"] is probed["program_types"]["have_tracepoint_prog_type"]
    assert found["ring buffer"]["ok"] is probed["map_types"]["have_ringbuf_map_type"]
    helpers = probed["helpers"]["tracepoint_available_helpers"]
    assert found["cookies"]["ok"] is ("bpf_get_attach_cookie" in helpers)
    assert all(row["remedy"] for row in found.values() if not row["ok"])


def test_without_privilege(cli):
    drop = [require("setpriv"), "--bounding-set=-all", "--inh-caps=-all", *BPFLOAD]
    found = checks(cli("doctor", "--json", program=drop, status=1))
    assert found["loading programs"]["ok"] is False
    assert "CAP_BPF" in found["loading programs"]["remedy"]
    assert found["ring buffer"]["ok"] is None
    assert found["clang"]["ok"] is True
    assert "try: run as root" in cli("doctor", program=drop, status=1).stdout


@pytest.mark.guest
def test_knows_the_guests(cli, guest_kernel):
    lacking = {name for name, row in checks(cli("doctor", "--json")).items() if not row["ok"]}
    expected = {"uprobe multi links"} if GUEST == "6.1" else set()
    if "CONFIG_FPROBE=y" not in guest_kernel.config.read_text():
        expected.add("kprobe multi links")
    assert lacking == expected
