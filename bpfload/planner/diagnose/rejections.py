"""The verifier's common complaints, with the likely cause and the fix of each.

The first pattern that matches wins. A text may use the pattern's groups, and also {subject} (the
map or variable that the register in question points into), {helper} and {kind} (the program type).
Kernels word one complaint in several ways, hence the alternatives.
"""

from __future__ import annotations

from bpfload.tuples import NamedTuple


class Rejection(NamedTuple):
    pattern: str
    what: str
    cause: str
    remedy: str


_BOUND = (
    "compare it, as an unsigned number, with the size just before use, or mask it with size - 1"
)

REJECTIONS = (
    Rejection(
        r"invalid mem access '\w*ptr_or_null_",
        "a pointer that may be NULL is used",
        "the kernel may pass NULL here, and a test holds only for the copy that it looked at",
        "read it into a local variable, and test and use that: if (!pointer) return 0;",
    ),
    Rejection(
        r"invalid mem access '\w+_or_null'|type=\w+_or_null expected|Possibly NULL pointer passed"
        r"|pointer arithmetic on \w+_or_null",
        "a pointer that may be NULL is used",
        "the pointer into {subject} is NULL if the look-up or reservation fails",
        "test it first: if (!pointer) return 0;",
    ),
    Rejection(
        r"invalid mem access '(?:scalar|inv)'",
        "a plain number is used as a pointer",
        "a program may not follow a pointer to kernel or user memory directly",
        "copy the value with BPF_CORE_READ, bpf_probe_read_kernel or bpf_probe_read_user; "
        "or name it in the probe definition, as in 'f=func file->f_mode'",
    ),
    Rejection(
        r"invalid access to packet|offset is outside of the packet",
        "the packet may end before this access",
        "nothing on this path compares the pointer with data_end",
        "test first: if ((void *)(header + 1) > data_end) return;",
    ),
    Rejection(
        r"invalid access to (?:map value|memory|map key), \w+_size=(?P<limit>\d+) "
        r"off=(?P<offset>-?\d+) size=(?P<size>\d+)",
        "an access lies outside {subject}",
        "{size} bytes at offset {offset} do not lie within its {limit} bytes",
        "check the type and the size; if there is an index, " + _BOUND,
    ),
    Rejection(
        r"min value is negative, either use unsigned or 'var &= const'"
        r"|unbounded memory access, use 'var &= const'",
        "the size given to {helper} has no known limit",
        "the verifier must see that it is neither negative nor larger than the buffer",
        _BOUND,
    ),
    Rejection(
        r"unbounded min value|min value is negative|makes \w+ pointer be out of bounds",
        "an index into {subject} may be negative or huge",
        "a signed comparison sets only one of its limits",
        _BOUND,
    ),
    Rejection(
        r"unbounded memory access|invalid (?:unbounded )?variable.offset",
        "an index into {subject} has no known limit",
        "the verifier has seen no test of it on this path; the compiler may have tested a copy",
        _BOUND + "; barrier_var(index) keeps the compiler from moving the test",
    ),
    Rejection(
        r"invalid (?:indirect )?read from stack.* off -?\d+\+\d+ size",
        "a local variable is read before it is set",
        "some of its bytes, perhaps padding, have never been written",
        "clear it first: __builtin_memset(&variable, 0, sizeof variable)",
    ),
    Rejection(
        r"invalid (?:indirect )?(?:access to|write to|read from) stack.* size=(?P<size>\d+)",
        "an access runs past the end of a local variable",
        "{size} bytes from there leave the function's stack",
        "pass sizeof the buffer; for a key or value, use the type that the map declares",
    ),
    Rejection(
        r"Unreleased reference",
        "what is acquired from {subject} here is not always released",
        "on some path the program returns while it still holds the record or reference",
        "call bpf_ringbuf_submit, bpf_ringbuf_discard or the release function on every path",
    ),
    Rejection(
        r"recursive \w+|call stack of \d+ frames is too deep",
        "functions call themselves, or nest too deeply",
        "the verifier allows no recursion, and 8 frames",
        "a loop with a fixed limit, or __always_inline",
    ),
    Rejection(
        r"infinite loop detected|loop at insn \d+ never exits|back-edge from insn",
        "a loop or a recursion may never end",
        "the verifier must see that every path finishes",
        "a counter with a constant limit, or bpf_loop",
    ),
    Rejection(
        r"program is too large|sequence of \d+ jumps is too complex|too many states",
        "the program has too many paths to verify",
        "the verifier follows every turn of every loop, up to a million instructions",
        "a lower loop limit, bpf_loop, or a global function, which is verified only once",
    ),
    Rejection(
        r"combined stack size of (?P<calls>\d+) calls is (?P<size>\d+)",
        "the stack is too large",
        "{calls} nested functions use {size} bytes together, and the limit is 512",
        "keep large buffers in a per-CPU array, or build the event in the ring buffer",
    ),
    Rejection(
        r"invalid bpf_context access off=(?P<offset>-?\d+) size=(?P<size>\d+)",
        "the context cannot be accessed like this",
        "a {kind} program's context does not allow {size} bytes at offset {offset}",
        "check that the type of the first parameter suits the section, and only read it",
    ),
    Rejection(
        r"func '(?P<function>\w+)' doesn't have (?P<number>\d+)-th argument",
        "{function} has no argument number {number}",
        "the program declares more parameters than the function has in this kernel",
        "compare the parameters with: bpftool btf dump file /sys/kernel/btf/vmlinux format c",
    ),
    Rejection(
        r"modified ctx ptr",
        "the context is accessed through a moved pointer",
        "only constant offsets from the context itself are allowed",
        "copy the member into a local variable first, and index that",
    ),
    Rejection(
        r"cannot call GPL.restricted function|non-GPL compatible",
        "{helper} needs a GPL-compatible licence",
        "the object declares another licence, or none",
        'char LICENSE[] SEC("license") = "GPL"; or a dual licence such as "Dual BSD/GPL"',
    ),
    Rejection(
        r"cannot use helper|unknown func|invalid func|helper call is not allowed"
        r"|helper call might sleep|sleepable helper",
        "{helper} cannot be called here",
        "this kernel does not offer it to {kind} programs, or hides it under lockdown",
        "another helper or section (see man bpf-helpers); bpfload doctor shows lockdown",
    ),
    Rejection(
        r"cannot pass map_type \d+ into func",
        "{helper} cannot work on {subject}",
        "the helper is for another type of map",
        "check which map is passed, and its __uint(type, ...)",
    ),
    Rejection(
        r"R(?P<number>[1-5]) type=(?P<given>\w+) expected=",
        "argument {number} of {helper} is of the wrong kind",
        "the verifier sees a {given} there",
        "pass the address of a local variable or of a map value; copy other memory there first",
    ),
    Rejection(
        r"write into map forbidden",
        "{subject} is written, but is read-only",
        "constants, and maps with BPF_F_RDONLY_PROG, are fixed once the object is loaded",
        "drop the const, or give the value at load with --set",
    ),
    Rejection(
        r"At program exit the register R0",
        "the program returns a value that its hook does not allow",
        "the return value of a {kind} program is a verdict",
        "return one of the verdicts, as a constant on every path",
    ),
    Rejection(
        r"R0 !read_ok",
        "a function returns no value",
        "the kernel reads the return value of every program",
        "declare it int, and end it with return 0;",
    ),
    Rejection(
        r"R[1-9] !read_ok",
        "a parameter or variable is used that nothing has set",
        "the kernel passes a program only its context",
        "BPF_PROG or BPF_KPROBE to unpack the arguments, or a definition such as 'f=func a b'",
    ),
    Rejection(
        r"pointer arithmetic .*prohibited|bitwise operator .* on pointer|pointer \S+ pointer"
        r"|pointer comparison prohibited",
        "this arithmetic is not allowed on a pointer",
        "a pointer may only have a bounded number added or subtracted",
        "compute with offsets, and add the result to the pointer last",
    ),
    Rejection(
        r"misaligned .*access",
        "an access is not aligned",
        "its address must be a multiple of its size",
        "__builtin_memcpy, or __attribute__((aligned(8))) on the buffer",
    ),
    Rejection(
        r"bpf_spin_unlock is missing|bpf_spin_lock-ed region|not allowed while holding a lock",
        "a spin lock is still held",
        "a program may neither return nor call a function while it holds one",
        "call bpf_spin_unlock first, on every path",
    ),
)
