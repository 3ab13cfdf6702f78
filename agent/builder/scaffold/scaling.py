"""Finds what a graph does to pixels, by running pictures through all that comes before its first layer.

That shows any scaling however it was written: a Rescaling layer, a division, a mean, or batch norm on the input.
"""

import contextlib
from dataclasses import replace

import numpy as np

from agent.builder.blobs import Array
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import inline_calls
from agent.builder.graph.network import Network
from agent.builder.scaffold.flow import DataFlow
from agent.builder.scaffold.pixels import RAW, Range, Scaling
from agent.engines.layout import Plan, Route
from agent.errors import InvalidInput, ModelFailure
from model_contracts.errors import ContractError
from model_contracts.tensors import FREE, TensorSpec

# The side of the trial picture, where the model takes any.
_SIDE = 64


def find_scaling(network: Network, spec: TensorSpec) -> Scaling:
    fed = network.plan.routes[network.signatures[0].name]
    with contextlib.suppress(ContractError, InvalidInput, ModelFailure):
        graph = inline_calls(network.graph, [*fed.inputs.values(), *fed.outputs.values(), *network.plan.fills])
        source = graphdef.tensor_name(fed.inputs[spec.name])
        flow = DataFlow(graph)
        firsts = (
            tensor
            for name in flow.layers
            if _is_learnt(flow, name)
            for tensor in graphdef.operands(flow.nodes[name])
            if flow.data_of(tensor) == {source}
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


def _is_learnt(flow: DataFlow, layer: str) -> bool:
    """A change of colour space is a product with a matrix too, and the scaling may follow it."""
    node = flow.nodes[layer]
    return node.op != "MatMul" or flow.shape(node.input[1]) not in ((3, 3), (3, 1))


def _expected(black: Array, small: Array, large: Array) -> Range | None:
    """From what the first layer sees of zeros, of values from 0 to 1, and of the same from 0 to 255."""
    if np.std(small) > 0 and np.allclose(small, large, atol=0.05 * np.std(small)):
        # It standardises each picture.
        return RAW
    gain = 2 * abs(np.mean(small, dtype=float) - np.mean(black, dtype=float))
    # The value that becomes zero, which is about the mean that training saw.
    centre = -np.mean(black, dtype=float) / gain if gain else np.inf
    if gain < 1 / 16 or centre > 16:
        return RAW
    if 0.2 < centre < 0.8 or (gain > 200 and not centre):
        return (0, 1)
    return (-1, 1) if gain > 100 else None
