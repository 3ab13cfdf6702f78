"""A .tflite file's fused recurrent layers, which keep their state in the interpreter."""

import numpy as np

from model_contracts.state import split_state
from model_contracts.tensors import Tensor
from tests.support.ready_files import Tflite


def add_running_sum(file, signature, steps=(1,)):
    x, y = (file.tensor(name, (1, *steps, 2)) for name in ("x", "y"))
    hidden = file.tensor("hidden", (1, 2))
    file.graph.tensors[hidden].isVariable = True
    identity = file.tensor("identity", value=np.eye(2, dtype="f"))
    bias = file.tensor("bias", value=np.zeros(2, "f"))
    name, options = ("UNIDIRECTIONAL_SEQUENCE_RNN", "SequenceRNNOptions") if steps else ("RNN", "RNNOptions")
    file.add(name, [x, identity, identity, bias, hidden], [y], options)
    file.ends({"x": x}, {"y": y}, signature)


def test_every_call_of_every_signature_starts_from_zero(serve, folder):
    file = Tflite()
    add_running_sum(file, "serving_default")
    file.subgraph()
    add_running_sum(file, "other")
    file.write(folder / "net.tflite")
    served = serve()
    for signature in ("serving_default", "other") * 2:
        assert served(np.ones((1, 1, 2), "f"), signature)["y"].tolist() == [[[1, 1]]]
    assert "starts each call from zero" in served.build.warnings[0]


def test_a_cell_that_takes_one_step_at_each_call_is_a_stream(serve, folder):
    file = Tflite()
    add_running_sum(file, "serving_default", steps=())
    file.write(folder / "net.tflite")
    served = serve()
    for _ in range(2):
        state = {}
        for step in (1, 2, 3):
            tensors = {name: Tensor.from_array(each) for name, each in {"x": np.ones((1, 2), "f"), **state}.items()}
            answer = served.model.answer("serving_default", tensors)
            outputs, state = split_state(answer.outputs)
            assert outputs["y"].tolist() == [[step, step]]
