"""The report that `check` prints, as JSON fields and as text."""

from pathlib import Path
from typing import Any

import msgspec

from agent.cli.terminal import say, say_pairs, size
from agent.fleet import formatting
from agent.publisher.checking import CheckedModel
from agent.publisher.encoding import Encoder
from model_contracts.build import Build
from model_contracts.engines import as_shown, describe_benchmarks
from model_contracts.release import READY_FILES, Contents
from model_contracts.tensors import TensorSpec

_NAMES_SHOWN = 6


def gather(packed: CheckedModel, work: Path) -> dict[str, Any]:
    assert packed.proved is not None
    contents = packed.contents
    build = packed.proved.build
    proof = packed.proved.worker.proof
    encodings = Encoder(contents, packed.blobs, work).whole()
    return {
        "ok": True,
        "name": contents.config.name,
        "signatures": [
            {
                "name": signature.name,
                "inputs": list(map(_spec, signature.inputs)),
                "outputs": list(map(_spec, signature.outputs)),
                "findings": msgspec.to_builtins(build.findings[signature.name]),
                "detections": _detections(build, signature.name),
                "state": [state.input for state in signature.state],
            }
            for signature in build.signatures
        ],
        "variables": {"used": list(build.variables_used), "ignored": list(packed.left_out.ignored_variables)},
        "files": {"shipped": _shipped(contents), "ignored": list(packed.left_out.ignored_files)},
        **as_shown(proof.engine),
        "engine_reason": packed.proved.note,
        "threads": build.choice and build.choice.threads,
        "engines": describe_benchmarks(build.choice),
        "ready_file": contents.config.graph.file if READY_FILES in contents.requires else None,
        "max_error": proof.error,
        "accuracy": proof.accuracy,
        "latency_ms": round((proof.timing.seconds if proof.timing else 0) * 1000, 3),
        "memory_bytes": proof.memory,
        "download_bytes": sum(e.stored.size for e in encodings) + len(msgspec.json.encode([contents, encodings])),
        "warnings": list(build.warnings),
    }


def _shipped(contents: Contents) -> list[str]:
    """A ready file is among the weights."""
    ready = [str(contents.config.graph.file)] if READY_FILES in contents.requires else []
    return [*ready, *(file.path for file in contents.files)]


def _detections(build: Build, signature: str) -> dict[str, str]:
    results = [result for view in build.views if view.name == signature for result in view.results]
    return {result.name: str(result.detector) for result in results if result.detector}


def _spec(spec: TensorSpec) -> dict[str, Any]:
    return {"name": spec.name, "dtype": spec.dtype, "shape": spec.shape and list(spec.shape), "image": bool(spec.image)}


def show(report: dict[str, Any]) -> None:
    say(f"{report['name']} builds and passes.")
    lines: list[tuple[str, object]] = []
    for signature in report["signatures"]:
        lines.append(("signature", signature["name"]))
        for kind in ("input", "output"):
            lines += ((f"  {kind}", _describe(spec)) for spec in signature[f"{kind}s"])
        lines += (("  detections", f"{name}: {reading}") for name, reading in signature["detections"].items())
        if signature["state"]:
            lines.append(("  state", f"{len(signature['state'])} kept for each stream; call it with client.stream()"))
        lines.append(("  probes", _findings(signature["findings"])))
    variables = report["variables"]
    files = report["files"]
    if not report["ready_file"]:
        lines.append(("variables used", _listing(variables["used"])))
        lines.append(("variables ignored", _listing(variables["ignored"])))
    lines.append(("files shipped", _listing(files["shipped"])))
    lines.append(("files ignored", _listing(files["ignored"])))
    reference = "the samples'" if report["ready_file"] else "TensorFlow's"
    lines.append(("engine", f"{report['engine']}, at most {report['max_error']:.2g} from {reference} answers"))
    lines += [("  tried", _benchmark(each)) for each in report["engines"]]
    if report["accuracy"] is not None:
        lines.append(("accuracy", f"{report['accuracy']:.1%} on the samples"))
    lines.append(("latency", f"{report['latency_ms']:.3g} ms a call with {_threads(report)}, on this machine"))
    lines.append(("memory", f"{size(report['memory_bytes'])} resident (RSS) in the worker"))
    lines.append(("download", f"{size(report['download_bytes'])} for a new device"))
    say_pairs(lines)
    for warning in report["warnings"]:
        say(f"Warning: {warning}")


def _threads(entry: dict[str, Any]) -> str:
    threads = "1 thread" if entry["threads"] == 1 else f"{entry['threads']} threads"
    if entry["winograd"]:
        return f"{threads} and Winograd convolutions"
    return f"{threads} and fused convolutions" if entry["fused"] else threads


def _benchmark(entry: dict[str, Any]) -> str:
    if entry["problem"] or entry["latency_ms"] is None:
        return str(entry["problem"] or entry["engine"])
    busy = ", while the machine was busy" if entry["disturbed"] else ""
    return f"{entry['engine']} with {_threads(entry)}: {entry['latency_ms']:.3g} ms{busy}"


def _describe(spec: dict[str, Any]) -> str:
    shape = "of any shape" if spec["shape"] is None else list(spec["shape"])
    return f"{spec['name']}: {spec['dtype']} {shape}" + (", or images" if spec["image"] else "")


def _findings(found: dict[str, Any]) -> str:
    words = ["repeatable" if found["repeatable"] else "random", "finite" if found["finite"] else "not always finite"]
    words.append("rows are independent" if found["rows_independent"] else "requests are never merged or split")
    if found["rows_independent"] and found["probed_only"]:
        words[-1] = "requests are split but never merged"
    if batch := found["baked_batch"]:
        padded = " (padded and split for callers)" if found["rows_independent"] else ""
        words.append(f"batch of {batch} baked in{padded}")
    return ", ".join(words)


def _listing(names: list[str]) -> str:
    return f"{len(names)}: {formatting.some(names, _NAMES_SHOWN)}" if names else "none"
