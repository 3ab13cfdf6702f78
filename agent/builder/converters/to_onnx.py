"""Converts to ONNX, with tf2onnx."""

import math
from collections.abc import Iterable
from pathlib import Path

import onnx
import tensorflow as tf
from tf2onnx import optimizer, tfonnx

from agent.builder import graphs
from agent.builder.blobs import Array
from agent.builder.converters.frozen import Frozen
from agent.builder.faults import listed
from agent.engines.plan import onnx_file, onnx_input
from model_contracts.errors import ContractError

_OPSET = 17
_LARGE = 1024
# Operations that take indices: which input that is, and the attribute that holds its type.
_INDEXED = {"Gather": (1, "Tindices"), "GatherV2": (1, "Tindices"), "GatherNd": (1, "Tindices"), "OneHot": (0, "TI")}


def write_onnx(signatures: Iterable[Frozen], folder: Path) -> None:
    for index, frozen in enumerate(signatures):
        _refuse_negative_indices(frozen.graph)
        # tf2onnx copies the graph for each of its passes, which takes 7 GB for ResNet-50 with its weights in it.
        weights = frozen.lift(lambda shape: len(shape) > 1 and math.prod(shape) >= _LARGE)
        inputs = [*frozen.inputs, *map(graphs.tensor_name, weights)]
        renamed = {name: onnx_input(number) for number, name in enumerate(frozen.inputs)}
        with graphs.load(frozen.graph).as_default() as loaded:
            graph = tfonnx.process_tf_graph(
                loaded,
                continue_on_error=True,
                opset=_OPSET,
                input_names=inputs,
                output_names=frozen.outputs,
                tensors_to_rename=renamed,
            )
        if ops := sorted({node.type for node in graph.get_nodes() if _is_foreign(node)}):
            raise ContractError(f"ONNX lacks operations that the graph uses: {listed(ops)}.")
        model = optimizer.optimize_graph(graph).make_model("")
        ends = {each.name: each for each in model.graph.input}
        for number, (name, array) in enumerate(weights.items()):
            if graphs.tensor_name(name) in ends:
                model.graph.initializer.append(_external(graphs.tensor_name(name), array, folder / f"{index}.{number}"))
        kept = [ends[name] for name in renamed.values()]
        model.graph.ClearField("input")
        model.graph.input.extend(kept)
        (folder / onnx_file(index)).write_bytes(model.SerializeToString(deterministic=True))


def _refuse_negative_indices(graph: graphs.GraphDef) -> None:
    """ONNX would count them from the end, where TensorFlow fails or gives zeros. So they become too large instead."""
    nodes = graphs.by_name(graph)
    for node in [node for node in graph.node if node.op in _INDEXED]:
        place, attribute = _INDEXED[node.op]
        indices, dtype = node.input[place], tf.as_dtype(node.attr[attribute].type)
        if nodes[graphs.node_name(indices)].op != "Const" and dtype in (tf.int32, tf.int64):
            name = f"{graphs.OURS}/index/{node.name}"
            graphs.make_constant(graph.node.add(name=f"{name}/zero"), 0, dtype)
            graphs.make_constant(graph.node.add(name=f"{name}/far"), tf.int32.max, dtype)
            graphs.add_node(graph, f"{name}/less", "Less", [indices, f"{name}/zero"], T=dtype)
            graphs.add_node(graph, name, "SelectV2", [f"{name}/less", f"{name}/far", indices], T=dtype)
            node.input[place] = name


def _is_foreign(node: graphs.Node) -> bool:
    return not (node.domain or node.is_const() or node.is_graph_input() or onnx.defs.has(node.type))


def _external(name: str, array: Array, file: Path) -> onnx.TensorProto:
    array.tofile(file)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, data_type=kind, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=file.name)
    return tensor
