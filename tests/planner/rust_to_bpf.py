"""Compile Rust for BPF without bpf-linker or a `core` for that target.

rustc makes IR for this machine, and its own LLVM turns that into BPF.
Usage: python rust_to_bpf.py SOURCE.rs OUTPUT.o
"""

import ctypes
import re
import subprocess
import sys
from ctypes import byref, c_char_p, c_size_t, c_void_p
from pathlib import Path


def output(*command):
    return subprocess.check_output(command, text=True).strip()


def main(source, target):
    options = "--crate-type=lib", "-O", "-g", "-Cpanic=abort", "-Cno-vectorize-slp"
    output("rustc", *options, "--emit=llvm-ir", source, "-o", target)
    ir = re.sub(r"(?m)^target .*", "", Path(target).read_text())
    ir = re.sub(r"(?m)^(attributes #\d+ = ).*", r"\1{ nounwind }", ir).encode()
    libraries = output("ldd", output("rustc", "--print=sysroot") + "/bin/rustc")
    llvm = ctypes.CDLL(re.search(r"/\S+/libLLVM\S+", libraries)[0])

    def make(name, *arguments):
        function = getattr(llvm, f"LLVM{name}")
        function.restype = c_void_p
        return c_void_p(function(*arguments))

    for part in ("TargetInfo", "Target", "TargetMC", "AsmPrinter"):
        make(f"InitializeBPF{part}")
    module, bpf, error = c_void_p(), c_void_p(), c_char_p()
    text = make("CreateMemoryBufferWithMemoryRangeCopy", ir, c_size_t(len(ir)), b"ir")
    failed = llvm.LLVMParseIRInContext(make("ContextCreate"), text, byref(module), byref(error))
    assert not (failed or llvm.LLVMGetTargetFromTriple(b"bpfel", byref(bpf), byref(error))), error
    machine = make("CreateTargetMachine", bpf, b"bpfel", b"generic", b"", 2, 0, 0)
    assert not llvm.LLVMTargetMachineEmitToFile(machine, module, target.encode(), 1, byref(error))


if __name__ == "__main__":
    main(*sys.argv[1:])
