"""Our calls of capstone's library give what its own Python package gives."""

import random

import capstone
import pytest

from bpfload.formats.machine.disassembler import disassembler

MACHINES = {
    "x86_64": (capstone.CS_ARCH_X86, capstone.CS_MODE_64),
    "arm64": (capstone.CS_ARCH_ARM64, capstone.CS_MODE_ARM),
}


@pytest.mark.parametrize("arch", MACHINES)
@pytest.mark.parametrize("skips_data", [False, True])
def test_instructions(arch, skips_data):
    theirs, chance, count = capstone.Cs(*MACHINES[arch]), random.Random(1), 0
    theirs.skipdata = skips_data
    for size in range(200):
        code, address = chance.randbytes(size), 0xFFFF_FFFF_8100_0000
        ours = disassembler(arch, skips_data=skips_data).decode(code, address)
        assert ours == list(theirs.disasm_lite(code, address))
        count += len(ours)
    assert count > 50


@pytest.mark.parametrize("arch", MACHINES)
def test_registers(arch):
    theirs, chance, seen = capstone.Cs(*MACHINES[arch]), random.Random(2), set()
    theirs.detail = True
    for _ in range(500):
        code = chance.randbytes(15)
        numbers = next((each.regs_access() for each in theirs.disasm(code, 0, 1)), ((), ()))
        expected = tuple([theirs.reg_name(number) for number in each] for each in numbers)
        assert disassembler(arch).registers(code) == expected
        seen.update(*expected)
    assert len(seen) > 30
