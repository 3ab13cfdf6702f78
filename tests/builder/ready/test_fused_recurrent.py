"""A .tflite file's fused recurrent layers, which keep their state in the interpreter."""

import numpy as np

from tests.support.ready_files import Tflite


def add_running_sum(file, signature):
    x, y, hidden = (file.tensor(name, (1, 2)) for name in ("x", "y", "hidden"))
    file.graph.tensors[hidden].isVariable = True
    identity = file.tensor("identity", value=np.eye(2, dtype="f"))
    bias = file.tensor("bias", value=np.zeros(2, "f"))
    file.add("RNN", [x, identity, identity, bias, hidden], [y], "RNNOptions")
    file.ends({"x": x}, {"y": y}, signature)


def test_every_call_of_every_signature_starts_from_zero(serve, folder):
    file = Tflite()
    add_running_sum(file, "serving_default")
    file.subgraph()
    add_running_sum(file, "other")
    file.write(folder / "net.tflite")
    served = serve()
    for signature in ("serving_default", "other") * 2:
        assert served(np.ones((1, 2), "f"), signature)["y"].tolist() == [[1, 1]]
