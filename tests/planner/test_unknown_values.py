"""A value that the loader cannot supply stops the program that reads it, and is never made up."""

import pytest

import bpfload
from bpfload.kernel.host.target import live_target
from bpfload.target import Target
from bpfload.testing import Sandbox
from tests.planner.helpers import HEAD, result_of

pytestmark = [pytest.mark.root, pytest.mark.filterwarnings("ignore:.*initialised with an address")]

ADDRESSES = """
struct entry { const char *name; long size; } entry = { "a", 7 };
const char *names[] = { "a", "b" }, *latest = "a";
volatile int choice;
SEC("raw_tp") int test(void *ctx) { BODY }
"""


@pytest.mark.parametrize("body", ["return entry.name != 0;", "return names[choice & 1] != 0;"])
def test_reading_an_address_from_data_is_refused(compile_bpf, body):
    with pytest.raises(bpfload.RelocationError, match="initialised with an address"):
        result_of(compile_bpf(HEAD + ADDRESSES.replace("BODY", body)))


def test_the_data_around_an_address_can_be_used(compile_bpf):
    path = compile_bpf(HEAD + ADDRESSES.replace("BODY", "latest = 0; return entry.size;"))
    assert result_of(path) == 7
    with pytest.warns(bpfload.BpfWarning) as told:
        Sandbox(path)
    assert {str(warning.message).split()[0] for warning in told} == {"entry", "names", "latest"}


def test_a_weak_kconfig_is_not_zero_because_the_config_is_hidden(compile_bpf):
    source = """
    extern int CONFIG_HZ __kconfig __weak;
    const volatile bool wanted = true;
    SEC("raw_tp") int test(void *ctx) { return wanted ? CONFIG_HZ : 1; }
    """
    path, hidden = compile_bpf(HEAD + source), Target(live_target().arch)
    with pytest.raises(bpfload.BpfError, match=r"(?s)CONFIG_HZ has no value.*--set CONFIG_HZ="):
        result_of(path, target=hidden)
    assert result_of(path, target=hidden, constants={"wanted": False}) == 1
    assert result_of(path, target=hidden, constants={"CONFIG_HZ": "300"}) == 300
