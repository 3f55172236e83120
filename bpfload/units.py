"""Quantities as people read and write them."""

from __future__ import annotations

_TIME_UNITS = ((10**9, "s"), (10**6, "ms"), (10**3, "us"), (1, "ns"))
_LONG_UNITS = ((3600 * 10**9, "h"), (60 * 10**9, "m"))


def percent(given: str) -> float:
    """A share of a CPU, such as "5" or "0.5%". "off" gives infinity."""
    number = float("inf" if given == "off" else given.strip().removesuffix("%"))
    if not number > 0:
        raise ValueError(given)
    return number


def seconds(word: str | float) -> float:
    """Read a number of seconds, or a time such as 500ms, 2s, 5m or 1h, or raise ValueError."""
    spelt = str(word).strip()
    number = spelt.rstrip("hmnsu")
    size = next((ns for ns, unit in _LONG_UNITS + _TIME_UNITS if spelt == number + unit), None)
    return float(spelt) if size is None else float(number) * size / 10**9


def duration_text(ns: float, digits: int = 3) -> str:
    """Such as 987ns, 1.25ms or 3600s: so many significant digits, and never less than all units."""
    rounded = abs(float(f"{ns:.{digits}g}"))
    size, unit = next((pair for pair in _TIME_UNITS if rounded >= pair[0]), _TIME_UNITS[-1])
    decimals = max(digits - len(str(int(rounded / size))), 0)
    number = f"{ns / size:.{decimals}f}"
    return (number.rstrip("0").rstrip(".") if decimals else number) + unit
