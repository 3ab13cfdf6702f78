"""Old Keras's API on today's Keras 2: the module paths and names of the TensorFlow 1 days, and Keras 1's arguments.

This is about spelling only. What the old versions computed differently is in `keras_behaviours`.
"""

import functools
import inspect
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf
import tf_keras
from tf_keras.src.engine.keras_tensor import KerasTensor

from agent.builder.context import BuildContext
from agent.builder.keras_versions import KERNEL_SIZES
from agent.builder.sources.compat import cudnn, keras1
from agent.builder.sources.compat.patches import ModuleProxy, Patches
from agent.builder.sources.compat.stubs import Stub
from model_contracts.release import OLD_KERAS

_OLD_LAYER_MODULES = (
    "advanced_activations", "convolutional", "convolutional_recurrent", "core", "cudnn_recurrent", "embeddings",
    "local", "noise", "normalization", "pooling", "recurrent", "wrappers",
)  # fmt: skip

# What source and saved configurations may name, and today's `keras.layers` lacks.
DROPPED_LAYERS = keras1.LAYERS | cudnn.LAYERS

_FORMATS = {"tf": "channels_last", "th": "channels_first"}

# By the number of sizes that their kernels have.
_CONVOLUTIONS = {"Conv2D": 2, "Conv2DTranspose": 2, "SeparableConv2D": 2, "ConvLSTM2D": 2, "Conv3D": 3}
_OF_EACH_RANK = (
    "MaxPooling", "AveragePooling", "GlobalMaxPooling", "GlobalAveragePooling", "UpSampling", "ZeroPadding",
    "Cropping", "SpatialDropout",
)  # fmt: skip
# A layer that is not listed refuses the old names. The weights of LocallyConnected2D, for one, were in another order.
_LAYERS = (
    *_CONVOLUTIONS, *(f"{kind}{rank}D" for kind in _OF_EACH_RANK for rank in (1, 2, 3)), "Conv1D", "Dense", "Dropout",
    "GaussianNoise", "GaussianDropout", "Embedding", "SimpleRNN", "LSTM", "GRU", "BatchNormalization", "PReLU",
)  # fmt: skip
_RENAMED = {
    "output_dim": "units", "nb_filter": "filters", "filter_length": "kernel_size", "subsample": "strides",
    "subsample_length": "strides", "stride": "strides", "border_mode": "padding", "bias": "use_bias",
    "inner_activation": "recurrent_activation", "pool_length": "pool_size", "length": "size", "p": "rate",
    "sigma": "stddev",
}  # fmt: skip
_KERNEL_SIZES = ("nb_row", "nb_col", "kernel_dim1", "kernel_dim2", "kernel_dim3")
_ONLY_FOR_TRAINING = (
    "init", "inner_init", "forget_bias_init", "beta_init", "gamma_init", "W_regularizer", "U_regularizer",
    "b_regularizer", "W_constraint", "b_constraint", "dropout", "dropout_W", "dropout_U", "consume_less",
)  # fmt: skip


def keras2() -> ModuleProxy:
    KerasTensor._keras_shape = property(lambda tensor: tuple(tensor.shape))
    layers = ModuleProxy("keras.layers", tf_keras.layers, **DROPPED_LAYERS)
    vars(layers).update(dict.fromkeys(_OLD_LAYER_MODULES, layers))
    vars(layers).update(merge=keras1.MergeModule("keras.layers.merge", layers))
    _accept_singular_keywords()
    inputs = {"get_source_inputs": tf_keras.utils.get_source_inputs}
    base = ModuleProxy("keras.engine", layers, tf_keras.models, **inputs, Network=tf_keras.Model)
    vars(base).update(dict.fromkeys(("topology", "base_layer", "training", "input_layer", "network"), base))
    utils = ModuleProxy("keras.utils", tf_keras.utils, tf_keras.src.utils)
    # Drawing a model needs Graphviz.
    vars(utils).update(dict.fromkeys(("plot", "plot_model"), lambda *_, **__: None))
    vars(utils).update(dict.fromkeys(("np_utils", "vis_utils", "visualize_util"), utils))
    for name in ("generic_utils", "layer_utils", "data_utils"):
        vars(utils)[name] = ModuleProxy(f"keras.utils.{name}", getattr(tf_keras.src.utils, name), tf_keras.utils)
    # Source compiles its model as it builds it, and only the old optimizers take `lr` and `decay`.
    old_optimizers = tf_keras.optimizers.legacy
    names = [name for name in dir(old_optimizers) if name[0].isupper()]
    optimizers = ModuleProxy(
        "keras.optimizers",
        old_optimizers,
        tf_keras.optimizers,
        **{n.lower(): getattr(old_optimizers, n) for n in names},
    )
    models = ModuleProxy("keras.models", tf_keras.models, Input=tf_keras.Input)
    parts = {"layers": layers, "engine": base, "utils": utils, "optimizers": optimizers, "models": models}
    parts["initializations"] = ModuleProxy("keras.initializations", keras1.Initializations())
    parts["legacy"] = ModuleProxy("keras.legacy", layers=layers)
    return ModuleProxy("keras", tf_keras, tf_keras.src, **parts, backend=_backend(), objectives=tf_keras.losses)


def _backend() -> ModuleProxy:
    real = tf_keras.backend
    backend = ModuleProxy(
        "keras.backend",
        real,
        tf_keras.src.backend,
        tf=tf.compat.v1,
        normalize_data_format=tf_keras.src.utils.conv_utils.normalize_data_format,
        # The builder owns the graph, so only the numbering of layers starts afresh.
        clear_session=real.reset_uids,
        image_dim_ordering=lambda: "tf" if real.image_data_format() == _FORMATS["tf"] else "th",
        set_image_dim_ordering=lambda order: real.set_image_data_format(_FORMATS[order]),
    )
    vars(backend).update(tensorflow_backend=backend, common=backend)
    return backend


@functools.cache
def _accept_singular_keywords() -> None:
    """`Model(input=..., output=...)`. A subclass of ours would not do, since Keras tests for the very class."""
    create = tf_keras.Model.__new__
    functional = tf_keras.src.engine.functional.Functional
    initialise = functional.__init__

    def plural(keywords: dict[str, Any]) -> dict[str, Any]:
        return {f"{key}s" if key in ("input", "output") else key: value for key, value in keywords.items()}

    @functools.wraps(create)
    def __new__(cls: Any, *arguments: Any, **keywords: Any) -> Any:
        return create(cls, *arguments, **plural(keywords))

    @functools.wraps(initialise)
    def __init__(self: Any, *arguments: Any, **keywords: Any) -> None:
        initialise(self, *arguments, **plural(keywords))

    tf_keras.Model.__new__ = staticmethod(__new__)
    functional.__init__ = __init__


def accept_keras1_arguments(patches: Patches, context: BuildContext) -> None:
    def __init__(name: str, original: Any, layer: Any, /, *arguments: Any, **keywords: Any) -> None:
        translated = _translated(name, keywords, inspect.signature(original).parameters)
        if translated.keys() != keywords.keys():
            context.features.add(OLD_KERAS)
        sizes = arguments[1:]
        if _are_kernel_sizes(name, sizes, keywords, context):
            arguments = (arguments[0], sizes)
        elif name in _CONVOLUTIONS and any(key in translated for key in _KERNEL_SIZES):
            named = [translated.pop(key) for key in _KERNEL_SIZES if key in translated]
            arguments = arguments[:1]
            translated["kernel_size"] = (*sizes, *named)
            context.features.add(OLD_KERAS)
        if name == "ZeroPadding2D" and arguments:
            arguments = (_margins(arguments[0]), *arguments[1:])
        elif name == "ZeroPadding2D" and "padding" in translated:
            translated["padding"] = _margins(translated["padding"])
        original(layer, *arguments, **translated)

    for name in _LAYERS:
        patches.wrap(getattr(tf_keras.layers, name), "__init__", functools.partial(__init__, name))
    for name in _CONVOLUTIONS:
        patches.wrap(getattr(keras.layers, name), "__init__", functools.partial(__init__, name))


def _margins(padding: Any) -> Any:
    """Keras 1 took the four margins in one tuple, or in a dict."""
    if isinstance(padding, dict):
        padding = [padding.get(f"{side}_pad", 0) for side in ("top", "bottom", "left", "right")]
    return (padding[:2], padding[2:]) if isinstance(padding, list | tuple) and len(padding) == 4 else padding


def _are_kernel_sizes(name: str, sizes: tuple[Any, ...], keywords: Collection[str], context: BuildContext) -> bool:
    """As in `Convolution2D(8, 3, 3)`, where today's Keras takes the last number for the stride."""
    if len(sizes) != _CONVOLUTIONS.get(name) or not all(isinstance(size, int) for size in sizes):
        return False
    if set(sizes) == {1}:
        return False
    # Standalone Keras refused these beside such sizes, so the source was written for tf.keras.
    if {"padding", "strides", "data_format"} & set(keywords):
        return False
    # So was `Conv2D(8, 3, 2)`, if no kernel is 3 by 2. Keras 1 put the sizes last where channels came first.
    rank = len(sizes)
    kernels = (shape for shape in context.weights.shapes.values() if len(shape) == rank + 2)
    return any(sizes in (shape[:rank], shape[-rank:]) for shape in kernels) and context.emulation.has(KERNEL_SIZES)


def _translated(name: str, keywords: dict[str, Any], parameters: Collection[str]) -> dict[str, Any]:
    new = {}
    for key, value in keywords.items():
        is_unknown = isinstance(value, Stub) or (isinstance(value, dict) and "class_name" not in value)
        if key.endswith(("_regularizer", "_constraint")) and is_unknown:
            continue
        if key in parameters:
            new[key] = value
        elif _RENAMED.get(key) in parameters:
            new[_RENAMED[key]] = value
        elif key == "dim_ordering":
            new["data_format"] = None if value == "default" else _FORMATS[value]
        elif key == "mode" and isinstance(value, int) and value == 0:
            # BatchNormalization's other modes computed something else, and stay refused.
            continue
        elif key not in _ONLY_FOR_TRAINING:
            new[key] = value
    if name == "Conv1D" and {"input_length", "input_dim"} & new.keys():
        length = new.pop("input_length", None)
        width = new.pop("input_dim", None)
        if width:
            new.setdefault("input_shape", (length, width))
    return new
