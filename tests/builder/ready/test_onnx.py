"""An .onnx file as a model folder."""

import numpy as np
import onnx
import pytest
from onnx.helper import make_graph, make_node

from model_contracts.errors import ContractError
from tests.support.ready_files import WEIGHTS, dense_onnx, value, write_onnx

X = np.random.default_rng(2).random((5, 768), np.float32)
EXTERNAL = {"save_as_external_data": True, "location": "net.onnx_data"}


@pytest.mark.parametrize("saving", [{}, EXTERNAL], ids=["whole", "external"])
def test_it_gives_its_answers_whatever_happens_to_the_files_later(serve, folder, saving):
    nodes = [make_node("Add", ["x", "w"], ["y"])]
    weights = np.arange(50_000, dtype="f")
    write_onnx(folder / "sub/net.onnx", nodes, [value("x", [1])], [value("y", None)], {"w": weights}, **saving)
    served = serve()
    assert served.left_out.ignored_files == ()
    assert max(each.blob.size for each in served.contents.weights) == weights.nbytes
    with (served.out / "build/onnx/0.0").open("r+b") as file:
        file.write(b"\xff" * 1000)
    np.testing.assert_array_equal(served(np.float32([1]))["y"], weights + 1)


def test_missing_external_data_is_named(serve, folder):
    file = dense_onnx(folder / "net.onnx", **EXTERNAL)
    with pytest.raises(ContractError, match=r"keeps its weights in net\.onnx_data\. Name the folder"):
        serve(path=file)
    (folder / "net.onnx_data").write_bytes(bytes(100))
    with pytest.raises(ContractError, match=r"net\.onnx_data is cut short"):
        serve()
    (folder / "net.onnx_data").unlink()
    with pytest.raises(ContractError, match=r"names net\.onnx_data, which is not in the model folder"):
        serve()


def test_external_data_is_not_read_from_outside_the_folder(serve, folder):
    model = onnx.load(dense_onnx(folder / "net.onnx", **EXTERNAL), load_external_data=False)
    (folder / "net.onnx_data").rename(folder.parent / "secret")
    model.graph.initializer[0].external_data[0].value = "../secret"
    (folder / "net.onnx").write_bytes(model.SerializeToString())
    with pytest.raises(ContractError, match="not in the model folder"):
        serve()


def test_weights_in_a_branch_travel_by_themselves_and_a_constant_picks_the_branch(serve, folder):
    def branch(name, weights):
        nodes = [make_node("Gemm", ["x", name], [f"{name}_y"], transB=1)]
        return make_graph(nodes, name, [], [value(f"{name}_y", None)], [onnx.numpy_helper.from_array(weights, name)])

    nodes = [
        make_node("Equal", ["rate", "high"], ["is_high"]),
        make_node("If", ["is_high"], ["y"], then_branch=branch("a", WEIGHTS), else_branch=branch("b", -WEIGHTS)),
    ]
    inputs = [value("x", ["n", 768]), value("rate", [], "int64")]
    write_onnx(folder / "net.onnx", nodes, inputs, [value("y", ["n", 10])], {"high": np.int64(16000)})
    served = serve("[graph]\nconstants = { rate = 16000 }")
    assert sorted(each.blob.size for each in served.contents.weights)[1:] == [WEIGHTS.nbytes] * 2
    np.testing.assert_allclose(served(X)["y"], X @ WEIGHTS.T, atol=1e-5)
    with pytest.raises(ContractError, match=r"graph\.constants\.rate is 0\.5, but that input is int64"):
        serve("[graph]\nconstants = { rate = 0.5 }")


def test_labels_beside_the_file_go_to_its_scores_though_its_state_is_as_wide(serve, folder):
    nodes = [make_node("Add", ["x", "h"], ["next_h"]), make_node("Softmax", ["next_h"], ["y"])]
    x, h, y, next_h = (value(name, ["n", 3]) for name in ("x", "h", "y", "next_h"))
    write_onnx(folder / "net.onnx", nodes, [x, h], [y, next_h])
    (folder / "labels.txt").write_text("walk\nrun\nsit\n")
    assert serve('[state]\nh = "next_h"').build.labels == {"y": ["walk", "run", "sit"]}


def test_a_constant_is_taken_if_its_input_can_hold_it_and_is_never_wrapped_round(serve, folder):
    def served(dtype, written):
        nodes = [make_node("Identity", ["x"], ["y"]), make_node("Identity", ["k"], ["kept"])]
        inputs = [value("x", [1]), value("k", [1], dtype)]
        write_onnx(folder / "net.onnx", nodes, inputs, [value("y", [1]), value("kept", [1], dtype)])
        return serve(f"[graph]\nconstants = {{ k = {written} }}")(np.ones(1, "f"))["kept"].tolist()

    assert served("uint8", "200") == [200]
    assert served(object, '"café"') == ["café".encode()]
    assert served(object, r'"end\u0000"') == served(object, r'["end\u0000"]') == [b"end\0"]
    for dtype, written in (("int8", "200"), ("uint8", "-1"), ("float32", '"1"'), ("bool", "2"), (object, "1")):
        with pytest.raises(ContractError, match=r"graph\.constants\.k is"):
            served(dtype, written)


def test_a_half_precision_model_takes_and_gives_float32(serve, folder):
    dense_onnx(folder / "net.onnx", WEIGHTS.astype(np.float16))
    served = serve()
    for given in (X, X.astype(np.float16)):
        got = served(given)["y"]
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, X @ WEIGHTS.T, atol=0.01)


def test_a_quantised_model_is_allowed_two_steps_and_close_calls_between_classes(serve, folder):
    nodes = [
        make_node("Gemm", ["x", "w"], ["exact"], transB=1),
        make_node("QuantizeLinear", ["exact", "step", "zero"], ["steps"]),
        make_node("DequantizeLinear", ["steps", "step", "zero"], ["y"]),
        make_node("ArgMax", ["y"], ["best"], axis=1, keepdims=0),
    ]
    outputs = [value("y", ["n", 10]), value("best", ["n"], "int64")]
    constants = {"w": WEIGHTS, "step": np.float32(0.25), "zero": np.int8(0)}
    write_onnx(folder / "net.onnx", nodes, [value("x", ["n", 768])], outputs, constants)
    findings = serve().build.findings["serving_default"]
    assert 0.5 < findings.least_tolerances["y"] <= 0.75
    assert findings.outliers == {"best": 0.25}


def test_a_classifier_from_scikit_learn_gives_text_and_a_table_of_scores(serve, folder):
    kinds = {"classlabels_strings": ["gas", "öl"], "domain": "ai.onnx.ml"}
    nodes = [
        make_node(
            "LinearClassifier", ["x"], ["label", "raw"], coefficients=[1.0, -1.0], intercepts=[0.0, 0.0], **kinds
        ),
        make_node("ZipMap", ["raw"], ["scores"], **kinds),
    ]
    score = onnx.helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, [])
    maps = onnx.helper.make_sequence_type_proto(onnx.helper.make_map_type_proto(onnx.TensorProto.STRING, score))
    outputs = [value("label", ["n"], object), onnx.helper.make_value_info("scores", maps)]
    write_onnx(folder / "net.onnx", nodes, [value("x", ["n", 1])], outputs, domains=["ai.onnx.ml"])
    got = serve()(np.float32([[2], [-3]]))
    assert got["label"].tolist() == [b"gas", "öl".encode()]
    assert got["scores"].tolist() == [[2, -2], [-3, 3]]


def test_free_channels_are_those_of_the_first_convolution(serve, folder):
    nodes = [make_node("Conv", ["x", "w"], ["y"])]
    ends = [value("x", ["batch", "channels", "height", "width"])], [value("y", None)]
    write_onnx(folder / "net.onnx", nodes, *ends, {"w": np.ones((2, 3, 3, 3), "f")})
    assert serve().signature.inputs[0].shape == (-1, 3, -1, -1)


def test_an_operator_that_we_lack_is_named(serve, folder):
    nodes = [make_node("SecretSauce", ["x"], ["y"], domain="acme")]
    write_onnx(folder / "net.onnx", nodes, [value("x", [1])], [value("y", [1])], domains=["acme"])
    with pytest.raises(ContractError, match="needs the operator acme:SecretSauce, which ONNX Runtime lacks"):
        serve()


@pytest.mark.parametrize("keep", [0, 1000])
def test_a_file_that_is_cut_short_is_named(serve, folder, keep):
    file = dense_onnx(folder / "net.onnx")
    file.write_bytes(file.read_bytes()[:keep])
    with pytest.raises(ContractError, match=r"net\.onnx is cut short, damaged or not an \.onnx file"):
        serve()
