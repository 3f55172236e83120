"""Why a value is missing."""

from __future__ import annotations

from enum import Enum, auto

from bpfload.lang.nodes import node
from bpfload.tuples import NamedTuple


class Reason(Enum):
    OPTIMISED_OUT = auto()
    NOT_YET_SET = auto()  # the code has still to put it in its place
    ASSIGNED = auto()  # the location is that of a later value
    OVERWRITTEN = auto()  # the register that held it has been reused
    OUT_OF_REACH = auto()  # it exists where a probe cannot look
    UNCERTAIN = auto()  # there is a location, but it may be wrong
    UNSUPPORTED = auto()  # bpfload cannot compile its location
    NO_SUCH_NAME = auto()  # the expression means nothing at this site, though it may at another
    UNREADABLE = auto()  # on this hit, the memory could not be read
    NOT_KEPT = auto()  # the call's entry was not seen, found no room, or had no value
    UNDEFINED = auto()  # the operation has no answer, as a division by zero has none


@node
class Absent(NamedTuple):
    """The lack of a value. Code goes by `reason`, and people read `detail`."""

    reason: Reason = Reason.OPTIMISED_OUT
    detail: str = "the compiler kept no value here"


class Unavailable(Exception):
    """Raised where a value turns out to be absent at a site."""

    def __init__(self, reason: Reason, detail: str) -> None:
        super().__init__(detail)
        self.absent = Absent(reason, detail)
