"""The targets, and how each is judged from the figures of one run."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

_TRITON = "triton-litert"
_PORTS = "fieldmodel-ports"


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


def _latency(model: str, ours: str, theirs: str, run: dict) -> tuple[float, float]:
    routes = run["latency"][model]["routes"]
    return routes[f"fieldmodel/{ours}"]["median"], routes[theirs]["median"]


def _throughput(protocol: str, run: dict) -> tuple[float, float]:
    rates = run["throughput"]
    return rates[f"fieldmodel/{protocol}"]["median"], rates[f"{_TRITON}/{protocol}"]["median"]


def _memory(run: dict) -> tuple[float, float]:
    """The larger of ours after a restart and after an update."""
    ours = [run["memory"][_PORTS], *([run["update"]["memory"][_PORTS]] if "update" in run else [])]
    return max(each["pss"] for each in ours), run["memory"][_TRITON]["pss"]


def _restart(run: dict) -> tuple[float, float]:
    return run["restart"][_PORTS]["median"], run["restart"][_TRITON]["median"]


def _crowd_cost(run: dict) -> tuple[float, float]:
    """On the protocol where it grows most."""
    costs = [(each["100"]["cpu"], each["1"]["cpu"]) for each in run["clients"].values()]
    return max(costs, key=lambda pair: pair[0] / pair[1])


def _models_cost(figure: str, run: dict) -> tuple[float, float]:
    return run["models"]["30"][figure], run["models"]["1"][figure]


def _update(run: dict) -> tuple[float, float]:
    return run["update"]["during"]["p99"], run["update"]["quiet"]["p99"]


def _update_failures(run: dict) -> int:
    return sum(len(run["update"][phase]["failures"]) for phase in ("quiet", "during"))


def _idle(run: dict) -> tuple[float, float]:
    return max(run["idle"]["fieldmodel"], run["idle"]["fieldmodel-ports"]), 1.0


def _speed(measure: str, model: str, ours: str, theirs: str, *terms) -> Target:
    return Target(measure, partial(_latency, model, ours, theirs), milliseconds, *terms)


_HTTP = f"{_TRITON}/http"
_GRPC = f"{_TRITON}/grpc"
TARGETS = (
    _speed("digits over HTTP", "digits", "http", _HTTP, "Triton", 1.1, "faster"),
    _speed("digits over gRPC", "digits", "grpc", _GRPC, "Triton", 1, "faster"),
    _speed("MobileNetV2 over HTTP", "mobilenet", "http", _HTTP, "Triton", 1.1, "faster"),
    _speed("MobileNetV2 over gRPC", "mobilenet", "grpc", _GRPC, "Triton", 1, "faster"),
    Target("8 clients over HTTP", partial(_throughput, "http"), per_second, "Triton", 1.2, "more"),
    Target("8 clients over gRPC", partial(_throughput, "grpc"), per_second, "Triton", 1.2, "more"),
    Target("Restart to first answer, with ports", _restart, whole_seconds, "Triton", 1, "less"),
    Target("Memory, with ports", _memory, megabytes, "Triton", 1, "less"),
    _speed("digits through `Client`", "digits", "client", "bare/litert", "bare LiteRT", 1.15, "less"),
    _speed("MobileNetV2 through `Client`", "mobilenet", "client", "bare/litert", "bare LiteRT", 1.05, "less"),
    _speed("ResNet-50 through `Client`", "resnet50", "client", "bare/litert", "bare LiteRT", 1.1, "less"),
    _speed("A 1080p frame through `Client`", "frame", "client", "bare/copy", "one copy", 1.5, "less"),
    # Nearer to no copy than to one. The call itself costs something.
    _speed("The same in a buffer", "frame", "buffer", "bare/copy", "one copy", 0.5, "less"),
    Target("p99 during an update", _update, milliseconds, "when quiet", 2, "less", _update_failures),
    Target("Idle CPU", _idle, percent, "", 0.005, "less"),
    Target("CPU for an answer, with 100 clients", _crowd_cost, milliseconds, "with one", 1, "less"),
    Target("Memory for 30 models", partial(_models_cost, "pss"), megabytes, "for one", 30, "less"),
    Target("Restart with 30 models", partial(_models_cost, "restart"), whole_seconds, "with one", 30, "less"),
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
