"""Prometheus metrics and JSON log lines."""

import json
import logging
from collections import Counter
from collections.abc import Iterator
from datetime import UTC, datetime
from time import perf_counter

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector
from prometheus_client import Counter as CounterMetric
from prometheus_client.core import GaugeMetricFamily
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from moetune.api.live import LiveTable
from moetune.api.work import open_revalidations
from moetune.db.misses import MissQueue
from moetune.errors import MoetuneError
from moetune.spec import device_id

_BUCKETS_S = (0.0001, 0.00025, 0.001, 0.005, 0.025, 0.1, 0.5, 2.5, 10)
_METHODS = ("GET", "HEAD", "POST")

_log = logging.getLogger("moetune.service")


class JsonFormatter(logging.Formatter):
    """One object a line. A record's `fields` attribute adds to it."""

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "event": record.getMessage().strip(),
            **getattr(record, "fields", {}),
        }
        if record.exc_info:
            line["traceback"] = self.formatException(record.exc_info)
        return json.dumps(line)


class Metrics:
    def __init__(self, live: LiveTable, queue: MissQueue) -> None:
        self._live, self._queue = live, queue
        self.registry = CollectorRegistry()
        self.registry.register(self)
        ProcessCollector(registry=self.registry)
        self.requests = Histogram(
            "moetune_request_seconds", "Time to answer a request.", ("method", "route", "status"),
            buckets=_BUCKETS_S, registry=self.registry,
        )  # fmt: skip
        lookups = CounterMetric(
            "moetune_lookups", "Answers of /v1/config.", ("match",), registry=self.registry
        )
        self.lookups = {match: lookups.labels(match) for match in ("exact", "nearest", "default")}
        self.pushed = CounterMetric(
            "moetune_pushed_entries", "Pushed entries.", ("outcome",), registry=self.registry
        )

    def collect(self) -> Iterator[GaugeMetricFamily]:
        now = self._live.current
        yield GaugeMetricFamily("moetune_snapshot", "The served table's number.", now.number)
        following = self._live.is_following
        yield GaugeMetricFamily("moetune_database_up", "1 if the last poll worked.", following)

        counts = Counter[str]()
        for layer, rows in now.table.layers.items():
            counts[layer.device] += len(rows)
        configs = GaugeMetricFamily("moetune_configs", "Best configs.", labels=["device"])
        for name in now.table.device_names:
            configs.add_metric([name], counts[device_id(name)])
        yield configs

        try:
            queued = {
                "misses": self._queue.pending(),
                "revalidations": open_revalidations(self._queue, self._live),
            }
        except MoetuneError:
            return  # a scrape matters most when the database is down
        for kind, jobs in queued.items():
            states = Counter(job.state for job in jobs)
            gauge = GaugeMetricFamily(f"moetune_{kind}", f"Queued {kind}.", labels=["state"])
            for state in ("waiting", "leased", "failed"):
                gauge.add_metric([state], states[state])
            yield gauge


class Observer:
    """Times every request and logs it. It sees routes' patterns, never a header or a query."""

    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app, self._metrics = app, metrics
        self._timers: dict[tuple[str, str, int], Histogram] = {}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        started, status = perf_counter(), 500

        async def watch(message: Message) -> None:
            nonlocal status
            status = message.get("status", status)
            await send(message)

        try:
            await self._app(scope, receive, watch)
        finally:
            self._record(scope, status, perf_counter() - started)

    def _record(self, scope: Scope, status: int, elapsed_s: float) -> None:
        # Labels come from fixed sets, so that no caller can make the metrics grow.
        method = scope["method"] if scope["method"] in _METHODS else "other"
        labels = method, getattr(scope.get("route"), "path", "other"), status
        if (timer := self._timers.get(labels)) is None:
            timer = self._timers[labels] = self._metrics.requests.labels(*labels)
        timer.observe(elapsed_s)

        level = logging.INFO if method == "POST" or status >= 400 else logging.DEBUG
        if _log.isEnabledFor(level):
            fields = dict(zip(("method", "route", "status"), labels, strict=True))
            fields["duration_ms"] = round(elapsed_s * 1000, 2)
            fields["client"] = (scope.get("client") or [None])[0]
            if "moetune.error" in scope:
                fields["error"] = scope["moetune.error"]
            _log.log(logging.ERROR if status >= 500 else level, "request", extra={"fields": fields})
