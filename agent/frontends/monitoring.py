"""Health, readiness and Prometheus metrics."""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from prometheus_client import CollectorRegistry, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector

from agent.frontends.gateway import Gateway
from agent.frontends.routes import HttpRequest, HttpResponse, HttpRoute

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_FINDING_LABELS = ("cause", "measure", "direction")
# Each is read from one field of a model's status.
_MODEL_METRICS = (
    (GaugeMetricFamily, "live_version", "version", "The version that answers, or 0."),
    (GaugeMetricFamily, "queued_requests", "queued", "Requests that wait for the worker."),
    (GaugeMetricFamily, "probation_left_seconds", "probation_left", "Time until the live version is good."),
    (GaugeMetricFamily, "open_streams", "streams", "Streams whose state the daemon keeps."),
    (CounterMetricFamily, "streams_lost", "streams_lost", "Streams that expired or lost their version."),
    (CounterMetricFamily, "rejections", "rejections", "Versions that were rejected."),
    (CounterMetricFamily, "rollbacks", "rollbacks", "Switches to an earlier version."),
)


class Monitor(Collector):
    def __init__(self, gateway: Gateway, status: Callable[[], dict[str, Any]]) -> None:
        self._gateway = gateway
        self._status = status
        self._registry = CollectorRegistry()
        self._registry.register(self)

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("GET", "/healthz|/v2/health/live", _live),
            HttpRoute("GET", "/readyz|/v2/health/ready", _ready),
            HttpRoute("GET", "/metrics|/monitoring/prometheus/metrics", self._metrics),
        ]

    def collect(self) -> Iterator[Metric]:
        yield from self._request_metrics()
        status = self._status()
        for kind, name, key, text in _MODEL_METRICS:
            family = kind(f"fieldmodel_{name}", text, labels=["model"])
            for model, model_status in status["models"].items():
                family.add_metric([model], model_status[key] or 0)
            yield family
        yield from _drift_metrics(status["models"])
        store = status["store"]
        polled = datetime.fromisoformat(store["last_good_poll"]).timestamp() if store["last_good_poll"] else 0
        yield GaugeMetricFamily("fieldmodel_last_good_poll_timestamp_seconds", "When a poll last worked, or 0.", polled)
        yield CounterMetricFamily("fieldmodel_downloaded_bytes", "Bytes from the store.", store["bytes_downloaded"])
        errors = CounterMetricFamily("fieldmodel_frontend_errors", "Errors sent.", labels=["frontend", "code"])
        for labels, count in self._gateway.errors.items():
            errors.add_metric(labels, count)
        yield errors

    def _request_metrics(self) -> Iterator[Metric]:
        counts = CounterMetricFamily(
            "fieldmodel_requests", "Predictions on any front end, by outcome.", labels=["model", "code"]
        )
        times = HistogramMetricFamily("fieldmodel_request_seconds", "Time in the queue and worker.", labels=["model"])
        for model, requests in self._gateway.plane.request_counts().items():
            for code, count in requests.codes.items():
                counts.add_metric([model, code], count)
            if answers := sum(requests.buckets):
                buckets = [(str(float(bound)), requests.within(bound)) for bound in _BUCKETS]
                times.add_metric([model], [*buckets, ("+Inf", answers)], requests.seconds)
        yield counts
        yield times

    async def _metrics(self, gateway: Gateway, request: HttpRequest) -> HttpResponse:
        return HttpResponse([generate_latest(self._registry)], content_type="text/plain; version=0.0.4; charset=utf-8")


def _drift_metrics(models: dict[str, Any]) -> Iterator[Metric]:
    states = GaugeMetricFamily("fieldmodel_drift_state", "1 for the state that it is in.", labels=["model", "state"])
    findings = GaugeMetricFamily(
        "fieldmodel_drift_finding", "1 for each way in which it has drifted.", labels=["model", *_FINDING_LABELS]
    )
    for model, model_status in models.items():
        drift = model_status["drift"]
        for state in ("ok", "drifted", "unknown"):
            states.add_metric([model, state], drift["state"] == state)
        for labels in {tuple(finding[label] for label in _FINDING_LABELS) for finding in drift["findings"]}:
            findings.add_metric([model, *labels], 1)
    yield states
    yield findings


async def _live(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    return HttpResponse.json({"live": True})


async def _ready(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    ready = gateway.all_are_ready()
    return HttpResponse.json({"ready": ready}, status=200 if ready else 503)
