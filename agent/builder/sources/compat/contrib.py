"""`tf.contrib` and `tf.estimator`, put together from where their parts live today."""

import importlib
import types
from typing import Any

import tensorflow as tf
import tf_slim
from tensorflow.python.ops import lookup_ops

from agent.builder.sources.compat import crf, recurrent
from agent.builder.sources.compat.hparams import HParams
from agent.builder.sources.compat.keras_api import keras2
from agent.builder.sources.compat.patches import ModuleProxy
from agent.builder.sources.compat.stubs import Stub

v1 = tf.compat.v1

_RNN = (
    "AttentionCellWrapper", "InputProjectionWrapper", "OutputProjectionWrapper", "LayerNormBasicLSTMCell",
    "LSTMBlockFusedCell", "TimeReversedFusedRNN", "stack_bidirectional_rnn", "stack_bidirectional_dynamic_rnn",
)  # fmt: skip


def contrib() -> ModuleProxy:
    def view(name: str, /, *sources: Any, **attributes: Any) -> ModuleProxy:
        return ModuleProxy(f"tensorflow.contrib{name}", *sources, Stub(f"tf.contrib{name}"), **attributes)

    # Old code also reaches these by their inner paths, such as contrib.layers.python.layers.initializers.
    inner = ("layers", "initializers", "regularizers", "utils", "normalization")
    parts = {name: importlib.import_module(f"tf_slim.layers.{name}") for name in inner}
    layers = view(".layers", tf_slim, python=view(".layers.python", layers=ModuleProxy("layers", tf_slim, **parts)))
    nets = ModuleProxy("nets", importlib.import_module("tf_slim.nets"), _Submodules("tf_slim.nets"))
    slim = ModuleProxy(
        "slim", tf_slim, nets=nets, python=view(".slim.python", slim=ModuleProxy("slim", tf_slim, nets=nets))
    )
    cells = ModuleProxy(
        "rnn_cell",
        v1.nn.rnn_cell,
        v1.nn,
        LSTMBlockCell=recurrent.lstm_block_cell,
        GRUBlockCellV2=v1.nn.rnn_cell.GRUCell,
        _linear=recurrent.linear,
        **{name: getattr(recurrent, name) for name in _RNN},
    )
    rnn_ops = view(".rnn.python.ops", rnn_cell=cells, core_rnn_cell=cells, core_rnn=cells, rnn=cells)
    rnn = view(".rnn", cells, core_rnn_cell=cells, python=view(".rnn.python", ops=rnn_ops))
    cudnn_rnn = view(
        ".cudnn_rnn",
        CudnnLSTM=recurrent.CudnnLSTM,
        CudnnGRU=recurrent.CudnnGRU,
        CudnnCompatibleLSTMCell=recurrent.cudnn_compatible_lstm_cell,
        CudnnCompatibleGRUCell=recurrent.CudnnCompatibleGRUCell,
        CUDNN_RNN_UNIDIRECTION="unidirectional",
        CUDNN_RNN_BIDIRECTION="bidirectional",
    )
    legacy_seq2seq = view(
        ".legacy_seq2seq",
        rnn_decoder=recurrent.rnn_decoder,
        sequence_loss_by_example=recurrent.sequence_loss_by_example,
    )
    scopes = ModuleProxy("ops", tf_slim, variables=importlib.import_module("tf_slim.ops.variables"))
    framework = view(".framework", tf_slim, nest=tf.nest, python=view(".framework.python", ops=scopes))
    own = (HashTable, index_table_from_tensor, index_to_string_table_from_tensor, string_to_index, index_to_string)
    lookup = view(
        ".lookup",
        lookup_ops,
        MutableDenseHashTable=lookup_ops.DenseHashTable,
        string_to_index_table_from_file=lookup_ops.index_table_from_file,
        string_to_index_table_from_tensor=index_table_from_tensor,
        **{each.__name__: each for each in own},
    )
    hparam = view(".training.python.training.hparam", HParams=HParams)
    training = view(".training.python", training=view(".training.python.training", hparam=hparam))
    # No optimizer is ever run, so one may stand for another.
    adam = dict.fromkeys(("LazyAdamOptimizer", "NadamOptimizer"), v1.train.AdamOptimizer)
    return view(
        "",
        layers=layers,
        slim=slim,
        rnn=rnn,
        framework=framework,
        lookup=lookup,
        keras=keras2(),
        training=view(".training", HParams=HParams, python=training),
        cudnn_rnn=cudnn_rnn,
        legacy_seq2seq=legacy_seq2seq,
        seq2seq=view(".seq2seq", sequence_loss=recurrent.sequence_loss),
        losses=view(".losses", tf_slim.losses),
        metrics=view(".metrics", tf_slim.metrics),
        opt=view(".opt", **adam),
        learn=view(".learn", ModeKeys=types.SimpleNamespace(TRAIN="train", EVAL="eval", INFER="infer")),
        crf=view(".crf", crf),
        image=view(".image", transform=transform, rotate=rotate, translate=translate),
        signal=view(".signal", tf.signal),
        distributions=view(".distributions", v1.distributions),
    )


def estimator() -> ModuleProxy:
    """Enough to call a `model_fn` for its predictions."""
    modes = types.SimpleNamespace(TRAIN="train", EVAL="eval", PREDICT="infer")
    export = types.SimpleNamespace(
        **dict.fromkeys(("PredictOutput", "ClassificationOutput", "RegressionOutput"), lambda *_, **__: None)
    )
    return ModuleProxy(
        "tensorflow.estimator",
        Stub("tf.estimator"),
        ModeKeys=modes,
        EstimatorSpec=lambda mode, predictions=None, *_, **__: predictions,
        export=ModuleProxy("export", export, Stub("tf.estimator.export")),
    )


class _Submodules:
    def __init__(self, package: str) -> None:
        self._package = package

    def __getattr__(self, name: str) -> Any:
        try:
            return importlib.import_module(f"{self._package}.{name}")
        except ImportError:
            raise AttributeError(name) from None


# `lookup` had these under its own names, and called the vocabulary `mapping`.


class HashTable(v1.lookup.StaticHashTable):  # type: ignore[misc, name-defined]
    def __init__(self, initializer: Any, default_value: Any, shared_name: Any = None, name: Any = None) -> None:
        super().__init__(initializer, default_value, name)

    init = property(lambda self: self.initializer)


def index_table_from_tensor(mapping: Any, *arguments: Any, **keywords: Any) -> Any:
    return lookup_ops.index_table_from_tensor(mapping, *arguments, **keywords)


def index_to_string_table_from_tensor(mapping: Any, default_value: str = "UNK", name: Any = None) -> Any:
    return lookup_ops.index_to_string_table_from_tensor(mapping, default_value, name)


def string_to_index(tensor: Any, mapping: Any, default_value: int = -1, name: Any = None) -> Any:
    return index_table_from_tensor(mapping, default_value=default_value, name=name).lookup(tensor)


def index_to_string(tensor: Any, mapping: Any, default_value: str = "UNK", name: Any = None) -> Any:
    return index_to_string_table_from_tensor(mapping, default_value, name).lookup(tensor)


# What networks use of `image`.


def _as_batch(images: Any) -> tuple[Any, Any]:
    """The images with four axes, and the index that takes the added ones away again."""
    images = tf.convert_to_tensor(images)
    whole = slice(None)
    if images.shape.ndims == 2:
        return images[None, :, :, None], (0, whole, whole, 0)
    return (images[None], 0) if images.shape.ndims == 3 else (images, whole)


def transform(
    images: Any, transforms: Any, interpolation: str = "NEAREST", output_shape: Any = None, name: str | None = None
) -> Any:
    batch, undo = _as_batch(images)
    result = tf.raw_ops.ImageProjectiveTransformV2(
        images=batch,
        transforms=tf.reshape(tf.cast(transforms, tf.float32), [-1, 8]),
        output_shape=tf.shape(batch)[1:3] if output_shape is None else output_shape,
        interpolation=interpolation.upper(),
        name=name,
    )
    if output_shape is None:
        result.set_shape(batch.shape)
    return result[undo]


def translate(images: Any, translations: Any, interpolation: str = "NEAREST", name: str | None = None) -> Any:
    right, down = tf.unstack(tf.reshape(tf.cast(translations, tf.float32), [-1, 2]), axis=1)
    zero = tf.zeros_like(right)
    one = tf.ones_like(right)
    rows = [one, zero, -right, zero, one, -down, zero, zero]
    return transform(images, tf.stack(rows, 1), interpolation, name=name)


def rotate(images: Any, angles: Any, interpolation: str = "NEAREST", name: str | None = None) -> Any:
    """Anticlockwise about the centre, in radians."""
    y, x = tf.unstack(tf.cast(tf.shape(_as_batch(images)[0])[1:3] - 1, tf.float32) / 2, 2)
    angles = tf.reshape(tf.cast(angles, tf.float32), [-1])
    cos = tf.cos(angles)
    sin = tf.sin(angles)
    zero = tf.zeros_like(angles)
    rows = [cos, -sin, x - cos * x + sin * y, sin, cos, y - sin * x - cos * y, zero, zero]
    return transform(images, tf.stack(rows, 1), interpolation, name=name)
