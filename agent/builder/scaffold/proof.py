"""Builds a template's graph as `check` would, in a trial's fork, and completes the template from it."""

import copy
import functools
import tempfile
from pathlib import Path

import tensorflow as tf

from agent.builder.blobs import Arrays
from agent.builder.checks.network import NetworkSubject
from agent.builder.context import BuildContext, Report, Weights
from agent.builder.graph import graphdef
from agent.builder.graph.network import Network
from agent.builder.pipeline import make_network
from agent.builder.samples import SampleArrays
from agent.builder.scaffold.completion import ProvedTemplate, complete, describe_itself, pair_by_shape, spare_output
from agent.builder.scaffold.flow import DataFlow
from agent.builder.scaffold.nodes import fixed_dropout
from agent.builder.scaffold.project import Project
from agent.builder.scaffold.scaling import find_scaling
from agent.builder.scaffold.template import Template, render
from agent.builder.sources.table import split_model
from model_contracts.model_toml import parse_config
from model_contracts.state import as_called
from model_contracts.tensors import Signature


def prove(template: Template, project: Project, report: Report) -> ProvedTemplate:
    folder = project.folder
    samples = project.samples
    # Splitting changes the mirror, so each proof has its own.
    work = Path(tempfile.mkdtemp(dir=project.work))
    folder.mirror(work / "folder")
    tried = copy.deepcopy(template)
    if len(samples.arrays) > len(template.inputs):
        tried.outputs += [spare_output(node, index) for index, node in enumerate(template.spares)]
    config = parse_config(render(project.name, tried).encode(), project.name)
    context = BuildContext(config, work / "folder", Weights(), work, report)
    split_model(folder, context)
    network = make_network(context, lambda signature: _for_versions(signature, samples.arrays))
    signature = network.signatures[0]
    is_saved_model = bool(config.graph.file) and config.graph.file not in folder.files
    describe_itself(template, as_called(signature), by_order=not is_saved_model)
    _switch_off_dropout(template, network)
    if any(map(graphdef.uses_batch_statistics, network.nodes(signature.name))):
        template.graph.notes.append("CONFIRM: batch norm is in training mode, so a row's answer depends on the others.")
    scaling = functools.partial(find_scaling, network)
    return complete(template, NetworkSubject(network, context), folder, samples, scaling, context)


def _switch_off_dropout(template: Template, network: Network) -> None:
    constants = fixed_dropout(DataFlow(network.graph))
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
