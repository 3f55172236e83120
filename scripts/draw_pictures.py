"""Make the manual's pictures from real runs. It needs root, and chromium for the flame graph.

tests/examples/test_pages.py runs the terminal's commands again, and compares what they print.
"""

import io
import re
import subprocess
import sys
import tempfile
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.terminal_theme import MONOKAI
from rich.text import Text

CHECKOUT = Path(__file__).resolve().parent.parent
COMMANDS = (
    "gcc -O2 -g examples/demo/server.c -o app",
    "sudo bpfload probe 'handle%return r->path $retval $duration' -- ./app",
    "sudo bpfload probe handle%return --by 'r->method' --stats '$duration' -- ./app",
    "sudo bpfload calls 'handle r->path' --slower 200ms -- ./app",
)
COLUMNS = 88
# Rich's own template would fetch a font from the web.
TEMPLATE = re.sub(r"@font-face \{\{.*?\}\}", "", CONSOLE_SVG_FORMAT, flags=re.S).replace(
    "Fira Code,", "Menlo, Consolas, 'DejaVu Sans Mono',"
)


def output_of(command: str, folder: str) -> str:
    command = command.replace("sudo bpfload", f"{Path(sys.executable).parent}/bpfload")
    return subprocess.check_output(
        command, shell=True, cwd=folder, text=True, stderr=subprocess.STDOUT
    )


def draw_terminal(folder: str) -> None:
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    for command in COMMANDS:
        console.print(Text.assemble(("$ ", "green"), (command, "bold yellow")))
        console.print(Text(output_of(command, folder)), end="")
    picture = console.export_svg(title="", theme=MONOKAI, code_format=TEMPLATE, unique_id="t")
    (CHECKOUT / "docs/terminal.svg").write_text(re.sub(r"\s+\n", "\n", picture))


def draw_flame_graph(folder: str) -> None:
    output_of("sudo bpfload record -g --off-cpu -N -- ./app", folder)
    output_of("sudo bpfload report --flamegraph profile.html", folder)
    browser = ["chromium", "--headless", "--no-sandbox", f"--user-data-dir={folder}/browser"]
    view = ["--hide-scrollbars", "--window-size=900,380"]
    target = f"--screenshot={CHECKOUT / 'docs/guide/flame-graph.png'}"
    subprocess.run([*browser, *view, target, f"{folder}/profile.html"], check=True)


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "examples").symlink_to(CHECKOUT / "examples")
        draw_terminal(folder)
        draw_flame_graph(folder)


if __name__ == "__main__":
    main()
