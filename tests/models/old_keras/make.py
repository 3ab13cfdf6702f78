"""Has a real old Keras save one of the networks here with random weights, and record its answers.

    python make.py SOURCE NAME FORM...

Run it on Python 3.7 with the library in question. NAME ends with that library: `k224` is Keras 2.2.4 on TensorFlow
1.15, `tf115` is TensorFlow 1.15's tf.keras, and `th` adds Theano 1.0.5 (KERAS_BACKEND=theano). `tf012` and `k106` need
TensorFlow 0.12.1 on Python 2.7. For `channels`, set the default data format to channels first in keras.json. A FORM is
`whole`, `weights`, `json` or `checkpoint`.
"""

import importlib
import os
import sys

import numpy as np

source, name = sys.argv[1:3]
forms = sys.argv[3:]
module = importlib.import_module(source)
random = np.random.RandomState(0)


def inputs(shape):
    x = random.normal(0, 1, (3,) + shape).astype("f")
    # A step for Masking to find.
    x[0, 1] = 0
    return x


if forms == ["checkpoint"]:
    import tensorflow as tf

    x = inputs((4, 3))
    y = module.inference(tf.constant(x))
    with tf.Session() as session:
        for variable in tf.global_variables():
            value = random.normal(0, 1, variable.get_shape().as_list())
            session.run(variable.assign(np.abs(value) if "variance" in variable.name else value))
        session.run(tf.get_collection("table_initializer"))
        tf.train.Saver().save(session, "./" + name, write_meta_graph=False)
        os.remove("checkpoint")
        np.savez(name + ".npz", x=x, y0=session.run(y))
    sys.exit()

model = module.build()
weights = [random.normal(0, 0.7, each.shape) for each in model.get_weights()]
# A variance must be positive, and a small one shows the epsilon.
model.set_weights([np.abs(each) / 10 if each.ndim == 1 else each for each in weights])
x = inputs(tuple(model.inputs[0]._keras_shape[1:]) if len(model.inputs) > 1 else model.input_shape[1:])
answers = model.predict([x] * len(model.inputs))
answers = answers if isinstance(answers, list) else [answers]
np.savez_compressed(name + ".npz", x=x, **{"y%d" % index: each for index, each in enumerate(answers)})
if hasattr(module, "as_saved"):
    model = module.as_saved(model)
if "whole" in forms:
    model.save(name + ".h5")
if "weights" in forms:
    model.save_weights(name + ".weights.h5")
if "json" in forms:
    with open(name + ".json", "w") as file:
        file.write(model.to_json())
