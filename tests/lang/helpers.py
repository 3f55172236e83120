import struct

from bpfload.asm.encoding import lay_out
from bpfload.lang import ir
from bpfload.lang.codegen import generate
from bpfload.vm.helpers import Helpers
from bpfload.vm.machine import LinkedCode, Machine

MISSING = 0x6D697373696E67


def program(value, arch):
    """Code that returns a value of the IR, or MISSING."""
    attempt = ir.Try((ir.Return(value, "the value"),))
    return generate([attempt, ir.Return(ir.Const(MISSING), "that it is missing")], arch).listing


def interpret(value, arch, registers, memory):
    """A value's result for each set of registers."""
    code = LinkedCode("value", lay_out([program(value, arch).function()]))
    machine = Machine(Helpers().table())
    for address, data in memory.items():
        machine.memory.place("data", address, data)
    context = machine.memory.place("ctx", 1 << 40, bytes(arch.pt_regs_size))
    results = []
    for given in registers:
        for name, number in given.items():
            struct.pack_into("Q", context.data, arch.pt_regs[name], number % 2**64)
        results.append(machine.run(code, context.start))
    return results
