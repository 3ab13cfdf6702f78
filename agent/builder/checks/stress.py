"""Stress cases: TensorFlow's answers to inputs that are made to differ from the samples.

Samples are ordinary inputs, and a light engine's kernel may be wrong only on others: zeros, huge values, the smallest
size that the graph takes. A build records what TensorFlow answers to those, or that it refuses them, and each light
engine is proved on them too. A stress case can cost a model an engine, but never rejects the release.

A right engine must not fail one. Such an input can be ill-conditioned, as a constant frame is for a model that divides
by its contrast, and two right implementations then differ by far more than the usual tolerance. So each input is also
run with a little noise, and the tolerance grows with how far that moves the answer. An output that the noise changes
outright, such as a class number, is not compared. Nor are a detector's: on such inputs its boxes have equal scores, and
the last digit decides which are kept.

Making them must not exhaust the device. They have few rows, and an input whose value sets a size or ends a loop keeps
the value that it has in the samples. The noise is seeded, so a release always gives the same cases.
"""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from agent.builder.blobs import Array, Arrays, Blobs
from agent.builder.checks.probes import ProbedNetwork, ProbedSignature
from agent.builder.checks.rounding import MARGIN, Runner, few_rows, runner, spreads_of
from agent.builder.checks.rows import are_equal
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import inline_calls
from agent.builder.graph.network import Network
from model_contracts.acceptance import default_tolerance, magnitude
from model_contracts.build import Case
from model_contracts.tensors import FREE

_SCALE = 1000
_LARGEST_LEAST_SIZE = 300

# For operators whose time or memory follows the value of an input: which inputs those are.
_SIZING = {
    **dict.fromkeys(
        ("Range", "LoopCond", "TensorListReserve", "TensorArrayV3", "While", "StatelessWhile"), slice(None)
    ),
    **dict.fromkeys(("Fill", "Conv2DBackpropInput", "Conv3DBackpropInputV2"), slice(0, 1)),
    **dict.fromkeys(("Tile", "Pad", "PadV2", "MirrorPad", "BroadcastTo", "OneHot", "SegmentSum"), slice(1, 2)),
    **dict.fromkeys(("ResizeBilinear", "ResizeNearestNeighbor", "RFFT", "RFFT2D"), slice(1, 2)),
    **dict.fromkeys(("ScatterNd", "UnsortedSegmentSum", "UnsortedSegmentMax", "UnsortedSegmentMin"), slice(2, 3)),
}
# What these give stays small, whatever they are given.
_BOUNDED = ("Shape", "Size", "Where", "ArgM", "NonMaxSuppression")


def stress_cases(model: ProbedNetwork, network: Network, blobs: Blobs, stated: float | None) -> Iterator[Case]:
    """`stated` is model.toml's tolerance."""
    for signature, probed in model.signatures.items():
        run = runner(probed, model.subject)
        usual = few_rows(probed)
        kept = _sizing_inputs(network, signature)
        picks_by_score = _picks_by_score(network, signature)
        for label, inputs in [*_other_values(usual, kept), *_least_sizes(probed, usual, run)]:
            answers = run(inputs)
            tolerances = {}
            compared = {}
            if answers is not None and not picks_by_score:
                for name, spread in spreads_of(run, inputs, answers, usual, kept).items():
                    tolerances[name] = _tolerance(probed, name, answers[name], spread, stated)
                    compared[name] = answers[name]
            samples = blobs.put_samples(signature, inputs, compared)
            yield Case(f"TensorFlow {label}", samples, stress=True, tolerances=tolerances, refused=answers is None)


def _picks_by_score(network: Network, signature: str) -> bool:
    """With suppression, or with what `non_max_suppression_padded` and CenterNet do in its place."""
    operators = {node.op for node in network.nodes(signature)}
    takes_best = "TopKV2" in operators and not operators.isdisjoint(("Gather", "GatherV2", "GatherNd"))
    return takes_best or any("NonMaxSuppression" in each for each in operators)


def _tolerance(probed: ProbedSignature, output: str, answer: Array, spread: float, stated: float | None) -> float:
    least = probed.findings.least_tolerances.get(output, 0)
    allowed = MARGIN * max(default_tolerance(answer, least), spread)
    if stated is None:
        return allowed
    if answer.dtype.kind != "f":
        return stated
    # It was stated for answers of the samples' size.
    growth = magnitude(answer) / (magnitude(probed.answers[output]) or 1)
    return max(allowed, stated * max(growth, 1))


def _other_values(usual: Arrays, kept: frozenset[str]) -> Iterator[tuple[str, Arrays]]:
    changes: dict[str, Callable[[Array], Array]] = {
        "on zeros": np.zeros_like,
        "on a constant frame": lambda array: np.full_like(array, array.max()),
        # Not `-array`, since engines differ on the sign of zero. Pixels are inverted.
        "on negated samples": lambda array: ~array if array.dtype.kind in "ub" else 0 - array,
        "on samples scaled up": lambda array: array * _SCALE if array.dtype.kind == "f" else array,
        "on samples scaled down": lambda array: array / _SCALE if array.dtype.kind == "f" else array,
    }
    seen = [usual]
    for label, change in changes.items():
        with np.errstate(over="ignore"):
            inputs = {name: a if name in kept else np.asarray(change(a), a.dtype) for name, a in usual.items()}
        if not any(are_equal(old, inputs) for old in seen):
            seen.append(inputs)
            yield label, inputs


def _least_sizes(probed: ProbedSignature, usual: Arrays, run: Runner) -> Iterator[tuple[str, Arrays]]:
    free = [
        (spec.name, axis)
        for spec in probed.signature.inputs
        for axis, size in enumerate(spec.shape or ())
        if axis and size == FREE
    ]

    def cut_to(size: int) -> Arrays:
        inputs = dict(usual)
        for name, axis in free:
            inputs[name] = inputs[name].take(range(min(size, usual[name].shape[axis])), axis)
        return inputs

    largest = max((usual[name].shape[axis] for name, axis in free), default=0)
    for size in range(1, min(largest, _LARGEST_LEAST_SIZE) + 1):
        if run(cut_to(size)) is not None:
            yield "at the smallest size that it takes", cut_to(size)
            if size > 1:
                yield "below the smallest size that it takes", cut_to(size - 1)
            return


def _sizing_inputs(network: Network, signature: str) -> frozenset[str]:
    """Those whose values set a size or end a loop. Another value might take all memory, or for ever."""
    route = network.plan.routes[signature]
    graph = inline_calls(network.graph, [*route.inputs.values(), *route.outputs.values()])
    nodes = graphdef.by_name(graph)

    def unbounded(tensors: Iterable[str]) -> list[str]:
        names = [graphdef.node_name(tensor) for tensor in tensors if not tensor.startswith("^")]
        return [name for name in names if not nodes[name].op.startswith(_BOUNDED)]

    sizes = [tensor for node in graph.node for tensor in _sizing_operands(node, graph)]
    reached = graphdef.reachable(unbounded(sizes), lambda name: unbounded(nodes[name].input))
    return frozenset(name for name, tensor in route.inputs.items() if graphdef.node_name(tensor) in reached)


def _sizing_operands(node: graphdef.Node, graph: graphdef.GraphDef) -> list[str]:
    if node.op.endswith("While"):
        # A recurrent layer counts its steps in integers, which come from sizes.
        test = graphdef.library(graph)[node.attr["cond"].func.name]
        read = {tensor for each in test.node_def for tensor in each.input} | set(test.ret.values())
        return [tensor for tensor, arg in zip(node.input, test.signature.input_arg, strict=False) if arg.name in read]
    if node.op.endswith("If"):
        called = graphdef.functions_of(graphdef.library(graph), [node])
        return list(node.input) if any(each.op in _SIZING for side in called for each in side.node_def) else []
    return list(node.input)[_SIZING.get(node.op, slice(0))]
