"""Serves /metrics to Prometheus, and /ready to whoever checks on the service."""

from __future__ import annotations

import errno
import socket
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from http import HTTPStatus
from http.server import BaseHTTPRequestHandler
from itertools import accumulate
from socketserver import ThreadingTCPServer
from typing import Any

from prometheus_client import CollectorRegistry, ProcessCollector, generate_latest
from prometheus_client.core import Metric as Family
from prometheus_client.utils import floatToGoString

from bpfload.errors import UsageError
from bpfload.metrics.addresses import listening_address
from bpfload.metrics.series import Metric

MOST_CLIENTS = 16  # a further one takes the place of the oldest
_PATIENCE_SECONDS = 30
_TEXT_FORMAT = "text/plain; version=0.0.4; charset=utf-8"
_REMEDIES = {
    errno.EADDRINUSE: "another port; `ss -ltnp` shows who has this one",
    errno.EADDRNOTAVAIL: "an address of this machine, or 0.0.0.0 for all of them",
    errno.EACCES: "a port from 1024 up",
}


class ScrapeServer(ThreadingTCPServer):
    """Each client has a thread, which holds no lock while it waits for the network."""

    allow_reuse_address = daemon_threads = True
    request_queue_size = 128

    def __init__(
        self, address: str, snapshot: Callable[[], Sequence[Metric]], is_ready: Callable[[], bool]
    ) -> None:
        host, port = listening_address(address)
        self.is_ready, self._snapshot = is_ready, snapshot
        self._clients: dict[socket.socket, None] = {}  # the oldest first
        self._registry, self._formatting = CollectorRegistry(), threading.Lock()
        self._registry.register(self)
        ProcessCollector(registry=self._registry)
        try:
            first, *_ = socket.getaddrinfo(host, port, 0, socket.SOCK_STREAM)
            self.address_family, place = first[0], first[-1]
            super().__init__(place, _Handler)  # type: ignore[arg-type]
        except (OSError, UnicodeError) as error:
            cause = getattr(error, "strerror", None) or "that is no host's name"
            remedy = _REMEDIES.get(getattr(error, "errno", 0), "PORT alone, for loopback")
            raise UsageError(f"cannot listen on {_joined(host, port)}", cause, remedy) from None
        self.url = f"http://{_joined(host, self.socket.getsockname()[1])}/metrics"
        threading.Thread(target=self._accept, daemon=True).start()

    def page(self) -> bytes:
        with self._formatting:  # one at a time, to bound the memory
            return generate_latest(self._registry)

    def collect(self) -> Iterator[Family]:
        """The registry calls this."""
        return (_family(metric) for metric in self._snapshot())

    def close(self) -> None:
        self.socket.shutdown(socket.SHUT_RDWR)  # which ends `accept`
        self.server_close()

    def process_request(self, request: Any, client_address: Any) -> None:
        self._clients[request] = None
        for oldest in list(self._clients)[:-MOST_CLIENTS]:
            with suppress(OSError):
                oldest.shutdown(socket.SHUT_RDWR)
        super().process_request(request, client_address)

    def close_request(self, request: Any) -> None:
        self._clients.pop(request, None)
        super().close_request(request)

    def _accept(self) -> None:
        """Unlike `serve_forever`, this does not wake while idle, and ends at once."""
        with suppress(ValueError):  # the socket has been closed
            while self.socket.fileno() >= 0:
                self.handle_request()


class _Handler(BaseHTTPRequestHandler):
    server: ScrapeServer
    timeout = _PATIENCE_SECONDS
    error_message_format, error_content_type = "%(code)d %(explain)s\n", _TEXT_FORMAT

    def handle(self) -> None:
        with suppress(OSError):  # the client has gone
            super().handle()

    def do_GET(self) -> None:
        path = self.path.partition("?")[0]
        if path in ("/", "/metrics"):
            self._answer(HTTPStatus.OK, self.server.page())
        elif path != "/ready":
            self._answer(HTTPStatus.NOT_FOUND, b"there are only /metrics and /ready\n")
        elif self.server.is_ready():
            self._answer(HTTPStatus.OK, b"ready\n")
        else:
            self._answer(HTTPStatus.SERVICE_UNAVAILABLE, b"the probes are not attached yet\n")

    def log_message(self, format: str, *args: Any) -> None:
        """A scrape is no news."""

    def _answer(self, status: HTTPStatus, body: bytes) -> None:
        self.send_response(status)
        self.send_header("Content-Type", _TEXT_FORMAT)
        self.send_header("Content-Length", str(len(body)))
        self.end_headers()
        self.wfile.write(body)


def _family(metric: Metric) -> Family:
    name = metric.name
    short = name.removesuffix("_total") if metric.kind == "counter" else name
    family = Family(short, metric.about, metric.kind)
    edges = [*map(floatToGoString, metric.edges), "+Inf"]
    for labels, value, counts, _ in metric.readings():
        if counts:
            for edge, count in zip(edges, accumulate(counts), strict=True):
                family.add_sample(f"{name}_bucket", {**labels, "le": edge}, count)
            family.add_sample(f"{name}_count", labels, sum(counts))
        if value is not None:
            family.add_sample(f"{name}_sum" if counts else name, labels, value)
    return family


def _joined(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
