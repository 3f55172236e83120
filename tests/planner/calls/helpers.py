"""Runs a program with and without return probes, and insists that it does the same."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

from support import compile_native, run_bpfload

HERE = Path(__file__).parent
# Functions keep their names in .dynsym, and nothing else is left.
STRIPPED = ("-g0", "-s", "-rdynamic")


class Traced(NamedTuple):
    printed: str
    rows: list[dict]

    def of(self, kind):
        return [row for row in self.rows if row["kind"] == kind]

    def returns(self):
        """Each hit's function, and its result as an int."""
        hits = (hit for hit in self.of("hit") if "retval" in hit["args"])
        return [(hit["function"], hit["args"]["retval"]) for hit in hits]

    def unreturned(self):
        gaps = (row for row in self.of("gap") if row["reason"] == "unreturned")
        return {row["function"]: (row["unwound"], row["unfinished"], row["unseen"]) for row in gaps}

    def variables(self):
        return {row["name"]: row["value"] for row in self.of("variable")}


def build(source, *flags, **options):
    return compile_native(source, *flags, base=HERE, **options)


def traced(tmp_path, words, command, **options):
    plain = subprocess.run(command, capture_output=True, text=True, **options)
    assert plain.returncode == 0, plain.stderr
    rows = tmp_path / "rows.jsonl"
    result = run_bpfload(*words, "--json", "-o", rows, "--", *command, **options)
    assert result.stdout == plain.stdout
    return Traced(plain.stdout, [json.loads(line) for line in rows.read_text().splitlines()])


def probed(tmp_path, program, functions, *arguments, flags=()):
    definitions = [f"{function}%return $retval:s32" for function in functions]
    return traced(tmp_path, ["probe", "-x", program, *definitions, *flags], [program, *arguments])
