import platform
import struct

import pytest

from bpfload import UsageError
from bpfload.testing import Fault, Sandbox


@pytest.fixture
def box(compile_bpf):
    return Sandbox(compile_bpf("sandbox.bpf.c"))


def test_a_probe_takes_arguments_without_its_binary(box):
    assert box.call("probe", 6, -7) == -42
    assert box.call("probe", id=2, depth=3) == box.call("probe", level=3, id=2) == 6
    assert box.call("probe", err=2) == -2
    with pytest.raises(UsageError, match="try: depth"):
        box.call("probe", dept=1)


@pytest.mark.parametrize("own_kernel", [True, False])
def test_a_made_up_struct_follows_the_relocations(compile_bpf, guest_kernel, own_kernel):
    btf = None if own_kernel else str(guest_kernel.vmlinux)
    box = Sandbox(compile_bpf("sandbox.bpf.c"), btf=btf)
    task = box.new("struct task_struct", tgid=8, real_parent=box.new("struct task_struct", tgid=7))
    assert box.call("parent_of", task) == box.run("parent_of", registers={"rdi": task}) == 7
    assert box.call("parent_of", 0) == 0
    assert box.call("typed", 0, task) == 8
    with pytest.raises(Fault, match=r"(?s)sandbox\.bpf\.c:2[46].*belongs to the traced code"):
        box.call("careless", task)


def test_printing_and_helpers_of_ones_own(compile_bpf):
    helpers = {"bpf_send_signal": lambda signal: signal - 1}
    box = Sandbox(compile_bpf("sandbox.bpf.c"), helpers=helpers)
    assert box.call("printer", -5) == -6
    assert box.printed == ["-5 bytes ff", "1 2 3 4294967295%"]


def test_a_record_must_not_stay_reserved(box):
    with pytest.raises(Fault, match="still reserved"):
        box.call("forgetful")


def test_maps_and_variables_can_be_seeded(compile_bpf):
    box = Sandbox(compile_bpf("helpers.bpf.c"))
    box.maps["small"][1], box.variables["links"] = 99, 100
    box.call("maps", 5)
    assert box.maps["small"] == {1: 10}
    assert box.call("chain") == 134
    with pytest.raises(UsageError, match="at most 2 entries"):
        box.maps["array"][2] = 0


def test_with_no_kernel_types_the_objects_own_serve(compile_bpf):
    other = "x86_64" if platform.machine() == "aarch64" else "arm64"
    box = Sandbox(compile_bpf("sandbox.bpf.c"), arch=other)
    assert box.call("typed", 0, box.new("struct task_struct", tgid=8)) == 8


def test_made_up_registers_and_memory_go_through_the_prologue(compile_bpf, compile_native):
    app = compile_native(
        """struct request { long pad; int id; };
        __attribute__((noipa)) int handle(struct request *r, short depth) { return r->id + depth; }
        int main(void) { return 0; }""",
        machine="x86_64",
    )
    hook = f"exec={app};f=handle r->id depth"
    box = Sandbox(compile_bpf("sandbox.bpf.c"), attach={"probe": hook}, arch="x86_64")
    assert [fetch.name for fetch in box.sites("probe")[0].fetches] == ["id", "depth"]
    request = box.put(struct.pack("qi", 0, 6))
    assert box.run("probe", registers={"di": request, "si": 0xABCD_FFF9}) == -42
    assert box.run("probe", registers={"di": 0}) == -1
