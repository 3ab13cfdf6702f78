"""Health, readiness and Prometheus metrics.

The text is printed here, since Prometheus's client library would take several megabytes to do only that.
"""

from collections.abc import Callable, Iterator
from datetime import datetime
from typing import Any

from agent.frontends.gateway import Gateway
from agent.frontends.routes import HttpRequest, HttpResponse, HttpRoute

_BUCKETS = (0.0005, 0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 10, 60)
_FINDING_LABELS = ("cause", "measure", "direction")
# Each is read from one field of a model's status.
_MODEL_METRICS = (
    ("gauge", "live_version", "version", "The version that answers, or 0."),
    ("gauge", "queued_requests", "queued", "Requests that wait for the worker."),
    ("gauge", "probation_left_seconds", "probation_left", "Time until the live version is good."),
    ("gauge", "open_streams", "streams", "Streams whose state the daemon keeps."),
    ("counter", "streams_lost_total", "streams_lost", "Streams that expired or lost their version."),
    ("counter", "rejections_total", "rejections", "Versions that were rejected."),
    ("counter", "rollbacks_total", "rollbacks", "Switches to an earlier version."),
)
_ESCAPES = str.maketrans({"\\": r"\\", '"': r"\"", "\n": r"\n"})


class Metric:
    def __init__(self, kind: str, name: str, text: str) -> None:
        self._name = f"fieldmodel_{name}"
        self.lines = [f"# HELP {self._name} {text}\n", f"# TYPE {self._name} {kind}\n"]

    def add(self, value: float, suffix: str = "", **labels: str) -> "Metric":
        pairs = ",".join(f'{name}="{text.translate(_ESCAPES)}"' for name, text in sorted(labels.items()))
        selector = f"{{{pairs}}}" if pairs else ""
        self.lines.append(f"{self._name}{suffix}{selector} {float(value)}\n")
        return self


class Monitor:
    def __init__(self, gateway: Gateway, status: Callable[[], dict[str, Any]]) -> None:
        self._gateway = gateway
        self._status = status

    def routes(self) -> list[HttpRoute]:
        return [
            HttpRoute("GET", "/healthz|/v2/health/live", _live),
            HttpRoute("GET", "/readyz|/v2/health/ready", _ready),
            HttpRoute("GET", "/metrics|/monitoring/prometheus/metrics", self._metrics),
        ]

    def _collect(self) -> Iterator[Metric]:
        yield from self._request_metrics()
        status = self._status()
        for kind, name, key, text in _MODEL_METRICS:
            metric = Metric(kind, name, text)
            for model, model_status in status["models"].items():
                metric.add(model_status[key] or 0, model=model)
            yield metric
        yield from _drift_metrics(status["models"])
        store = status["store"]
        polled = datetime.fromisoformat(store["last_good_poll"]).timestamp() if store["last_good_poll"] else 0
        yield Metric("gauge", "last_good_poll_timestamp_seconds", "When a poll last worked, or 0.").add(polled)
        yield Metric("counter", "downloaded_bytes_total", "Bytes from the store.").add(store["bytes_downloaded"])
        errors = Metric("counter", "frontend_errors_total", "Errors sent.")
        for (frontend, code), count in self._gateway.errors.items():
            errors.add(count, frontend=frontend, code=code)
        yield errors

    def _request_metrics(self) -> Iterator[Metric]:
        counts = Metric("counter", "requests_total", "Predictions on any front end, by outcome.")
        times = Metric("histogram", "request_seconds", "Time in the queue and worker.")
        for model, requests in self._gateway.plane.request_counts().items():
            for code, count in requests.codes.items():
                counts.add(count, model=model, code=code)
            if answers := sum(requests.buckets):
                for bound in _BUCKETS:
                    times.add(requests.within(bound), "_bucket", model=model, le=str(float(bound)))
                times.add(answers, "_bucket", model=model, le="+Inf")
                times.add(answers, "_count", model=model)
                times.add(requests.seconds, "_sum", model=model)
        yield counts
        yield times

    async def _metrics(self, gateway: Gateway, request: HttpRequest) -> HttpResponse:
        text = "".join(line for metric in self._collect() for line in metric.lines)
        return HttpResponse([text.encode()], content_type=b"text/plain; version=0.0.4; charset=utf-8")


def _drift_metrics(models: dict[str, Any]) -> Iterator[Metric]:
    states = Metric("gauge", "drift_state", "1 for the state that it is in.")
    findings = Metric("gauge", "drift_finding", "1 for each way in which it has drifted.")
    for model, model_status in models.items():
        drift = model_status["drift"]
        for state in ("ok", "drifted", "unknown"):
            states.add(drift["state"] == state, model=model, state=state)
        for labels in {tuple(finding[label] for label in _FINDING_LABELS) for finding in drift["findings"]}:
            findings.add(1, model=model, **dict(zip(_FINDING_LABELS, labels, strict=True)))
    yield states
    yield findings


async def _live(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    return HttpResponse.json({"live": True})


async def _ready(gateway: Gateway, request: HttpRequest) -> HttpResponse:
    ready = gateway.all_are_ready()
    return HttpResponse.json({"ready": ready}, status=200 if ready else 503)
