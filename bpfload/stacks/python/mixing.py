"""Gives Python frames their place in a chain of native ones, by addresses in the C stack."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterable, Sequence

from bpfload.perfdata.samples import CONTEXT_KERNEL, CONTEXT_MAX, CONTEXT_USER
from bpfload.stacks.python.news import PythonRun
from bpfload.stacks.python_symbols import PythonLine


def interleaved(
    chain: Sequence[int],
    bounds: Sequence[float],
    runs: Sequence[PythonRun],
    address_of: Callable[[PythonLine], int],
    evaluator: range,
    interpreter: range,
) -> list[int]:
    """Put each run in place of the native frame that holds its place, in a chain of perf's form.

    The n-th frame reaches from bounds[n] up to bounds[n + 1]. It makes way only if it is in
    `evaluator`, or has both bounds and is in `interpreter`: compilers move parts of a function.
    Any other is further in, as the native walk may have ended early or skipped frames.
    """

    def marked(some: Iterable[PythonRun]) -> list[int]:
        addresses = [address_of(line) for run in some for line in run.lines]
        return [CONTEXT_KERNEL, *addresses, CONTEXT_USER] if addresses else []

    mixed, pending, edges = list[int](), deque(runs), iter(bounds)
    highest = max((run.place for run in runs if run.place is not None), default=math.inf)
    top = next(edges, math.inf)
    for address in chain:
        if address >= CONTEXT_MAX or not pending:
            mixed.append(address)
            continue
        bottom, top, here = top, next(edges, math.inf), []
        # A signal handler's stack of its own may lie above all places.
        while bottom <= highest and pending and pending[0].place is not None:
            if pending[0].place >= top:
                break
            here.append(pending.popleft())
        if not here and pending[0].place is None and address in evaluator:
            return mixed + marked(pending)  # the frames further out would hide the cut
        if not here or not (address in evaluator or (address in interpreter and top < math.inf)):
            mixed.append(address)
        mixed += marked(here)
    return mixed + marked(pending)
