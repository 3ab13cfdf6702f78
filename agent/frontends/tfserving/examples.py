"""Classify and regress, for both REST and gRPC: tf.train.Examples in, and one result for each out."""

from collections.abc import Collection, Iterator
from functools import partial
from itertools import repeat
from typing import Any, Literal, NamedTuple

from agent.errors import InvalidInput, TooLarge
from agent.frontends import effort, values
from agent.frontends.gateway import Gateway, Target, signature_named
from model_contracts.build import Build
from model_contracts.tensors import STRING, Signature, Tensor

Method = Literal["classify", "regress"]
# As Python objects, results take a hundred times their size. So about this many values are written at a time.
_PIECE = 1 << 12


class ExampleResults(NamedTuple):
    """One row for each example."""

    method: Method
    scores: Tensor | None
    classes: Tensor | None
    # From the model's label file, for scores that come with no classes.
    labels: list[str]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.scores, self.classes) if tensor]

    @property
    def effort(self) -> int:
        return 4 * effort.of_tensors(self.tensors)

    def pieces(self) -> Iterator["ExampleResults"]:
        rows = max(effort.rows_within(_PIECE, self.tensors), 1)
        scores, classes = (values.split(each, rows) if each else repeat(None) for each in (self.scores, self.classes))
        for some_scores, some_classes in zip(scores, classes, strict=False):
            yield self._replace(scores=some_scores, classes=some_classes)


def check_count(count: int, context_size: int, max_bytes: int) -> None:
    if not count:
        raise InvalidInput("The request holds no examples.")
    if context_size * count > max_bytes:
        raise TooLarge(f"With the context in each, the examples pass {max_bytes} bytes. Send fewer at once.")


async def infer(
    gateway: Gateway, target: Target, signature_name: str | None, method: Method, examples: Tensor
) -> tuple[int, ExampleResults, str]:
    """Returns the version that answered, too."""
    return await gateway.on_one_version(target, partial(_infer, gateway, signature_name, method, examples))


async def _infer(
    gateway: Gateway, signature_name: str | None, method: Method, examples: Tensor, target: Target, build: Build
) -> tuple[int, ExampleResults, str]:
    signature = signature_named(build.signatures, signature_name)
    if not _takes_examples(signature):
        suitable = ", ".join(each.name for each in build.signatures if _takes_examples(each))
        fix = f"Set signature_name to one that does: {suitable}." if suitable else "Use predict."
        raise InvalidInput(f"To {method}, a signature must take only Examples, and {signature.name!r} does not. {fix}")
    labels = build.labels_of(signature.name)
    scores = _regression_output(signature) if method == "regress" else _scores_output(signature, labels)
    version, outputs, prediction_id, _ = await gateway.predict(target, signature, {signature.inputs[0].name: examples})
    classes = outputs.get("classes") if method == "classify" else None
    results = ExampleResults(method, outputs.get(scores), classes, labels.get(scores, []))
    if not _has_a_row_for_each(results, examples.shape[0]):
        wanted = "one number" if method == "regress" else "one row of scores, and as many classes,"
        raise InvalidInput(f"To {method}, a signature must give {wanted} for each example. Use predict.")
    return version, results, prediction_id


def _takes_examples(signature: Signature) -> bool:
    if len(signature.inputs) != 1:
        return False
    (spec,) = signature.inputs
    return spec.dtype == STRING or spec.image is not None


def _regression_output(signature: Signature) -> str:
    names = [spec.name for spec in signature.outputs]
    if len(names) == 1:
        return names[0]
    if "outputs" not in names:
        raise InvalidInput(f"To regress, a signature must give 'outputs'; {signature.name!r} gives {names}.")
    return "outputs"


def _scores_output(signature: Signature, labelled: Collection[str]) -> str:
    """The name of the scores. A signature that gives classes need not have them."""
    names = [spec.name for spec in signature.outputs]
    labelled_scores = [spec.name for spec in signature.outputs if spec.name in labelled and spec.holds_scores]
    if "scores" in names:
        return "scores"
    if labelled_scores:
        return labelled_scores[0]
    if "classes" not in names:
        raise InvalidInput(
            f"To classify, a signature must give 'classes' or 'scores'; {signature.name!r} gives {names}."
        )
    return "scores"


def _rows_and_width(tensor: Tensor) -> tuple[int, int]:
    return tensor.shape[0], tensor.shape[1] if len(tensor.shape) == 2 else 1


def _has_a_row_for_each(results: ExampleResults, count: int) -> bool:
    if any(len(tensor.shape) not in (1, 2) for tensor in results.tensors):
        return False
    if results.scores and results.scores.dtype == STRING:
        return False
    width = 1 if results.method == "regress" else _rows_and_width(results.tensors[0])[1]
    return all(_rows_and_width(tensor) == (count, width) for tensor in results.tensors)


def rows_of(results: ExampleResults) -> list[Any]:
    """For each example a number, or a list of [label, score]."""
    scores = [float(score) for score in values.to_json(results.scores)] if results.scores else []
    if results.method == "regress":
        return scores
    rows, width = _rows_and_width(results.tensors[0])
    if results.classes:
        labels = [_as_label(value) for value in values.to_json(results.classes)]
    elif len(results.labels) == width:
        labels = results.labels * rows
    else:
        labels = [""] * width * rows
    pairs = [[label, score] for label, score in zip(labels, scores or [0.0] * len(labels), strict=True)]
    return list(values.nest(pairs, (rows, width)))


def _as_label(value: Any) -> str:
    return value.decode(errors="replace") if isinstance(value, bytes) else str(value)
