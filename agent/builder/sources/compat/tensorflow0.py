"""TensorFlow before 1.0: its names, its orders of arguments, and how its recurrent cells made their variables.

An old order is recognised only by arguments that the later function would have refused.
"""

import functools
import numbers
import re
from collections.abc import Callable, Collection, Iterable
from typing import Any

import tensorflow as tf

from agent.builder.sources.compat.patches import ModuleProxy, Patches

v1 = tf.compat.v1

_SUMMARIES = ("scalar_summary", "histogram_summary", "image_summary", "merge_summary", "merge_all_summaries")
_LOSSES = ("softmax", "sparse_softmax", "sigmoid")
_CELLS = {
    "BasicRNNCell": "basic_rnn_cell", "BasicLSTMCell": "basic_lstm_cell", "LSTMCell": "lstm_cell",
    "GRUCell": "gru_cell", "MultiRNNCell": "multi_rnn_cell",
}  # fmt: skip
# Until TensorFlow 1.2.
_OLD_CELL_VARIABLE = re.compile(r"(Linear/Matrix|LSTMCell/W_0|(lstm|rnn)_cell/weights|gru_cell/gates/weights)$")
# Applied in turn to a name in small letters without underscores, these give the same for its old and new forms.
_SPELLINGS = (
    (r"(linear/matrix|weights|(?<=lstmcell/)w0)$", "kernel"),
    (r"(linear/bias|biases|(?<=lstmcell/)b)$", "bias"),
    (r"birnn/?(fw|bw)", r"bidirectionalrnn/\1"),
    (r"(moments\d*)/(\w+/)?(mean|squeeze)/", r"\1/mean/"),
    (r"(moments\d*)/(\w+/)?(variance|squeeze1)/", r"\1/variance/"),
)


def with_old_names(library: Any, seq2seq: Any) -> dict[str, Any]:
    """The attributes of `tensorflow` that also mean what they did then. `library` has today's."""

    def concat(*arguments: Any, **keywords: Any) -> Any:
        if "concat_dim" in keywords or (arguments and isinstance(arguments[0], numbers.Integral)):
            return _concat(*arguments, **keywords)
        return library.concat(*arguments, **keywords)

    def split(*arguments: Any, **keywords: Any) -> Any:
        if "split_dim" in keywords or (arguments and isinstance(arguments[0], numbers.Integral)):
            return _split(*arguments, **keywords)
        return library.split(*arguments, **keywords)

    def reverse(tensor: Any, axis: Any = None, name: str | None = None, dims: Any = None) -> Any:
        axis = dims if axis is None else axis
        if isinstance(axis, list | tuple) and all(isinstance(each, bool) for each in axis):
            axis = [place for place, is_reversed in enumerate(axis) if is_reversed]
        return tf.reverse(tensor, axis, name)

    def resize_images(images: Any, size: Any, *arguments: Any, **keywords: Any) -> Any:
        if isinstance(size, numbers.Integral):
            return v1.image.resize_images(images, [size, arguments[0]], *arguments[1:], **keywords)
        return v1.image.resize_images(images, size, *arguments, **keywords)

    losses = {f"{kind}_cross_entropy_with_logits" for kind in _LOSSES}
    return {
        "concat": concat,
        "split": split,
        "reverse": reverse,
        "concat_v2": tf.concat,
        "mul": tf.multiply,
        "sub": tf.subtract,
        "neg": tf.negative,
        "inv": tf.math.reciprocal,
        "pack": functools.partial(tf.stack, name="pack"),
        "unpack": tf.unstack,
        "select": v1.where,
        "batch_matmul": lambda x, y, adj_x=False, adj_y=False, name=None: tf.matmul(
            x, y, adjoint_a=adj_x, adjoint_b=adj_y, name=name
        ),
        **dict.fromkeys(_SUMMARIES, lambda *_, **__: None),
        "zeros_initializer": _or_function(library.zeros_initializer, tf.zeros),
        "ones_initializer": _or_function(library.ones_initializer, tf.ones),
        "nn": ModuleProxy(
            "tensorflow.nn",
            library.nn,
            rnn=v1.nn.static_rnn,
            bidirectional_rnn=v1.nn.static_bidirectional_rnn,
            seq2seq=seq2seq,
            **{name: _logits_first(getattr(v1.nn, name)) for name in losses if library.nn is v1.nn},
        ),
        "image": ModuleProxy(
            "tensorflow.image",
            library.image,
            resize_images=resize_images,
            per_image_whitening=tf.image.per_image_standardization,
        ),
        "train": ModuleProxy("tensorflow.train", library.train, SummaryWriter=v1.summary.FileWriter),
    }


def _concat(concat_dim: int, values: Any, name: str = "concat") -> Any:
    return tf.concat(values, concat_dim, name)


def _split(split_dim: int, num_split: int, value: Any, name: str = "split") -> Any:
    return tf.split(value, num_split, split_dim, name=name)


def _or_function(initializer: type, make: Callable[..., Any]) -> type:
    """It was a function of the shape before it was a class."""

    def __new__(cls: type, *arguments: Any, **keywords: Any) -> Any:
        has_shape = "shape" in keywords or (arguments and isinstance(arguments[0], list | tuple | tf.TensorShape))
        return (make if has_shape else initializer)(*arguments, **keywords)

    return type(initializer.__name__, (initializer,), {"__new__": __new__})


def _logits_first(loss: Callable[..., Any]) -> Callable[..., Any]:
    """TensorFlow 1 took these two by name only."""

    def by_name(logits: Any, labels: Any = None, targets: Any = None, **keywords: Any) -> Any:
        return loss(logits=logits, labels=targets if labels is None else labels, **keywords)

    return by_name


def has_old_cells(saved: Iterable[str]) -> bool:
    return any(map(_OLD_CELL_VARIABLE.search, saved))


def unshare_cells(patches: Patches) -> None:
    """A cell had no variables of its own, but those of the scope in which it was called.

    So `MultiRNNCell([cell] * 2)` had two layers of weights, where today it has one. Each scope gets its own copy.
    """

    def __init__(original: Any, cell: Any, *arguments: Any, **keywords: Any) -> None:
        original(cell, *arguments, **keywords)
        if type(cell).__name__ in _CELLS:
            vars(cell)["_copy_in"] = functools.cache(lambda scope: _made(original, type(cell), arguments, keywords))

    def __call__(original: Any, cell: Any, inputs: Any, state: Any, scope: Any = None) -> Any:
        if "_copy_in" not in vars(cell):
            return original(cell, inputs, state, scope)
        scope = scope or _CELLS[type(cell).__name__]
        copy = cell._copy_in((v1.get_variable_scope().name, getattr(scope, "name", scope)))
        return original(copy, inputs, state, scope)

    for name in _CELLS:
        patches.wrap(getattr(v1.nn.rnn_cell, name), "__init__", __init__)
        patches.wrap(getattr(v1.nn.rnn_cell, name), "__call__", __call__)


def _made(initialise: Any, kind: Any, arguments: Any, keywords: Any) -> Any:
    cell = kind.__new__(kind)
    initialise(cell, *arguments, **keywords)
    return cell


def old_spellings(variables: Iterable[str], saved: Collection[str]) -> dict[str, str]:
    """The saved names of the variables that TensorFlow names otherwise today: cells', and averages of `moments`."""

    def plain(name: str) -> str:
        name = name.lower().replace("_", "")
        for old, new in _SPELLINGS:
            name = re.sub(old, new, name)
        return name

    by_plain: dict[str, list[str]] = {}
    for name in saved:
        by_plain.setdefault(plain(name), []).append(name)
    renamed = (name for name in variables if name not in saved and re.search("_cell/|moments", name))
    return {name: by_plain[plain(name)][0] for name in renamed if len(by_plain.get(plain(name), ())) == 1}
