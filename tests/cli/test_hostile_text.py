"""Names and strings in other people's files reach a terminal, JSON and Graphviz only as text."""

import json
import shlex
import subprocess
from xml.etree import ElementTree

import pytest

from support import require
from tests.planner.helpers import HEAD

# Clears the screen, starts a command, and turns text around; then a byte that is not UTF-8.
HOSTILE = "\x1b[2J\x1b]x\x07\x9b\u202e\udcff"
IN_C = "".join(f"\\{byte:03o}" for byte in HOSTILE.encode(errors="surrogateescape"))
OBJECT = f"""
#line 1 "{IN_C.removesuffix(chr(92) + "377")}.c"
char greeting[] = "{IN_C}";
SEC("raw_tp/sys_enter") int f(void *ctx) {{ bpf_printk("{IN_C} %s", greeting); return 0; }}
SEC("!{IN_C}:x") int g(void *ctx) {{ return **(int **)ctx; }}
"""
PROGRAM = f"""
#include <sys/prctl.h>
__attribute__((noipa)) void say_SOMETHING_ODD_(const char *text) {{}} // COMMENT
int main(void) {{ prctl(PR_SET_NAME, "{IN_C}"); say_SOMETHING_ODD_("{IN_C}"); }}
"""
REFUSED = ("inspect x.c", "asm x.s", "check -v x.o")


def raw(text):
    return text.encode(errors="surrogateescape")


@pytest.fixture(scope="module")
def files(compile_bpf, compile_native, tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    files = {name: folder / f"{HOSTILE}{name}" for name in ("x.o", "x.c", "x.s", "program")}
    files["x.o"].write_bytes(compile_bpf(HEAD + OBJECT).read_bytes())
    files["x.c"].write_bytes(raw(f"#error {HOSTILE}\n"))
    files["x.s"].write_bytes(raw(f"r0 = {HOSTILE}\n"))
    (folder / "program.c").write_bytes(raw(PROGRAM.replace("COMMENT", HOSTILE)))
    odd = raw(HOSTILE).ljust(len("_SOMETHING_ODD_"), b"_")
    program = compile_native(folder / "program.c").read_bytes()
    files["program"].write_bytes(program.replace(b"_SOMETHING_ODD_", odd))
    files["program"].chmod(0o755)
    return files


@pytest.mark.parametrize(
    "command",
    [
        "inspect x.o", "inspect --json x.o", "inspect x.c", "asm x.s", "disasm x.o", "explain x.o",
        "step x.o", "step --json x.o", "sites -x program say* --lines --vars",
        "sites --json -x program say* --lines --vars",
        *(
            pytest.param(command, marks=pytest.mark.root)
            for command in (
                "check -v x.o",
                "run x.o --skip g --only f --set greeting=\x1b[2J -- true",
                "probe -x program say* -g --count-by $comm,$function,text -- program",
                "probe --json -x program say* -g -- program",
                "probe -x program say* -- program",
            )
        ),
    ],
    ids=lambda command: command.replace("\x1b", ""),
)  # fmt: skip
def test_nothing_reaches_the_terminal_but_text(cli, files, command):
    result = cli(
        *(files.get(word, word) for word in command.split()), status=int(command in REFUSED)
    )
    said = result.stdout + result.stderr
    assert "\\x1b" in said or "\\u001b" in said or "\\033" in said, said
    assert said.replace("\n", "").replace("\t", "").isprintable(), said
    assert bool(result.rows()) == ("--json" in command), said
    json.dumps(result.rows(), ensure_ascii=False).encode()  # a lone surrogate would fail


def test_a_graph_shows_markup_as_text(cli, tmp_path):
    comment = '/* "]; <b>&amp;</b> \\N \\ */'
    source = f'{HEAD}\nSEC("raw_tp/sys_enter") int f(long *ctx) {{ return ctx[1]; {comment} }}'
    (tmp_path / "x.c").write_text(source)
    graph = cli("explain", "--dot", tmp_path / "x.c").stdout
    page = subprocess.check_output([require("dot"), "-Tsvg"], input=graph.encode())
    assert comment in "".join(ElementTree.fromstring(page).itertext())


def test_a_suggested_command_is_safe_to_paste(cli, files, tmp_path):
    path = tmp_path / "a b; $(c).s"
    path.write_bytes(files["x.o"].read_bytes())
    remedy = cli("asm", path, status=1).stderr.partition("try: ")[2]
    assert shlex.split(remedy) == ["bpfload", "disasm", str(path)]
