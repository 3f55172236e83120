"""interrupted.py SECONDS OUTPUT

Reads the clock in a loop, under a stack like a web application's: 40 different functions, of which
every fifth is called from C. A long gap between two readings is time that was taken from it,
however fast the CPU happens to run. It writes the share of its time that went in such gaps.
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


callee = "watch_clock"
for level in range(DEPTH):
    call = f"{callee}(0)" if level % 5 else f"next(map({callee}, [0]))"
    exec(f"def level_{level}(_): return {call}")
    callee = f"level_{level}"
share = globals()[callee](0)
with open(sys.argv[2], "w") as output:
    print(share, file=output)
