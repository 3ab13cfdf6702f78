"""Reading a .tflite file with no runtime."""

import flatbuffers
from ai_edge_litert import schema_py_generated as schema

from model_contracts import tflite


def test_a_file_with_no_constants_need_have_no_buffers():
    graph = schema.SubGraphT(tensors=[schema.TensorT(shape=[2])] * 2, operators=[schema.OperatorT(0, [0, 0], [1])])
    model = schema.ModelT(version=3, operatorCodes=[schema.OperatorCodeT()], subgraphs=[graph], buffers=[])
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    (add,) = tflite.operators(memoryview(builder.Output()))
    assert [(tensor.shape, len(tensor.value)) for tensor in add.inputs] == [((2,), 0)] * 2
