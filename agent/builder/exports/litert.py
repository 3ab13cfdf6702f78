"""Converts to LiteRT, with TensorFlow's converter."""

import itertools
import math
import re
import traceback
from collections.abc import Iterable
from pathlib import Path

import tensorflow as tf

from agent.builder.exports.deconvolutions import fix_output_shapes
from agent.builder.exports.hints import write_hints
from agent.builder.exports.litert_weights import write_with_weights
from agent.builder.faults import is_device_fault, listed
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import LARGE_CONSTANT, Frozen
from agent.engines.layout import litert_file
from model_contracts.errors import ContractError

# The converter holds a dozen copies of each constant that it is given.
_MOST_VALUES_INSIDE = 2 << 20


def write(signatures: Iterable[Frozen], folder: Path) -> None:
    for index, frozen in enumerate(signatures):
        file = folder / litert_file(index)
        _write_program(frozen, file)
        if frozen.is_fallback:
            # It runs on LiteRT's own kernels, and what follows is for the delegates.
            continue
        fix_output_shapes(file)
        write_hints(file)


def _write_program(frozen: Frozen, file: Path) -> None:
    least = _least_kept_outside(frozen)
    weights = frozen.lift(lambda shape: math.prod(shape) >= least)
    try:
        converted = _convert(frozen)
    except ContractError:
        if not weights:
            raise
        # The converter works out some operators that LiteRT lacks, if it is given all that goes into them.
        traceback.print_exc()
        weights = frozen.lift(lambda shape: False)
        converted = _convert(frozen)
    if weights:
        write_with_weights(converted, list(weights.values()), file)
    else:
        file.write_bytes(converted)


def _least_kept_outside(frozen: Frozen) -> float:
    """The size from which constants are kept from the converter. It is given as many of the smallest as it can be."""
    sizes = sorted(map(math.prod, frozen.constant_shapes()))
    totals = itertools.accumulate(sizes)
    too_many = [size for size, total in zip(sizes, totals, strict=True) if total > _MOST_VALUES_INSIDE]
    return max(min(too_many, default=math.inf), LARGE_CONSTANT)


def _convert(frozen: Frozen) -> bytes:
    """The model's inputs are the signature's, and then the weights."""
    batch = frozen.findings.baked_batch
    signature = frozen.signature
    # The converter wants tensors, but reads only their names, types and shapes.
    with tf.Graph().as_default():
        inputs = []
        for spec, name in zip(signature.inputs, frozen.inputs, strict=True):
            shape = graphdef.shape_of(graphdef.with_batch(spec, batch))
            inputs.append(tf.compat.v1.placeholder(spec.dtype, shape, graphdef.node_name(name)))
        inputs += [tf.compat.v1.placeholder(each.dtype, each.shape, name) for name, each in frozen.weights.items()]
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
