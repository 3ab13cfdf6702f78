"""What `import tensorflow` and `import keras` mean to a model's files. All TF1 compatibility is here.

The model's files get views of the real modules, so nothing changes for TensorFlow itself or for our own code.
"""

import collections
import collections.abc
import functools
import importlib
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import keras
import numpy as np
import tensorflow as tf
import tf_keras
import tf_slim
from absl import flags
from tensorflow.python.framework import ops
from tensorflow.python.ops import control_flow_ops

from agent.builder.code.standins import StandIn
from model_contracts.config import Dialect

v1 = tf.compat.v1

PYTHON2_BUILTINS = {
    "xrange": range, "unicode": str, "basestring": str, "long": int, "unichr": chr, "reduce": functools.reduce,
}  # fmt: skip
_NUMPY_ALIASES = {
    "float": float, "int": int, "complex": complex, "object": object, "str": str, "unicode": str,
    "float_": np.float64, "string_": np.bytes_, "unicode_": np.str_, "Inf": np.inf, "infty": np.inf, "NINF": -np.inf,
    "NaN": np.nan, "product": np.prod, "cumproduct": np.cumprod, "alltrue": np.all, "round_": np.round,
}  # fmt: skip
_OLD_LAYER_MODULES = (
    "advanced_activations", "convolutional", "convolutional_recurrent", "core", "embeddings", "local", "merge",
    "noise", "normalization", "pooling", "recurrent", "wrappers",
)  # fmt: skip


class View(types.ModuleType):
    """A module that answers from its own attributes, and then from the first of `sources` that has the name."""

    def __init__(self, name: str, /, *sources: Any, **attributes: Any) -> None:
        super().__init__(name)
        vars(self).update(attributes, _sources=sources)

    def __getattr__(self, name: str) -> Any:
        if name == "__all__":
            names = {each for source in (self, *self._sources) for each in dir(source)}
            return [each for each in names if not each.startswith("_")]
        found = [getattr(source, name) for source in self._sources if hasattr(source, name)]
        if not found:
            raise AttributeError(f"module {self.__name__!r} has no attribute {name!r}")
        modules = [each for each in found if isinstance(each, types.ModuleType)]
        return View(f"{self.__name__}.{name}", *modules) if len(modules) > 1 and modules[0] is found[0] else found[0]

    def __dir__(self) -> list[str]:
        return [*vars(self), *(each for source in self._sources for each in dir(source))]


def libraries(dialect: Dialect, keras3: bool) -> dict[str, Any]:
    """The modules that mean something else to the model's files, by the names that they are imported under."""
    _mend_slim()
    their_keras = keras if keras3 else _keras2()
    # The builder owns the graph and the execution mode, so the model's attempts to set them up do nothing.
    idle = dict.fromkeys(("reset_default_graph", "disable_eager_execution", "disable_v2_behavior"), lambda: None)
    old = View("tensorflow", v1, **idle, contrib=_contrib(), keras=View("keras", their_keras, v1.keras))
    old.compat = View("tensorflow.compat", tf.compat, v1=old)  # type: ignore[attr-defined]
    python = View("tensorflow.python", importlib.import_module("tensorflow.python"), keras=their_keras)
    # Keras 2 ran on TF1 for years, so its models may use names that TF2 dropped.
    sources = {"tf1": [old], "keras2": [tf, old]}.get(dialect, [tf])
    return {
        "tensorflow": View(
            "tensorflow",
            *sources,
            compat=old.compat,
            python=python,
            keras=old.keras if dialect == "tf1" else their_keras,
        ),
        "keras": their_keras,
        "numpy": View("numpy", np, **_NUMPY_ALIASES),
        "collections": View("collections", collections, collections.abc),
    }


def _keras2() -> View:
    layers = View("keras.layers", tf_keras.layers)
    vars(layers).update(dict.fromkeys(_OLD_LAYER_MODULES, layers))
    vars(layers).update(merge=View("keras.layers.merge", layers))
    inputs = {"get_source_inputs": tf_keras.utils.get_source_inputs}
    base = View("keras.engine", tf_keras.layers, tf_keras.models, **inputs, Network=tf_keras.Model)
    vars(base).update(dict.fromkeys(("topology", "base_layer", "training", "input_layer", "network"), base))
    utils = View("keras.utils", tf_keras.utils, tf_keras.src.utils)
    vars(utils).update(dict.fromkeys(("np_utils", "vis_utils"), tf_keras.utils))
    backend = View("keras.backend", tf_keras.backend, tf_keras.src.backend, tf=v1, image_dim_ordering=lambda: "tf")
    vars(backend).update(tensorflow_backend=backend)
    return View("keras", tf_keras, tf_keras.src, layers=layers, engine=base, utils=utils, backend=backend)


def _contrib() -> View:
    def view(name: str, /, *sources: Any, **attributes: Any) -> View:
        return View(f"tensorflow.contrib{name}", *sources, StandIn(f"tf.contrib{name}"), **attributes)

    # Old code also reaches these by their inner paths, such as contrib.layers.python.layers.initializers.
    inner = ("layers", "initializers", "regularizers", "utils", "normalization")
    parts = {name: importlib.import_module(f"tf_slim.layers.{name}") for name in inner}
    layers = view(".layers", tf_slim, python=view(".layers.python", layers=View("layers", tf_slim, **parts)))
    nets = View("nets", importlib.import_module("tf_slim.nets"), _Submodules("tf_slim.nets"))
    slim = View("slim", tf_slim, nets=nets, python=view(".slim.python", slim=View("slim", tf_slim, nets=nets)))
    cells = View("rnn_cell", v1.nn.rnn_cell, v1.nn)
    rnn_ops = view(".rnn.python.ops", rnn_cell=cells, core_rnn_cell=cells, core_rnn=cells, rnn=cells)
    rnn = view(
        ".rnn",
        cells,
        python=view(".rnn.python", ops=rnn_ops),
        # The same arithmetic and variable names, in a fused kernel.
        LSTMBlockCell=functools.partial(v1.nn.rnn_cell.LSTMCell, name="lstm_cell"),
        stack_bidirectional_dynamic_rnn=_stack_bidirectional,
    )
    scopes = View("ops", tf_slim, variables=importlib.import_module("tf_slim.ops.variables"))
    framework = view(".framework", tf_slim, nest=tf.nest, python=view(".framework.python", ops=scopes))
    tables = importlib.import_module("tensorflow.python.ops.lookup_ops")
    lookup = view(".lookup", tables, index_to_string_table_from_file=tables.index_to_string_table_from_file)
    training = view(".training", HParams=_HParams)
    return view(
        "", layers=layers, slim=slim, rnn=rnn, framework=framework, lookup=lookup, keras=_keras2(), training=training
    )


class _Submodules:
    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> Any:
        try:
            return importlib.import_module(f"{self._package}.{name}")
        except ImportError:
            raise AttributeError(name) from None


class _HParams(types.SimpleNamespace):
    def values(self) -> dict[str, Any]:
        return dict(vars(self))

    def add_hparam(self, name: str, value: Any) -> None:
        setattr(self, name, value)

    set_hparam = add_hparam


def _stack_bidirectional(cells_fw: Any, cells_bw: Any, inputs: Any, scope: str | None = None, **options: Any) -> Any:
    starts = [options.pop(f"initial_states_{way}", None) or [None] * len(cells_fw) for way in ("fw", "bw")]
    states = []
    with v1.variable_scope(scope or "stack_bidirectional_rnn"):
        for index, (forward, backward, start_fw, start_bw) in enumerate(zip(cells_fw, cells_bw, *starts, strict=True)):
            with v1.variable_scope(f"cell_{index}"):
                outputs, state = v1.nn.bidirectional_dynamic_rnn(
                    forward, backward, inputs, initial_state_fw=start_fw, initial_state_bw=start_bw, **options
                )
            inputs = tf.concat(outputs, 2)
            states.append(state)
    return inputs, *zip(*states, strict=True)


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
