"""Completes a template by running its model: the samples' names, pictures, state and a detector's result."""

import contextlib
import re
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np
from msgspec.structs import replace

from agent.builder.blobs import Array, Arrays
from agent.builder.checks.probes import ProbedSignature, probe_model
from agent.builder.checks.sequences import likely_pairs
from agent.builder.checks.subject import Subject
from agent.builder.context import BuildContext
from agent.builder.detectors import layouts
from agent.builder.folder import Folder
from agent.builder.samples import SampleArrays, read_arrays
from agent.builder.scaffold.pixels import Scaling, is_picture, suggest_image
from agent.builder.scaffold.template import Template, TemplateTable, TensorTable, label_files
from model_contracts.detections import Detector
from model_contracts.errors import ContractError
from model_contracts.model_toml import TRUTH
from model_contracts.tensors import FREE, STRING, ImageSpec, Signature, State, TensorSpec, layout_of

_MAX_SAMPLES_BYTES = 64 * 2**20
_SAMPLES_NAME = re.compile(r"sample|example|accept|golden", re.IGNORECASE)
# Of the largest value. This only tells which output an array is; `check` is stricter.
_ALIKE = 1e-3
_DETECTOR_NAME = re.compile(r"box|detection|regressors|yolo|ssd|rcnn", re.IGNORECASE)
# A detector has a row for each place in the picture, where a recogniser of text has one for each letter.
_MANY_BOXES = 500


@dataclass
class FolderSamples:
    file: str | None
    arrays: Arrays


@dataclass
class ProvedTemplate:
    template: Template
    # Whether the model gives the answers that the samples hold.
    agrees: bool
    # Whether nothing is left to look for: the samples' answers are given, or else no row depends on another.
    is_sound: bool


def find_samples(folder: Folder) -> FolderSamples:
    names = [n for n, path in folder.files.items() if n.endswith(".npz") and path.stat().st_size < _MAX_SAMPLES_BYTES]
    for name in filter(_SAMPLES_NAME.search, names):
        with contextlib.suppress(ContractError):
            arrays = read_arrays(folder.files[name], name)[0]
            return FolderSamples(name, {key: array for key, array in arrays.items() if key != TRUTH})
    return FolderSamples(None, {})


def describe_itself(template: Template, signature: Signature, by_order: bool) -> None:
    """Takes the names of a model that has its own, and the shapes that the build found."""
    for ends, specs in ((template.inputs, signature.inputs), (template.outputs, signature.outputs)):
        if not ends:
            ends += [TensorTable(name=spec.name, free_name=len(specs) == 1) for spec in specs]
            template.named_by_order |= by_order
        for end, spec in zip(ends, specs, strict=False):
            end.spec = spec


def complete(
    template: Template,
    subject: Subject,
    folder: Folder,
    samples: FolderSamples,
    scaling: Callable[[TensorSpec], Scaling],
    context: BuildContext,
) -> ProvedTemplate:
    """Raises ContractError if `check` would refuse the model."""
    signature = subject.signatures[0]
    _add_state(template, signature, samples, context)
    kept = {state.input for state in (*signature.state, *context.config.state) if state.output}
    sent = tuple(spec for spec in signature.inputs if spec.name not in kept)
    # A stream's samples are a sequence of calls, so only their names tell what they are.
    keys = {spec.name: spec.name for spec in sent if spec.name in samples.arrays}
    keys = keys if kept else pair_by_shape(sent, samples.arrays)
    given = {name: samples.arrays[key] for name, key in keys.items()} if len(keys) == len(sent) else {}
    for end in template.inputs:
        if is_picture(end.spec) and not end.spec.image and end.name not in kept:
            suggest_image(end, scaling(end.spec), given.get(end.name), context.root)
    fed = {signature.name: SampleArrays(_as_fed(given, template))} if given else {}
    probed = probe_model(subject, fed, context).default
    if not context.config.signatures:
        _add_detections(template, probed, folder)
    if not given:
        if samples.file:
            template.graph.notes.append(f"CONFIRM: {samples.file} is not used: it has no array that fits each input.")
        return ProvedTemplate(template, not samples.arrays, not samples.arrays and (probed.has_rows or bool(kept)))
    agrees = bool(kept) or _adopt_answers(template, samples, keys, probed.answers)
    if agrees and not kept and len(samples.arrays) > len(given):
        # The trained model's own answers settle these.
        template.graph.to_confirm |= dict.fromkeys(("entry", "init", "arguments", "constants", "averages"), "")
    if _rename(template.inputs, keys, template):
        template.tables["acceptance"] = TemplateTable({"samples": samples.file}, {"samples": ""})
    return ProvedTemplate(template, agrees, agrees and (len(samples.arrays) > len(given) or probed.has_rows))


def _add_state(template: Template, signature: Signature, samples: FolderSamples, context: BuildContext) -> None:
    pairs = likely_pairs(signature)
    # Samples that hold the state show that callers carry it themselves.
    if not pairs or pairs.keys() & samples.arrays.keys():
        return
    table = template.tables["state"] = TemplateTable()
    table.notes.append("CONFIRM: if a call should start with the end of the last one's input, give that a `context`.")
    states = []
    for spec in (spec for spec in signature.inputs if spec.name in pairs):
        table.set(spec.name, pairs[spec.name], "is this output its next value? A stream then keeps it")
        states.append(State(spec.name, pairs[spec.name]))
    context.config = replace(context.config, state=tuple(states))


def _add_detections(template: Template, probed: ProbedSignature, folder: Folder) -> None:
    picture = next((end for end in template.inputs if is_picture(end.spec) or end.spec.image), None)
    answers = probed.answers
    specs = [spec for spec in probed.signature.outputs if spec.name in answers and spec.dtype not in (STRING, "bool")]
    names = [*(spec.name for spec in specs), *(str(template.graph.values.get(key, "")) for key in ("file", "entry"))]
    has_many = any(answers[spec.name].ndim == 3 and max(answers[spec.name].shape) > _MANY_BOXES for spec in specs)
    is_spatial = any(answers[spec.name].ndim > 2 or "boxes" in spec.name.lower() for spec in specs)
    if not (picture and is_spatial and (has_many or any(map(_DETECTOR_NAME.search, names)))):
        return
    files = label_files(folder)
    file, labels = next(iter(files.items())) if len(files) == 1 else (None, [])
    layout = layout_of(replace(picture.spec, shape=probed.given.inputs[picture.name].shape, image=ImageSpec()))
    outputs = [layouts.Output(spec, answers[spec.name]) for spec in specs]
    counts = (len(labels), len(labels) - 1) if labels else ()
    evidence = layouts.Evidence(outputs, layout.rows, layout.height, layout.width, counts, lambda *_: np.zeros(0))
    table = template.tables["results"] = TemplateTable()
    try:
        detector = layouts.settle("the result", Detector(), evidence)
        obstacle = None if picture.spec.image or "image" in picture.values else "The input needs its `image` first."
    except ContractError as error:
        obstacle = str(error).replace("model.toml: t", "T")
    if obstacle:
        table.notes += [
            "CONFIRM: this looks like a detector. For boxes in the caller's picture, complete the next lines.",
            obstacle,
            "[results]",
            'objects = { kind = "detections" }',
        ]
        return
    named = {"labels": file} if file and detector.class_count in (0, *counts) else {}
    doubt = f"read in layout {detector.layout!r}; the signature `raw` gives the model's own outputs"
    table.set("objects", {"kind": "detections"} | named, doubt)
    template.tables["signatures.raw"] = TemplateTable()


def spare_output(node: str, index: int) -> TensorTable:
    end = TensorTable(name=f"spare_{index}")
    end.set("node", node)
    return end


def pair_by_shape(specs: tuple[TensorSpec, ...], arrays: Arrays) -> dict[str, str]:
    """For each tensor, the array that has its name, or else the first that fits it."""
    keys = {spec.name: spec.name for spec in specs if spec.name in arrays}
    for spec in (spec for spec in specs if spec.name not in keys):
        loose = TensorSpec("", shape=spec.shape and (FREE, *spec.shape[1:]))
        fitting = (key for key, array in arrays.items() if key not in keys.values() and loose.fits(array.shape))
        if key := next(fitting, None):
            keys[spec.name] = key
    return keys


def _as_fed(given: Arrays, template: Template) -> Arrays:
    """uint8 pixels go through the range that was just suggested."""
    fed = dict(given)
    for end in template.inputs:
        image = end.values.get("image")
        if isinstance(image, dict) and given[end.name].dtype == np.uint8:
            low, high = image["range"]
            fed[end.name] = given[end.name] / 255 * (high - low) + low
    return fed


def _adopt_answers(template: Template, samples: FolderSamples, inputs: dict[str, str], answers: Arrays) -> bool:
    """Names the outputs after the arrays that hold their values, and says whether the model gives all those answers."""
    recorded = {key: array for key, array in samples.arrays.items() if key not in inputs.values() and "/" not in key}
    ends = [*template.outputs, *(spare_output(node, index) for index, node in enumerate(template.spares))]
    outputs: dict[str, str] = {}
    for key, array in recorded.items():
        by_name_first = sorted((end for end in ends if end.name in answers), key=lambda end: end.name != key)
        end = next((end for end in by_name_first if end.name not in outputs and _alike(answers[end.name], array)), None)
        if end:
            outputs[end.name] = key
            end.to_confirm["node"] = ""
            if end not in template.outputs:
                end.spec = TensorSpec(key, shape=(FREE, *array.shape[1:]))
                template.outputs.append(end)
    # An array that fits an output is an answer which the model does not give. Any other is the team's own business.
    rest = {key: array for key, array in recorded.items() if key not in outputs.values()}
    unmatched = [
        TensorSpec(end.name, shape=answers[end.name].shape) for end in template.outputs if end.name not in outputs
    ]
    wrong = pair_by_shape(tuple(unmatched), rest)
    if wrong:
        template.problem = f"The model does not give the answers in {samples.file}."
    _rename(template.outputs, outputs | wrong, template)
    return not wrong and (bool(outputs) or not recorded)


def _rename(ends: list[TensorTable], names: dict[str, str], template: Template) -> bool:
    """Whether each of `names` could be given."""
    changes = {old: new for old, new in names.items() if old != new}
    # Keras matches by order only if none of the names is its own.
    is_all_new = template.named_by_order and len(changes) == len(ends) and changes.keys().isdisjoint(changes.values())
    possible = [end for end in ends if end.name in changes and (end.free_name or is_all_new)]
    for end in possible:
        displaced = (each for each in (*template.inputs, *template.outputs) if each.name == changes[end.name])
        for each in (each for each in displaced if each not in possible):
            each.name += "_"
    for end in possible:
        end.name = changes[end.name]
    return len(possible) == len(changes)


def _alike(got: Array, wanted: Array) -> bool:
    if got.shape != wanted.shape or object in (got.dtype, wanted.dtype):
        return bool(np.array_equal(got, wanted))
    return bool(np.allclose(got, wanted, rtol=0, atol=_ALIKE * np.abs(wanted.astype(float)).max(initial=0)))
