"""model.toml as people write it. docs/model-toml.md describes each key.

Each table of the file is a struct here, and msgspec checks its keys, types and ranges. A rule that spans keys stands
in the table's `__post_init__`, and `validation` turns either kind of refusal into a message. `stored()` then gives the
form that a release carries (`config.ModelConfig`), with shorthands expanded.

The two forms are apart on purpose. This one refuses what it does not know, since that is a typing mistake. The stored
one skips it, since there it is a later fieldmodel's addition.
"""

import json
import posixpath
import re
import sys
from typing import TYPE_CHECKING, Annotated, Any, Literal, NoReturn

from msgspec import Meta, field
from msgspec.structs import asdict, replace

from model_contracts import detections, validation
from model_contracts.config import Acceptance, Dialect, Graph, Input, KerasBackend, ModelConfig, Name, Output
from model_contracts.detections import Detector, SsdAnchors
from model_contracts.errors import ContractError
from model_contracts.shadow import Measure, ShadowConfig, ShadowOutputConfig, TimeoutAction
from model_contracts.state import with_state_ends
from model_contracts.tensors import DEFAULT_SIGNATURE, DTYPES, FREE, MAX_RANK, STRING, Fit, ImageSpec, Resize, State
from model_contracts.text import parse_toml
from model_contracts.validation import TomlTable, wrong_value
from model_contracts.views import DEFAULT_TOP, MODEL_SIZE, PICTURE_SIZE, RANKINGS, Kind, Result, View, ViewInput

CONFIG_FILE = "model.toml"
FORMAT = 1
TRUTH = "truth"

_PATH_KEYS = ("weights", "file", "labels", "samples", "include", "anchors")
# With nothing after the colon, it is a script that builds its graph as it is imported.
_ENTRY = re.compile(r"[\w-]+(\.[\w-]+)*:(\w+(\.\w+)?)?")
_HOOK = re.compile(r"[\w-]+(\.[\w-]+)*:\w+")
# Text, because as a number 1.10 would be 1.1.
_VERSION = r"\A(3|[0-3](\.\d+){1,2}(-tf|-?(rc|a|b)\d+)?)\Z"
# A bound that shuts out only inf and nan, which TOML has and a release's JSON has not.
_FINITE = sys.float_info.max
_KINDS_OF_KEY = {
    "dtype": ("tensor",),
    "palette": ("png",),
    "shape": ("tensor",),
    "size": ("threshold", "argmax", "png"),
    "softmax": ("scores",),
    "threshold": ("threshold", "png", "detections"),
    "top": ("classes", "indices", "scores", "detections"),
}
_DETECTOR_KEYS = (
    "layout", "boxes", "scores", "classes", "count", "columns", "box_format", "units", "labels", "first_class",
    "activation", "background", "anchors", "box_scales", "suppression", "max_overlap",
)  # fmt: skip
_KINDS_OF_KEY |= dict.fromkeys(_DETECTOR_KEYS, ("detections",))
_MEASURE_OF_KEY: dict[str, Measure] = {"min_overlap": "overlap", "max_distance": "distance", "tolerance": "distance"}

if TYPE_CHECKING:
    Dtype = str
else:
    Dtype = Literal[DTYPES]

Text = Annotated[str, Meta(min_length=1, description="some text in quotes")]
Number = Annotated[float, Meta(ge=-_FINITE, le=_FINITE, description="a number")]
Positive = Annotated[float, Meta(gt=0, le=_FINITE)]
Tolerance = Annotated[float, Meta(ge=0, le=_FINITE, description="a number, 0 or more, such as 0.01")]
Share = Annotated[float, Meta(ge=0, le=1, description="a share from 0 to 1, such as 0.9")]
Shape = Annotated[
    tuple[int, ...],
    Meta(max_length=MAX_RANK, description="a list of sizes with -1 for a free one, such as [-1, 32, 32, 3]"),
]
PlainValues = Annotated[
    dict[str, Any], Meta(description="a table of text, finite numbers, true, false, lists and tables")
]
Entry = Annotated[Text, Meta(description='"module:function" or "module:Class.method"')]
Hook = Annotated[Text, Meta(description='"module:function"')]
Rename = Annotated[dict[str, str], Meta(description='a table of "graph name" = "checkpoint name", both in quotes')]
Include = Annotated[
    tuple[Text, ...], Meta(description='a list of files or patterns, such as ["vocab.txt", "tables/*.csv"]')
]
KerasVersion = Annotated[str, Meta(pattern=_VERSION, description='a version in quotes, such as "2.2.4"')]
TensorFlowVersion = Annotated[str, Meta(pattern=_VERSION, description='a version in quotes, such as "1.15"')]
PythonVersion = Annotated[str, Meta(pattern=r"\A[23](\.\d+){0,2}\Z", description='"2" or "3", in quotes')]
Slowdown = Annotated[float, Meta(gt=1, le=_FINITE, description="a number above 1, such as 2.5")]
Headings = Annotated[tuple[Text, ...], Meta(description='a list of column names, such as ["age", "height"]')]
SampleRate = Annotated[int, Meta(ge=1, le=10_000_000, description="samples per second, such as 16000")]

# Whole numbers that may be written with a decimal point are floats here.
Side = Annotated[float, Meta(ge=1, le=65535, multiple_of=1)]
Level = Annotated[float, Meta(ge=0, le=255, multiple_of=1, description="a gray from 0 to 255")]
Top = Annotated[float, Meta(ge=1, le=1 << 31, multiple_of=1, description="a whole number, 1 or more")]
Range = Annotated[tuple[Number, Number], Meta(description="the two values that 0 and 255 map to, such as [-1, 1]")]
Size = Annotated[tuple[Side, Side], Meta(description="[height, width]")]
Crop = Annotated[float, Meta(ge=0.1, le=1, description="a share from 0.1 to 1, such as 0.875")]
Mean = Annotated[
    Number | Annotated[tuple[Number, ...], Meta(min_length=1)], Meta(description="a number, or one for each channel")
]
Std = Annotated[
    Positive | Annotated[tuple[Positive, ...], Meta(min_length=1)],
    Meta(description="a number above 0, or one for each channel"),
]
Colour = Annotated[str, Meta(pattern=r"\A#[0-9a-fA-F]{6}\Z")] | tuple[Level, Level, Level]
Palette = Annotated[tuple[Colour, ...], Meta(description='a colour for each class, such as [[0, 0, 0], "#ff8000"]')]

FirstClass = Annotated[int, Meta(ge=0, le=1, description="0 or 1")]
Columns = Annotated[
    tuple[detections.Column, ...],
    Meta(description='a list of "box", "score" and "class", with any "picture" or "skip", in the order of a row'),
]
BoxScales = Annotated[
    tuple[Positive, ...], Meta(min_length=1, description="a list of numbers above 0, such as [10, 10, 5, 5]")
]
Scale = Annotated[Positive, Meta(description="a share of the input's side, such as 0.2")]
Strides = Annotated[
    tuple[Annotated[int, Meta(ge=1, le=65535)], ...],
    Meta(min_length=1, max_length=16, description="a list with each grid's step in pixels, such as [16, 32, 64]"),
]
AspectRatios = Annotated[
    tuple[Positive, ...],
    Meta(min_length=1, max_length=64, description="a list of widths over heights, such as [1, 2, 0.5]"),
]

TrafficShare = Annotated[float, Meta(gt=0, le=1, description="a share above 0 and up to 1, such as 0.1")]
Count = Annotated[int, Meta(ge=1, le=1_000_000, description="a whole number from 1 to 1000000")]
Seconds = Annotated[Positive, Meta(description="a number of seconds above 0, such as 3600")]
Axis = Annotated[int, Meta(ge=-MAX_RANK, lt=MAX_RANK, description="the number of the axis of time, such as 1 or -1")]


class GraphTable(TomlTable):
    entry: Entry | None = None
    dialect: Dialect | None = None
    arguments: PlainValues = field(default_factory=dict)
    init: PlainValues = field(default_factory=dict)
    scope: Text | None = None
    weights: Text | None = None
    averages: bool = False
    rename: Rename = field(default_factory=dict)
    file: Text | None = None
    constants: PlainValues = field(default_factory=dict)
    random: bool = False
    include: Include = ()
    keras_version: KerasVersion | None = None
    tensorflow_version: TensorFlowVersion | None = None
    keras_backend: KerasBackend | None = None
    python_version: PythonVersion | None = None
    arg_scope: Hook | None = None
    arg_scope_arguments: PlainValues = field(default_factory=dict)

    def __post_init__(self) -> None:
        self.entry = self.entry and _function_name("entry", self.entry, _ENTRY, Entry)
        self.arg_scope = self.arg_scope and _function_name("arg_scope", self.arg_scope, _HOOK, Hook)
        if self.arg_scope_arguments and not self.arg_scope:
            raise ValueError('arg_scope_arguments are for a function. Name it, as arg_scope = "module:function".')
        if self.arg_scope and (self.entry or "").endswith(":"):
            raise ValueError("arg_scope goes around a call, but graph.entry names a script. Drop it.")
        self.weights = self.weights and _inner_path("weights", self.weights)
        self.file = self.file and _inner_path("file", self.file)
        self.include = tuple(_inner_path("include", pattern) for pattern in self.include)
        for key in ("arguments", "init", "constants", "arg_scope_arguments"):
            _require_json(key, getattr(self, key))
        for key in ("entry", "arguments", "init", "scope", "arg_scope"):
            if self.file and getattr(self, key):
                raise ValueError(
                    f"{key} is for a definition in Python, but graph.file names a saved graph. Drop one of them."
                )

    def stored(self) -> Graph:
        return Graph(**asdict(self))


class ImageTable(TomlTable):
    range: Range | None = None
    size: Size | None = None
    resize: Resize = "pillow-bilinear"
    fit: Fit = "stretch"
    crop: Crop | None = None
    fill: Level | None = None
    order: Literal["rgb", "bgr"] = "rgb"
    mean: Mean = ()
    std: Std = ()
    feature: Text | None = None

    def __post_init__(self) -> None:
        if self.range and self.range[0] == self.range[1]:
            raise ValueError(wrong_value("range", self.range, Range))
        for key, fit in (("crop", "crop"), ("fill", "letterbox")):
            if getattr(self, key) is not None and self.fit != fit:
                raise ValueError(f'{key} goes with fit = "{fit}". Add that, or drop it.')

    def stored(self) -> ImageSpec:
        return ImageSpec(
            range=self.range,
            size=(int(self.size[0]), int(self.size[1])) if self.size else None,
            resize=self.resize,
            fit=self.fit,
            crop=self.crop or 1.0,
            fill=int(self.fill or 0),
            order=self.order,
            mean=self.mean if isinstance(self.mean, tuple) else (self.mean,),
            std=self.std if isinstance(self.std, tuple) else (self.std,),
            feature=self.feature,
        )


Image = Annotated[bool | ImageTable, Meta(description="true, or a table such as { range = [0, 1] }")]


class InputTable(TomlTable):
    dtype: Dtype | None = None
    shape: Shape | None = None
    node: Text | None = None
    image: Image = False
    columns: Headings = ()
    sample_rate: SampleRate | None = None

    def __post_init__(self) -> None:
        _require_sizes(self.shape)
        _require_distinct(self.columns)
        has_image_rank = self.shape is None or len(self.shape) in (2, 3, 4)
        if self.image and (self.dtype in (STRING, "bool") or not has_image_rank):
            raise ValueError("image needs numbers shaped like [-1, height, width, channels]. Fix those, or drop it.")

    def stored(self, name: str) -> Input:
        return Input(name, self.dtype, self.shape, self.node, _stored_image(self.image), self.columns, self.sample_rate)


class OutputTable(TomlTable):
    node: Text | None = None
    labels: Text | None = None

    def __post_init__(self) -> None:
        self.labels = self.labels and _inner_path("labels", self.labels)

    def stored(self, name: str) -> Output:
        return Output(name, **asdict(self))


class AcceptanceTable(TomlTable):
    samples: Text | None = None
    tolerance: Tolerance | None = None
    min_accuracy: Share | None = None
    max_slowdown: Slowdown | None = None
    fp16_tolerance: Tolerance | None = None

    def __post_init__(self) -> None:
        self.samples = self.samples and _inner_path("samples", self.samples)
        if self.min_accuracy is not None and not self.samples:
            raise ValueError(f"min_accuracy needs acceptance.samples: an .npz with the inputs and an array {TRUTH!r}.")

    def stored(self) -> Acceptance:
        return Acceptance(**asdict(self))


class HooksTable(TomlTable):
    preprocess: Hook | None = None
    postprocess: Hook | None = None

    def __post_init__(self) -> None:
        self.preprocess = self.preprocess and _function_name("preprocess", self.preprocess, _HOOK, Hook)
        self.postprocess = self.postprocess and _function_name("postprocess", self.postprocess, _HOOK, Hook)


class SsdAnchorsTable(TomlTable):
    min_scale: Scale | None = None
    max_scale: Scale | None = None
    strides: Strides | None = None
    aspect_ratios: AspectRatios | None = None
    interpolated_scale_aspect_ratio: Annotated[Tolerance, Meta(description="a number, or 0 for none")] | None = None
    reduce_boxes_in_lowest_layer: bool | None = None

    def stored(self) -> SsdAnchors:
        return SsdAnchors(**{key: value for key, value in asdict(self).items() if value is not None})


Anchors = Annotated[
    Text | tuple[Positive | tuple[Positive | tuple[Positive, ...], ...], ...] | SsdAnchorsTable,
    Meta(description="a file's name, widths and heights such as [[10, 13], [16, 30]], or a table of SSD's parameters"),
]


class ResultTable(TomlTable):
    kind: Kind = "tensor"
    of: Text | None = None
    top: Top | None = None
    softmax: bool | None = None
    threshold: Number | None = None
    palette: Palette | None = None
    size: Text | None = None
    dtype: Dtype | None = None
    shape: Shape | None = None
    layout: detections.Layout | None = None
    boxes: Text | None = None
    scores: Text | None = None
    classes: Text | None = None
    count: Text | None = None
    columns: Columns | None = None
    box_format: detections.BoxFormat | None = None
    units: detections.Units | None = None
    labels: Text | None = None
    first_class: FirstClass | None = None
    activation: detections.Activation | None = None
    background: detections.Background | None = None
    anchors: Anchors | None = None
    box_scales: BoxScales | None = None
    suppression: detections.Suppression | None = None
    max_overlap: Share | None = None

    def __post_init__(self) -> None:
        _require_sizes(self.shape)
        for key, kinds in _KINDS_OF_KEY.items():
            if getattr(self, key) is not None and self.kind not in kinds:
                choices = " or ".join(f'"{kind}"' for kind in kinds)
                raise ValueError(f"{key} goes with kind = {choices}. Set that, or drop it.")
        if self.shape is not None and self.dtype is None:
            raise ValueError("shape needs a dtype beside it.")
        if self.kind == "detections":
            self._check_detector()

    def _check_detector(self) -> None:
        self.labels = self.labels and _inner_path("labels", self.labels)
        if isinstance(self.anchors, str):
            self.anchors = _inner_path("anchors", self.anchors)
        if self.of and self.boxes:
            raise ValueError("of and boxes both name the output that holds the boxes. Drop one of them.")
        if self.threshold is not None and not 0 <= self.threshold <= 1:
            raise ValueError(wrong_value("threshold", self.threshold, Share))
        if self.columns is not None:
            named = [column for column in self.columns if column != "skip"]
            if len(set(named)) < len(named) or not {"box", "score"} <= set(named):
                raise ValueError(wrong_value("columns", self.columns, Columns))

    def _detector(self) -> Detector:
        keys = {key: getattr(self, key) for key in _DETECTOR_KEYS}
        keys["boxes"] = self.boxes or self.of
        if isinstance(self.anchors, SsdAnchorsTable):
            keys["anchors"] = self.anchors.stored()
        elif isinstance(self.anchors, tuple):
            keys["anchors"] = _flattened(self.anchors)
        return Detector(**keys, threshold=self.threshold, top=int(self.top) if self.top else None)

    def stored(self, name: str, default_top: int) -> Result:
        if self.kind == "detections":
            return Result(name, self.kind, detector=self._detector())
        threshold = self.threshold
        if threshold is None and self.kind == "threshold":
            threshold = 0.5
        return Result(
            name=name,
            kind=self.kind,
            of=self.of,
            top=int(self.top or default_top),
            softmax=bool(self.softmax),
            threshold=threshold,
            palette=tuple(map(_rgb, self.palette or ())),
            size=self.size or (PICTURE_SIZE if self.kind == "png" else MODEL_SIZE),
            dtype=self.dtype,
            shape=self.shape,
        )


class SignatureInputTable(TomlTable):
    to: Text | None = None
    encoded: bool = False
    dtype: Dtype | None = None
    shape: Shape | None = None
    image: Image = False
    columns: Headings = ()
    sample_rate: SampleRate | None = None

    def __post_init__(self) -> None:
        _require_sizes(self.shape)
        _require_distinct(self.columns)

    def stored(self, name: str) -> ViewInput:
        given = ViewInput(name, self.to or name, self.encoded, self.dtype, self.shape, _stored_image(self.image))
        return replace(given, columns=self.columns, sample_rate=self.sample_rate)


# In place of either table, text is short for its `of` or its `to`.
Results = dict[Text, Annotated[Text | ResultTable, Meta(description="a table, or an output's name in quotes")]]
SignatureInputs = dict[
    Text, Annotated[Text | SignatureInputTable, Meta(description="a table, or an input's name in quotes")]
]


class SignatureTable(HooksTable):
    of: Text | None = None
    inputs: SignatureInputs = field(default_factory=dict)
    results: Results = field(default_factory=dict)

    def __post_init__(self) -> None:
        super().__post_init__()
        if not self.preprocess:
            _refuse_own_types("inputs", self._input_tables(), "preprocess")
        if not self.postprocess:
            _refuse_own_types("results", self._result_tables(), "postprocess")

    def _input_tables(self) -> dict[str, SignatureInputTable]:
        inputs = self.inputs.items()
        return {name: SignatureInputTable(to=given) if isinstance(given, str) else given for name, given in inputs}

    def _result_tables(self) -> dict[str, ResultTable]:
        results = self.results.items()
        return {name: ResultTable(of=given) if isinstance(given, str) else given for name, given in results}

    def _default_top(self) -> int:
        """Classes and their scores go together, so the first `top` holds for the results that give none."""
        for result in self._result_tables().values():
            if result.top and result.kind != "detections":
                return int(result.top)
        return DEFAULT_TOP

    def stored(self, name: str) -> View:
        top = self._default_top()
        inputs = tuple(table.stored(key) for key, table in self._input_tables().items())
        results = tuple(table.stored(key, top) for key, table in self._result_tables().items())
        view = View(name, self.of, inputs, results, self.preprocess, self.postprocess)
        for detected, outputs in view.detections.items():
            if taken := [result.name for result in results if result.name in outputs and not result.detector]:
                _refuse(f"result {detected!r} gives an output {taken[0]!r}, and so does another result. Rename that.")
        return view


class StateTable(TomlTable):
    output: Text | None = None
    shape: Shape | None = None
    initial: Number = 0
    context: Count | None = None
    axis: Axis | None = None

    def __post_init__(self) -> None:
        if (self.output is None) == (self.context is None):
            raise ValueError("output or context is needed, and only one: the output to feed back, or how much to keep.")
        for key, partner in (("shape", "output"), ("axis", "context")):
            if getattr(self, key) is not None and getattr(self, partner) is None:
                raise ValueError(f"{key} goes with {partner}. Drop it.")
        # A size may be 0, for a cache that starts empty.
        if self.shape and min(self.shape) < FREE:
            raise ValueError(wrong_value("shape", self.shape, Shape))

    def stored(self, name: str) -> State:
        axis = 1 if self.axis is None else self.axis
        return State(name, self.output, self.context or 0, axis, self.initial, self.shape)


States = dict[Text, Annotated[Text | StateTable, Meta(description="a table, or an output's name in quotes")]]


class ShadowOutputTable(TomlTable):
    measure: Measure | None = None
    min_agreement: Share | None = None
    min_overlap: Share | None = None
    max_distance: Tolerance | None = None
    tolerance: Tolerance | None = None

    def __post_init__(self) -> None:
        for key, measure in _MEASURE_OF_KEY.items():
            if getattr(self, key) is None:
                continue
            self.measure = self.measure or measure
            if self.measure != measure:
                raise ValueError(f'{key} goes with measure = "{measure}", not "{self.measure}".')

    def stored(self, name: str) -> ShadowOutputConfig:
        return ShadowOutputConfig(name, **asdict(self))


class ShadowTable(TomlTable):
    share: TrafficShare | None = None
    min_count: Count | None = None
    min_agreement: Share | None = None
    timeout: Seconds | None = None
    on_timeout: TimeoutAction | None = None
    outputs: dict[str, ShadowOutputTable] = field(default_factory=dict)

    def stored(self) -> ShadowConfig:
        given = {key: value for key, value in asdict(self).items() if value is not None}
        given["outputs"] = tuple(table.stored(name) for name, table in self.outputs.items())
        return ShadowConfig(**given)


class ModelToml(TomlTable):
    name: Name
    # `parse_config` checks it before anything else.
    format: Any = FORMAT
    graph: GraphTable = field(default_factory=GraphTable)
    inputs: dict[Text, InputTable] = field(default_factory=dict)
    outputs: dict[Text, OutputTable] = field(default_factory=dict)
    acceptance: AcceptanceTable = field(default_factory=AcceptanceTable)
    state: States = field(default_factory=dict)
    # These two are short for [signatures.serving_default].
    hooks: HooksTable | None = None
    results: Results | None = None
    signatures: dict[Text, SignatureTable] = field(default_factory=dict)
    shadow: Annotated[bool | ShadowTable, Meta(description="true, or a table")] = False

    def __post_init__(self) -> None:
        if both := self.inputs.keys() & self.outputs.keys():
            raise ValueError(
                f"{min(both)!r} is both an input and an output, so samples could not tell them apart. Rename one."
            )
        if self.hooks is not None or self.results is not None:
            self._add_default_signature()

    def _add_default_signature(self) -> None:
        if DEFAULT_SIGNATURE in self.signatures:
            raise ValueError(
                f"[results] and [hooks] are short for [signatures.{DEFAULT_SIGNATURE}]. Use only one form."
            )
        default = SignatureTable(results=self.results or {}, **asdict(self.hooks or HooksTable()))
        self.signatures = {DEFAULT_SIGNATURE: default} | self.signatures

    def stored(self) -> ModelConfig:
        shadow = ShadowTable() if self.shadow is True else self.shadow
        states = {name: StateTable(given) if isinstance(given, str) else given for name, given in self.state.items()}
        config = ModelConfig(
            name=self.name,
            graph=self.graph.stored(),
            inputs=tuple(table.stored(name) for name, table in self.inputs.items()),
            outputs=tuple(table.stored(name) for name, table in self.outputs.items()),
            acceptance=self.acceptance.stored(),
            signatures=tuple(table.stored(name) for name, table in self.signatures.items()),
            shadow=shadow.stored() if shadow else None,
            state=tuple(table.stored(name) for name, table in states.items()),
        )
        return with_state_ends(_with_shadow_of_boxes(_with_labels_of_detections(config)))


def _with_labels_of_detections(config: ModelConfig) -> ModelConfig:
    """A detector's label file may stand under its output, like a classifier's. But only the result can read it."""
    labelled = [output for output in config.outputs if output.labels]
    view = config.signatures[0] if config.signatures else View("")
    if len(labelled) != 1 or view.name != DEFAULT_SIGNATURE or not view.detections:
        return config
    output = labelled[0]
    others = [result for each in config.signatures for result in each.results if not result.detector]
    if any(result.kind in RANKINGS or output.name == (result.of or result.name) for result in others):
        return config
    moved = view.with_labels_for_detections(str(output.labels))
    if moved == view:
        return config
    return replace(
        config,
        outputs=tuple(replace(each, labels=None) for each in config.outputs),
        signatures=(moved, *config.signatures[1:]),
    )


def _with_shadow_of_boxes(config: ModelConfig) -> ModelConfig:
    """Detections are compared as a whole, under the name of their boxes. [shadow.outputs] may use the result's."""
    if config.shadow is None:
        return config
    boxes = {name: names.boxes for view in config.signatures for name, names in view.detections.items()}
    outputs = tuple(replace(terms, name=boxes.get(terms.name, terms.name)) for terms in config.shadow.outputs)
    return replace(config, shadow=replace(config.shadow, outputs=outputs))


def parse_config(data: bytes, default_name: str) -> ModelConfig:
    values = parse_toml(data, CONFIG_FILE, _PATH_KEYS)
    # Before the keys are checked, since a later format may have new ones.
    if str(values.get("format", FORMAT)) != str(FORMAT):
        _refuse(f"format is {values['format']!r}, but this fieldmodel reads format {FORMAT}. Correct it, or upgrade.")
    return validation.convert({"name": default_name} | values, ModelToml, CONFIG_FILE).stored()


def require_ends(config: ModelConfig, typed: bool) -> None:
    """Refuse a model that neither describes itself nor is described. A definition's inputs must be `typed` too."""
    for group, ends in (("inputs", config.inputs), ("outputs", config.outputs)):
        if not ends:
            _refuse(f"it names no {group}. Add [{group}.NAME] for each, or run `fieldmodel scaffold`.")
    if not typed:
        return
    for each in config.inputs:
        if each.dtype is None:
            _refuse(f'inputs.{each.name} needs a dtype, such as dtype = "float32".')
        if each.shape is None:
            _refuse(f"inputs.{each.name} needs a shape, such as shape = [-1, 32, 32, 3].")


def _refuse(problem: str) -> NoReturn:
    raise ContractError(f"{CONFIG_FILE}: {problem}")


def _function_name(key: str, written: str, pattern: re.Pattern[str], schema: Any) -> str:
    """The module may be written as its file: "nets/small.py:build" is "nets.small:build"."""
    name = written.replace(".py:", ":").replace("/", ".")
    if not pattern.fullmatch(name):
        raise ValueError(wrong_value(key, written, schema))
    return name


def _inner_path(key: str, written: str) -> str:
    path = posixpath.normpath(written.replace("\\", "/"))
    if re.match(r"/|~/|[A-Za-z]:|\.\.(/|$)", path) or "\0" in path:
        raise ValueError(
            f"{key} = {written!r} leads out of the model folder. Put the file inside, and give its relative path."
        )
    return path


def _require_json(key: str, values: dict[str, Any]) -> None:
    """TOML's dates, inf and nan would not survive the trip through a release's JSON."""
    try:
        json.dumps(values, allow_nan=False)
    except (TypeError, ValueError):
        raise ValueError(wrong_value(key, values, PlainValues)) from None


def _require_sizes(shape: tuple[int, ...] | None) -> None:
    if shape and not all(size > 0 or size == FREE for size in shape):
        raise ValueError(wrong_value("shape", shape, Shape))


def _require_distinct(columns: tuple[str, ...]) -> None:
    if len(set(columns)) < len(columns):
        raise ValueError(f"columns has {max(columns, key=columns.count)!r} twice. Name each column once.")


def _refuse_own_types(group: str, tables: dict[str, Any], hook: str) -> None:
    for name, table in tables.items():
        for key in ("dtype", "shape"):
            if getattr(table, key) is not None:
                raise ValueError(f"{group}.{name}.{key} is the graph's unless a {hook} hook changes it.")


def _stored_image(image: bool | ImageTable) -> ImageSpec | None:
    if isinstance(image, ImageTable):
        return image.stored()
    return ImageSpec() if image else None


def _flattened(nested: float | tuple[Any, ...]) -> tuple[float, ...]:
    if not isinstance(nested, tuple):
        return (nested,)
    return tuple(number for part in nested for number in _flattened(part))


def _rgb(colour: Colour) -> tuple[int, int, int]:
    red, green, blue = bytes.fromhex(colour[1:]) if isinstance(colour, str) else colour
    return int(red), int(green), int(blue)
