"""Converts to LiteRT, with TensorFlow's converter."""

import re
from collections.abc import Iterable
from pathlib import Path

import msgspec
import tensorflow as tf

from agent.builder.exports.deconvolutions import fix_output_shapes
from agent.builder.exports.winograd import winograd_layers
from agent.builder.faults import is_device_fault, listed
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import Frozen
from agent.engines.layout import litert_file
from model_contracts.build import WINOGRAD_SUFFIX
from model_contracts.errors import ContractError


def write(signatures: Iterable[Frozen], folder: Path) -> None:
    for index, frozen in enumerate(signatures):
        file = folder / litert_file(index)
        model = _convert(frozen)
        if frozen.is_fallback:
            # It runs on LiteRT's own kernels, and what follows is for the delegates.
            file.write_bytes(model)
            continue
        model = fix_output_shapes(model)
        file.write_bytes(model)
        layers = winograd_layers(model)
        if layers:
            file.with_suffix(WINOGRAD_SUFFIX).write_bytes(msgspec.json.encode(layers))


def _convert(frozen: Frozen) -> bytes:
    batch = frozen.findings.baked_batch
    signature = frozen.signature
    # The converter wants tensors, but reads only their names, types and shapes.
    with tf.Graph().as_default():
        inputs = []
        for spec, name in zip(signature.inputs, frozen.inputs, strict=True):
            shape = graphdef.shape_of(graphdef.with_batch(spec, batch))
            inputs.append(tf.compat.v1.placeholder(spec.dtype, shape, graphdef.node_name(name)))
        outputs = [
            tf.compat.v1.placeholder(spec.dtype, name=graphdef.node_name(name))
            for spec, name in zip(signature.outputs, frozen.outputs, strict=True)
        ]
    converter = tf.compat.v1.lite.TFLiteConverter(frozen.graph, inputs, outputs)
    # Otherwise each infinite constant, such as a mask, becomes the largest float.
    converter.canonicalizing_inf_as_min_max_float = False
    try:
        return bytes(converter.convert())
    except Exception as error:
        if is_device_fault(error):
            raise
        raise ContractError(_explain(error)) from error


def _explain(error: Exception) -> str:
    text = str(error)
    ops = sorted(set(re.findall(r"'tf\.(\w+)' op is neither a custom op nor a flex op", text)))
    if ops:
        return f"LiteRT lacks operations that the graph uses: {listed(ops)}."
    reason = re.search(r"error: (?:loc\(.*\): )?(.+)", text)
    line = reason[1] if reason else next(iter(text.strip().splitlines()), type(error).__name__)
    return f"LiteRT's converter refused the graph: {line[:200].rstrip('.')}."
