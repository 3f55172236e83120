"""Keeps a run's metrics up to date, and hands them to Prometheus's scraper or an OTLP receiver."""

from __future__ import annotations

import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing, contextmanager
from typing import Protocol

from bpfload.errors import UnsupportedError
from bpfload.kernel.linux.fd import Closeable
from bpfload.metrics.series import Ledger, Metric

_COLLECT_SECONDS = 1.0


class MetricSource(Protocol):
    def collect(self) -> None:
        """Bring the ledger up to date."""


class Exporter(Closeable):
    """Whatever is wrong with `listen` or `push_to` is raised here, before anything is traced."""

    def __init__(self, listen: str | None, push_to: str | None, max_series: int) -> None:
        self.ledger, self.url = Ledger(max_series), ""
        self.is_ready = False
        self._failure: BaseException | None = None  # why it can collect no more
        self._lock, self._source = threading.Lock(), list[MetricSource]()
        about = "1 once the probes are attached, and 0 before."
        self._tracing = self.ledger.register(Metric("bpfload_tracing", "gauge", about))
        with ExitStack() as owned:
            if listen is not None:
                with _needing("--metrics", "metrics"):
                    from bpfload.metrics.prometheus import ScrapeServer
                server = ScrapeServer(listen, self.snapshot, lambda: self.is_ready)
                self.url = owned.enter_context(closing(server)).url
            if push_to is not None:
                with _needing("--otlp", "otlp"):
                    from bpfload.metrics.otlp import Pusher
                owned.enter_context(closing(Pusher(push_to, self.snapshot)))
            self._owned = owned.pop_all()

    @contextmanager
    def reading(self, make: Callable[[Ledger], MetricSource]) -> Iterator[None]:
        """Collect from a source while a block runs, and once more at its end."""
        with self._lock:
            self._source = [make(self.ledger)]
        stop = threading.Event()
        thread = threading.Thread(target=self._keep_collecting, args=[stop], daemon=True)
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
            with self._lock:
                self._collect()
                self._source = []
        if self._failure:
            raise self._failure

    def wait(self) -> str:
        """There is nothing to trace yet. A host where that is so must not hold up a rollout."""
        self.is_ready = True
        return self.url

    def begin(self) -> None:
        """The probes are attached."""
        with self._lock:
            self._tracing.set((), 1)
        self.is_ready = True

    def has_failed(self) -> bool:
        return self._failure is not None

    def snapshot(self) -> list[Metric]:
        """The metrics of this moment. The caller can take its time over them."""
        with self._lock:
            self._collect()
            return [metric.frozen() for metric in self.ledger.metrics.values()]

    def close(self) -> None:
        self._owned.close()

    def _keep_collecting(self, stop: threading.Event) -> None:
        while not stop.wait(_COLLECT_SECONDS):
            with self._lock:
                self._collect()

    def _collect(self) -> None:
        try:
            for source in () if self._failure else self._source:
                source.collect()
        except Exception as error:  # it ends the run, as figures that stand still would mislead
            self._failure = error


@contextmanager
def _needing(flag: str, extra: str) -> Iterator[None]:
    try:
        yield
    except ImportError as error:
        cause, remedy = f"there is no module {error.name}", f"pip install 'bpfload[{extra}]'"
        raise UnsupportedError(f"{flag} needs the extra `{extra}`", cause, remedy) from None
