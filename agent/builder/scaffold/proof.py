"""Builds a template as `check` would, in a trial's fork, and completes it from the model that results."""

import contextlib
import copy
import re
import tempfile
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import tensorflow as tf

from agent.builder.blobs import Array, Arrays
from agent.builder.checks.network import NetworkSubject
from agent.builder.checks.probes import probe_model
from agent.builder.context import BuildContext, Report, Weights
from agent.builder.folder import Folder
from agent.builder.graph import graphdef
from agent.builder.graph.network import Network
from agent.builder.pipeline import make_network
from agent.builder.samples import SampleArrays, read_arrays
from agent.builder.scaffold import pixels
from agent.builder.scaffold.flow import Flow
from agent.builder.scaffold.nodes import fixed_dropout
from agent.builder.scaffold.template import Table, Template, TensorTable, render
from agent.builder.sources.table import split_model
from model_contracts.errors import ContractError
from model_contracts.model_toml import TRUTH, parse_config
from model_contracts.tensors import FREE, Signature, TensorSpec

_MAX_SAMPLES_BYTES = 64 * 2**20
_SAMPLES_NAME = re.compile(r"sample|example|accept|golden", re.IGNORECASE)
# Of the largest value. This only tells which output an array is; `check` is stricter.
_ALIKE = 1e-3


@dataclass
class Samples:
    file: str | None
    arrays: Arrays


@dataclass
class Proved:
    template: Template
    # Whether the model gives the answers that the samples hold.
    agrees: bool
    # Whether nothing is left to look for: the samples' answers are given, or else no row depends on another.
    is_sound: bool


def find_samples(folder: Folder) -> Samples:
    names = [n for n, path in folder.files.items() if n.endswith(".npz") and path.stat().st_size < _MAX_SAMPLES_BYTES]
    for name in filter(_SAMPLES_NAME.search, names):
        with contextlib.suppress(ContractError):
            arrays = read_arrays(folder.files[name], name)[0]
            return Samples(name, {key: array for key, array in arrays.items() if key != TRUTH})
    return Samples(None, {})


def prove(template: Template, folder: Folder, samples: Samples, scratch: Path, report: Report) -> Proved:
    work = Path(tempfile.mkdtemp(dir=scratch))
    folder.mirror(work / "folder")
    tried = copy.deepcopy(template)
    if len(samples.arrays) > len(template.inputs):
        tried.outputs += [_spare(node, index) for index, node in enumerate(template.spares)]
    config = parse_config(render("model", tried).encode(), "model")
    context = BuildContext(config, work / "folder", Weights(), work, report)
    split_model(folder, context)
    network = make_network(context, lambda signature: _for_versions(signature, samples.arrays))
    signature = network.signatures[0]
    describe_itself(
        template, signature, by_order=not config.graph.file or not Path(context.root, config.graph.file).is_dir()
    )
    _switch_off_dropout(template, network)

    arrays = pair_by_shape(signature.inputs, samples.arrays)
    given = {name: samples.arrays[key] for name, key in arrays.items()} if len(arrays) == len(signature.inputs) else {}
    for end, spec in zip(template.inputs, signature.inputs, strict=True):
        if pixels.is_picture(spec):
            pixels.suggest_image(end, pixels.find_scaling(network, spec), given.get(spec.name), context.root)
    subject = NetworkSubject(network, context)
    probed = probe_model(subject, {signature.name: SampleArrays(_as_fed(given, template))} if given else {}, context)
    agrees = adopt_samples(template, samples, arrays, probed.default.answers) if given else not samples.arrays
    if samples.file and not given:
        template.graph.notes.append(f"CONFIRM: {samples.file} is not used, since it has no array that fits each input.")
    if any(map(graphdef.uses_batch_statistics, network.nodes(signature.name))):
        template.graph.notes.append("CONFIRM: batch norm is in training mode, so a row's answer depends on the others.")
    has_answers = len(samples.arrays) > len(given) > 0
    return Proved(template, agrees, agrees and (has_answers or probed.default.has_rows))


def _spare(node: str, index: int) -> TensorTable:
    end = TensorTable(name=f"spare_{index}")
    end.set("node", node)
    return end


def describe_itself(template: Template, signature: Signature, by_order: bool) -> None:
    """Takes the names of a model that has its own, and the shapes that the build found."""
    for ends, specs in ((template.inputs, signature.inputs), (template.outputs, signature.outputs)):
        if not ends:
            ends += [TensorTable(name=spec.name, free_name=len(specs) == 1) for spec in specs]
            template.named_by_order |= by_order
        for end, spec in zip(ends, specs, strict=False):
            end.spec = spec


def _switch_off_dropout(template: Template, network: Network) -> None:
    constants = fixed_dropout(Flow(network.graph))
    nodes = graphdef.by_name(network.graph)
    for name, value in constants.items():
        graphdef.make_constant(nodes[name], value, tf.as_dtype(nodes[name].attr["dtype"].type))
    if constants:
        earlier = template.graph.to_confirm.get("constants") or "these turn dropout off"
        template.graph.set("constants", template.graph.values.get("constants", {}) | constants, earlier)


def _for_versions(signature: Signature, arrays: Arrays) -> dict[str, SampleArrays]:
    """The samples' answers may be needed to tell versions of Keras apart."""
    keys = pair_by_shape((*signature.inputs, *signature.outputs), arrays)
    is_whole = all(spec.name in keys for spec in signature.inputs)
    return {signature.name: SampleArrays({name: arrays[key] for name, key in keys.items()})} if is_whole else {}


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


def adopt_samples(template: Template, samples: Samples, inputs: dict[str, str], answers: Arrays) -> bool:
    """Names the ends after the arrays that hold their values, and says whether the model gives all those answers."""
    recorded = {key: array for key, array in samples.arrays.items() if key not in inputs.values() and "/" not in key}
    ends = [*template.outputs, *(_spare(node, index) for index, node in enumerate(template.spares))]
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
    if _rename(template.inputs, inputs, template):
        _rename(template.outputs, outputs | wrong, template)
        template.tables["acceptance"] = Table({"samples": samples.file}, {"samples": ""})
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
