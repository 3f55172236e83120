"""Says whether this process exits as soon as its tracing ends, as a command of ours does.

The kernel waits out several grace periods, a tenth of a second or more, as it frees a uprobe. A
process that exits can leave that wait to its keeper. Any other may rely on `close` being complete.
"""

from __future__ import annotations

_is_announced = False


def announce_exit() -> None:
    global _is_announced
    _is_announced = True


def is_exit_announced() -> bool:
    return _is_announced
