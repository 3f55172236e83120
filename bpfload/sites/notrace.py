"""Most kernels refuse a kprobe anywhere in a function that ftrace cannot hook."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence

from bpfload.lang.model import Site
from bpfload.target import Target


def closed_symbols(sites: Sequence[Site], target: Target) -> set[str]:
    """Those of the sites' symbols that are such functions, as far as the target tells."""
    config = target.config() or {}
    if "CONFIG_DYNAMIC_FTRACE" not in config or "CONFIG_KPROBE_EVENTS_ON_NOTRACE" in config:
        return set()
    listed, kallsyms = set(target.traceable_functions() or ()), target.kallsyms()
    # A site counts from _stext where kallsyms hides its own symbol.
    symbols = {site.symbol for site in sites if site.symbol and site.symbol != "_stext"}
    # The kernel accepts a part or a clone of a function that it accepts.
    unlisted = {name for name in symbols if listed.isdisjoint((name, name.partition(".")[0]))}
    if not listed or not unlisted or kallsyms is None:
        return set()
    # ftrace lists a function under only one of its names.
    names = defaultdict(set)
    for symbol in kallsyms.symbols:
        names[symbol.address].add(symbol.name)
    return unlisted.difference(*(aliases for aliases in names.values() if aliases & listed))
