"""A TensorFlow graph as a subject of the checks."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Callable, Mapping

import msgspec
import numpy as np
import tensorflow as tf

from agent.builder.blobs import Array, Arrays
from agent.builder.checks.independence.coupling import find_coupling
from agent.builder.checks.probes import LARGEST_BATCH
from agent.builder.checks.provenance import provenance_of
from agent.builder.checks.subject import Coupling, Provenance, Subject
from agent.builder.context import BuildContext
from agent.builder.graph import graphdef
from agent.builder.graph.constants import WAS_CONSTANT
from agent.builder.graph.lifting import LiftedNetwork
from agent.builder.graph.network import Network
from agent.builder.sources.restore import has_averages
from agent.engines.layout import Route
from model_contracts.tensors import Signature

_RANDOM = re.compile(r"Random|Multinomial|TruncatedNormal|SampleDistorted|CandidateSampler|Rng")
_PASSING = ("Identity", "Cast")
_SQUASHING = (
    "Softmax", "Sigmoid", "Tanh", "ArgMax", "ArgMin", "TopKV2", "Round", "Sign",
    "Greater", "GreaterEqual", "Less", "LessEqual",
)  # fmt: skip


class NetworkSubject(Subject):
    runtime = "TensorFlow"
    follows_rows = True

    def __init__(self, network: Network, context: BuildContext) -> None:
        context.stage("probe")
        self.signatures = network.signatures
        self._context = context
        self._network = _with_logits(network)
        self._session = self._network.start()

    def close(self) -> None:
        """The session may hold a copy of the weights, so close it before converting."""
        self._session.session.close()

    def run(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        return self._session.run(signature, inputs)

    def has_logits(self, signature: str) -> bool:
        routes = self._network.plan.routes
        return routes[_logits_route(signature)] != routes[signature]

    def run_with_logits(self, signature: str, inputs: Mapping[str, Array]) -> Arrays:
        return self._session.run(_logits_route(signature), inputs)

    def random_nodes(self, signature: str) -> list[str]:
        return [node.name for node in self._network.nodes(signature) if _RANDOM.search(node.op)]

    def coupling(self, signature: Signature, baked: int | None) -> Coupling | None:
        network = self._network
        route = network.plan.routes[signature.name]
        shapes = {route.inputs[spec.name]: spec.shape for spec in signature.inputs}
        nodes = graphdef.by_name(network.graph)
        flags = {
            nodes[f"{source}/fill"].input[0]: bool(value)
            for source, value in network.values.items()
            if source in network.readers and value.dtype == bool and value.shape == ()
        }
        node = find_coupling(network.graph, shapes, route.outputs.values(), baked, flags)
        return None if node is None else Coupling(node.op, node.name, graphdef.uses_batch_statistics(node))

    def batch_sizes(self, signature: str) -> list[int]:
        """The trainer's, and then the sizes that the graph's constants spell out."""
        found: Counter[int] = Counter()
        for node in self._network.nodes(signature):
            if node.op == "Const" and _may_hold_sizes(node):
                found.update(graphdef.constant_value(node).reshape(-1)[:1].tolist())
            elif node.op == "Const":
                found.update(graphdef.constant_shape(node)[:1])
            elif WAS_CONSTANT in node.attr:
                found[node.attr[WAS_CONSTANT].shape.dim[0].size] += 1
            found.update(node.attr[key].i for key in ("num", "num_split") if key in node.attr)
        spelled_out = [size for size, _ in found.most_common() if 1 < size <= LARGEST_BATCH]
        return [*self._network.batch_hints, *spelled_out[:16]]

    def seed_text(self, signature: str, generator: np.random.Generator) -> bytes:
        return _seed_text(generator, self._network.nodes(signature))

    def provenance(self, signature: str, output: str) -> Provenance:
        return provenance_of(self._network.graph, self._network.plan.routes[signature].outputs[output])

    def as_saved(self, signature: str) -> Callable[[Arrays], Arrays] | None:
        if not isinstance(self._network, LiftedNetwork):
            return None
        return functools.partial(self._network.original.start().run, signature)

    def advice(self) -> list[str]:
        if not has_averages(self._context.weights.shapes):
            return []
        other = "false" if self._context.config.graph.averages else "true"
        return [f"The checkpoint has moving averages: try averages = {other} under [graph]."]


def _may_hold_sizes(constant: graphdef.Node) -> bool:
    """Whether it is an integer, or a vector of them that is short enough to be a shape."""
    shape = graphdef.constant_shape(constant)
    return len(shape) < 2 and sum(shape) <= 6 and tf.as_dtype(constant.attr["dtype"].type).is_integer


def _logits_route(signature: str) -> str:
    return f"{graphdef.OURS}/logits/{signature}"


def _with_logits(network: Network) -> Network:
    """The network with a second route for each signature, which gives the logits as well as the outputs."""
    nodes = graphdef.by_name(network.graph)
    routes = dict(network.plan.routes)
    for name, route in network.plan.routes.items():
        fed = set(route.inputs.values())
        found = {_logits(nodes, tensor, fed) for tensor in route.outputs.values()} - set(route.outputs.values())
        routes[_logits_route(name)] = Route(route.inputs, route.outputs | {tensor: tensor for tensor in sorted(found)})
    return dataclasses.replace(network, plan=msgspec.structs.replace(network.plan, routes=routes))


def _logits(nodes: Mapping[str, graphdef.Node], output: str, fed: set[str]) -> str:
    """The tensor before the output's last run of softmaxes, argmaxes and thresholds, or else the output itself."""
    found = output
    tensor = output
    while tensor not in fed:
        node = nodes[graphdef.node_name(tensor)]
        if node.op not in _PASSING and node.op not in _SQUASHING:
            break
        tensor = graphdef.tensor_name(node.input[0])
        if node.op in _SQUASHING and tensor not in fed and nodes[graphdef.node_name(tensor)].op != "Const":
            found = tensor
    return found


def _seed_text(generator: np.random.Generator, nodes: list[graphdef.Node]) -> bytes:
    """What the graph seems to expect of a string: a tf.train.Example, an image, a number or a word."""
    ops = {node.op for node in nodes}
    if ops & {"DecodeJpeg", "DecodePng", "DecodeImage"}:
        text = bytes(tf.io.encode_png(generator.integers(0, 256, (32, 32, 3), np.uint8)).numpy())
    else:
        text = (b"%d" if "StringToNumber" in ops else b"word%d") % generator.integers(100)
    parser = next((node for node in nodes if node.op.startswith(("ParseExample", "ParseSingleExample"))), None)
    return text if parser is None else _seed_example(parser, {node.name: node for node in nodes}, text, generator)


def _seed_example(
    parser: graphdef.Node, nodes: Mapping[str, graphdef.Node], text: bytes, generator: np.random.Generator
) -> bytes:
    types = parser.attr["Tdense"].list.type
    shapes = parser.attr["dense_shapes"].list.shape
    if parser.op == "ParseSingleExample":
        keys = list(parser.attr["dense_keys"].list.s)
    else:
        if parser.op == "ParseExampleV2":
            # One input lists all the dense keys.
            sources = parser.input[3:4]
        else:
            first = 2 + parser.attr["Nsparse"].i
            sources = parser.input[first : first + len(types)]
        holders = [nodes[graphdef.node_name(each)] for each in sources if graphdef.node_name(each) in nodes]
        keys = [key for node in holders if node.op == "Const" for key in graphdef.constant_value(node).reshape(-1)]
    example = tf.train.Example()
    for key, dtype, shape in zip(keys, types, shapes, strict=False):
        feature = example.features.feature[key.decode()]
        count = abs(int(np.prod(graphdef.sizes(shape) or ())))
        if dtype == tf.float32:
            feature.float_list.value.extend(generator.random(count))
        elif dtype == tf.int64:
            feature.int64_list.value.extend(generator.integers(0, 2, count))
        else:
            feature.bytes_list.value.extend([text] * count)
    return bytes(example.SerializeToString(deterministic=True))
