"""Why a conversion need not even be tried."""

import re
from collections.abc import Mapping

import tensorflow as tf

from agent.builder import graphs
from agent.builder.network import Network
from agent.builder.probes import Probed
from model_contracts.engines import EXPORTS
from model_contracts.tensors import FREE, STRING

_XLA = ("xla", "xla-fp16")
# Operations, what they mean, and the exports that can hold them all the same.
_REFUSED = (
    (re.compile(r"Assign|(Resource)?Scatter(?!Nd$)"), "updates variables", ()),
    (re.compile(r"LookupTable"), "uses lookup tables", ()),
    (re.compile(r"(Ref)?Enter$"), "has a TF1 loop, such as dynamic_rnn", ("onnx",)),
)


def obstacle(export: str, network: Network, proved: Mapping[str, Probed]) -> str | None:
    title = EXPORTS[export].title
    for signature in network.signatures:
        if any(spec.dtype == STRING for spec in (*signature.inputs, *signature.outputs)):
            return f"The model takes or gives strings, which {title} does not handle."
        if any(spec.shape is None for spec in signature.inputs):
            return f"An input has no fixed number of axes, which {title} needs."
        if signature.name not in proved or not proved[signature.name].findings.repeatable:
            return f"The outputs are random or unproved, so {title} cannot be checked against TensorFlow."
        ops = {node.op for node in network.nodes(signature.name)}
        for pattern, what, able in _REFUSED:
            if export not in able and any(map(pattern.match, ops)):
                return f"The graph {what}, which {title} does not support."
        if export in _XLA and (problem := _xla_obstacle(network, proved[signature.name])):
            return problem
    return None


def _xla_obstacle(network: Network, probed: Probed) -> str | None:
    signature = probed.signature
    for spec in signature.inputs:
        if FREE in (spec.shape or ())[probed.findings.rows_independent :]:
            return f"Input {spec.name!r} has a free size that cannot be padded, and StableHLO is made for fixed sizes."
    nodes = network.nodes(signature.name)
    # Keras takes the indices of an embedding as floats, unless it is told otherwise.
    numbers = any("int" in str(spec.dtype) for spec in signature.inputs) or any(map(_makes_integers, nodes))
    constants = {node.name for node in nodes if node.op == "Const"}
    if numbers and any("Gather" in node.op and node.input[1].partition(":")[0] not in constants for node in nodes):
        return "The graph may look rows up by an input, and XLA would answer to an index that is out of range."
    return None


def _makes_integers(node: graphs.Node) -> bool:
    if node.op != "Cast":
        return False
    return bool(tf.as_dtype(node.attr["SrcT"].type).is_floating and tf.as_dtype(node.attr["DstT"].type).is_integer)
