"""What `import tensorflow` and `import keras` give to a model's files, in each dialect."""

import importlib
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import tensorflow as tf
from absl import flags
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops

from agent.builder.sources.compat import python, tensorflow0
from agent.builder.sources.compat.contrib import contrib, estimator
from agent.builder.sources.compat.keras_api import keras2
from agent.builder.sources.compat.keras_behaviours import RECURRENT
from agent.builder.sources.compat.patches import ModuleProxy
from model_contracts.config import Dialect

v1 = tf.compat.v1


def for_dialect(dialect: Dialect, keras3: bool) -> dict[str, Any]:
    """The modules that mean something else to the model's files, by the names that they are imported under."""
    _mend_slim()
    their_keras = keras if keras3 else keras2()
    # The builder owns the graph and the execution mode, so the model's attempts to set them up do nothing.
    idle = dict.fromkeys(("reset_default_graph", "disable_eager_execution", "disable_v2_behavior"), lambda: None)
    tf1_keras = ModuleProxy("keras", their_keras, v1.keras)
    # Whatever the version of TensorFlow, these have had their first defaults in tf.compat.v1.
    recurrent = {name: getattr(v1.keras.layers, name) for name in RECURRENT if not keras3}
    v1_keras = ModuleProxy("keras", tf1_keras, layers=ModuleProxy("keras.layers", tf1_keras.layers, **recurrent))
    old = ModuleProxy("tensorflow", v1, **idle, contrib=contrib(), estimator=estimator(), keras=v1_keras)
    seq2seq = old.contrib.legacy_seq2seq
    vars(old).update(tensorflow0.with_old_names(v1, seq2seq))
    vars(old.nn).update(rnn_cell=ModuleProxy("rnn_cell", v1.nn.rnn_cell, old.contrib.rnn.core_rnn_cell))
    old.compat = ModuleProxy("tensorflow.compat", tf.compat, v1=old)  # type: ignore[attr-defined]
    inner = ModuleProxy("tensorflow.python", importlib.import_module("tensorflow.python"), keras=their_keras)
    vars(inner).update(ops=_inner_operations(old))
    # Keras 2 ran on TF1 for years, so its models may use names that TF2 dropped.
    sources = {"tf1": [old], "keras2": [tf, old]}.get(dialect, [tf])
    return {
        "tensorflow": ModuleProxy(
            "tensorflow",
            *sources,
            **(tensorflow0.with_old_names(ModuleProxy("tensorflow", *sources), seq2seq) if dialect == "keras2" else {}),
            compat=old.compat,
            python=inner,
            keras=tf1_keras if dialect == "tf1" else their_keras,
        ),
        "keras": their_keras,
        **python.modules(),
    }


def _inner_operations(old: Any) -> ModuleProxy:
    """Before 1.0, tutorials imported the recurrent networks from here."""
    rnn = ModuleProxy("rnn", importlib.import_module("tensorflow.python.ops.rnn"), old.nn)
    operations = importlib.import_module("tensorflow.python.ops")
    return ModuleProxy("tensorflow.python.ops", operations, rnn=rnn, rnn_cell=old.nn.rnn_cell, seq2seq=old.nn.seq2seq)


def _mend_slim() -> None:
    """Put back what tf-slim, and models that import TensorFlow's insides, look for in its old place."""
    for module, name, value in (
        (ops, "Tensor", tf.Tensor),
        (control_flow_ops, "cond", v1.cond),
        (control_flow_ops, "while_loop", v1.while_loop),
        (control_flow_ops, "case", v1.case),
        (control_flow_ops, "Assert", tf.Assert),
    ):
        vars(module).setdefault(name, value)
    for name in ("", ".base", ".core", ".convolutional", ".normalization", ".pooling"):
        sys.modules.setdefault(
            f"tf_keras.legacy_tf_layers{name}", importlib.import_module(f"tf_keras.src.legacy_tf_layers{name}")
        )


def default_flags() -> None:
    """Let flags be read without a command line, and let the model define those that absl has too, such as log_dir."""
    for name in flags.FLAGS:
        flags.FLAGS[name].allow_override = True
    flags.FLAGS.mark_as_parsed()
    flags.FlagValues._parse_flags = lambda *_, **__: []


@contextmanager
def tf1_graph() -> Iterator[Any]:
    """A fresh default graph, in which shapes, variables, loops and `==` behave as they did in TensorFlow 1."""
    behaviours = ("v2_tensorshape", "resource_variables", "control_flow_v2", "tensor_equality")
    for name in behaviours:
        getattr(v1, f"disable_{name}")()
    try:
        with tf.Graph().as_default() as graph:
            yield graph
    finally:
        for name in behaviours:
            getattr(v1, f"enable_{name}")()
