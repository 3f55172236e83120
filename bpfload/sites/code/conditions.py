"""The condition of a branch, in a form that a probe on that branch can test."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from functools import cache

from bpfload.formats.abi.arch import Arch
from bpfload.tuples import NamedTuple

# The register that holds the flags, and the bit of each flag that a branch can depend on.
FLAGS = {
    "x86_64": ("flags", {"c": 0, "p": 2, "z": 6, "n": 7, "v": 11}),
    "arm64": ("pstate", {"v": 28, "c": 29, "z": 30, "n": 31}),
}
_Test = Callable[[Mapping[str, int]], object]
# Each test, under the names of the branches that are taken if it holds, and if it does not.
_TESTS: dict[tuple[str, str], _Test] = {
    ("je b.eq", "jne b.ne"): lambda f: f["z"],
    ("jb b.hs b.cs", "jae b.lo b.cc"): lambda f: f["c"],
    ("js b.mi", "jns b.pl"): lambda f: f["n"],
    ("jo b.vs", "jno b.vc"): lambda f: f["v"],
    ("jp", "jnp"): lambda f: f["p"],
    ("jbe", "ja"): lambda f: f["c"] or f["z"],
    ("b.hi", "b.ls"): lambda f: f["c"] and not f["z"],
    ("jl b.lt", "jge b.ge"): lambda f: f["n"] != f["v"],
    ("jle b.le", "jg b.gt"): lambda f: f["z"] or f["n"] != f["v"],
}
_EVERY_CASE = 0xFFFF_FFFF
_IF_CLEAR, _IF_SET = 1, 2


class Condition(NamedTuple):
    """Bit N of `cases` says whether the branch is taken in case N.

    With a `register`, the case is whether any of its `bits` is set. Otherwise it is the flags,
    packed in the order of FLAGS.
    """

    cases: int = _EVERY_CASE
    register: str = ""
    bits: int = 0

    def inverted(self) -> Condition:
        return self._replace(cases=self.cases ^ _EVERY_CASE)


ALWAYS = Condition()


def condition_of(arch: Arch, mnemonic: str, operands: str) -> Condition | None:
    """None for the few branches that cannot be tested, such as x86's `loop`."""
    name = mnemonic.rpartition(" ")[2]
    if name in ("jrcxz", "jecxz"):
        return Condition(_IF_CLEAR, "cx", (1 << (64 if name == "jrcxz" else 32)) - 1)
    if name in ("cbz", "cbnz", "tbz", "tbnz") and (
        found := re.match(r"([wx])([0-9]+), #(\w+)", operands)
    ):
        whole = (1 << (64 if found[1] == "x" else 32)) - 1
        bits = whole if name[0] == "c" else 1 << int(found[3], 0)
        return Condition(_IF_SET if "n" in name else _IF_CLEAR, f"x{found[2]}", bits)
    return _on_flags(arch.name, name)


@cache
def _on_flags(arch: str, name: str) -> Condition | None:
    flags = list(FLAGS[arch][1])
    for (holding, failing), test in _TESTS.items():
        if name in (*holding.split(), *failing.split()):
            cases = sum(
                bool(test({flag: case >> bit & 1 for bit, flag in enumerate(flags)})) << case
                for case in range(1 << len(flags))
            )
            return Condition(cases) if name in holding.split() else Condition(cases).inverted()
    return None
