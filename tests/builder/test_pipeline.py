"""The whole pipeline: on model folders as training teams handed them over, and with new rows in its tables."""

import numpy as np
import pytest
from ai_edge_litert import schema_py_generated as schema

from model_contracts.build import read_build
from tests.builder.rig import MODELS, PUBLIC

needs_public = pytest.mark.skipif(not PUBLIC.is_dir(), reason="other people's models are not here")


@pytest.fixture(scope="module")
def digits(rig):
    return rig.pack(MODELS / "digits")


@pytest.mark.parametrize("engine", ["litert", "tensorflow"])
def test_digits_is_served_by_both_engines(rig, digits, engine):
    rig.assert_serves(digits, engine, MODELS / "digits")


def test_digits_ships_only_what_it_reads(digits):
    assert digits.files == ["CONSTANTS.py", "blocks.py", "digits_model.py", "labels.txt"]
    names = tuple(tensor.name for tensor in digits.contents.weights)
    assert len(names) == 8
    assert digits.build.variables_used == names
    assert "head/kernel/Adam" in digits.done.ignored_variables
    assert digits.done.ignored_files == ("checkpoint", "digits_1e-3_adam.model.meta")
    assert {path.name for path in (digits.out / "blobs").iterdir()} == {b.sha256 for b in digits.contents.blobs()}


def test_digits_is_described(digits):
    (signature,) = digits.build.signatures
    assert (signature.inputs[0].shape, signature.inputs[0].image.range) == ((-1, 32, 32, 3), (0, 1))
    assert (signature.outputs[0].dtype, signature.outputs[0].shape) == ("float32", (-1, 10))
    assert digits.contents.signatures == (signature,)
    assert len(digits.build.labels["scores"]) == 10
    first, *others = digits.build.cases
    assert (first.label, first.samples.truth.shape) == ("the samples", (200,))
    assert {case.samples.inputs[0].shape[0] for case in others} == {200, 1, 2, 3}
    assert digits.findings.rows_independent
    assert digits.stages[-2:] == ["export", "convert"]


@pytest.mark.parametrize("name", ["digits_meta", "segment_slim", "motion_lstm", "tiles_keras", "sensor_tf2"])
def test_model_is_served_by_litert(rig, name):
    packed = rig.pack(MODELS / name)
    rig.assert_serves(packed, "litert", MODELS / name)
    assert packed.findings.rows_independent
    assert not [tensor.name for tensor in packed.contents.weights if "Adam" in tensor.name]
    if name == "tiles_keras":
        model = schema.ModelT.InitFromPackedBuf((packed.out / "build/litert/0.tflite").read_bytes())
        used = {model.operatorCodes[each.opcodeIndex].builtinCode for each in model.subgraphs[0].operators}
        assert schema.BuiltinOperator.TRANSPOSE_CONV in used and schema.BuiltinOperator.SHAPE not in used


def test_batch_statistics_are_never_split_and_their_averages_are_not_updated(rig):
    packed = rig.pack(MODELS / "fusion_batchstats")
    rig.assert_serves(packed, "litert", MODELS / "fusion_batchstats")
    assert packed.findings.repeatable
    assert not packed.findings.rows_independent


@needs_public
@pytest.mark.parametrize("name", ["emotion", "upscale"])
def test_public_model(rig, name):
    rig.assert_serves(rig.pack(PUBLIC / name), "litert", PUBLIC / name)


@needs_public
@pytest.mark.parametrize(("name", "offset", "signatures"), [("half_plus_two", 2, 5), ("half_plus_three", 3, 1)])
def test_tensorflow_serving_model(rig, name, offset, signatures):
    packed = rig.pack(PUBLIC / "tfserving" / name)
    assert (packed.contents.config.name, len(packed.build.signatures)) == (name, signatures)
    got = rig.answers(packed, "tensorflow", {"x": np.float32([1, 2, 5])})
    assert got["y"].tolist() == [0.5 + offset, 1 + offset, 2.5 + offset]


NEW_ROWS = """
from pathlib import Path
from agent.builder.checks import table as checks
from agent.builder.exports import table as exports
from agent.builder.graph import table as graph
from agent.builder.graph.network import Draft
from agent.builder.main import main
from agent.builder.operators.table import TABLES
from agent.builder.sources import table as sources
from agent.engines.layout import Route
from agent.ipc.jobs import PackJob
from model_contracts.engines import EXPORTS
from model_contracts.tensors import Signature, TensorSpec

def split(model):
    file = model.context.config.graph.file
    matrix = np.load(model.folder.find_model(file))
    model.context.weights.add("matrix", matrix.shape, lambda: matrix)
    model.skeletons[file] = b""

def read(context):
    with tf.Graph().as_default() as made:
        tf.matmul(v1.placeholder("float32", [None, 2], "x"), context.weights.read("matrix"), name="y")
    signature = Signature("product", (TensorSpec("x", "float32", (-1, 2)),), (TensorSpec("y"),))
    return Draft(made.as_graph_def(), [signature], {"product": Route({"x": "x:0"}, {"y": "y:0"})}, lambda _: {})

def write(signatures, folder):
    (folder / "names").write_text(" ".join(each.signature.name for each in signatures))

npy = sources.SourceKind(lambda keys, root: keys.file.endswith(".npy"), split, read, lambda folder: ["matrix.npy"])
sources.SOURCES = (npy, *sources.SOURCES)
graph.REWRITES += (lambda draft, context: context.warnings.append("rewritten"),)
checks.CHECKS += (lambda model, context: context.warnings.append("checked"),)
exports.EXPORTERS["names"] = exports.Exporter(write, in_build=True)
EXPORTS["names"] = EXPORTS["litert"]
TABLES["names"] = TABLES["litert"]
Path("model").mkdir()
Path("model/model.toml").touch()
np.save("model/matrix.npy", np.eye(2, dtype="f"))
main(PackJob("model", "out", True, ("names",)), print)
"""


# Only a fork inherits the rows that were added.
@pytest.mark.linux
def test_a_source_a_rewrite_a_check_and_an_export_each_join_by_a_row(rig, tmp_path):
    rig.python(tmp_path, NEW_ROWS)
    build = read_build(tmp_path / "out/build")
    assert (build.variables_used, build.warnings) == (("matrix",), ("rewritten", "checked"))
    assert {each.engine: each.problem for each in build.exports} == {"names": None, "tensorflow": None}
    assert (tmp_path / "out/build/names/names").read_text() == "product"
