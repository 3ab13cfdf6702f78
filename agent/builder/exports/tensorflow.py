"""Writes a network in TensorFlow's own form, and reads that back for the converters."""

import functools
import shutil
from pathlib import Path

import msgspec
import tensorflow as tf

from agent.builder.blobs import Blobs
from agent.builder.checks.probes import ProbedNetwork
from agent.builder.graph import graphdef
from agent.builder.graph.network import Network
from agent.engines import timing
from agent.engines.batching import run_rows
from agent.engines.layout import ASSETS_FOLDER, GRAPH_FILE, PLAN_FILE, VALUES_FOLDER
from agent.engines.tensorflow import read_export
from agent.host.usage import visible_cores
from model_contracts.engines import Timing


def export_tensorflow(network: Network, folder: Path) -> None:
    values = Blobs(folder / VALUES_FOLDER).put_arrays(network.values)
    for node in network.graph.node:
        # Starting a session wrote this process's own paths there.
        if node.name in network.plan.assets:
            graphdef.make_constant(node, network.plan.assets[node.name], tf.string)
    for file in network.plan.assets.values():
        (folder / ASSETS_FOLDER / file).parent.mkdir(parents=True, exist_ok=True)
        shutil.copyfile(network.root / file, folder / ASSETS_FOLDER / file)
    (folder / GRAPH_FILE).write_bytes(network.graph.SerializeToString(deterministic=True))
    plan = msgspec.structs.replace(network.plan, values=values, readers=tuple(network.readers.values()))
    (folder / PLAN_FILE).write_bytes(msgspec.json.encode(plan))


def reload_network(folder: Path) -> Network:
    """As much of it as a converter needs, from what `export_tensorflow` wrote."""
    graph, plan, values = read_export(folder)
    return Network(graph, plan, [], values, {reader: reader for reader in plan.readers}, folder / ASSETS_FOLDER, [])


def time_tensorflow(model: ProbedNetwork) -> Timing:
    """In the builder, since a worker would spend seconds and 600 MB on starting TensorFlow only to be timed."""
    probed = model.default
    run = functools.partial(model.subject.run, probed.signature.name)
    inputs = timing.with_rows(probed.given.inputs, 1) if probed.findings.rows_independent else probed.given.inputs
    return timing.measure(lambda: run_rows(run, inputs, probed.findings), visible_cores())
