"""Converts to ONNX, with tf2onnx. That is an extra, so it and `onnx` are imported only when they are used."""

import math
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

from agent.builder.blobs import Array
from agent.builder.faults import listed
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import Frozen
from agent.engines.layout import onnx_file, onnx_input
from model_contracts.errors import ContractError

_OPSET = 17
_LARGE = 1024


def write(signatures: Iterable[Frozen], folder: Path) -> None:
    from tf2onnx import optimizer, tfonnx

    for index, frozen in enumerate(signatures):
        # tf2onnx copies the graph for each of its passes, which takes 7 GB for ResNet-50 with its weights in it.
        weights = frozen.lift(lambda shape: len(shape) > 1 and math.prod(shape) >= _LARGE)
        inputs = [*frozen.inputs, *map(graphdef.tensor_name, weights)]
        renamed = {name: onnx_input(number) for number, name in enumerate(frozen.inputs)}
        _name_apart(frozen.graph)
        with graphdef.load(frozen.graph).as_default() as loaded:
            graph = tfonnx.process_tf_graph(
                loaded,
                continue_on_error=True,
                opset=_OPSET,
                input_names=inputs,
                output_names=frozen.outputs,
                tensors_to_rename=renamed,
                custom_rewriter=[_select_exactly, _keep_channels],
                custom_op_handlers=dict.fromkeys(("Less", "Greater"), (_compare_exactly, [])),
            )
        graph.delete_unused_nodes(graph.outputs)
        ops = sorted({node.type for node in graph.get_nodes() if _is_foreign(node)})
        if ops:
            raise ContractError(f"ONNX lacks operations that the graph uses: {listed(ops)}.")
        model = optimizer.optimize_graph(graph).make_model("")
        ends = {each.name: each for each in model.graph.input}
        for number, (name, array) in enumerate(weights.items()):
            tensor = graphdef.tensor_name(name)
            if tensor in ends:
                model.graph.initializer.append(_external(tensor, array, folder / f"{index}.{number}"))
        kept = [ends[name] for name in renamed.values()]
        model.graph.ClearField("input")
        model.graph.input.extend(kept)
        (folder / onnx_file(index)).write_bytes(model.SerializeToString(deterministic=True))


def _name_apart(graph: graphdef.GraphDef) -> None:
    """In TensorFlow each function has names of its own. In ONNX a loop's body shares them with the graph around it.

    Where two are the same, the model does not load, or tf2onnx wires an inner loop to an outer one's values.
    """
    for number, function in enumerate(graph.library.function):
        names = {node.name: f"{graphdef.OURS}/function_{number}/{node.name}" for node in function.node_def}
        for argument in function.signature.input_arg:
            names[argument.name] = f"{graphdef.OURS}_function_{number}_{argument.name}"
            argument.name = names[argument.name]
        for node in function.node_def:
            node.name = names[node.name]
            node.input[:] = [_renamed(each, names) for each in node.input]
        for results in (function.ret, function.control_ret):
            results.update({key: _renamed(each, names) for key, each in results.items()})


def _renamed(reference: str, names: Mapping[str, str]) -> str:
    """It is "argument", "node:output:index", "node" or "^node"."""
    name = reference.lstrip("^").partition(":")[0]
    return reference.replace(name, names[name], 1)


def _select_exactly(graph: Any, nodes: list[Any]) -> list[Any]:
    """Unless it expects NaN, tf2onnx makes a selection into a sum of products, which a NaN on either side spoils."""
    for node in nodes:
        if node.type in ("Select", "SelectV2"):
            node.set_attr("handles_nan", 1)
    return nodes


def _keep_channels(graph: Any, nodes: list[Any]) -> list[Any]:
    """tf2onnx counts a convolution's groups from its input's shape, which it may lose in converting that input.

    A copy of the input keeps the shape. Channels come last in every graph by now.
    """
    for node in [node for node in nodes if node.type == "Conv2D"]:
        shape, kernel = map(graph.get_shape, node.input[:2])
        if shape and kernel and shape[-1] > kernel[-2]:
            copy = graph.make_node("Identity", node.input[:1], shapes=[shape], dtypes=[graph.get_dtype(node.input[0])])
            graph.replace_input(node, node.input[0], copy.output[0], 0)
    return list(graph.get_nodes())


def _compare_exactly(graph: Any, node: Any, *_: Any) -> None:
    """tf2onnx would compare integers as floats. Its own loop counters are int64, whatever they are compared with."""
    import onnx

    for index, tensor in enumerate(node.input):
        if graph.get_dtype(tensor) == onnx.TensorProto.INT32:
            wide = graph.make_node("Cast", [tensor], {"to": onnx.TensorProto.INT64})
            graph.replace_input(node, tensor, wide.output[0], index)


def _is_foreign(node: graphdef.Node) -> bool:
    import onnx

    return not (node.domain or node.is_const() or node.is_graph_input() or onnx.defs.has(node.type))


def _external(name: str, array: Array, file: Path) -> Any:
    import onnx

    array.tofile(file)
    kind = onnx.helper.np_dtype_to_tensor_dtype(array.dtype)
    tensor = onnx.TensorProto(name=name, data_type=kind, dims=array.shape, data_location=onnx.TensorProto.EXTERNAL)
    tensor.external_data.add(key="location", value=file.name)
    return tensor
