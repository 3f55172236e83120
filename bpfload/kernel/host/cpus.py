"""Which CPUs exist. Per-CPU maps count the possible ones; events open on those online."""

from __future__ import annotations

from bpfload.kernel.linux.refusals import explained

FOLDER = "/sys/devices/system/cpu"


def possible() -> list[int]:
    return _listed("possible")


def online() -> list[int]:
    return _listed("online")


def parse(listing: str) -> list[int]:
    """The numbers in a list such as "0-3,8"."""
    spans = [part.split("-") for part in listing.strip().split(",") if part]
    return [cpu for span in spans for cpu in range(int(span[0]), int(span[-1]) + 1)]


def _listed(name: str) -> list[int]:
    with explained(f"cannot read {FOLDER}/{name}"), open(f"{FOLDER}/{name}", "rb") as file:
        return parse(file.read().decode())
