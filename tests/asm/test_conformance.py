"""The bpf_conformance vectors, translated to LLVM's syntax, assembled and interpreted."""

import re

from bpfload.asm.encoding import decode
from bpfload.objects.listing.assembler import assemble_unit
from bpfload.vm.machine import LinkedCode, Machine
from support import SHARED, require

ARITHMETIC = {
    "mov": "=", "add": "+=", "sub": "-=", "mul": "*=", "div": "/=", "mod": "%=", "sdiv": "s/=",
    "smod": "s%=", "and": "&=", "or": "|=", "xor": "^=", "lsh": "<<=", "rsh": ">>=", "arsh": "s>>=",
}  # fmt: skip
TESTS = {
    "jeq": "==", "jne": "!=", "jset": "&", "jgt": ">", "jge": ">=", "jlt": "<", "jle": "<=",
    "jsgt": "s>", "jsge": "s>=", "jslt": "s<", "jsle": "s<=",
}  # fmt: skip
BITS = {"b": 8, "h": 16, "w": 32, "dw": 64}


def translate(line):
    line = re.sub(r"\bexit$", "exit_label", line) if line != "exit" else line
    if line.endswith(":") or line == "exit":
        return line.replace("exit:", "exit_label:")
    name, rest = re.match(r"((?:lock )?(?:fetch )?\w+)\s+(.*)", line).groups()
    wide = [part.strip(" []").replace("%", "") for part in rest.split(",")]
    base, narrow = name.removesuffix("32"), name.endswith("32")
    a = [re.sub(r"^r(\d+)$", r"w\1", part) if narrow else part for part in wide]
    r, bits, suffix = ("w", 32, "32_32") if narrow else ("r", 64, "_64")
    if base in ARITHMETIC:
        return f"{a[0]} {ARITHMETIC[base]} {a[1]}"
    if base in TESTS:
        return f"if {a[0]} {TESTS[base]} {a[1]} goto {a[2]}"
    if match := re.fullmatch(r"movsx(8|16|32)(32|64)", name):
        return f"{a[0]} = (s{match[1]}){a[1]}"
    if match := re.fullmatch(r"(be|le|b?swap)(\d+)", name):
        return f"{wide[0]} = {'bswap' if 'swap' in name else match[1]}{match[2]} {wide[0]}"
    if match := re.fullmatch(r"ldx(s?)(b|h|w|dw)", name):
        return f"{a[0]} = *({match[1] or 'u'}{BITS[match[2]]} *)({a[1]})"
    if match := re.fullmatch(r"stx?(b|h|w|dw)", name):
        return f"*(u{BITS[match[1]]} *)({a[0]}) = {a[1]}"
    if base.startswith("lock"):
        operation, place, value = base.split()[-1], wide[0], a[1]
        if operation == "xchg":
            return f"{value} = xchg{suffix}({place}, {value})"
        if operation == "cmpxchg":
            return f"{r}0 = cmpxchg{suffix}({place}, {r}0, {value})"
        if "fetch" in base:
            return f"{value} = atomic_fetch_{operation}((u{bits} *)({place}), {value})"
        return f"lock *(u{bits} *)({place}) {ARITHMETIC[operation]} {value}"
    return {
        "neg": f"{a[0]} = -{a[0]}",
        "lddw": f"{a[0]} = {a[-1]} ll",
        "ja": f"{'gotol' if narrow else 'goto'} {a[0]}",
        "call": f"{'callx' if '%' in rest else 'call'} {a[0].removeprefix('local ')}",
    }[base]


def read_vector(path):
    parts = {}
    for line in path.read_text().splitlines():
        line = line.partition("#")[0].strip()
        if line.startswith("--"):
            lines = parts[line[2:].strip()] = []
        elif line:
            lines.append(line)
    listing = [translate(line) for line in parts["asm"]]
    # A jump to "exit" means the first exit, unless the vector places that label itself.
    if "exit_label:" not in listing:
        listing.insert(listing.index("exit"), "exit_label:")
    result = parts["result"][0]
    return "\n".join(listing), bytes.fromhex(" ".join(parts.get("mem", []))), int(result, 0)


def test_every_vector_gives_its_result():
    paths = sorted(require(SHARED / "conformance").glob("*.data"))
    wrong = {}
    for path in paths:
        listing, memory, expected = read_vector(path)
        code = assemble_unit(listing, path.name).sections[".text"].data
        # The suite's helper 5 returns its argument; Linux's reads the clock.
        machine = Machine({"bpf_ktime_get_ns": lambda m: m.get(1)})
        address = machine.memory.allocate("memory", memory).start
        result = machine.run(LinkedCode(path.name, decode(code)), address, len(memory))
        if result != expected % (1 << 64):
            wrong[path.name] = (result, expected)
    assert len(paths) > 300
    assert not wrong
