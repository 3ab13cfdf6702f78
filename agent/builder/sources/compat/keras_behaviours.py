"""Makes the installed Keras compute what the Keras that trained a model computed.

The library's own classes are changed, for as long as the model is built. That reaches a layer however it comes about:
from source, from a saved configuration, as a subclass, or as the copy that Bidirectional makes. A default is supplied
only where the argument is absent, so what the source or the configuration says always wins.
"""

import contextlib
import functools
import inspect
import posixpath
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras
import tensorflow as tf
import tf_keras
from tf_keras.src.applications import mobilenet

from agent.builder import keras_versions
from agent.builder.context import BuildContext
from agent.builder.keras_versions import Behaviour, Emulation
from agent.builder.sources.compat import cudnn, keras1, keras_api, theano
from agent.builder.sources.compat.patches import ModuleProxy, Patches
from model_contracts.errors import ContractError

v1 = tf.compat.v1

RECURRENT = ("LSTM", "GRU", "LSTMCell", "GRUCell")

# Given the arguments that a layer's constructor was called with, returns those to add.
_Defaults = Callable[[dict[str, Any]], dict[str, Any]]


@contextlib.contextmanager
def as_trained(context: BuildContext) -> Iterator[None]:
    emulation = context.emulation
    # Layers are numbered, and a model that is built again must have the same names.
    tf_keras.backend.reset_uids()
    keras.src.utils.naming.reset_uids()
    with Patches() as patches:
        patches.callback(tf_keras.backend.set_image_data_format, tf_keras.backend.image_data_format())
        if emulation.channels_first:
            tf_keras.backend.set_image_data_format("channels_first")
        _restore_defaults(patches, context)
        _restore_arithmetic(patches, emulation)
        _restore_mobilenet(patches, emulation)
        # Last, so that the old names are translated before any default is supplied.
        keras_api.accept_keras1_arguments(patches, context)
        keras1.restore_layer_api(patches)
        cudnn.run_on_cpu(patches)
        if emulation.version.keras < (2,):
            keras1.load_by_name(patches)
        if emulation.version.standalone:
            # It matters only to training, and would refuse old arguments and metrics.
            patches.wrap(tf_keras.Model, "compile", lambda *_, **__: None)
        if emulation.maybe_theano:
            theano.restore_windows(patches, emulation)
        yield


def _restore_defaults(patches: Patches, context: BuildContext) -> None:
    emulation = context.emulation

    def supply(layer: Any, defaults: _Defaults) -> None:
        names = list(inspect.signature(layer.__init__).parameters)

        def __init__(original: Any, *arguments: Any, **keywords: Any) -> None:
            given = dict(zip(names, arguments, strict=False)) | keywords
            original(*arguments, **keywords, **defaults(given))

        patches.wrap(layer, "__init__", __init__)

    def old(name: str, values: dict[Behaviour, Any], given: dict[str, Any]) -> dict[str, Any]:
        held = [] if name in given else [behaviour for behaviour in values if emulation.has(behaviour)]
        return {name: values[held[0]]} if held else {}

    def recurrent(kind: str, given: dict[str, Any]) -> dict[str, Any]:
        is_gru = kind.startswith("GRU")
        if _was_cudnn(context, given.get("units"), gates=3 if is_gru else 4):
            return {}
        gates = old("recurrent_activation", {keras_versions.HARD_GATES: "hard_sigmoid"}, given)
        return gates | (old("reset_after", {keras_versions.RESET_BEFORE: False}, given) if is_gru else {})

    def v1_recurrent(kind: str, given: dict[str, Any]) -> dict[str, Any]:
        # These classes have the old defaults themselves, so the behaviour is only noted.
        if "recurrent_activation" not in given or (kind.startswith("GRU") and "reset_after" not in given):
            emulation.has(keras_versions.V1_RECURRENT)
        return {}

    def normalization(given: dict[str, Any]) -> dict[str, Any]:
        if emulation.has(keras_versions.DEVIATIONS):
            cause = keras_versions.DEVIATIONS.phrase
            raise ContractError(f"In {emulation.version}, {cause}, which cannot be served. Convert the weights.")
        return old("epsilon", {keras_versions.EPSILON_1E_5: 1e-5, keras_versions.EPSILON_1E_6: 1e-6}, given)

    def flatten(given: dict[str, Any]) -> dict[str, Any]:
        if tf_keras.backend.image_data_format() == "channels_last":
            return {}
        return old("data_format", {keras_versions.PLAIN_FLATTEN: "channels_last"}, given)

    for kind in RECURRENT:
        supply(getattr(v1.keras.layers, kind), functools.partial(v1_recurrent, kind))
    for library in (tf_keras, keras):
        for kind in RECURRENT:
            supply(getattr(library.layers, kind), functools.partial(recurrent, kind))
        supply(library.layers.BatchNormalization, normalization)
    supply(tf_keras.layers.Flatten, flatten)
    for kind in ("ConvLSTM1D", "ConvLSTM2D", "ConvLSTM3D"):
        gates = {keras_versions.HARD_CONVOLUTIONAL_GATES: "hard_sigmoid"}
        supply(getattr(keras.layers, kind), functools.partial(old, "recurrent_activation", gates))


def _restore_mobilenet(patches: Patches, emulation: Emulation) -> None:
    """The weights fit either way, so this change in `keras.applications` would go unnoticed."""
    layers = mobilenet.VersionAwareLayers()

    def pad(padding: Any, **keywords: Any) -> Any:
        return layers.ZeroPadding2D(1 if emulation.has(keras_versions.EVEN_MOBILENET) else padding, **keywords)

    def convolve(*arguments: Any, **keywords: Any) -> Any:
        if keywords["name"] != "conv1" or not emulation.has(keras_versions.EVEN_MOBILENET):
            return layers.Conv2D(*arguments, **keywords)
        return lambda x: layers.Conv2D(*arguments, **keywords | {"padding": "valid"})(pad(1, name="conv1_pad")(x))

    old = ModuleProxy("layers", layers, ZeroPadding2D=pad, Conv2D=convolve)
    patches.enter_context(mock.patch.object(mobilenet, "VersionAwareLayers", lambda: old))


def _was_cudnn(context: BuildContext, units: Any, gates: int) -> bool:
    """The weights are a CuDNN layer's, which has two biases. It always computed what today's plain layer does."""
    shapes = context.weights.shapes
    return any(
        shapes.get(posixpath.join(posixpath.dirname(name), "bias:0")) == (2 * shape[1],)
        for name, shape in shapes.items()
        if name.endswith("/recurrent_kernel:0") and isinstance(units, int) and shape == (units, gates * units)
    )


def _restore_arithmetic(patches: Patches, emulation: Emulation) -> None:
    def upsample(images: Any, resize: Callable[[], Any], factors: tuple[int, int], interpolation: str) -> Any:
        if interpolation != "bilinear" or factors == (1, 1) or not emulation.has(keras_versions.CORNER_BILINEAR):
            return resize()
        with mock.patch.object(images, "resize", lambda x, size, **_: v1.image.resize(x, size)):
            return resize()

    def resize_images(
        original: Any, x: Any, height_factor: int, width_factor: int, data_format: str, interpolation: str = "nearest"
    ) -> Any:
        resize = functools.partial(original, x, height_factor, width_factor, data_format, interpolation)
        return upsample(tf.compat.v2.image, resize, (height_factor, width_factor), interpolation)

    def upsample_in_keras3(original: Any, layer: Any, inputs: Any) -> Any:
        return upsample(tf.image, lambda: original(layer, inputs), tuple(layer.size), layer.interpolation)

    def resize(original: Any, *arguments: Any, **keywords: Any) -> Any:
        # TensorFlow 1 had no such argument.
        if "antialias" not in keywords and emulation.has(keras_versions.CORNER_RESIZE):
            return v1.image.resize(*arguments, **keywords)
        return original(*arguments, **keywords)

    def batch_dot(original: Any, x: Any, y: Any, axes: Any = None) -> Any:
        rank = len(x.shape)
        if rank < 4 or len(y.shape) != rank or not emulation.has(keras_versions.MATMUL_BATCH_DOT):
            return original(x, y, axes)
        of_x, of_y = (axes, axes) if isinstance(axes, int) else axes or (rank - 1, rank - 2)
        return tf.matmul(x, y, adjoint_a=of_x != rank - 1, adjoint_b=of_y == rank - 1)

    def bidirectional(original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        masked = any(each is not None for each in tf.nest.flatten(keywords.get("mask")))
        if masked and layer.return_sequences and emulation.has(keras_versions.REPEATED_STEPS):
            layer.forward_layer.zero_output_for_mask = False
            layer.backward_layer.zero_output_for_mask = False
        return original(layer, *arguments, **keywords)

    def rnn(original: Any, *arguments: Any, **keywords: Any) -> Any:
        # To keep only the last step, Keras overwrites an element of an array, which TF1's loops cannot do.
        if not v1.control_flow_v2_enabled():
            keywords["return_all_outputs"] = True
        return original(*arguments, **keywords)

    def hard_sigmoid(original: Any, x: Any) -> Any:
        # Keras 3's rises by 1/6.
        return original(x * 1.2 if emulation.has(keras_versions.STEEP_HARD_SIGMOID) else x)

    def convolve_in_keras3(original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        if max(layer.kernel_size) > 1 and emulation.has(keras_versions.FLIPPED_KERNELS):
            raise ContractError('Weights that Theano trained need Keras 2. Set dialect = "keras2" under [graph].')
        return original(layer, *arguments, **keywords)

    patches.wrap_backend("resize_images", resize_images)
    patches.wrap_backend("batch_dot", batch_dot)
    patches.wrap_backend("rnn", rnn)
    patches.wrap(tf.image, "resize", resize)
    patches.wrap(tf_keras.layers.Bidirectional, "call", bidirectional)
    patches.wrap(keras.layers.Bidirectional, "call", bidirectional)
    patches.wrap(keras.layers.UpSampling2D, "call", upsample_in_keras3)
    patches.wrap(keras.src.ops, "hard_sigmoid", hard_sigmoid)
    if emulation.maybe_theano:
        for name in dir(keras.layers):
            if name.startswith("Conv") and not name.startswith("Convolution"):
                patches.wrap(getattr(keras.layers, name), "build", convolve_in_keras3)
