"""How long a function takes, in the kernel or a program.

A function that the kernel lacks is looked for in the traced program and its
libraries. Each function of a glob gets a histogram of its own.
"""

from bpfload.script import Histogram, on

FUNCTION = ""  # a function's name, or a glob
BINARY = None  # the program or library that has it

latency = Histogram(durations=True)


@on(f"{FUNCTION}%return", binary=BINARY)
def leave(function, duration):
    latency[function].add(duration)
