"""One SavedModel with a signature for each corner of the protocols."""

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
FILES = {
    "model.toml": TOML,
    "labels.txt": "red\ngreen\nblue\n",
    # Named like our own package on purpose.
    "agent.py": HOOK,
    "geometry.py": "def area(picture):\n    return picture.height * picture.width\n",
}
DTYPES = "bool uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 float32 float64 string".split()  # noqa: SIM905


def signatures(tf, given):
    images, x, examples = given(tf.float32, 8, 8, 3), given(tf.float32, 1), given(tf.string)
    a, b, text = given(tf.float32, 2), given(tf.int32), given(tf.string)
    features = {"x": tf.FixedLenFeature([1], tf.float32), "bonus": tf.FixedLenFeature([1], tf.int64, [0])}
    features["extra"] = tf.VarLenFeature(tf.float32)
    parsed = tf.parse_example(examples, features)
    y = parsed["x"] / 2 + 2 + tf.cast(parsed["bonus"], tf.float32)
    classes = tf.tile([["low", "high"]], [tf.shape(y)[0], 1])
    ends = {
        "serving_default": ({"images": images}, {"scores": tf.reduce_mean(images, [1, 2]), "planes": images * 1}),
        "line": ({"x": x}, {"y": x / 2 + 2}),
        "pair": ({"a": a, "b": b}, {"sum": tf.reduce_sum(a, 1), "twice": b * 2}),
        "total": ({"a": a}, {"total": tf.reduce_sum(a)}),
        "text": ({"text": text}, {"plain": tf.identity(text), "raw_bytes": tf.identity(text)}),
        "one_text": ({"text": (one := tf.placeholder(tf.string, ()))}, {"plain": tf.identity(one)}),
        "words": ({"in": (words := given(tf.string, None))}, {"out": tf.reduce_sum(tf.strings.length(words), 1)}),
        "regress": ({"inputs": examples}, {"outputs": y}),
        "classify": ({"inputs": examples}, {"classes": classes, "scores": tf.concat([-y, y], 1)}),
    }
    for dtype in DTYPES:
        ends[dtype] = ({"in": (same := given(dtype))}, {"out": tf.identity(same)})
    return ends
