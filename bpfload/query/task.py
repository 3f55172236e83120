"""Goes with its last caller."""

from typing import NamedTuple

from bpfload.kernel.host.target import live_target


class Caller(NamedTuple):
    namespace: tuple[int, int] | None


def this_caller() -> Caller:
    return Caller(live_target().pid_namespace())
