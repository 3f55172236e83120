"""interrupted.py SECONDS OUTPUT

Reads the clock in a loop, under a stack like a web application's: 40 different functions, five
to a file, of which every fifth is called from C. A long gap between two readings is time that was
taken from it, however fast the CPU happens to run. It writes the share of its time in such gaps.
"""

import sys
from time import monotonic_ns

DEPTH, SHORTEST_GAP_NS = 40, 1000


def watch_clock(_):
    start = last = monotonic_ns()
    taken, end = 0, start + float(sys.argv[1]) * 1e9
    while last < end:
        now = monotonic_ns()
        if now - last >= SHORTEST_GAP_NS:
            taken += now - last
        last = now
    return taken / (last - start)


names = ["watch_clock", *(f"level_{number}" for number in range(DEPTH))]
for first in range(0, DEPTH, 5):
    lines = [f"def {names[first + 1]}(_): return next(map({names[first]}, [0]))"]
    lines += [f"def {names[n + 1]}(_): return {names[n]}(0)" for n in range(first + 1, first + 5)]
    exec(compile("\n".join(lines), f"/srv/site-packages/framework/layer_{first}.py", "exec"))
share = globals()[names[-1]](0)
with open(sys.argv[2], "w") as output:
    print(share, file=output)
