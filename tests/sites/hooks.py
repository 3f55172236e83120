"""Builds hooks.c, the program that the tests of tracepoints, marks, timers and arg0 trace."""

from tests.sites.helpers import build

# <sys/sdt.h> suits every machine, but a cross-compiler does not look where Debian puts it.
_SDT = "-idirafter/usr/include/x86_64-linux-gnu"


def hooks_program(how="gcc -O2", **options):
    return build("hooks.c", how, _SDT, **options)
