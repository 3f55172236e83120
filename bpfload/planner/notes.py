"""What planning has to tell the user, short of an error."""

from __future__ import annotations


class Notes:
    """Each note is kept once, in order."""

    def __init__(self) -> None:
        self.warnings: dict[str, None] = {}
        self.assumptions: dict[str, None] = {}

    def warn(self, message: str) -> None:
        self.warnings[message] = None

    def assume(self, message: str) -> None:
        self.assumptions[message] = None
