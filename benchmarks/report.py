"""A run's figures as Markdown."""

from collections.abc import Iterable, Sequence

from benchmarks.models import MODELS
from benchmarks.stats import middle_half
from benchmarks.targets import Verdict, judge, megabytes, milliseconds, per_second, percent, whole_seconds

SERVER_TITLES = {
    "fieldmodel": "fieldmodel",
    "fieldmodel-ports": "fieldmodel with ports",
    "triton-tensorflow": "Triton + TensorFlow",
    "triton-litert": "Triton + LiteRT",
    "mlserver": "MLServer + TensorFlow",
    "bare": "No server",
}
_PROTOCOL_TITLES = {
    "client": "Client",
    "buffer": "Client with a buffer",
    "http": "HTTP",
    "grpc": "gRPC",
    "litert": "bare LiteRT",
    "copy": "one copy",
}
BEGIN, END = "<!-- Written by `make bench BENCH=--update-docs`. -->", "<!-- End of what is written. -->"


def route_title(key: str) -> str:
    server, protocol = key.split("/")
    return f"{SERVER_TITLES[server]}, {_PROTOCOL_TITLES[protocol]}"


def table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = ["| " + " | ".join(row) + " |" for row in [head, *rows]]
    return "\n".join([lines[0], "|" + "---|" * len(head), *lines[1:]])


def _verdict_row(verdict: Verdict) -> list[str]:
    target = verdict.target
    if not target.against:
        against, ratio, wanted = "one core", "", f"at most {target.limit:.1%}"
    else:
        unit = " times faster" if target.sense == "faster" else " times"
        against, ratio = f"{target.show(verdict.theirs)}, {target.against}", f"{verdict.ratio:.2f}{unit}"
        wanted = f"{'at most' if target.sense == 'less' else 'at least'} {target.limit:g}"
    if verdict.failures is not None:
        ratio, wanted = f"{ratio}; {verdict.failures} failed", f"{wanted}; none fail"
    return [target.measure, target.show(verdict.ours), against, ratio, wanted, "met" if verdict.met else "**missed**"]


def spread(figure: dict | None, show) -> str:
    if not figure:
        return ""
    low, high = (show(end).split()[0].removesuffix("/s") for end in middle_half(figure))
    return show(figure["median"]) + (f" ({low} to {high})" if low != high else "")


def _speed(run: dict) -> list[str]:
    columns = {MODELS[name].title: (each["routes"], milliseconds) for name, each in run.get("latency", {}).items()}
    if run.get("throughput"):
        columns["digits, 8 clients"] = (run["throughput"], per_second)
    if not columns:
        return []
    keys = dict.fromkeys(key for figures, _ in columns.values() for key in figures)
    rows = [[route_title(key), *(spread(figures.get(key), show) for figures, show in columns.values())] for key in keys]
    engines = [
        f"{MODELS[name].title} on `{each['engine']}` with "
        + ("1 and Winograd convolutions" if each.get("winograd") else str(each["threads"]))
        + (" and fused convolutions" if each.get("fused") else "")
        for name, each in run.get("latency", {}).items()
        if each["engine"]
    ]
    note = "The median of the rounds, and in brackets their middle half."
    note += f" Our engines and their threads: {'; '.join(engines)}." if engines else ""
    if any(each.get("disturbed") for each in run.get("latency", {}).values()):
        note += " **The daemon chose them while the machine was busy; `--rebuild` makes it choose again.**"
    if tunings := _tunings({title: figures for title, (figures, _) in columns.items()}):
        note += f" Triton + LiteRT's best tuning over HTTP and gRPC, as instances × threads: {tunings}."  # noqa: RUF001
    return [note, table(["Server and protocol", *columns], rows)]


def _tunings(columns: dict[str, dict]) -> str:
    said = []
    for title, figures in columns.items():
        tunings = [figure.get("tuning") for key, figure in figures.items() if key.startswith("triton-litert")]
        if any(tunings):
            said.append(f"{title} {' and '.join(dict.fromkeys(tunings))}")
    return "; ".join(said)


def _footprint(run: dict) -> list[str]:
    columns = {
        "Memory after a start": (run.get("memory"), lambda weight: megabytes(weight["pss"])),
        "Memory after an update": (run.get("update", {}).get("memory"), lambda weight: megabytes(weight["pss"])),
        "Restart": (run.get("restart"), lambda figure: spread(figure, whole_seconds)),
        "Idle CPU": (run.get("idle"), percent),
    }
    columns = {title: column for title, column in columns.items() if column[0]}
    rows = [
        [title, *(show(figures[name]) if name in figures else "" for figures, show in columns.values())]
        for name, title in SERVER_TITLES.items()
        if any(name in figures for figures, _ in columns.values())
    ]
    return [table(["Serving digits", *columns], rows)] if rows else []


def _update(run: dict) -> list[str]:
    if not (update := run.get("update")):
        return []
    lengths = " and ".join(f"{seconds:.0f}" for seconds in update["seconds"])
    phases = {"Quiet": update["quiet"], f"During updates of {lengths} s": update["during"]}
    rows = [
        [title, *(milliseconds(p[key]) for key in ("median", "p99", "worst")), str(p["calls"]), str(len(p["failures"]))]
        for title, p in phases.items()
    ]
    return [table([f"digits at {update['rate']} calls a second", "Median", "p99", "Worst", "Calls", "Failed"], rows)]


def _clients(run: dict) -> list[str]:
    if not (clients := run.get("clients")):
        return []
    counts = next(iter(clients.values()))
    rows = [
        [route_title(key), *(f"{per_second(each['rate'])}, {milliseconds(each['cpu'])}" for each in figures.values())]
        for key, figures in clients.items()
    ]
    return [table(["Clients of digits: answers, and the daemon's CPU for each", *counts], rows)]


def _models(run: dict) -> list[str]:
    rows = [
        [count, whole_seconds(each["restart"]), milliseconds(each["call"]), megabytes(each["pss"])]
        for count, each in run.get("models", {}).items()
    ]
    return (
        [table(["Copies of digits", "Restart until all answer", "A call to each in turn", "Memory"], rows)]
        if rows
        else []
    )


def overlaid(run: dict, later: dict) -> dict:
    """Every ratio still comes from one run, since a measure is replaced whole, for all servers."""
    measures = {name: each for name, each in later.items() if name not in ("format", "machine", "settings", "latency")}
    names = [*(f"latency of {model}" for model in later.get("latency", ())), *measures]
    machine, settings = later["machine"], later["settings"]
    note = f"Measured again on {machine['date']} at commit {machine['commit']}, in {settings['rounds']} rounds"
    note += f": {', '.join(names)}."
    if machine["busy_cores"] > 0.2:
        note += " **The machine was busy.**"
    latency = run.get("latency", {}) | later.get("latency", {})
    return run | measures | {"again": [*run.get("again", []), note]} | ({"latency": latency} if latency else {})


def _history(run: dict) -> str:
    machine = run["machine"]
    commit = f" at commit {machine['commit']}" if machine["commit"] else ""
    return "\n".join([f"Measured on {machine['date']}{commit}.", *run.get("again", [])])


def _machine(run: dict) -> list[str]:
    machine = run["machine"]
    settings = run["settings"]
    lines = [
        f"{settings['rounds']} rounds of {settings['seconds']:g} s, on {machine['cores']} cores of {machine['cpu']}, "
        f"{machine['memory'] / 2**30:.0f} GiB, {machine['system']}, Python {machine['python']}."
    ]
    if machine["busy_cores"] > 0.2:
        lines.append(f"**Other programs were using {machine['busy_cores']:.1f} cores, so these figures are rough.**")
    versions = [
        [place, ", ".join(f"{name} {version}" for name, version in packages.items())]
        for place, packages in machine["versions"].items()
    ]
    return ["\n".join(lines), table(["Environment", "Versions"], versions)]


def for_manual(run: dict, plot: str | None) -> str:
    """What the manual shows: no targets, dates or commits."""
    parts = [f"![Latency, throughput, memory and restart time of each server]({plot})"] if plot else []
    for section in (_speed, _footprint, _update, _clients, _models, _machine):
        parts += section(run)
    return "\n\n".join(parts) + "\n"


def markdown(run: dict, plot: str | None) -> str:
    """The whole report: each target's verdict, the figures, and when they were measured."""
    rows = [_verdict_row(verdict) for verdict in judge(run)]
    verdicts = [table(["Measure", "fieldmodel", "Compared with", "Ratio", "Target", "Result"], rows)] if rows else []
    return "\n\n".join([*verdicts, for_manual(run, plot).rstrip(), _history(run)]) + "\n"


def splice(page: str, figures: str) -> str:
    """The page, with `figures` between its markers."""
    before, begin, rest = page.partition(BEGIN)
    _, end, after = rest.partition(END)
    if not (begin and end):
        raise ValueError(f"The page needs the line {BEGIN}, and after it the line {END}")
    return f"{before}{BEGIN}\n\n{figures}\n{END}{after}"
