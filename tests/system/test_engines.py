"""The extras `onnx` and `xla`, on the CPU."""

import asyncio
import json
import os

import numpy as np
import pytest
from msgspec.structs import replace

from agent.errors import InvalidInput, ReleaseFault
from agent.ipc.jobs import ConvertJob
from agent.pool.calls import WorkerCall
from agent.pool.launch import WorkerOptions
from agent.pool.pool import WorkerPool
from agent.pool.worker import Worker
from model_contracts.build import write_build
from model_contracts.tensors import Tensor
from tests.builder import tiny
from tests.builder.rig import Rig
from tests.support.processes import REPO, Traffic, fieldmodel, with_hook, without
from tests.support.releases import MODELS, ask_line

EXTRAS = REPO / ".tools/engines"
DIGITS = dict(np.load(MODELS / "digits/samples.npz"))
# Each converter's process meets another end.
MISHAPS = """
import os, sys, time
if "_builder" in sys.orig_argv:
    from agent.builder import main
    def meet_mishap(job, report, build=main.main):
        export = getattr(job, "export", None)
        if export == "onnx":
            hoard = b"x" * 1_600_000_000
        if export == "xla":
            os.abort()
        while export:
            time.sleep(1)
        build(job, report)
    main.main = meet_mishap
"""


@pytest.fixture(scope="module", autouse=True)
def extras():
    assert EXTRAS.is_dir(), "Run tests/system/install-engines."
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PYTHONPATH", os.pathsep.join(filter(None, [os.environ.get("PYTHONPATH"), str(EXTRAS)])))
        yield


@pytest.fixture(scope="module")
def rig(extras, tmp_path_factory):
    rig = Rig(tmp_path_factory.mktemp("builder"))
    yield rig
    rig.close()


def converted(rig, folder, *exports):
    """The build's folder, and the problem of each export."""
    built = rig.on_device(folder, exports)
    problems = {export.engine: export.problem for export in built.build.exports if not export.pending}
    for name in set(exports) - set(problems):
        outcome = rig.job(lambda out, name=name: ConvertJob(str(built.out / "build"), out, name))
        problems[name] = getattr(outcome.events[-1], "message", None)
        (outcome.out / "build" / name).rename(built.out / "build" / name)
    return built, problems


def ask(built, engine, *requests):
    """Prove a worker on every case, and give its outputs, or its error code, for each request."""

    async def never_again():
        raise ReleaseFault("The worker died.")

    async def run():
        worker = await Worker.start(built.out / "build", engine, WorkerOptions(1, built.out), thorough=True)
        pool = WorkerPool(never_again, first=worker)
        try:
            name = built.build.signatures[0].name
            tensors = [{k: Tensor.from_array(v) for k, v in each.items()} for each in requests]
            return [await pool.run(WorkerCall(name, each, alone=True)) for each in tensors]
        finally:
            await pool.close()

    return [f.header.error or {k: v.to_array() for k, v in f.tensors.items()} for f in asyncio.run(run())]


def test_prebuilt_exports_are_compared_and_a_setting_changes_the_engine(team, devices, tmp_path):
    wanted = [word for name in ("onnx", "xla", "xla-fp16") for word in ("--prebuild-for", name)]
    target = ("--store", team.store, "--keys", team.keys)
    told = json.loads(fieldmodel("publish", MODELS / "digits", *target, "--prebuild", *wanted, "--json").stdout)
    assert list(told["prebuilt"]) == ["litert", "onnx", "xla", "xla-fp16"]
    assert told["prebuilt"]["onnx"]["download_bytes"] < 1.05 * told["download_bytes"]

    def ask_digits(rows=3, tolerance=1e-4):
        answer = device.client.predict("digits", DIGITS["images"][:rows])
        np.testing.assert_allclose(answer.outputs["scores"], DIGITS["scores"][:rows], atol=tolerance)
        return answer.version

    device = devices(team, env=without(tmp_path / "slim", "tensorflow"), probation=0, threads=1).start()
    model = device.wait_live("digits", 1)
    assert [trial["engine"] for trial in model["engines"] if not trial["winograd"]] == ["litert", "onnx", "xla"]
    assert all(trial["latency_ms"] > 0 and trial["max_error"] < 1e-4 for trial in model["engines"])
    for engine, tolerance in (("xla-fp16", 1e-2), ("onnx", 1e-4)):
        device.stop()
        device.start(engine=engine)
        # The engine from before answers until the one that is asked for has been proved.
        with Traffic(lambda: ask_digits(tolerance=1e-2), threads=1, pause=0.1):
            device.wait(lambda engine=engine: device.model("digits")["engine"] == engine)
        assert [ask_digits(rows, tolerance) for rows in (1, 7, 200)] == [1, 1, 1]

    device.stop()
    taken = device.log.count("Taking digits")
    assert device.start().wait_live("digits", 1)["engine"] == "onnx"
    assert device.log.count("Taking digits") == taken
    (worker,) = device.children()
    assert not [region for region in worker.memory_maps() if "litert" in region.path or "jaxlib" in region.path]


def test_a_converter_that_fails_costs_only_its_engine(team, shelf, devices, tmp_path):
    (tmp_path / "hook").mkdir()
    (tmp_path / "hook/sitecustomize.py").write_text(MISHAPS)
    team.publish(shelf.line(1))
    device = devices(team, env=with_hook(tmp_path / "hook"), fp16=True, build_stall=3, build_memory="1500M").start()
    model = device.wait_live("line", 1)
    problems = {trial["engine"]: trial["problem"] for trial in model["engines"]}
    assert model["engine"] == "litert" and ask_line(device.client) == 1
    assert "memory limit" in problems["onnx"] and "crashed" in problems["xla"] and "hung" in problems["xla-fp16"]


def test_free_sizes_work_or_drop_the_engine(rig):
    built, problems = converted(rig, MODELS / "segment_slim", "onnx", "xla")
    assert problems["onnx"] is None and "has a free size" in problems["xla"]
    (spec,) = built.build.signatures[0].inputs
    (got,) = ask(built, "onnx", {spec.name: np.zeros((2, 48, 24, spec.shape[-1]), np.float32)})
    assert next(iter(got.values())).shape[:3] == (2, 48, 24)


@pytest.fixture
def make_tiny(rig, shelf, tmp_path):
    with shelf.once("tiny-checkpoint") as (checkpoint, fresh):
        if fresh:
            rig.python(checkpoint, tiny.SAVE)
    return lambda *body, **more: tiny.make(checkpoint, tmp_path / "tiny", *body, **more)


def test_scalars_integers_and_precision(rig, make_tiny):
    body = "return x @ w * gain, tf.argmax(x, 1) + 2**40"
    toml = tiny.ENDS + '[inputs.gain]\ndtype = "float32"\nshape = []\n[outputs.best]\n'
    folder = make_tiny(toml=toml, files={"model.py": tiny.definition(body).replace("(x):", "(x, gain):")})
    built, _ = converted(rig, folder, "onnx", "xla", "xla-fp16")
    x = np.random.default_rng(0).random((70, 3), np.float32)
    for engine, tolerance in (("onnx", 1e-5), ("xla", 1e-5), ("xla-fp16", 1e-2)):
        got, empty = ask(built, engine, *({"x": x[:rows], "gain": np.float32(3)} for rows in (70, 0)))
        np.testing.assert_allclose(got["y"], x @ tiny.W * 3, atol=tolerance)
        assert got["best"].tolist() == (x.argmax(1) + 2**40).tolist() and empty["y"].shape == (0, 2)
    program = (built.out / "build/xla/0-1.mlir").read_text()
    # A GPU may not round it to TF32, and the weights are an argument.
    assert "HIGHEST" in program and "%arg2: tensor<3x2xf32>" in program

    write_build(
        built.out / "build", replace(built.build, acceptance=replace(built.build.acceptance, fp16_tolerance=1e-7))
    )
    with pytest.raises(ReleaseFault, match="the tolerance is 1e-07"):
        ask(built, "xla-fp16")


def test_an_index_out_of_range_is_never_answered(rig, make_tiny):
    # As in Keras, the indices come as floats.
    toml = '[inputs.x]\ndtype = "float32"\nshape = [-1]\n[outputs.y]\n[outputs.hot]\n'
    body = "x = tf.cast(x, tf.int64)\nreturn tf.gather(w, x), tf.one_hot(1 - x, 3)"
    built, problems = converted(rig, make_tiny(body, toml=toml, x=np.float32([0, 1, 1])), "onnx", "xla")
    assert problems["onnx"] is None and problems["xla"] is None
    for engine in ("onnx", "xla"):
        *bad, good = ask(built, engine, *({"x": np.float32([index])} for index in (3, -1, 2)))
        assert all(InvalidInput.code in str(error) for error in bad), engine
        assert good["y"].tolist() == [tiny.W[2].tolist()] and not good["hot"].any(), engine


def test_operations_that_a_converter_lacks_are_named(rig, make_tiny):
    _, problems = converted(
        rig, make_tiny("return tf.strings.to_number(tf.as_string(tf.lgamma(x @ w)))"), "onnx", "xla"
    )
    assert "Lgamma" in problems["onnx"] and "AsString" in problems["xla"]
