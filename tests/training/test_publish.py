"""`publish` from Python and by the command, on small ONNX classifiers of real digits, which need no TensorFlow."""

import asyncio
import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import onnx
import pytest

from agent.errors import FieldmodelError, UsageError
from agent.install import installer
from agent.publisher import rollouts
from agent.training import PublishCallback, PublishRefused, publish
from tests.support.processes import REPO, fieldmodel
from tests.support.ready_files import value, write_onnx
from tests.support.releases import Team

DIGITS = np.load(REPO / "tests/data/digits.npz")
PICTURES = DIGITS["images"][..., None].astype("f") / 16
TRUTH = DIGITS["truth"].astype(int)
NOTE = "more \x1b[31mdata\n<b>[red]"


def fitted(rows):
    """A linear classifier, by least squares on the first rows."""
    flat = PICTURES[:rows].reshape(rows, -1)
    return np.linalg.solve(flat.T @ flat + np.eye(64), flat.T @ np.eye(10)[TRUTH[:rows]])


def model(folder, weights, samples=slice(1500, 1700), *, truth=True, white=1):
    """`white` is what its input takes for a white pixel."""
    nodes = [onnx.helper.make_node("Flatten", ["x"], ["flat"]), onnx.helper.make_node("Gemm", ["flat", "w"], ["y"])]
    ends = [value("x", ["n", 8, 8, 1])], [value("y", ["n", 10])]
    bias = {"b": np.zeros(10, "f")}
    nodes[1].input.append("b")
    if white < 0:
        # It takes 1 for black and 0 for white.
        weights, bias = -weights, {"b": weights.sum(0).astype("f")}
    write_onnx(folder / "net.onnx", nodes, *ends, {"w": weights.astype("f"), **bias})
    pictures = PICTURES[samples] if white > 0 else 1 - PICTURES[samples]
    np.savez(folder / "samples.npz", x=pictures, **({"truth": TRUTH[samples]} if truth else {}))
    ends = "[0, 1]" if white > 0 else "[1, 0]"
    toml = f'name = "digits"\n[inputs.x]\nimage = {{ range = {ends} }}\n[acceptance]\nsamples = "samples.npz"\n'
    (folder / "model.toml").write_text(toml)
    return folder


def commit_all(folder):
    git = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.com"]
    for command in (["init"], ["add", "."], ["commit", "-m", "Train"]):
        subprocess.run([*git, *command], check=True, capture_output=True)
    return subprocess.check_output([*git, "rev-parse", "HEAD"], text=True).strip()


@pytest.fixture(scope="module")
def first(tmp_path_factory):
    """A team whose version 1 was published from a git repository, inside a running loop on another thread."""
    root = tmp_path_factory.mktemp("first")
    team = Team(root / "team").init()
    folder = model(root / "source", fitted(100))
    # Wine has no git.
    commit = commit_all(folder) if shutil.which("git") else None

    async def as_in_jupyter():
        metrics = {"loss": np.float32(0.25)}
        return publish(folder, store=team.store, keys=team.keys, note=NOTE, metrics=metrics, run_id=7, quiet=True)

    with ThreadPoolExecutor() as pool:
        result = pool.submit(asyncio.run, as_in_jupyter()).result()
    assert (result.version, result.published, result.stable_score) == (1, True, None)
    return team, folder, commit


@pytest.fixture
def team(first, tmp_path):
    return first[0].copy_to(tmp_path / "team")


@pytest.fixture
def to(team):
    return {"store": team.store, "keys": team.keys}


def test_a_worse_model_is_refused_by_the_recorded_answers_unless_allowed(team, to, tmp_path, capsys, monkeypatch):
    monkeypatch.delattr(installer, "build")
    worse = model(tmp_path / "worse", fitted(12))
    with pytest.raises(PublishRefused, match=r"worse than version 1, beyond chance.*--allow-worse"):
        publish(worse, **to)
    assert "for stable version 1" in capsys.readouterr().out
    assert team.repository.read().versions("digits") == [1]
    result = publish(worse, **to, allow_worse=True)
    assert result.version == 2 and result.score.value < result.stable_score.value and "worse" in result.warnings[-1]

    rollouts.roll_back(team.repository, "default", "digits", None)
    with pytest.raises(PublishRefused, match=r"version 2 again, which was withdrawn.*--again"):
        publish(worse, **to, allow_worse=True)


def test_the_stable_release_is_run_on_new_samples_in_its_own_pixel_range(to, tmp_path):
    samples = slice(1000, 1300)
    result = publish(model(tmp_path / "better", fitted(900), samples, white=-1), **to, if_better=True)
    right = np.mean((PICTURES[samples].reshape(300, -1) @ fitted(100)).argmax(1) == TRUTH[samples])
    assert result.published and result.stable_score.value == pytest.approx(right)


def test_a_model_without_truth_is_held_to_the_stable_release_s(to, tmp_path):
    untrained = np.random.default_rng(0).normal(size=(64, 10))
    with pytest.raises(PublishRefused, match="no better than chance on 200 samples"):
        publish(model(tmp_path / "untrained", untrained, slice(4), truth=False), **to)


def test_losing_the_reference_for_drift_is_told_once(to, tmp_path, capsys):
    few = slice(1500, 1510)
    lost = publish(model(tmp_path / "lost", fitted(900), few), **to)
    assert "has a reference for drift, and this has none" in capsys.readouterr().err
    assert publish(model(tmp_path / "next", fitted(1000), few), **to).version == lost.version + 1
    assert "drift" not in "".join(capsys.readouterr())


def test_one_answer_is_refused_with_no_truth_at_all(to, tmp_path):
    with pytest.raises(PublishRefused, match="one answer whatever its input"):
        publish(model(tmp_path / "dead", np.zeros((64, 10)), slice(4), truth=False), **to, channel="new")


@pytest.mark.skipif(not shutil.which("git"), reason="it needs git")
def test_the_command_repeats_nothing_and_tells_what_changed(first, team, tmp_path):
    places = ("--store", team.store, "--keys", team.keys)
    again = fieldmodel("publish", first[1], *places, "--note", "other")
    assert "already in the store, as digits version 1" in again.stdout and "keeps its own note" in again.stderr
    told = json.loads(fieldmodel("publish", model(tmp_path / "m", fitted(60)), *places, "--if-better", "--json").stdout)
    assert (told["outcome"], told["version"]) == ("not_better", None)
    fieldmodel("publish", model(tmp_path / "m", fitted(900)), *places, "--if-better", "--metric", "loss=0.125")

    listed = fieldmodel("store", "list", *places).stdout
    assert f"run 7; commit {first[2][:10]}; accuracy" in listed and 'more \\x1b[31mdata <b>[red]"; loss=0.25' in listed
    oldest = json.loads(fieldmodel("store", "list", *places, "--json").stdout)["releases"][0]
    assert (oldest["note"], oldest["git_commit"], oldest["git_dirty"]) == (NOTE, first[2], False)
    difference = " ".join(fieldmodel("store", "diff", team.store, "digits", 1, 2).stdout.split())
    assert "metrics.loss 0.25 -> 0.125" in difference and "samples the same" in difference
    assert "weights 1 changed" in difference and "\x1b" not in difference


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"precent": 5}, "Did you mean 'percent'"),
        ({"percent": 101}, "from 0 to 100"),
        ({"channel": "a/b"}, "channel's name"),
        ({"if_better": True, "no_check": True}, "--no-check forbids"),
        ({"metrics": {"loss": float("nan")}}, "finite number"),
        ({"note": "x" * 3000}, "Shorten"),
        ({"labels": ["a"]}, "model.toml"),
    ],
)
def test_mistakes_are_refused_before_any_build(first, to, options, words):
    with pytest.raises(UsageError, match=words):
        publish(first[1], **to, **options)


def test_importing_it_loads_no_runtime():
    code = "import sys, agent.training; print({'keras', 'tf_keras', 'tensorflow'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


class Weights:
    """Stands for a Keras model, whose weights are the number of its epoch."""

    def __init__(self):
        self.weights = None

    def get_weights(self):
        return self.weights

    def set_weights(self, weights):
        self.weights = weights


@pytest.mark.parametrize(
    ("options", "epochs", "best"),
    [
        ({}, [{"loss": 3, "val_loss": 2}, {"loss": 2, "val_loss": 1}, {"loss": 1, "val_loss": 1.5}], 2),
        ({}, [{"loss": 3}, {"loss": 2}, {"loss": float("nan")}], 2),
        ({}, [{"loss": 0.1}, {"loss": 0.2, "val_loss": 5}, {"loss": 0.01}], 2),
        ({"monitor": "val_accuracy"}, [{"val_accuracy": 0.9}, {"val_accuracy": 0.8, "f1": np.ones(3)}], 1),
        ({"monitor": "odd", "mode": "max"}, [{"odd": 1}, {"odd": 2}], 2),
        ({"monitor": "val_mAP"}, [{"val_mAP": 0.2}, {"val_mAP": 0.6}], 2),
        ({"monitor": "val_rmse"}, [{"val_rmse": 1}, {"val_rmse": 2}], 1),
        ({"monitor": "val_loss"}, [{"loss": 1}], None),
    ],
)
def test_the_callback_keeps_the_best_epoch_and_never_raises(options, epochs, best, caplog):
    callback = PublishCallback(store="store", keys="keys", **options)
    callback.set_model(Weights())
    callback.on_train_begin()
    for epoch, logs in enumerate(epochs):
        callback.model.weights = epoch
        callback.on_epoch_end(epoch, logs)
    callback.on_train_end()
    assert callback.best_epoch == best and callback.model.weights == len(epochs) - 1
    assert isinstance(callback.error, FieldmodelError) and "was not published" in caplog.text


def test_a_metric_whose_name_does_not_say_which_way_is_better_is_refused_before_training():
    with pytest.raises(UsageError, match='mode="max"'):
        PublishCallback(store="store", keys="keys", monitor="val_kappa")
