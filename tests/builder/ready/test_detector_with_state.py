"""A detector for video, which carries a feature map from one frame to the next."""

import numpy as np
from onnx.helper import make_node

from agent.serving.inputs import check_inputs
from model_contracts.state import split_state
from model_contracts.tensors import Tensor
from tests.support.ready_files import value, write_onnx

TOML = """
[inputs.frame]
image = true
[state]
memory = "next_memory"
[results.objects]
kind = "detections"
box_format = "xyxy"
"""


def test_its_boxes_are_in_the_picture_and_move_with_its_state(serve, folder):
    nodes = [
        make_node("Add", ["memory", "one"], ["next_memory"]),
        make_node("ReduceMean", ["memory"], ["moved"], keepdims=0),
        make_node("Add", ["first_boxes", "moved"], ["boxes"]),
        make_node("ReduceMean", ["frame"], ["scores"], axes=[1, 2], keepdims=0),
        make_node("Identity", ["two"], ["count"]),
    ]
    inputs = [value("memory", [1, 2, 2, 8]), value("frame", [1, 32, 32, 3])]
    outputs = [value("boxes", [1, 3, 4]), value("scores", [1, 3]), value("count", [1], "int32")]
    constants = {"one": np.float32(1), "two": np.int32([2]), "first_boxes": np.float32([[[4, 4, 8, 8]] * 3])}
    write_onnx(folder / "net.onnx", nodes, inputs, [*outputs, value("next_memory", [1, 2, 2, 8])], constants)
    served = serve(TOML)
    frame = check_inputs(served.signature, {"": Tensor.from_array(np.full((1, 64, 64, 3), 200, "B"))}, in_stream=True)
    state = {}
    for corner in (8, 10, 12):
        found, kept = split_state(served.model.answer(served.signature.name, frame | state).outputs)
        state = {name: Tensor.from_array(array) for name, array in kept.items()}
        assert found["boxes"].tolist() == [[[corner, corner, corner + 8, corner + 8]] * 2]
