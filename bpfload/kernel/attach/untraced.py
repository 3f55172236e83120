"""Keeps account of the times when a probed file was there, and not yet traced."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Iterator

from bpfload.errors import BpfError
from bpfload.kernel.attach.gaps import Gap


class UntracedTimes:
    """Those that have ended are added up by the file's name, which containers have in common."""

    def __init__(self) -> None:
        self._unfound = 0, 0.0  # containers, and their time
        self.errors: dict[str, BpfError] = {}
        self._since: dict[str, tuple[float, bool]] = {}  # and whether it is in a new place
        self._ended: dict[tuple[str, bool], tuple[int, float]] = {}  # how often, and how long

    def begin(self, path: str, since: float, *, is_new: bool = False) -> None:
        self._since.setdefault(path, (since, is_new))

    def cancel(self, path: str) -> None:
        """It has been traced all along, under another path."""
        self._since.pop(path, None)

    def end(self, path: str) -> None:
        self.errors.pop(path, None)
        if path in self._since:
            since, is_new = self._since.pop(path)
            times, seconds = self._ended.get(key := (_name(path), is_new), (0, 0.0))
            self._ended[key] = times + 1, seconds + time.monotonic() - since

    def end_all_but(self, paths: Collection[str]) -> None:
        """The containers that had the others have ended."""
        for path in [path for path in self._since if path not in paths and _name(path) != path]:
            self.end(path)

    def add_unfound(self, spans: Collection[float]) -> None:
        self._unfound = self._unfound[0] + len(spans), self._unfound[1] + sum(spans)

    def gaps(self) -> Iterator[Gap]:
        times, seconds = self._unfound
        if times:
            what = f"{times} container{'s' * (times > 1)} ended before the next search"
            message = f"{what}, and may have run a new file, in which no call was seen"
            yield Gap(_KINDS[True], message, times=times, seconds=seconds)
        ended, now = dict(self._ended), time.monotonic()
        for path, (since, is_new) in sorted(self._since.items()):
            times, seconds = ended.pop((_name(path), is_new), (0, 0.0))
            what = "is another file in a container" if is_new else "changed"
            message = f"{path} {what}, and no call in the new file was seen"
            if error := self.errors.get(path):
                message += ": " + "; ".join(filter(None, (error.what, error.cause)))
            spent = {"times": times + 1, "seconds": seconds + now - since, "lasts": bool(error)}
            yield Gap(_KINDS[is_new], message, **spent)  # type: ignore[arg-type]
        for (name, is_new), (times, seconds) in sorted(ended.items()):
            what = f"changed {f'{times} times ' if times > 1 else ''}and was traced anew"
            if is_new:
                what = f"was another file in {times} new container{'s' * (times > 1)}"
            lost = f"calls in the new file were not seen for up to {seconds:.2f} s"
            message = f"{name} {what}, {'and' if is_new else 'but'} {lost}"
            yield Gap(_KINDS[is_new], message, times=times, seconds=seconds)


_KINDS = {False: "changed_file", True: "new_file"}


def _name(path: str) -> str:
    return re.sub(r"^/proc/\d+/root(?=/)", "", path)
