"""weights = "latest", and named checkpoints that newer ones have overtaken."""

CODE = """
from agent.builder.sources.steps import steps_of
for names, numbers in [
    (["model.ckpt-900", "model.ckpt-1000"], [900, 1000]),
    (["run/ckpt-9", "run/ckpt-10"], [9, 10]),
    (["net_1e-3_adam.model-50", "net_1e-3_adam.model-500"], [50, 500]),
    (["weights.09-0.41.hdf5", "weights.10-12.38.hdf5"], [9, 10]),
    (["weights.9.h5", "weights.10.h5"], [9, 10]),
    (["resnet50_epoch9_val_loss1.20.keras", "resnet50_epoch10_val_loss0.30.keras"], [9, 10]),
    (["unet_256_09.weights.h5", "unet_256_10.weights.h5"], [9, 10]),
    (["2024-05-01/9.keras", "2024-05-01/10.keras"], [9, 10]),
    (["epoch_9/model.h5", "epoch_10/model.h5"], [9, 10]),
    (["cp-0009.ckpt", "cp-0010.ckpt"], [9, 10]),
    (["epoch=1-step=900.keras", "epoch=2-step=1800.keras"], [900, 1800]),
]:
    steps = steps_of(names)
    assert [steps[name].number for name in names] == numbers, steps
    assert len({step.series for step in steps.values()}) == 1 or "=" in names[0], steps
assert steps_of(["best.h5", "resnet50.h5", "net_1e-3.model", "fold2.keras"]) == {}
assert len({step.series for step in steps_of(["run-1/ckpt-5", "run-2/ckpt-9", "run-1/best-3"]).values()}) == 3

def saved(prefix, slope):
    Path("line", prefix).parent.mkdir(parents=True, exist_ok=True)
    tf.raw_ops.SaveV2(prefix=f"line/{prefix}", tensor_names=["slope"], shape_and_slices=[""], tensors=[float(slope)])

def read(weights):
    toml = f'[graph]\\nweights = "{weights}"\\n[inputs.x]\\ndtype = "float32"\\nshape = [-1]\\n[outputs.y]'
    source = "import tensorflow as tf\\ndef inference(x): return x * tf.get_variable('slope', ())"
    return Read(write(Path("line").absolute(), {"model.toml": toml, "model.py": source}))

for step in (9, 100, 20, 200, 300):
    saved(f"run/ckpt-{step}", step)
saved("run/best-9", 9)
saved("run/ckpt-400_temp/part-00000-of-00001", 400)
saved("other/ckpt-50", 50)
Path("line/run/ckpt-300.index").unlink()
Path("line/run/ckpt-200.data-00000-of-00001").write_bytes(b"a")
latest = read("latest").assert_answers(np.ones(1, "f"), [[100]])
assert latest.split.checkpoint.unfinished == ("run/ckpt-300", "run/ckpt-200")
assert latest.context.config.graph.weights == "run/ckpt-100"
assert read("other/latest").split.checkpoint.taken == "other/ckpt-50"
newer = [read(name).split.checkpoint.newer for name in ("run/ckpt-9.index", "run/ckpt-100", "run/best-9")]
assert newer == ["run/ckpt-100", None, None], newer
saved("other/ckpt-100", 1)
try:
    read("latest")
except ContractError as error:
    assert "same step" in str(error)
else:
    raise AssertionError("A tie was not refused.")

import keras
folder = write(Path("epochs").absolute(), {"model.toml": '[graph]\\nweights = "latest"'})
model = keras.Sequential([keras.Input((1,)), keras.layers.Dense(1, use_bias=False)])
for epoch in (9, 10, 11):
    model.set_weights([np.full((1, 1), epoch)])
    model.save(folder / f"net-{epoch}-0.{99 - epoch}.keras")
newest = folder / "net-11-0.88.keras"
newest.write_bytes(newest.read_bytes()[:2000])
Read(folder).assert_answers(np.ones((1, 1), "f"), [[[10]]])
write(folder, {"model.toml": '[graph]\\nfile = "net-9-0.90.keras"'})
assert Read(folder).split.checkpoint.newer == "net-10-0.89.keras"
"""


def test_the_step_in_a_name_decides_and_unfinished_ones_do_not_count(rig, tmp_path):
    rig.reading(tmp_path, CODE)
