"""Lets XNNPACK run the transposed convolutions of a model whose only free size is its batch.

The converter computes each one's output shape at run time, which XNNPACK refuses, and LiteRT then plans its memory
again at every call. XNNPACK takes the batch from the input, so a constant shape does for any batch.
"""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

# The file is unpacked and run in memory, and larger models spend their time elsewhere.
_MAX_BYTES = 64 << 20
_MAX_INPUT_VALUES = 1 << 20
_TRIED_ROWS = 2


def fix_output_shapes(file: Path) -> None:
    """The file stays as it is, unless the changed model is seen to answer alike on another batch size."""
    if file.stat().st_size > _MAX_BYTES:
        return
    changed = file.with_suffix(".changed")
    with suppress(ImportError, RuntimeError, ValueError):
        if _write_with_constant_shapes(file.read_bytes(), changed) and _agree(file, changed):
            changed.replace(file)
    changed.unlink(missing_ok=True)


def _write_with_constant_shapes(model: bytes, file: Path) -> bool:
    """False if there is nothing to change."""
    import flatbuffers
    from ai_edge_litert import schema_py_generated as schema

    packed = schema.Model.GetRootAs(model, 0)
    wanted = schema.BuiltinOperator.TRANSPOSE_CONV
    codes = [packed.OperatorCodes(index).BuiltinCode() for index in range(packed.OperatorCodesLength())]
    if wanted not in codes or packed.SubgraphsLength() != 1:
        return False
    unpacked = schema.ModelT.InitFromObj(packed)
    (graph,) = unpacked.subgraphs
    if any(-1 in _shape(graph.tensors[index])[1:] for index in graph.inputs):
        return False
    computed = {index for operator in graph.operators for index in operator.outputs}
    changed = False
    for operator in graph.operators:
        shape = _shape(graph.tensors[operator.outputs[0]]) if codes[operator.opcodeIndex] == wanted else []
        if len(shape) == 4 and -1 not in shape[1:] and operator.inputs[0] in computed:
            buffer = schema.BufferT()
            constant = schema.TensorT()
            buffer.data = np.array([1, *shape[1:]], "<i4").view(np.uint8)
            constant.shape = [4]
            constant.type = schema.TensorType.INT32
            constant.buffer = len(unpacked.buffers)
            operator.inputs = [len(graph.tensors), *operator.inputs[1:]]
            changed = True
            unpacked.buffers.append(buffer)
            graph.tensors.append(constant)
    if not changed:
        return False
    _drop_unread(graph)
    builder = flatbuffers.Builder(len(model) + 4096)
    builder.Finish(unpacked.Pack(builder), file_identifier=b"TFL3")
    file.write_bytes(memoryview(builder.Bytes)[builder.Head() :])
    return True


def _shape(tensor: Any) -> list[int]:
    known = tensor.shape if tensor.shapeSignature is None else tensor.shapeSignature
    return [] if known is None else [int(size) for size in known]


def _drop_unread(graph: Any) -> None:
    read = set(graph.outputs)
    kept = []
    for operator in reversed(graph.operators):
        if read.intersection(operator.outputs):
            read.update(operator.inputs)
            kept.append(operator)
    graph.operators = kept[::-1]


def _agree(*models: Path) -> bool:
    first, second = map(_answers, models)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-3, 1e-4) for a, b in zip(first, second, strict=True))


def _answers(model: Path) -> list[Any]:
    from ai_edge_litert.interpreter import Interpreter

    interpreter = Interpreter(model_path=str(model))
    random = np.random.default_rng(0)
    inputs = interpreter.get_input_details()
    for each in inputs:
        if each["shape"].prod() > _MAX_INPUT_VALUES:
            raise ValueError("too large to try")
        if len(each["shape"]) and each["shape_signature"][0] == -1:
            interpreter.resize_tensor_input(each["index"], [_TRIED_ROWS, *each["shape"][1:]])
    interpreter.allocate_tensors()
    for each in interpreter.get_input_details():
        interpreter.set_tensor(each["index"], np.asarray(random.random(each["shape"]), each["dtype"]))
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]
