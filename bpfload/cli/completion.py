"""bpfload completion"""

from __future__ import annotations

import argparse
import re

EXAMPLES = """\
source <(bpfload completion bash)
bpfload completion zsh > "${fpath[1]}/_bpfload"
bpfload completion tcsh > ~/.bpfload.tcsh; source ~/.bpfload.tcsh"""

# An argument whose name in --help starts like this is a file.
_FILES = ("OBJ", "FILE", "OUT", "DIR", "PATH", "BINARY", "COMMAND", "'POINT")


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))


def run(args: argparse.Namespace) -> int:
    import shtab

    from bpfload.cli.main import build_parser

    parser = build_parser()
    if args.shell == "zsh":
        _mark_files(parser, shtab.FILE)
    script = shtab.complete(parser, args.shell)
    # bash and tcsh can fall back to file names, which most arguments are.
    if args.shell == "bash":
        script += "\ncomplete -o default -F _shtab_bpfload bpfload"
    elif args.shell == "tcsh":
        script = script.replace("'p/*/()/'", "'p/*/f/'")
    else:  # shtab's form for "any number of these" completes only the first
        script = re.sub(r'"\(\*\)::?', '"*:', script)
    print(script)
    return 0


def _mark_files(parser: argparse.ArgumentParser, mark: object) -> None:
    # argparse has no public way to list a parser's arguments.
    has_list = any(a.nargs in ("+", "*") and not a.option_strings for a in parser._actions)
    if parser.get_default("command") is not None and not has_list:
        parser.add_argument("command", nargs="*", metavar="COMMAND", help="the command to trace")
    for action in parser._actions:
        if isinstance(action.choices, dict):
            for command in action.choices.values():
                _mark_files(command, mark)
        elif str(action.metavar).startswith(_FILES):
            vars(action)["complete"] = mark
