"""Variables that hold a stream's state, and so start at zero whatever the checkpoint has or lacks."""

import gc
from collections.abc import Iterable
from typing import Any

import numpy as np
import tensorflow as tf
import tf_keras

from agent.builder.blobs import Arrays


def layer_states(objects: Iterable[Any]) -> list[Any]:
    """Those of the Keras layers among `objects` that have `stateful=True`."""
    layers = [each for each in objects if hasattr(each, "cell") and getattr(each, "stateful", False)]
    return [state for layer in layers for state in tf.nest.flatten(layer.states) if state is not None]


def tf1_state(graph: Any, outputs: dict[str, Any]) -> tuple[dict[str, Any], Arrays]:
    """The outputs, which now wait for stateful layers' updates, and the state's starting values by node name.

    Keras's `predict` ran those updates beside the outputs. No Saver saves a local variable.
    """

    def is_ours(state: Any) -> bool:
        return getattr(state, "graph", None) is graph

    recurrent = [each for each in gc.get_objects() if issubclass(type(each), tf_keras.layers.RNN)]
    layers = [each for each in recurrent if any(map(is_ours, layer_states([each])))]
    states = layer_states(layers)
    with graph.as_default():
        updates = [update for layer in layers for update in layer.updates]
        if updates:
            with graph.control_dependencies(updates):
                outputs = {name: tf.identity(tensor) for name, tensor in outputs.items()}
    states += filter(_starts_at_zero, graph.get_collection(tf.compat.v1.GraphKeys.LOCAL_VARIABLES))
    return outputs, {each.op.name: np.zeros(each.shape, each.dtype.as_numpy_dtype) for each in states}


def _starts_at_zero(variable: Any) -> bool:
    value = tf.get_static_value(variable.initial_value)
    return value is not None and value.dtype != object and not value.any()
