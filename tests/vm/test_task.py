"""Generated code finds the world's ids, in each of the ways that it has to look for them."""

import pytest

from bpfload.asm.encoding import lay_out
from bpfload.formats.abi.arch import by_name
from bpfload.kernel.host.target import read_btf
from bpfload.lang.builtins import task_id
from bpfload.target import PidNamespace, Target
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import LinkedCode, Machine
from bpfload.vm.task import World
from tests.lang.helpers import program


class InContainer(Target):
    def pid_namespace(self):
        return PidNamespace(4, 0xF0000123)


@pytest.mark.parametrize("kind", [Target, InContainer])
@pytest.mark.parametrize("has_btf", [True, False])
def test_the_ids(kind, has_btf):
    target = kind(by_name(), btf=read_btf("/sys/kernel/btf/vmlinux") if has_btf else None)
    machine = Machine(Helpers(target, World(pid=41, tid=43)).table())
    for of_process, expected in ((True, 41), (False, 43)):
        listing = program(task_id(target, of_process=of_process), target.arch)
        assert machine.run(LinkedCode("id", lay_out([listing.function()])), 0) == expected
