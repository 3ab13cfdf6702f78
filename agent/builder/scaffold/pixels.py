"""Suggests what pixels of 0..255 should map to for an input that takes pictures.

A wrong range raises no error: a model that divides by 255 itself, and is given 0..1, sees black. So the graph is asked
first. Pictures are run through all that comes before its first layer, which shows any scaling however it was written.
"""

import contextlib
import re
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

from agent.builder.blobs import Array
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import inline_calls
from agent.builder.graph.network import Network
from agent.builder.scaffold.flow import Flow
from agent.builder.scaffold.template import TensorTable
from agent.engines.layout import Plan, Route
from agent.errors import InvalidInput, ModelFailure
from model_contracts.errors import ContractError
from model_contracts.tensors import FREE, TensorSpec

Range = tuple[int, int]

_RAW = (0, 255)
# The side of the trial picture, where the model takes any.
_SIDE = 64
_IN_SOURCE: dict[Range, re.Pattern[str]] = {
    (-1, 1): re.compile(r"/ *12(7\.5|8)\b|/ *255\b[.0]*\)? *(- *0?\.5 *\) *\* *2|\* *2[.0]*\)? *- *1)"),
    (0, 1): re.compile(r"/=? *\(?(float\()?255\b(?![.0]*\)* *[-*] *[\d.])|input_data\.read_data_sets"),
}
_OTHER_SCALING = re.compile(
    r"preprocess_input|[-/]=? *[\w.]*(mean|std)|255\b[.0]*\)* *- *0?\.5 *$|featurewise", re.I | re.M
)


@dataclass
class Scaling:
    """What a graph does to pixels before its first layer."""

    # False if that could not be seen.
    known: bool = False
    # What it then expects. None if it leaves them as they are.
    expects: Range | None = None


def is_picture(spec: TensorSpec) -> bool:
    shape = spec.shape or ()
    if len(shape) != 4 or not (spec.dtype == "uint8" or "float" in (spec.dtype or "")):
        return False
    return shape[-1] in (1, 3, 4) or (shape[1] in (1, 3) and shape[2] == shape[3])


def find_scaling(network: Network, spec: TensorSpec) -> Scaling:
    fed = network.plan.routes[network.signatures[0].name]
    with contextlib.suppress(ContractError, InvalidInput, ModelFailure):
        graph = inline_calls(network.graph, [*fed.inputs.values(), *fed.outputs.values(), *network.plan.fills])
        source = graphdef.tensor_name(fed.inputs[spec.name])
        flow = Flow(graph)
        firsts = (
            tensor
            for name in flow.layers
            for tensor in graphdef.operands(flow.nodes[name])
            if flow.data_of(tensor) == {source} and not flow.weights[graphdef.node_name(tensor)]
        )
        inner = graphdef.tensor_name(next(firsts, ""))
        if inner == source:
            return Scaling(known=True)
        if graphdef.node_name(inner):
            plan = Plan({"": Route({"pixels": source}, {"inner": inner})}, network.plan.fills)
            session = replace(network, graph=graph, plan=plan).start()
            rows = max([1, *network.batch_hints])
            shape = [(_SIDE if axis else rows) if size == FREE else size for axis, size in enumerate(spec.shape or ())]
            pattern = np.random.default_rng(0).random(shape)
            pictures = ((pattern * top).astype(spec.dtype) for top in (0, 1, 255))
            return Scaling(True, _expected(*(session.run("", {"pixels": each})["inner"] for each in pictures)))
    return Scaling()


def _expected(black: Array, small: Array, large: Array) -> Range | None:
    """From what the first layer sees of zeros, of values from 0 to 1, and of the same from 0 to 255."""
    if np.std(small) > 0 and np.allclose(small, large, atol=0.05 * np.std(small)):
        # It standardises each picture.
        return _RAW
    gain = 2 * abs(np.mean(small, dtype=float) - np.mean(black, dtype=float))
    # The value that becomes zero, which is about the mean that training saw.
    centre = -np.mean(black, dtype=float) / gain if gain else np.inf
    if gain < 1 / 16 or centre > 16:
        return _RAW
    if 0.2 < centre < 0.8 or (gain > 200 and not centre):
        return (0, 1)
    return (-1, 1) if gain > 100 else None


def suggest_image(end: TensorTable, scaling: Scaling, sample: Array | None, root: Path) -> None:
    if end.spec.dtype == "uint8":
        end.set("image", True)
    elif scaling.expects == _RAW:
        end.set("image", {"range": _RAW}, "the model scales pixels itself, so it is given them as they are")
    elif scaling.expects:
        end.set("image", {"range": scaling.expects}, "what pixels of 0..255 map to, judging by the model's first steps")
    elif scaling.known and sample is not None and (span := _range_of(sample)):
        end.set("image", {"range": span}, "what pixels of 0..255 map to, judging by the samples")
    elif scaling.known and (sample is None or sample.dtype == np.uint8) and (stated := _range_in_source(root)):
        end.set("image", {"range": stated[0]}, f"what pixels of 0..255 map to, judging by {stated[1]}")
    else:
        end.notes += [
            "CONFIRM: the folder does not show how training scaled pixels. To accept PNG and JPEG too, write what",
            "0 and 255 map to, and remove the next line's '#'.",
            "image = { range = [LOW, HIGH] }",
        ]


def _range_of(array: Array) -> Range | None:
    if array.dtype.kind != "f" or not array.size:
        return None
    low, high = array.min(), array.max()
    if low >= 0 and high <= 255:
        return (0, 1) if high <= 1 else _RAW if high > 16 else None
    return (-1, 1) if low >= -1 and high <= 1 else None


def _range_in_source(root: Path) -> tuple[Range, str] | None:
    """With the file that says so, if the source scales pixels in just one of the usual ways."""
    texts = {path: re.sub("#.*", "", path.read_text("utf-8", errors="replace")) for path in sorted(root.rglob("*.py"))}
    found = {
        span: path.relative_to(root).as_posix()
        for path, text in texts.items()
        for span, pattern in _IN_SOURCE.items()
        if pattern.search(text)
    }
    is_plain = len(found) == 1 and not any(map(_OTHER_SCALING.search, texts.values()))
    return next(iter(found.items())) if is_plain else None
