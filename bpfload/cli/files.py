"""The flags that name files: an output may be neither an input nor another output."""

from __future__ import annotations

import argparse
import sys

from bpfload.errors import CommandLineError, UsageError
from bpfload.kernel.output_file import Input, OutputFile, command_inputs, is_same_file

# The arguments, of any command, that name a file to read.
_INPUTS = {
    "object": "the object", "objects": "an object", "event": "the object", "subjects": "the object",
    "augmenter": "the augmenter", "listing": "the listing", "input": "the recording",
    "binary": "the probed binary", "vmlinux": "the kernel's debug info",
    "btf": "the kernel's types", "kallsyms": "the list of symbols",
}  # fmt: skip
_OUTPUTS = ("output", "timeline", "flamegraph", "pprof")


def create_file(path: str, args: argparse.Namespace, *, is_elf: bool = False) -> OutputFile:
    file = OutputFile(path, _inputs(args), is_elf=is_elf)
    if sum(is_same_file(path, getattr(args, name, None)) for name in _OUTPUTS) > 1:
        file.close()
        raise CommandLineError(f"{path} is named for two outputs", remedy="another name")
    return file


def write_object(data: bytes, path: str, args: argparse.Namespace) -> None:
    if path != "-":
        with create_file(path, args, is_elf=True) as file:
            file.write(data)
    elif sys.stdout.isatty():
        raise UsageError("will not write an object to a terminal", remedy="-o OBJ")
    else:
        sys.stdout.buffer.write(data)


def _inputs(args: argparse.Namespace) -> list[Input]:
    inputs: list[Input] = []
    for name, role in _INPUTS.items():
        value = getattr(args, name, None)
        for word in value if isinstance(value, list) else [value]:
            if isinstance(word, str):
                inputs.append((0 if word == "-" else word.partition("/map:")[0], role))
    return inputs + command_inputs(getattr(args, "command", ()))
