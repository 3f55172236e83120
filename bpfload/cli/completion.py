"""bpfload completion"""

from __future__ import annotations

import argparse

EXAMPLES = """\
source <(bpfload completion bash)
bpfload completion zsh > ~/.zfunc/_bpfload"""


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))


def run(args: argparse.Namespace) -> int:
    import shtab

    from bpfload.cli.main import build_parser

    parser = build_parser()
    print(shtab.complete(parser, args.shell))
    if args.shell == "bash":
        # Fall back to file names, which most arguments are.
        print("complete -o default -F _shtab_bpfload bpfload")
    return 0
