"""A TF1 definition: called on fresh placeholders or cut at its own, and restored by variable name."""

import contextlib
import inspect
import re
from collections import Counter
from collections.abc import Mapping
from typing import Any

import tensorflow as tf
from msgspec.structs import replace

from agent.builder.blobs import Arrays
from agent.builder.context import BuildContext
from agent.builder.graph import graphdef
from agent.builder.graph.network import Draft
from agent.builder.sources.code import entry
from agent.builder.sources.code.built import BuiltGraphs
from agent.builder.sources.code.running import model_code
from agent.builder.sources.compat import tensorflow0
from agent.builder.sources.compat.libraries import tf1_graph
from agent.builder.sources.compat.patches import Patches
from agent.builder.sources.objects import saved_names
from agent.builder.sources.restore import Slot, restore, saved_slots, tables_by_name
from agent.builder.sources.saved_graph import cut_at_nodes
from agent.builder.sources.signatures import declared_inputs, names_nodes
from agent.builder.sources.unsaved_state import tf1_state
from agent.engines.layout import Route
from model_contracts.config import ModelConfig
from model_contracts.errors import ContractError
from model_contracts.model_toml import require_ends
from model_contracts.release import OLD_KERAS, OLD_SOURCE
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec

v1 = tf.compat.v1

_CELL_SCOPE = re.compile(r"/(stacked_rnn_cells|lstm_cell|gru_cell|simple_rnn_cell)(_\d+)?(?=/)")


def read(context: BuildContext) -> Draft:
    config = context.config
    name = entry.find_entry(config.graph, context.root)
    require_ends(config, typed=False)
    # A script takes no arguments, so all its inputs are its own.
    passed = () if entry.is_script(name) else tuple(each for each in config.inputs if not each.node)
    inputs = []
    if passed:
        require_ends(replace(config, inputs=passed), typed=True)
        inputs = declared_inputs(replace(config, inputs=passed))
    with tf1_graph() as graph:
        try:
            return _define(name, inputs, context)
        except ContractError as error:
            first_error = error
            batch = reshaped_batch(graph)
            if batch is None or not inputs:
                raise
    # `reshape(x, [BATCH, -1])` leaves the next layer without a width unless the input has that batch size too.
    fixed = [graphdef.with_batch(spec, batch) for spec in inputs]
    with contextlib.suppress(ContractError), tf1_graph():
        return _define(name, fixed, context)
    raise first_error


def reshaped_batch(graph: Any) -> int | None:
    shapes = [op.outputs[0].shape for op in graph.get_operations() if op.type == "Reshape"]
    firsts = [dims[0] for dims in (shape.as_list() for shape in shapes if shape.rank) if dims[0] and None in dims]
    return Counter(firsts).most_common(1)[0][0] if firsts else None


def run_definition(name: str, inputs: list[TensorSpec], context: BuildContext) -> BuiltGraphs:
    """Calls the entry with a placeholder for each of `inputs`. The caller has entered `tf1_graph`."""
    settings = context.config.graph
    built = BuiltGraphs([v1.get_default_graph()])
    scope = v1.variable_scope(settings.scope) if settings.scope else contextlib.nullcontext()
    with model_code(context, "tf1") as importer, built.watching(), Patches() as patches:
        if tensorflow0.has_old_cells(context.weights.shapes):
            tensorflow0.unshare_cells(patches)
        if entry.is_script(name):
            with scope:
                built.owner = entry.import_entry(importer, name)
            return built
        module = entry.import_entry(importer, name)
        context.stage("define")
        built.feeds = [v1.placeholder(spec.dtype, graphdef.shape_of(spec), f"{graphdef.OURS}/input") for spec in inputs]
        settings = entry.with_objects(settings, importer)
        to_class = entry.leaves_inputs_to_class(module, name, settings)
        with scope, entry.arg_scope(settings, importer, context.features, context.warnings):
            class_inputs = built.feeds if to_class else ()
            function, built.owner = entry.resolve(module, name, settings, context.features, class_inputs)
            if inspect.isclass(function):
                keywords = settings.init | settings.arguments
                context.warnings += entry.training_defaults(function, keywords, "init")
                built.owner = entry.call(function, built.feeds, keywords, name, "graph.init", context.features)
                return built
            if settings.init and built.owner is module:
                raise ContractError(f"graph.init is for a class, which {name} is not. Use graph.arguments.")
            context.warnings += entry.training_defaults(function, settings.arguments)
            feeds = () if to_class else built.feeds
            built.result = entry.call(function, feeds, settings.arguments, name, "graph.arguments", context.features)
    return built


def _define(name: str, passed: list[TensorSpec], context: BuildContext) -> Draft:
    config = context.config
    built = run_definition(name, passed, context)
    feeds = {spec.name: feed for spec, feed in zip(passed, built.feeds, strict=True)}
    own = {
        each.name: built.tensor(each.node or each.name, f"inputs.{each.name}")
        for each in config.inputs
        if each.name not in feeds
    }
    outputs = _outputs(built, config, bool(own))
    graph = next(iter(outputs.values())).graph
    if any(tensor.graph is not graph for tensor in (feeds | own | outputs).values()):
        raise ContractError(
            f"{name} builds the network in a graph of its own, and not all inputs and outputs are in it. "
            "Give each input the `node` of a placeholder there, or have it use the default graph."
        )
    _name_constants(built, context)
    outputs, state = tf1_state(graph, outputs)
    graph_def = graph.as_graph_def()
    slots = _slots(graph, graph_def, built, context)
    route = Route(
        {key: tensor.name for key, tensor in feeds.items()}, {key: tensor.name for key, tensor in outputs.items()}
    )

    def restore_variables(variables: list[graphdef.Node]) -> Arrays:
        saved = [node for node in variables if node.name not in state]
        values = {node.name: state[node.name] for node in variables if node.name in state}
        return values | restore(saved, slots, context, saved_names(context.weights))

    draft = Draft(
        graph_def,
        [Signature(DEFAULT_SIGNATURE, tuple(passed), tuple(map(TensorSpec, outputs)))],
        {DEFAULT_SIGNATURE: route},
        restore_variables,
        tables_by_name(graph_def, context),
    )
    if own:
        shapes = {spec.name: spec.shape for spec in passed}
        ends = replace(
            config,
            inputs=tuple(
                replace(each, node=(feeds | own)[each.name].name, shape=shapes.get(each.name, each.shape))
                for each in config.inputs
            ),
            outputs=tuple(replace(each, node=outputs[each.name].name) for each in config.outputs),
        )
        cut_at_nodes(draft, ends)
    if own or built.savers or built.result is None or names_nodes(config):
        context.features.add(OLD_SOURCE)
    return draft


def _outputs(built: BuiltGraphs, config: ModelConfig, has_own_inputs: bool) -> dict[str, Any]:
    """One without a `node` is among what the entry returned. If that is no tensors, its name is its node."""
    returns_tensors = isinstance(built.result, tf.Tensor | tf.Variable | Mapping | list | tuple)
    is_function = inspect.ismodule(built.owner) and not has_own_inputs
    plain = [each.name for each in config.outputs if not each.node]
    picked = entry.pick_outputs(built.result, plain) if plain and (returns_tensors or is_function) else {}
    return {
        each.name: picked[each.name]
        if each.name in picked
        else tf.convert_to_tensor(built.tensor(each.node or each.name, f"outputs.{each.name}"))
        for each in config.outputs
    }


def _name_constants(built: BuiltGraphs, context: BuildContext) -> None:
    """The rewrite that sets graph.constants knows only the names of nodes."""
    settings = context.config.graph
    named = {}
    for key, value in settings.constants.items():
        node = built.tensor(key, "graph.constants").op.name
        named[key if graphdef.node_name(key) == node else node] = value
    context.config = replace(context.config, graph=replace(settings, constants=named))


def _slots(graph: Any, graph_def: graphdef.GraphDef, built: BuiltGraphs, context: BuildContext) -> dict[str, Slot]:
    """For the variables that were not saved under their own names."""
    variables = graph.get_collection(v1.GraphKeys.GLOBAL_VARIABLES)
    parts = [(each.op.name, each._save_slice_info) for each in variables if each._save_slice_info]
    slots = {node: Slot.parse(part.full_name, part.spec) for node, part in parts}
    held = context.weights.shapes
    unscoped = _unscoped_cells(graph_def, context)
    if unscoped:
        slots |= unscoped
        context.features.add(OLD_KERAS)
    names = (node.name for node in graph_def.node if node.op in graphdef.VARIABLE_OPS)
    # A rule of graph.rename says where the variable is.
    for name, saved in ({} if context.config.graph.rename else tensorflow0.old_spellings(names, held)).items():
        slots[name] = Slot(saved)
        context.features.add(OLD_SOURCE)
    # Code that restores by itself may ask for other names, such as those of the moving averages.
    for saver in built.savers:
        if saver.saver_def.restore_op_name in graphdef.by_name(graph_def):
            asked = saved_slots(graph_def, saver.saver_def.restore_op_name)
            slots |= {node: each[0] for node, each in asked.items() if each[0].name in held}
    return slots


def _unscoped_cells(graph: graphdef.GraphDef, context: BuildContext) -> dict[str, Slot]:
    """The variables of Keras's recurrent layers that the checkpoint has under the names that TensorFlow 1 gave them."""
    held = {*context.weights.shapes, *saved_names(context.weights)}
    slots = {}
    taken: Counter[str] = Counter()
    for node in graph.node:
        if node.op in graphdef.VARIABLE_OPS:
            name = re.sub(r"(^|/)conv_lstm2d", r"\1conv_lst_m2d", _CELL_SCOPE.sub("", node.name))
            # Stacked cells shared one scope, in which each name after the first got a number.
            old = f"{name}_{taken[name]}" if taken[name] else name
            taken[name] += 1
            if node.name not in held and old in held:
                slots[node.name] = Slot(old)
    return slots
