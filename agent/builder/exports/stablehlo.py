"""Converts to StableHLO, with TensorFlow's own compiler: one program for each of a few batch sizes."""

import math
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import tensorflow as tf
from tensorflow.python.eager import context

from agent.builder.blobs import Arrays
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import Frozen
from agent.engines.layout import GPU_ROWS, PLAN_FILE, Programs
from model_contracts.build import Findings
from model_contracts.release import Blob, StoredTensor, digest
from model_contracts.tensors import FREE, Signature

_ROWS = (1, 4, 16, GPU_ROWS)
_LARGEST_BYTES = 64 << 20

# The inputs of each that are floats. The activations are here so that what passes between layers is stored as FP16.
_HALVED = {
    "Conv2D": (0, 1), "Conv3D": (0, 1), "DepthwiseConv2dNative": (0, 1), "Conv2DBackpropInput": (1, 2),
    "MatMul": (0, 1), "BatchMatMul": (0, 1), "BatchMatMulV2": (0, 1), "Relu": (0,), "Relu6": (0,), "MaxPool": (0,),
}  # fmt: skip


def write(signatures: Iterable[Frozen], folder: Path, fp16: bool = False) -> None:
    # Otherwise the programs would allow a GPU to round float32 to ten bits.
    tf.config.experimental.enable_tensor_float_32_execution(False)
    plan = {}
    for index, frozen in enumerate(signatures):
        # Small ones may be sizes or limits, which the compiler has to know.
        weights = frozen.lift(lambda shape: math.prod(shape) > 4)
        if fp16:
            _to_half(frozen.graph, weights)
        # The compiler looks for the bodies of branches here, and not in the graph.
        for function in frozen.graph.library.function:
            if not context.context().has_function(function.signature.name):
                context.context().add_function_def(function)
        files = {rows: f"{index}-{rows}.mlir" for rows in _batch_sizes(frozen)}
        for rows, name in files.items():
            (folder / name).write_bytes(_program(frozen, weights, rows).encode())
        stored = []
        for number, array in enumerate(weights.values()):
            name = f"{index}.{number}"
            data = array.tobytes()
            (folder / name).write_bytes(data)
            stored.append(StoredTensor(name, array.dtype.name, array.shape, Blob(digest(data), len(data))))
        plan[frozen.signature.name] = Programs(files, tuple(stored))
    (folder / PLAN_FILE).write_bytes(msgspec.json.encode(plan))


def obstacle(signature: Signature, findings: Findings) -> str | None:
    # Only independent rows can be padded to one of the programs' batch sizes.
    first_fixed_axis = 1 if findings.rows_independent else 0
    for spec in signature.inputs:
        if FREE in (spec.shape or ())[first_fixed_axis:]:
            return f"Input {spec.name!r} has a free size that cannot be padded, and StableHLO is made for fixed sizes."
    return None


def _batch_sizes(frozen: Frozen) -> list[int]:
    specs = [spec for spec in frozen.signature.inputs if spec.shape]
    if not frozen.findings.rows_independent or not specs:
        return [0]
    if frozen.findings.baked_batch:
        return [frozen.findings.baked_batch]
    row_bytes = sum(math.prod((spec.shape or ())[1:]) * np.dtype(spec.dtype).itemsize for spec in specs)
    return [rows for rows in _ROWS if rows == 1 or rows * row_bytes <= _LARGEST_BYTES]


def _program(frozen: Frozen, weights: Arrays, rows: int) -> str:
    fed = [*frozen.inputs, *map(graphdef.tensor_name, weights)]
    specs = [tf.TensorSpec(graphdef.with_batch(spec, rows).shape, spec.dtype) for spec in frozen.signature.inputs]
    specs += [tf.TensorSpec(array.shape, array.dtype) for array in weights.values()]

    def call(*tensors: Any) -> Any:
        return tf.import_graph_def(frozen.graph, dict(zip(fed, tensors, strict=True)), frozen.outputs, name="")

    function = tf.function(call, jit_compile=True, autograph=False)
    return str(function.experimental_get_compiler_ir(*specs)(stage="stablehlo"))


def _to_half(graph: graphdef.GraphDef, weights: Arrays) -> None:
    """Mixed precision: products are taken in FP16, and sums, statistics and exponentials stay in float32.

    `weights` are the values of placeholders. Those that only FP16 operations read are changed too.
    """
    nodes = graphdef.by_name(graph)
    readers = Counter(graphdef.node_name(tensor) for node in graph.node for tensor in node.input)
    for node in [node for node in graph.node if node.op in _HALVED and node.attr["T"].type == tf.float32]:
        inner = graph.node.add()
        inner.CopyFrom(node)
        inner.name = f"{graphdef.OURS}/half/{node.name}"
        inner.attr["T"].type = tf.float16.as_datatype_enum
        for index in _HALVED[node.op]:
            source = graphdef.node_name(node.input[index])
            name = f"{inner.name}/{index}"
            if source not in weights or readers[source] > 1:
                graphdef.add_node(graph, name, "Cast", [node.input[index]], SrcT=tf.float32, DstT=tf.float16)
                inner.input[index] = name
                continue
            value = weights[source].astype(np.float16)
            if node.op == "Conv2D" and index == 1:
                # Stored as cuDNN wants it, the transposition costs nothing. Otherwise each call would make one.
                value = value.transpose(3, 0, 1, 2)
                graphdef.make_constant(graph.node.add(name=f"{name}/order"), [1, 2, 3, 0], tf.int32)
                graphdef.add_node(graph, name, "Transpose", [source, f"{name}/order"], T=tf.float16, Tperm=tf.int32)
                inner.input[index] = name
            weights[source] = value
            graphdef.rewrite(nodes[source], "Placeholder", dtype=tf.float16, shape=tf.TensorShape(value.shape))
        graphdef.rewrite(node, "Cast", [inner.name], SrcT=tf.float16, DstT=tf.float32)
