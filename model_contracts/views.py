"""Signatures that model.toml declares. Each is a view of one of the graph's own: other names, hooks and results."""

from collections.abc import Collection, Sequence
from typing import Literal, NoReturn

import msgspec
from msgspec.structs import replace

from model_contracts.detections import DetectionNames, Detector
from model_contracts.errors import ContractError, suggest
from model_contracts.tensors import (
    DEFAULT_SIGNATURE,
    FREE,
    STRING,
    Holds,
    ImageSpec,
    Quantization,
    Signature,
    TensorSpec,
    layout_of,
)

Kind = Literal["tensor", "classes", "indices", "scores", "threshold", "argmax", "png", "picture", "detections"]
RANKINGS = ("classes", "indices", "scores")
# A mask's `size` is one of these, or else the name of an input in which each request gives it.
MODEL_SIZE = "model"
PICTURE_SIZE = "picture"
DEFAULT_TOP = 5


class ViewInput(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    # The name that the graph, or `preprocess`, knows it by.
    to: str
    # Callers see it as a list of files.
    encoded: bool = False
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    image: ImageSpec | None = None
    quantization: Quantization | None = None
    columns: tuple[str, ...] = ()
    sample_rate: int | None = None

    @property
    def decoded(self) -> TensorSpec:
        return TensorSpec(
            self.name,
            self.dtype,
            self.shape,
            self.image,
            columns=self.columns,
            sample_rate=self.sample_rate,
            quantization=self.quantization,
        )


class Result(msgspec.Struct, frozen=True, omit_defaults=True):
    name: str
    kind: Kind = "tensor"
    # The output of the graph, or of `postprocess`, that it is made from.
    of: str | None = None
    top: int = DEFAULT_TOP
    softmax: bool = False
    threshold: float | None = None
    palette: tuple[tuple[int, int, int], ...] = ()
    size: str = MODEL_SIZE
    dtype: str | None = None
    shape: tuple[int, ...] | None = None
    # Of a ranking: what `of` holds, where that is known.
    source_holds: Holds | None = None
    # Of detections, and always there.
    detector: Detector | None = None


class View(msgspec.Struct, frozen=True, omit_defaults=True):
    """With no inputs or no results, it has the graph's."""

    name: str
    # One of the graph's signatures. Default: the one of the same name, or else the first.
    of: str | None = None
    inputs: tuple[ViewInput, ...] = ()
    results: tuple[Result, ...] = ()
    preprocess: str | None = None
    postprocess: str | None = None
    # It takes any number of pictures, of any sizes, since each can go through the graph alone. Set by `complete`.
    by_picture: bool = False

    @property
    def hooks(self) -> list[str]:
        return [hook for hook in (self.preprocess, self.postprocess) if hook]

    @property
    def size_inputs(self) -> list[str]:
        return list(dict.fromkeys(r.size for r in self.results if r.size not in (MODEL_SIZE, PICTURE_SIZE)))

    @property
    def picture_input(self) -> ViewInput | None:
        """The one whose pictures boxes are found in: an image input, an array of pixels, or files for the graph."""
        with_image = [each for each in self.inputs if each.image]
        with_pixels = [each for each in self.inputs if each.shape is not None and len(each.shape) in (3, 4)]
        with_files = [each for each in self.inputs if each.dtype == STRING]
        return next(iter(with_image + with_pixels + with_files), None)

    @property
    def detections(self) -> dict[str, DetectionNames]:
        """By result. The first one's outputs have plain names, and a later one's have its name in front."""
        names = [result.name for result in self.results if result.detector]
        return {name: DetectionNames.with_prefix(f"{name}_" if place else "") for place, name in enumerate(names)}

    def with_labels_for_detections(self, file: str) -> "View":
        """For those that name no label file of their own."""
        results = []
        for result in self.results:
            if result.detector and not result.detector.labels:
                result = replace(result, detector=replace(result.detector, labels=file))
            results.append(result)
        return replace(self, results=tuple(results))

    def labels_key(self, result: Result) -> str:
        """Where the labels of these detections stand among those of the graph's outputs."""
        output = self.detections[result.name].labels
        return output if self.name == DEFAULT_SIGNATURE else f"{self.name}/{output}"


def complete(view: View, graph: Sequence[Signature], labelled: Collection[str]) -> View:
    """Fill in all that `view` leaves to the graph, and each result's type and shape."""
    own = next((signature for signature in graph if signature.name == (view.of or view.name)), None)
    if view.of and own is None:
        _refuse(view, f"the graph has no signature {view.of!r}. {suggest(view.of, (s.name for s in graph))}")
    own = own or graph[0]
    given_inputs = view.inputs or [ViewInput(spec.name, spec.name) for spec in own.inputs]
    inputs = tuple(_input(view, each, own) for each in given_inputs)
    if not view.preprocess and sorted(each.to for each in inputs) != sorted(spec.name for spec in own.inputs):
        _refuse(view, f"its inputs must lead to each of {[spec.name for spec in own.inputs]} once.")
    if taken := set(view.size_inputs) & {each.name for each in inputs}:
        _refuse(view, f"a result's size names the input {taken.pop()!r}, which the model takes. Choose a new name.")
    if view.detections and not any(each.image for each in inputs):
        inputs = tuple(map(_with_bytes_as_pixels, inputs))
    given_results = view.results or [Result(spec.name) for spec in own.outputs]
    results = tuple(_result(view, each, own, labelled) for each in given_results)
    by_picture = all(result.detector for result in results) and _takes_one_row(inputs) and not own.state
    return replace(view, of=own.name, inputs=inputs, results=results, by_picture=by_picture)


def presented(views: Sequence[View], graph: Sequence[Signature]) -> tuple[Signature, ...]:
    """What callers see, the default first. The views are complete."""
    by_name = {signature.name: signature for signature in graph}
    by_name |= {view.name: _signature(view, by_name[str(view.of)]) for view in views}
    return tuple(sorted(by_name.values(), key=lambda signature: signature.name != DEFAULT_SIGNATURE))


def _refuse(view: View, problem: str) -> NoReturn:
    raise ContractError(f"model.toml: in signature {view.name!r}, {problem}")


def _with_bytes_as_pixels(given: ViewInput) -> ViewInput:
    """A detector's uint8 can only be pixels. How a float input is normalised is for model.toml to say."""
    is_pixels = given.dtype == "uint8" and given.shape is not None and len(given.shape) == 4
    return replace(given, image=ImageSpec()) if is_pixels else given


def _takes_one_row(inputs: Sequence[ViewInput]) -> bool:
    shapes = [each.shape for each in inputs if each.shape]
    # Three axes may be one picture, with no batch axis.
    has_batch_axis = any(len(shape) == 4 for shape in shapes) or all(len(shape) != 3 for shape in shapes)
    return has_batch_axis and all(shape[0] in (FREE, 1) for shape in shapes)


def _input(view: View, given: ViewInput, own: Signature) -> ViewInput:
    spec = next((spec for spec in own.inputs if spec.name == given.to), None)
    if spec is None and not view.preprocess:
        _refuse(view, f"the graph has no input {given.to!r}. {suggest(given.to, (s.name for s in own.inputs))}")
    if spec is None and not (given.dtype and given.shape is not None):
        _refuse(view, f"input {given.name!r} is not one of the graph's, so it needs a dtype and a shape.")
    if spec:
        shape = spec.shape if given.shape is None else given.shape
        given = replace(given, dtype=given.dtype or spec.dtype, shape=shape, image=given.image or spec.image)
        columns = given.columns or (spec.columns if shape == spec.shape else ())
        given = replace(given, columns=columns, sample_rate=given.sample_rate or spec.sample_rate)
    if spec and not view.preprocess:
        given = replace(given, quantization=spec.quantization)
    if given.encoded and not given.image:
        _refuse(view, f"input {given.name!r} is encoded, which needs `image` under [inputs.{given.to}].")
    if given.image and given.shape is not None:
        layout_of(given.decoded)
    return given


def _result(view: View, result: Result, own: Signature, labelled: Collection[str]) -> Result:
    if result.detector:
        # What callers get is the same for every layout, and the builder settles that with the samples in hand.
        return result
    specs = {spec.name: spec for spec in own.outputs}
    source = result.of or _default_source(view, result, list(specs))
    if source not in specs and not view.postprocess:
        _refuse(view, f"result {result.name!r} needs `of`, naming an output. {suggest(source, specs)}")
    if source not in specs and result.kind == "tensor" and not result.dtype:
        _refuse(view, f"result {result.name!r} is made by postprocess, so it needs a dtype and a shape.")
    spec = specs.get(source, TensorSpec(source))
    if result.kind == "tensor":
        shape = result.shape if result.dtype else spec.shape
        return replace(result, of=source, dtype=result.dtype or spec.dtype, shape=shape)
    if result.kind in RANKINGS and (spec.holds or source in labelled):
        result = replace(result, source_holds="scores" if spec.holds_scores else "classes")
    # The hook may change any output's shape.
    dtype, shape = _dtype_and_shape(result, None if view.postprocess else spec.shape, source in labelled)
    return replace(result, of=source, dtype=dtype, shape=shape)


def _default_source(view: View, result: Result, outputs: list[str]) -> str:
    """The output of the same name, or else the only one. A hook's tensors always go by their own names."""
    is_hooks_tensor = view.postprocess and result.kind == "tensor"
    if len(outputs) == 1 and not is_hooks_tensor:
        return outputs[0]
    return result.name


def _dtype_and_shape(result: Result, source: tuple[int, ...] | None, has_labels: bool) -> tuple[str, tuple[int, ...]]:
    if result.kind in ("png", "picture"):
        return STRING, (FREE,)
    if result.kind == "threshold":
        return "uint8", (FREE, FREE, FREE)
    if result.kind == "argmax":
        return "int32", (FREE, FREE, FREE)
    counts_last = source is not None and (result.source_holds != "classes" or len(source) == 2)
    count = min(result.top, source[-1]) if source and counts_last else FREE
    if result.kind == "scores":
        return "float32", (FREE, count)
    if result.kind == "classes" and has_labels:
        return STRING, (FREE, count)
    return "int64", (FREE, count)


def _signature(view: View, own: Signature) -> Signature:
    inputs = [_presented_input(view, each) for each in view.inputs]
    inputs += (TensorSpec(name, "int32") for name in view.size_inputs)
    outputs: list[TensorSpec] = []
    for result in view.results:
        outputs += view.detections[result.name].specs() if result.detector else [_output(result, own)]
    return Signature(view.name, tuple(inputs), tuple(outputs), state=own.state)


def _presented_input(view: View, given: ViewInput) -> TensorSpec:
    if given.encoded:
        return TensorSpec(given.name, STRING, (FREE,))
    if view.by_picture and given.shape and given is view.picture_input:
        return replace(given.decoded, shape=(FREE, *given.shape[1:]))
    return given.decoded


def _output(result: Result, own: Signature) -> TensorSpec:
    spec = next((spec for spec in own.outputs if spec.name == result.of), TensorSpec(""))
    if result.kind == "tensor" and (spec.dtype, spec.shape) == (result.dtype, result.shape):
        return replace(spec, name=result.name, node=None)
    return TensorSpec(result.name, result.dtype, result.shape, is_list=spec.is_list and result.kind in RANKINGS)
