"""The layers that Keras 2 dropped, and what Keras 1 let a team's own layers do."""

import functools
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any
from unittest import mock

import tensorflow as tf
import tf_keras
from tf_keras.src import backend
from tf_keras.src.saving.legacy import hdf5_format
from tf_keras.src.utils import conv_utils, generic_utils

from agent.builder.sources.compat.patches import ModuleProxy, Patches

Layer = tf_keras.layers.Layer

# How a weight's name ends, after its layer's.
WEIGHT_ENDING = re.compile(r"_([WUb](_[a-z]+)?|gamma|beta|running_(mean|std)|alphas)(_\d+)?(:0)?$")

_ELEMENTWISE = {"sum": tf.add, "ave": tf.add, "mul": tf.multiply, "max": tf.maximum}
_COMMON = ("name", "trainable", "input_shape", "batch_input_shape", "input_dim", "dtype", "weights")


class Merge(Layer):  # type: ignore[misc, valid-type]
    """Given `layers`, it joins their outputs, and can start a Sequential model."""

    def __init__(
        self,
        layers: Sequence[Any] | None = None,
        mode: Any = "sum",
        concat_axis: int = -1,
        dot_axes: Any = -1,
        output_shape: Any = None,
        output_mask: Any = None,
        arguments: dict[str, Any] | None = None,
        name: str | None = None,
    ) -> None:
        super().__init__(name=name, autocast=False)
        if not callable(mode) and mode not in (*_ELEMENTWISE, "concat", "dot", "cos"):
            raise ValueError(f"Merge has no mode {mode!r}")
        self._mode = mode
        self._concat_axis = concat_axis
        self._dot_axes = dot_axes
        self._output_mask = output_mask
        self._arguments = arguments or {}
        if layers:
            self([each.outputs[0] if isinstance(each, tf_keras.Model) else each.output for each in layers])

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> "Merge":
        settings = {key: value for key, value in config.items() if not key.endswith("_type")}
        for key in ("mode", "output_mask"):
            if config.get(f"{key}_type") == "lambda":
                settings[key] = generic_utils.func_load(config[key], globs=custom_objects)
            elif config.get(f"{key}_type") == "function":
                settings[key] = custom_objects[config[key]]
        settings["layers"] = [tf_keras.layers.deserialize(each, custom_objects) for each in config.get("layers", ())]
        return cls(**settings)

    def call(self, inputs: Sequence[Any]) -> Any:
        if callable(self._mode):
            return self._mode(inputs, **self._arguments)
        if self._mode == "concat":
            return tf.concat(inputs, self._concat_axis)
        if self._mode in _ELEMENTWISE:
            joined = functools.reduce(_ELEMENTWISE[self._mode], inputs)
            return joined / len(inputs) if self._mode == "ave" else joined
        one, other = inputs
        given = [self._dot_axes] * 2 if isinstance(self._dot_axes, int) else self._dot_axes
        axes = [axis % len(each.shape) for axis, each in zip(given, inputs, strict=True)]
        dot = functools.partial(backend.batch_dot, axes=axes)
        if self._mode == "dot":
            return dot(one, other)
        lengths = tf.maximum(backend.sqrt(dot(one, one) * dot(other, other)), backend.epsilon())
        return tf.expand_dims(dot(one, other) / lengths, 1)

    def compute_mask(self, inputs: Sequence[Any], mask: Sequence[Any] | None = None) -> Any:
        masks = [each for each in mask or () if each is not None]
        if not masks or self._mode in ("dot", "cos"):
            return None
        if callable(self._mode):
            return self._output_mask(mask) if callable(self._output_mask) else self._output_mask
        if self._mode == "concat":
            return tf_keras.layers.Concatenate(self._concat_axis).compute_mask(inputs, mask)
        return functools.reduce(tf.logical_and, masks)


class MergeModule(ModuleProxy):
    """`keras.layers.merge` was a function in Keras 1, a module in Keras 2, and for a while both."""

    def __call__(self, inputs: Sequence[Any], *arguments: Any, **keywords: Any) -> Any:
        return Merge(None, *arguments, **keywords)(inputs)


class _DroppedLayer(Layer):  # type: ignore[misc, valid-type]
    def __init__(self, keywords: dict[str, Any]) -> None:
        """The other arguments were for training."""
        super().__init__(**{key: keywords[key] for key in _COMMON if keywords.get(key) is not None})

    def _weights(self, **shapes: Sequence[int]) -> list[Any]:
        return [self.add_weight(name, shape, initializer="zeros") for name, shape in shapes.items()]


class Highway(_DroppedLayer):
    def __init__(self, *, activation: Any = None, bias: bool = True, **keywords: Any) -> None:
        super().__init__(keywords)
        self._activation = tf_keras.activations.get(activation)
        self._has_bias = bias

    def build(self, shape: Any) -> None:
        self._kernels = self._weights(W=[shape[1]] * 2, W_carry=[shape[1]] * 2)
        self._biases = self._weights(b=shape[1:], b_carry=shape[1:]) if self._has_bias else [0.0, 0.0]

    def call(self, x: Any) -> Any:
        gate = tf.sigmoid(x @ self._kernels[1] + self._biases[1])
        return gate * self._activation(x @ self._kernels[0] + self._biases[0]) + (1 - gate) * x


class MaxoutDense(_DroppedLayer):
    def __init__(self, output_dim: int, nb_feature: int = 4, *, bias: bool = True, **keywords: Any) -> None:
        super().__init__(keywords)
        self._sizes = (nb_feature, output_dim)
        self._has_bias = bias

    def build(self, shape: Any) -> None:
        (self._kernel,) = self._weights(W=[self._sizes[0], shape[1], self._sizes[1]])
        self._bias = self._weights(b=self._sizes)[0] if self._has_bias else 0.0

    def call(self, x: Any) -> Any:
        return tf.reduce_max(backend.dot(x, self._kernel) + self._bias, 1)


def _named(kind: str, keywords: dict[str, Any]) -> dict[str, Any]:
    """With the name that the dropped class would have given it, by which its weights are found."""
    return keywords | {"name": keywords.get("name") or backend.unique_object_name(kind)}


def _time_distributed_dense(*arguments: Any, input_dim: Any = None, input_length: Any = None, **keywords: Any) -> Any:
    first = {"input_shape": (input_length, input_dim)} if input_dim and "batch_input_shape" not in keywords else {}
    return tf_keras.layers.Dense(*arguments, **_named("timedistributeddense", first | keywords))


def _atrous_1d(*arguments: Any, atrous_rate: Any = 1, **keywords: Any) -> Any:
    return tf_keras.layers.Conv1D(*arguments, dilation_rate=atrous_rate, **_named("atrousconvolution1d", keywords))


def _atrous_2d(nb_filter: int, nb_row: int, nb_col: int, *, atrous_rate: Any = 1, **keywords: Any) -> Any:
    keywords = _named("atrousconvolution2d", keywords)
    return tf_keras.layers.Conv2D(nb_filter, (nb_row, nb_col), dilation_rate=atrous_rate, **keywords)


class Conv2DTranspose(tf_keras.layers.Conv2DTranspose):  # type: ignore[misc]
    """Keras goes by this name when it converts the weights."""

    stated_shape: Sequence[int | None]

    def build(self, shape: Any) -> None:
        first = 2 if self.data_format == "channels_first" else 1
        self.output_padding = tuple(
            self.stated_shape[first + axis]
            - conv_utils.deconv_output_length(shape[first + axis], size, self.padding, 0, self.strides[axis])
            for axis, size in enumerate(self.kernel_size)
        )
        super().build(shape)


def _deconvolution(*arguments: Any, **keywords: Any) -> Any:
    """Keras 1 was told the output's shape. Keras 2 kept the name for its own transposed convolution."""
    if len(arguments) == 4:
        *arguments, keywords["output_shape"] = arguments  # type: ignore[assignment]
    stated_shape = keywords.pop("output_shape", None)
    if stated_shape is None:
        return tf_keras.layers.Conv2DTranspose(*arguments, **keywords)
    keywords |= zip(("nb_filter", "nb_row", "nb_col"), arguments, strict=False)
    layer = Conv2DTranspose(**_named("deconvolution2d", keywords))
    layer.stated_shape = stated_shape
    return layer


LAYERS = {
    "Merge": Merge, "Highway": Highway, "MaxoutDense": MaxoutDense, "TimeDistributedDense": _time_distributed_dense,
    "AtrousConvolution1D": _atrous_1d, "AtrousConv1D": _atrous_1d, "AtrousConvolution2D": _atrous_2d,
    "AtrousConv2D": _atrous_2d, "Deconvolution2D": _deconvolution, "Deconv2D": _deconvolution,
}  # fmt: skip


class Initializations:
    """The module of that name, whose functions took a shape and made the variable themselves."""

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return self.get(name)

    def get(self, name: Any, **_: Any) -> Any:
        if callable(name):
            return name
        return lambda shape, *_, **__: backend.variable(tf_keras.initializers.get(name)(tuple(shape)))


def restore_layer_api(patches: Patches) -> None:
    def add_weight(original: Any, layer: Any, *arguments: Any, **keywords: Any) -> Any:
        # The shape came first, until Keras 2.0.4.
        if arguments and isinstance(arguments[0], tuple | list | tf.TensorShape):
            return original(layer, **dict(zip(("shape", "initializer", "name"), arguments, strict=False)), **keywords)
        return original(layer, *arguments, **keywords)

    def set_weights(own: str, other: str, layer: Any, weights: Iterable[Any]) -> None:
        vars(layer)[own] = list(weights)
        vars(layer)[other] = [each for each in vars(layer)[other] if id(each) not in set(map(id, weights))]

    def add(original: Any, model: Any, layer: Any) -> None:
        if isinstance(layer, Merge) and layer.inbound_nodes and not model.layers:
            model._has_explicit_input_shape = True
            model._init_graph_network(tf_keras.utils.get_source_inputs(layer.output), [layer.output])
            model._graph_initialized = True
        else:
            original(model, layer)

    patches.wrap(Layer, "add_weight", add_weight)
    patches.wrap(tf_keras.Sequential, "add", add)
    lists = ("_trainable_weights", "_non_trainable_weights")
    for own, other in (lists, lists[::-1]):
        settable = getattr(Layer, own[1:]).setter(functools.partial(set_weights, own, other))
        patches.enter_context(mock.patch.object(Layer, own[1:], settable))


def load_by_name(patches: Patches) -> None:
    """Keras gives a file's weights to the layers in order, and early 1.0 ordered parallel branches by their names.

    So the layers are paired by name, where that pairs them all. The numbers that end generated names may have started
    elsewhere, and only their order counts.
    """

    def load(original: Any, group: Any, model: Any) -> None:
        read = hdf5_format.load_attributes_from_hdf5_group
        saved = [name for name in read(group, "layer_names") if read(group[name], "weight_names")]
        layers = [layer for layer in model.layers if layer.weights]
        names = _paired([layer.name for layer in layers], saved)
        orders = {(group.name, "layer_names"): names}
        for layer, name in zip(layers, names, strict=False):
            if isinstance(layer, tf_keras.Model):
                orders[group[name].name, "weight_names"] = _inner_order(layer, read(group[name], "weight_names"))

        def reordered(owner: Any, key: str) -> Any:
            return orders.get((owner.name, key)) or read(owner, key)

        with mock.patch.object(hdf5_format, "load_attributes_from_hdf5_group", reordered):
            original(group, model)

    patches.wrap(hdf5_format, "load_weights_from_hdf5_group", load)


def _inner_order(model: Any, weights: list[str]) -> list[str]:
    """A model inside another has one list of weights: its layers' trainable ones, and then the rest."""
    owner: Callable[[str], str] = functools.partial(WEIGHT_ENDING.sub, "")
    layers = [layer.name for layer in model._flatten_layers() if layer.weights and not any(_inner_layers(layer))]
    owners = _paired(layers, list(dict.fromkeys(map(owner, weights))))
    if owners == list(dict.fromkeys(map(owner, weights))):
        return weights
    return sorted(weights, key=lambda name: ("_running_" in name, owners.index(owner(name))))


def _inner_layers(layer: Any) -> list[Any]:
    return layer.layers if isinstance(layer, tf_keras.Model) else []


def _paired(ours: list[str], saved: list[str]) -> list[str]:
    """For each of our names the saved one, or else `saved` as it is."""
    families = [_families(ours), _families(saved)]
    sizes = [{family: len(names) for family, names in each.items()} for each in families]
    if sizes[0] != sizes[1]:
        return saved
    pairs = (pair for family in sizes[0] for pair in zip(families[0][family], families[1][family], strict=True))
    return list(map(dict(pairs).__getitem__, ours))


def _families(names: list[str]) -> dict[str, list[str]]:
    numbered = defaultdict(list)
    for name in names:
        stem, number = re.findall(r"\A(.*?)(?:_(\d+))?\Z", name, re.DOTALL)[0]
        numbered[stem.replace("_", "").replace("convolution", "conv")].append((int(number or 0), name))
    return {family: [name for _, name in sorted(members)] for family, members in numbered.items()}
