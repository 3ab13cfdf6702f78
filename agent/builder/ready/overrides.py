"""Lays model.toml over a ready file's own description.

What the file and its folder say about pictures, labels and detections is written into the release's configuration when
it is published. So a device takes it from there, and a later fieldmodel that reads more does not change the release.
"""

import posixpath
import re
from collections.abc import Mapping
from dataclasses import replace as changed

import msgspec
import numpy as np
from msgspec.structs import replace

from agent.builder.checks.labels import for_scores
from agent.builder.faults import listed
from agent.builder.folder import Folder
from agent.builder.ready.model import DETECTOR_OUTPUTS, LiftedState, OutputFacts, OwnLabels, ReadyModel, ReadySignature
from agent.builder.sources.signatures import describe_inputs, match_names
from agent.engines.layout import Port
from model_contracts.config import Graph, Input, ModelConfig, Output
from model_contracts.detections import Detector
from model_contracts.errors import ContractError, suggest
from model_contracts.labels import LabelFile
from model_contracts.tensors import DEFAULT_SIGNATURE, FREE, RATE_INPUTS, ImageSpec, TensorSpec
from model_contracts.text import decode_text
from model_contracts.views import Result, View

# A detector's signature that gives the file's own outputs.
RAW_SIGNATURE = "raw"

_GRAPH_KEYS = ("file", "constants", "random", "include")
_LABEL_FILE = re.compile(r"(.*(label|class).*|dict)\.(txt|csv|json|pbtxt)|.*\.names", re.IGNORECASE)
# What pixels are usually scaled to.
_PIXEL_RANGES = ((0, 1), (-1, 1), (0, 255))
_LEAST_SIDE = 16


def refuse_other_keys(graph: Graph) -> None:
    given = [key for key in msgspec.to_builtins(graph) if key not in _GRAPH_KEYS]
    if given:
        raise ContractError(f"model.toml: graph.{given[0]} does not apply to {graph.file}. Drop it.")


def overridden(model: ReadyModel, config: ModelConfig) -> list[ReadySignature]:
    """The signatures under the names that callers know. Only the default is model.toml's to change."""
    default, *others = model.signatures
    default = _with_constants(default, config.graph.constants)
    return [_with_outputs(_with_inputs(default, config.inputs), config.outputs), *others]


def with_state(own: ReadySignature, lifted: list[LiftedState]) -> ReadySignature:
    """Adds the state that was taken out of the file's variables, which model.toml has no say in."""
    specs = [TensorSpec(each.state.input, each.state.dtype, each.state.shape) for each in lifted]
    outputs = {str(each.state.output): Port(each.output) for each in lifted}
    signature = replace(
        own.signature,
        inputs=(*own.signature.inputs, *specs),
        outputs=(
            *own.signature.outputs,
            *(replace(spec, name=name) for spec, name in zip(specs, outputs, strict=True)),
        ),
        state=tuple(each.state for each in lifted),
    )
    inputs = {each.state.input: Port(each.input) for each in lifted}
    binding = replace(own.binding, inputs=own.binding.inputs | inputs, outputs=own.binding.outputs | outputs)
    return changed(
        own, signature=signature, binding=binding, outputs=own.outputs | dict.fromkeys(outputs, OutputFacts())
    )


def _with_constants(own: ReadySignature, constants: Mapping[str, object]) -> ReadySignature:
    specs = {spec.name: spec for spec in own.signature.inputs}
    ports = dict(own.binding.inputs)
    for given, value in constants.items():
        name = _own_name(own, given)
        if name not in specs:
            raise ContractError(f"graph.constants names {given!r}, which is no input. {suggest(given, specs)}")
        spec = specs.pop(name)
        # One value fills a small input, such as a rate that is shaped [1].
        shape = tuple(max(size, 1) for size in spec.shape or ()) if not isinstance(value, list) else None
        ports[name] = replace(ports[name], constant=value, dtype=spec.dtype, shape=shape)
        try:
            ports[name].constant_array()
        except (TypeError, ValueError, OverflowError):
            raise ContractError(f"graph.constants.{given} is {value!r}, but that input is {spec}.") from None
    signature = replace(own.signature, inputs=tuple(specs.values()))
    return changed(own, signature=signature, binding=replace(own.binding, inputs=ports))


def _own_name(own: ReadySignature, name: str) -> str:
    return name if name in own.binding.inputs or name in own.binding.outputs else own.aliases.get(name, name)


def _with_inputs(own: ReadySignature, declared: tuple[Input, ...]) -> ReadySignature:
    before = {spec.name: spec for spec in own.signature.inputs}
    tables = []
    for each in declared:
        node = _own_name(own, each.node or each.name)
        tables.append(replace(each, node=node, dtype=_as_callers_type(each.dtype, own.signature.inputs)))
    specs, names = describe_inputs(own.signature.inputs, tables)
    own_names = dict(zip(names, before, strict=True))
    merged = [replace(spec, quantization=before[own_names[spec.name]].quantization) for spec in specs]
    renamed = {old: new for new, old in own_names.items()}
    ports = {renamed.get(name, name): port for name, port in own.binding.inputs.items()}
    return changed(
        own,
        signature=replace(own.signature, inputs=tuple(merged)),
        binding=replace(own.binding, inputs=ports),
        aliases=_aliases(own, renamed),
    )


def _as_callers_type(dtype: str | None, specs: tuple[TensorSpec, ...]) -> str | None:
    """model.toml may give a quantised input the type that the file has for it."""
    is_raw = any(spec.quantization and spec.quantization.dtype == dtype for spec in specs)
    return None if is_raw and all(spec.dtype != dtype for spec in specs) else dtype


def _with_outputs(own: ReadySignature, declared: tuple[Output, ...]) -> ReadySignature:
    specs = {spec.name: spec for spec in own.signature.outputs}
    nodes = match_names([_own_name(own, each.node or each.name) for each in declared], list(specs), "output")
    renamed = dict(zip(nodes.values(), [each.name for each in declared] or nodes, strict=False))
    if own.is_detector:
        # None of its outputs means anything without the others.
        renamed = {name: renamed.get(name, name) for name in specs}
    binding = replace(
        own.binding,
        outputs={new: own.binding.outputs[old] for old, new in renamed.items()},
        count=own.binding.count and renamed[own.binding.count],
    )
    return changed(
        own,
        signature=replace(own.signature, outputs=tuple(replace(specs[old], name=new) for old, new in renamed.items())),
        binding=binding,
        outputs={new: own.outputs[old] for old, new in renamed.items()},
        aliases=_aliases(own, renamed),
    )


def _aliases(own: ReadySignature, renamed: Mapping[str, str]) -> dict[str, str]:
    return {alias: renamed.get(name, name) for alias, name in own.aliases.items()} | dict(renamed)


def completed(model: ReadyModel, config: ModelConfig, folder: Folder) -> tuple[ModelConfig, dict[str, bytes]]:
    """The configuration with all that the file and its folder add, and the label files that were inside the file."""
    own = model.signatures[0]
    served = overridden(model, config)[0]
    inputs = _completed_inputs(own, served, config)
    views = config.signatures or _own_views(model, served)
    if model.has_rotated_boxes and any(view.detections and not view.postprocess for view in views):
        raise ContractError(
            f"{config.graph.file} gives rotated boxes, which a result of detections cannot hold. "
            "Drop that result, or make upright boxes in a postprocess hook."
        )
    # A raw head's labels suit none of its outputs, so the result takes them.
    has_raw_head = any(view.detections for view in views) and not served.is_detector
    outputs, made = _completed_outputs(model, served, config, None if has_raw_head else folder)
    if has_raw_head and not any(output.labels for output in outputs):
        files = _label_files(folder)
        if model.box_labels:
            files = [f"metadata/{model.box_labels.file}"]
            made[files[0]] = model.box_labels.text
        if len(files) == 1:
            views = tuple(view.with_labels_for_detections(files[0]) for view in views)
    return replace(config, inputs=inputs, outputs=outputs, signatures=views), made


def _own_views(model: ReadyModel, served: ReadySignature) -> tuple[View, ...]:
    """A file that says it is a detector gives detections, and its own outputs in a second signature."""
    if served.is_detector:
        # Named, since a further output may look like boxes too.
        boxes, classes, scores, count = (served.aliases[name] for name in DETECTOR_OUTPUTS)
        detector = Detector(boxes=boxes, classes=classes, scores=scores, count=count)
    elif model.gives_only_boxes:
        detector = Detector()
    else:
        return ()
    found = Result("objects", "detections", detector=detector)
    return View(DEFAULT_SIGNATURE, results=(found,)), View(RAW_SIGNATURE, served.signature.name)


def _completed_inputs(own: ReadySignature, served: ReadySignature, config: ModelConfig) -> tuple[Input, ...]:
    tables = {each.name: each for each in config.inputs}
    files = {served.aliases[spec.name]: spec for spec in own.signature.inputs if spec.name in served.aliases}
    inputs = []
    for spec in served.signature.inputs:
        table = tables.get(spec.name, Input(spec.name))
        found = files[spec.name]
        if found.image and _is_mediapipe_detector(own):
            found = replace(found, image=replace(found.image, fit="letterbox"))
        rate = table.sample_rate or found.sample_rate or _constant_rate(config.graph.constants)
        inputs.append(replace(table, node=found.name, image=_image(table.image, found), sample_rate=rate))
    return tuple(inputs)


def _is_mediapipe_detector(own: ReadySignature) -> bool:
    """They give one score, and a box with keypoints, for each anchor. Their metadata does not say to letterbox."""
    match sorted(spec.shape or () for spec in own.signature.outputs):
        case [(_, scores, 1), (_, boxes, values)]:
            return scores == boxes > 1 and values > 4 and values % 2 == 0
    return False


def _constant_rate(constants: Mapping[str, object]) -> int | None:
    """A model that is told a rate must get its sound at that rate."""
    rates = [value for name, value in constants.items() if name.lower() in RATE_INPUTS]
    return rates[0] if rates and isinstance(rates[0], int) and rates[0] > 0 else None


def _image(declared: ImageSpec | None, own: TensorSpec) -> ImageSpec | None:
    """The file's normalisation and size hold unless model.toml gives them. `image = true` changes nothing."""
    known = _own_image(own, is_picture=declared is not None)
    if not (declared and known) or declared == ImageSpec():
        return known or declared
    declared = replace(declared, size=declared.size or known.size)
    if declared.range or declared.mean or declared.std:
        return declared
    return replace(declared, range=known.range, mean=known.mean, std=known.std)


def _own_image(own: TensorSpec, *, is_picture: bool) -> ImageSpec | None:
    """A quantised picture's integers were calibrated to span its values, so they usually are its pixels."""
    quantization = own.quantization
    if quantization is None or quantization.dtype not in ("int8", "uint8"):
        return own.image or (ImageSpec() if own.dtype == "uint8" and _has_picture_shape(own) else None)
    spanned = quantization.range

    def is_near(usual: tuple[float, float]) -> bool:
        return all(abs(ours - theirs) <= 2 * quantization.scale for ours, theirs in zip(spanned, usual, strict=True))

    spans_pixels = any(map(is_near, _PIXEL_RANGES))
    if own.image is None:
        return ImageSpec(range=spanned) if is_picture or (_has_picture_shape(own) and spans_pixels) else None
    # TFLite's and MediaPipe's own libraries ignore an 8-bit input's normalisation, so a wrong one goes unnoticed there.
    if spans_pixels and _is_clipped(own.image, spanned):
        return replace(own.image, range=spanned, mean=(), std=())
    if own.image.mean or not is_near(own.image.range or (0, 1)):
        return own.image
    return replace(own.image, range=spanned)


def _is_clipped(image: ImageSpec, spanned: tuple[float, float]) -> bool:
    """Whether normalised pixels would reach well beyond what the input's integers stand for."""
    ends = (np.reshape(image.range or (0, 1), (2, 1)) - np.array(image.mean or 0)) / np.array(image.std or 1)
    slack = (spanned[1] - spanned[0]) / 10
    return bool(ends.min() < spanned[0] - slack or ends.max() > spanned[1] + slack)


def _has_picture_shape(spec: TensorSpec) -> bool:
    match spec.shape:
        case (_, height, width, 1 | 3) | (_, 1 | 3, height, width):
            return all(side == FREE or side >= _LEAST_SIDE for side in (height, width))
    return False


def _completed_outputs(
    model: ReadyModel, served: ReadySignature, config: ModelConfig, folder: Folder | None
) -> tuple[tuple[Output, ...], dict[str, bytes]]:
    tables = {each.name: each for each in config.outputs}
    nodes = {served.aliases[name]: name for name in model.signatures[0].outputs if name in served.aliases}
    labels = {name: table.labels for name, table in tables.items() if table.labels}
    made: dict[str, bytes] = {}
    for spec in served.signature.outputs:
        inner = model.labels.get(nodes[spec.name])
        if inner and spec.name not in labels and _suits(inner, spec, nodes[spec.name]):
            labels[spec.name] = f"metadata/{len(made)}-{posixpath.basename(inner.file)}"
            made[labels[spec.name]] = inner.text
    if folder and not labels:
        fed_back = {state.output for state in config.state}
        answers = [spec for spec in served.signature.outputs if spec.name not in fed_back]
        labels = _labels_beside(answers, nodes, folder, model.warnings)
    outputs = []
    for name in served.outputs:
        outputs.append(replace(tables.get(name, Output(name)), node=nodes[name], labels=labels.get(name)))
    return tuple(outputs), made


def _label_files(folder: Folder) -> list[str]:
    return [name for name in folder.files if _LABEL_FILE.fullmatch(posixpath.basename(name))]


def _labels_beside(
    outputs: list[TensorSpec], nodes: dict[str, str], folder: Folder, warnings: list[str]
) -> dict[str, str]:
    """The folder's only label file, if it suits just one output."""
    files = _label_files(folder)
    suited = []
    if len(files) == 1:
        labels = OwnLabels(files[0], folder.files[files[0]].read_bytes())
        suited = [spec.name for spec in outputs if _suits(labels, spec, nodes[spec.name])]
    if len(suited) == 1:
        return {suited[0]: files[0]}
    if files:
        warnings.append(
            f"No labels are taken from {listed(files)}, since it is not plain which output they are for. "
            "Name the file as labels under [outputs.NAME] in model.toml."
        )
    return {}


def _suits(labels: OwnLabels, spec: TensorSpec, node: str) -> bool:
    try:
        file = LabelFile(decode_text(labels.text, labels.file), labels.file)
        if node in DETECTOR_OUTPUTS:
            return node == "detection_classes"
        return spec.dtype == "float32" and bool(spec.shape and for_scores(file, spec.shape[-1], spec.name))
    except ContractError:
        return False
