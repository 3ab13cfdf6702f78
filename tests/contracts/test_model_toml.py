import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

from model_contracts.errors import ContractError
from model_contracts.folder import read_config
from model_contracts.labels import parse_labels

MODELS = Path(__file__).parents[1] / "models"
GOOD = """format = 1
name = "leaf"
[graph]
weights = "runs/new/best"
include = ["tables/*.csv"]
[inputs.b]
shape = [-1, 8, 8, 3]
image = { range = [-1, 1] }
[inputs.a]
[outputs.kind]
labels = "text/names.txt"
"""


def read(folder, text):
    folder.mkdir(exist_ok=True)
    (folder / "model.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return read_config(folder)


def test_values_and_order_are_kept(tmp_path):
    config = read(tmp_path, GOOD)
    assert [each.name for each in config.inputs] == ["b", "a"]
    assert (config.name, config.graph.weights, config.inputs[0].image.range) == ("leaf", "runs/new/best", (-1, 1))


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("separator", ["/", "\\", "\\\\"])
def test_windows_files_read_the_same(tmp_path, encoding, separator):
    text = (GOOD.replace("/", separator) + "\n\n").replace("\n", "\r\n")
    assert read(tmp_path, text.encode(encoding)) == read(tmp_path, GOOD)
    assert parse_labels("chêne\r\nsilver birch\r\n\r\n".encode(encoding), "labels") == ["chêne", "silver birch"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("[graph]\nwieghts = 'a'", "unknown key 'graph.wieghts'. Did you mean 'weights'?"),
        ("[input.x]", "Did you mean 'inputs'?"),
        ("[inputs.x]\nimage.rnage = [0, 1]", "'inputs.x.image.rnage'. Did you mean 'range'?"),
        ("samples = 'a.npz'", "It belongs under [acceptance]"),
        ("[inputs]\ndtype = 'float32'", "Write [inputs.NAME]"),
        ("[inputs.x]\ndtype = 'float'", "Did you mean 'float32'?"),
        ("[inputs.x]\nshape = [0, 'a']", "-1 for a free one"),
        ("[inputs.x]\nshape = [3]\nimage = true", "[-1, height, width, channels]"),
        ("[inputs.x]\nimage.range = [1]", "such as [-1, 1]"),
        ("graph.averages = 'yes'", 'must be true or false, not "yes"'),
        ("graph.dialect = 'keras'", "Did you mean 'keras"),
        ("graph.tensorflow_version = 1.15", 'a version in quotes, such as "1.15"'),
        ("graph.keras_version = '2'", 'a version in quotes, such as "2.2.4"'),
        ("graph.keras_backend = 'Theano'", "Did you mean 'theano"),
        ("graph.entry = 'model.inference'", '"module:function"'),
        ("graph = { entry = 'a:b', file = 'c.pb' }", "Drop one of them"),
        ("graph.arguments.when = 2020-01-01", "finite numbers"),
        ("graph.weights = 'a/../../b'", "leads out of the model folder"),
        ('outputs.y.labels = "C:\\names.txt"', "leads out of the model folder"),
        ("graph.include = ['/data/*']", "leads out of the model folder"),
        ("[inputs.x]\n[outputs.x]", "both an input and an output"),
        ("acceptance.min_accuracy = 90", "a share from 0 to 1"),
        ("acceptance.min_accuracy = 0.9", "needs acceptance.samples"),
        ("acceptance.max_slowdown = 1", "above 1"),
        ("acceptance.tolerance = nan", "0 or more"),
        ("name = '../up'", "name must be up to 100 letters"),
        ("format = 2\nnew_key = 1", "upgrade"),
        ("graph = 3", "Write [graph]"),
        ("inputs.x.shape = [0]", "inputs.x.shape must be a list of sizes"),
        ("inputs.x.image.crop = 0.5", 'inputs.x.image.crop goes with fit = "crop"'),
        ("results.best = { kind = 'classes', top = 2.5 }", "results.best.top must be a whole number"),
        ("results.best = 3", "results.best must be a table, or an output's name"),
        ("signatures.s.results.y.top = 3", 'signatures.s.results.y.top goes with kind = "classes" or'),
        ("results.y.dtype = 'int32'", "results.y.dtype is the graph's unless a postprocess hook"),
        ("shadow.outputs.y = { measure = 'label', tolerance = 1 }", 'y.tolerance goes with measure = "distance"'),
        ("name = digits", "not valid TOML"),
    ],
)
def test_a_mistake_gets_its_cause_and_fix(tmp_path, text, message):
    with pytest.raises(ContractError, match="model.toml") as caught:  # noqa: RUF043
        read(tmp_path, text)
    assert message in str(caught.value)


@pytest.mark.parametrize(("folder", "name"), [("Modèle v[1] (copy)", "Modele_v_1_copy"), ("模型", "model")])
def test_any_folder_name_gives_a_valid_name(tmp_path, folder, name):
    assert read(tmp_path / folder, "").name == name


@pytest.mark.parametrize(("top", "name"), [("", "archive"), ("inner/", "inner"), ("inner\\", "inner")])
def test_a_zip(tmp_path, top, name):
    with zipfile.ZipFile(tmp_path / "archive.zip", "w") as archive:
        archive.writestr(f"{top}model.toml", "graph.scope = 'a'")
        archive.writestr("__MACOSX/._inner", "")
    config = read_config(tmp_path / "archive.zip")
    assert (config.name, config.graph.scope) == (name, "a")


def test_an_empty_label_file():
    with pytest.raises(ContractError, match="names is empty"):
        parse_labels(b"\r\n", "names")


def test_a_bad_zip(tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("../model.toml", "")
    with pytest.raises(ContractError, match="leads out"):
        read_config(tmp_path / "a.zip")
    (tmp_path / "a.zip").write_text("cut short")
    with pytest.raises(ContractError, match="cannot be unpacked"):
        read_config(tmp_path / "a.zip")


def test_only_a_model_that_describes_itself_needs_no_file(tmp_path):
    with pytest.raises(ContractError, match="fieldmodel scaffold"):
        read_config(tmp_path)
    (tmp_path / "saved_model.pb").touch()
    assert read_config(tmp_path).inputs == ()


def test_reading_imports_no_numerical_library():
    code = (
        "import sys, pathlib; from model_contracts.folder import read_config; "
        "print(read_config(pathlib.Path(sys.argv[1])).name, {'numpy', 'tensorflow'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, MODELS / "digits"], text=True) == "digits set()\n"
