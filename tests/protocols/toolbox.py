"""One SavedModel with a signature for each corner of the protocols. Run as a script, it writes the model folder."""

import sys
from pathlib import Path

TOML = """
name = "toolbox"

[inputs.images]
image = true

[outputs.scores]
labels = "labels.txt"

[outputs.planes]

[signatures.best]
inputs.inputs = { to = "images", encoded = true }
results.classes = { kind = "classes", of = "scores", top = 2 }
results.scores = { kind = "scores" }

[signatures.mask]
inputs.image_bytes = { to = "images", encoded = true }

[signatures.mask.results.output_bytes]
kind = "png"
of = "planes"
size = "original_shape"
palette = ["#ff0000", "#00c800", "#8081ff"]

[signatures.hooked]
postprocess = "agent:postprocess"
results.area = { dtype = "int32", shape = [-1] }
results.confined = { dtype = "bool", shape = [] }
"""
HOOK = """
import socket

from geometry import area

def postprocess(outputs, inputs, pictures):
    try:
        socket.socket().close()
    except PermissionError:
        return {"area": list(map(area, pictures)), "confined": True}
    return {"area": list(map(area, pictures)), "confined": False}
"""
DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 string".split()  # noqa: SIM905


def _signatures(tf):
    def given(dtype, *shape):
        return tf.placeholder(dtype, [None, *shape])

    images, x, examples = given(tf.float32, 8, 8, 3), given(tf.float32, 1), given(tf.string)
    a, b, text = given(tf.float32, 2), given(tf.int32), given(tf.string)
    features = {"x": tf.FixedLenFeature([1], tf.float32), "bonus": tf.FixedLenFeature([1], tf.int64, [0])}
    parsed = tf.parse_example(examples, features)
    y = parsed["x"] / 2 + 2 + tf.cast(parsed["bonus"], tf.float32)
    classes = tf.tile([["low", "high"]], [tf.shape(y)[0], 1])
    signatures = {
        "serving_default": ({"images": images}, {"scores": tf.reduce_mean(images, [1, 2]), "planes": images * 1}),
        "line": ({"x": x}, {"y": x / 2 + 2}),
        "pair": ({"a": a, "b": b}, {"sum": tf.reduce_sum(a, 1), "twice": b * 2}),
        "total": ({"a": a}, {"total": tf.reduce_sum(a)}),
        "text": ({"text": text}, {"plain": tf.identity(text), "raw_bytes": tf.identity(text)}),
        "regress": ({"inputs": examples}, {"outputs": y}),
        "classify": ({"inputs": examples}, {"classes": classes, "scores": tf.concat([-y, y], 1)}),
    }
    for dtype in DTYPES:
        signatures[dtype] = ({"in": (same := given(dtype))}, {"out": tf.identity(same)})
    return signatures


def write(folder):
    import tensorflow.compat.v1 as tf

    with tf.Graph().as_default(), tf.Session() as session:
        definitions = {name: tf.saved_model.predict_signature_def(*ends) for name, ends in _signatures(tf).items()}
        builder = tf.saved_model.Builder(str(folder))
        builder.add_meta_graph_and_variables(session, ["serve"], definitions)
        builder.save()
    (folder / "model.toml").write_text(TOML)
    (folder / "labels.txt").write_text("red\ngreen\nblue\n")
    # Named like our own package on purpose.
    (folder / "agent.py").write_text(HOOK)
    (folder / "geometry.py").write_text("def area(picture):\n    return picture.height * picture.width\n")


if __name__ == "__main__":
    write(Path(sys.argv[1]))
