"""The targets, and how each is judged from the figures of one run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

_TRITON = "triton-tensorflow"
_PORTS = "The same with `--http` and `--grpc`"


def milliseconds(seconds: float) -> str:
    value = seconds * 1000
    return f"{value:.{2 if value < 10 else 1 if value < 100 else 0}f} ms"


def megabytes(count: float) -> str:
    return f"{count / 1e6:.0f} MB"


def per_second(count: float) -> str:
    return f"{count:.0f}/s"


def whole_seconds(seconds: float) -> str:
    return f"{seconds:.2f} s"


def percent(share: float) -> str:
    return f"{share:.2%}"


@dataclass(frozen=True)
class Target:
    measure: str
    # Our figure and the one that it is compared with. Raises KeyError if the run left either out.
    figures: Callable[[dict], tuple[float, float]]
    show: Callable[[float], str]
    against: str
    limit: float
    # "faster": theirs over ours, at least `limit`. "more": ours over theirs, at least. "less": the same, at most.
    sense: str
    failures: Callable[[dict], int] | None = None

    def ratio(self, ours: float, theirs: float) -> float:
        return theirs / ours if self.sense == "faster" else ours / theirs


@dataclass(frozen=True)
class Verdict:
    target: Target
    ours: float
    theirs: float
    ratio: float
    failures: int | None
    met: bool


def _latency(model: str, ours: str, theirs: tuple[str, ...], run: dict) -> tuple[float, float]:
    routes = run["latency"][model]["routes"]
    return routes[f"fieldmodel/{ours}"]["median"], min(routes[key]["median"] for key in theirs)


def _throughput(run: dict) -> tuple[float, float]:
    rates = run["throughput"]
    return rates["fieldmodel/client"]["median"], max(rates[f"{_TRITON}/{way}"]["median"] for way in ("http", "grpc"))


def _memory(name: str, run: dict) -> tuple[float, float]:
    """The larger of ours after a restart and after an update."""
    ours = [run["memory"][name], *([run["update"]["memory"][name]] if "update" in run else [])]
    return max(each["pss"] for each in ours), run["memory"][_TRITON]["pss"]


def _restart(name: str, run: dict) -> tuple[float, float]:
    return run["restart"][name]["median"], run["restart"][_TRITON]["median"]


def _update(run: dict) -> tuple[float, float]:
    return run["update"]["during"]["p99"], run["update"]["quiet"]["p99"]


def _update_failures(run: dict) -> int:
    return sum(len(run["update"][phase]["failures"]) for phase in ("quiet", "during"))


def _idle(run: dict) -> tuple[float, float]:
    return max(run["idle"]["fieldmodel"], run["idle"]["fieldmodel-ports"]), 1.0


def _speed(measure: str, model: str, ours: str, theirs: tuple[str, ...], *terms) -> Target:
    return Target(measure, partial(_latency, model, ours, theirs), milliseconds, *terms)


_HTTP, _GRPC = f"{_TRITON}/http", f"{_TRITON}/grpc"
TARGETS = (
    _speed("digits through `Client`", "digits", "client", (_HTTP, _GRPC), "Triton", 3, "faster"),
    _speed("digits over gRPC", "digits", "grpc", (_GRPC,), "Triton", 1.5, "faster"),
    _speed("digits over binary HTTP", "digits", "http", (_HTTP,), "Triton", 1.5, "faster"),
    Target("digits throughput, 8 clients", _throughput, per_second, "Triton", 2, "more"),
    _speed("MobileNetV2 through `Client`", "mobilenet", "client", ("bare/litert",), "bare LiteRT", 1.1, "less"),
    _speed("ResNet-50 through `Client`", "resnet50", "client", ("bare/litert",), "bare LiteRT", 1.1, "less"),
    _speed("A 1080p frame through `Client`", "frame", "client", ("bare/copy",), "one copy", 2, "less"),
    Target("Memory at rest", partial(_memory, "fieldmodel"), megabytes, "Triton", 0.25, "less"),
    Target(_PORTS, partial(_memory, "fieldmodel-ports"), megabytes, "Triton", 0.25, "less"),
    Target("Restart to first answer", partial(_restart, "fieldmodel"), whole_seconds, "Triton", 5, "faster"),
    Target(_PORTS, partial(_restart, "fieldmodel-ports"), whole_seconds, "Triton", 5, "faster"),
    Target("p99 during an update", _update, milliseconds, "when quiet", 2, "less", _update_failures),
    Target("Idle CPU", _idle, percent, "", 0.005, "less"),
)


def judge(run: dict) -> list[Verdict]:
    """On each target that the run has the figures for."""
    verdicts = []
    for target in TARGETS:
        try:
            ours, theirs = target.figures(run)
        except KeyError:
            continue
        ratio, failures = target.ratio(ours, theirs), target.failures(run) if target.failures else None
        met = ratio <= target.limit if target.sense == "less" else ratio >= target.limit
        verdicts.append(Verdict(target, ours, theirs, ratio, failures, met and not failures))
    return verdicts
