"""Compiles the descriptions of all calls into rules for BPF and tables for the formatter."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from bpfload.formats.abi import syscalls
from bpfload.formats.abi.constants import ALL_BITS, constants, error_names
from bpfload.trace import rules
from bpfload.tuples import NamedTuple

if TYPE_CHECKING:
    from bpfload.formats.btf.table import Btf
    from bpfload.target import Target
    from bpfload.trace.descriptions import Signature

_FLAGS = dict.fromkeys(("fork", "vfork", "clone", "clone3"), rules.FORKS)
_FLAGS |= dict.fromkeys(("execve", "execveat"), rules.EXECUTES)
_FIRST_TIME64_CALL = 403


class Tables(NamedTuple):
    rules: bytes  # with no call selected
    calls: bytes
    nodes: bytes
    names: bytes
    words: bytes
    signals: int
    errors: int

    def for_formatter(self) -> tuple[bytes, bytes, bytes, bytes, int, int]:
        return self[1:]

    def variants(self, slot: int) -> range:
        rule = rules.CopyRule.at(self.rules, slot)
        return range(rule.first_variant, rule.first_variant + rule.variants)

    def variant_for(self, slot: int, args: Sequence[int]) -> int:
        rule = rules.CopyRule.at(self.rules, slot)
        matches = {
            rules.CopyRule.at(self.rules, other).match: other for other in self.variants(slot)
        }
        return matches.get(args[rule.selector] & rule.mask, slot)

    def fd_path_steps(self, slot: int) -> Iterator[tuple[int, int]]:
        """Each step that copies the path of an argument, and that argument's position."""
        for index, step in rules.CopyRule.at(self.rules, slot).steps.items():
            if step.augmenter == "copy_fd_path" and step.when & rules.ENTERING:
                yield index, step.address.source


def abis_of(target: Target) -> tuple[str, ...]:
    """The ABIs that we can name calls in: the 64-bit one first."""
    return ("x86_64", "i386") if target.arch.name == "x86_64" else (target.arch.name,)


def slots(abis: tuple[str, ...]) -> Iterator[tuple[int, str]]:
    """Each known call's place in the tables, and its name."""
    for index, abi in enumerate(abis):
        for name, number in syscalls.numbers(abi).items():
            yield index * rules.ABI_SLOTS + number, name


def compile_tables(
    abis: tuple[str, ...], btf: Btf, *, fd_paths: bool = False, stacks: int = 0
) -> Tables:
    """`stacks` is the moments at which to copy the user stack."""
    from bpfload.trace import nodes
    from bpfload.trace.arguments import CallCompiler, Dialect, names_of
    from bpfload.trace.descriptions import Signature, descriptions

    encoder = nodes.Encoder()

    def compiled(
        name: str, signature: Signature, dialect: Dialect, match: int = 0
    ) -> tuple[rules.CopyRule, bytes]:
        rule = rules.CopyRule(_FLAGS.get(name, 0), match)
        compiler = CallCompiler(btf, dialect, rule, fd_paths)
        roots = compiler.arguments(signature), compiler.result(signature.result)
        if stacks and dialect.word == 8:
            rule.steps[rules.STACK_STEP] = rules.CopyStep("copy_stack", stacks)
        first = encoder.place(roots)
        return rule, nodes.CALL.pack(encoder.word(name), first, first + 1, 0, 0)

    raw = Signature({f"arg{index}": "hex" for index in range(6)})
    entries = [compiled("", raw, Dialect(abis[0]))] * (2 * rules.ABI_SLOTS)
    for slot, name in slots(abis):
        index, number = divmod(slot, rules.ABI_SLOTS)
        abi = abis[index]
        dialect = Dialect(abi, number >= _FIRST_TIME64_CALL, f"{name}32" in syscalls.numbers(abi))
        signature = descriptions().signature(abi, name) or raw
        rule, _ = entries[slot] = compiled(name, signature, dialect)
        rule.first_variant = len(entries)
        for rule.selector, rule.mask, match, variant in _variants(abi, signature):
            entries.append(compiled(name, variant, dialect, match))
            rule.variants += 1
        assert rule.variants <= rules.MAX_VARIANTS
    assert len(entries) <= rules.SLOTS
    errors = tuple(nodes.NamedConstant(ALL_BITS, n, *words) for n, words in error_names().items())
    lists = [nodes.Node(nodes.SIGNED, 4, names=n) for n in (names_of(abis[0], "signal"), errors)]
    first = encoder.place(lists)
    return Tables(
        b"".join(rule.pack() for rule, _ in entries).ljust(rules.SLOTS * rules.RULE_SIZE, b"\0"),
        b"".join(call for _, call in entries),
        bytes(encoder.nodes),
        bytes(encoder.names),
        bytes(encoder.words),
        first,
        first + 1,
    )


def _variants(abi: str, signature: Signature) -> Iterator[tuple[int, int, int, Signature]]:
    """The position of the selecting argument, its mask and value, and the signature for that."""
    for variant in signature.variants:
        position = list(signature.arguments).index(variant.selector)
        changed = signature._replace(
            arguments={**signature.arguments, **variant.changes},
            result=variant.result or signature.result,
        )
        if not variant.choices:
            yield position, variant.lacks, 0, changed
        choices = constants(abi)[signature.arguments[variant.selector] or variant.selector]
        for choice in variant.choices:
            (constant,) = (c for c in choices.constants if c.name == choice)
            yield position, constant.mask & 0xFFFFFFFF, constant.value, changed
