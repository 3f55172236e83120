"""Reads the addresses of `--metrics` and `--otlp`."""

from __future__ import annotations

import re
from contextlib import suppress
from urllib.parse import urlsplit

from bpfload.errors import CommandLineError

_LOOPBACK, _EVERYWHERE = "127.0.0.1", "0.0.0.0"
_METRICS_PATH = "/v1/metrics"


def listening_address(words: str) -> tuple[str, int]:
    """`[HOST:]PORT`. The host is loopback unless one is given, and port 0 is any that is free."""
    match = re.fullmatch(r"(?:([\w.*-]*|\[[\w:.%]+\]):)?([0-9]{1,5})", words.strip(), re.ASCII)
    if not match or int(match[2]) > 0xFFFF:
        remedy = f"9435 for loopback; {_EVERYWHERE}:9435 or [::]:9435 for every interface"
        raise CommandLineError(f"--metrics {words} is not [HOST:]PORT", remedy=remedy)
    host = (match[1] or _LOOPBACK).strip("[]")
    return _EVERYWHERE if host == "*" else host, int(match[2])


def receiver_url(words: str) -> str:
    """A URL, or `HOST:PORT`. Without a path, it gets that of OTLP's metrics."""
    with suppress(ValueError):
        url = urlsplit(words.strip() if "://" in words else f"http://{words.strip()}")
        is_host = re.fullmatch(r"(?![0-9]+$)[\w.:%-]+", url.hostname or "")
        if url.scheme in ("http", "https") and is_host and url.port != 0:
            return url._replace(path=url.path.rstrip("/") or _METRICS_PATH).geturl()
    remedy = "the receiver's URL for OTLP over HTTP, such as http://collector:4318"
    raise CommandLineError(f"--otlp {words} is no address", remedy=remedy)
