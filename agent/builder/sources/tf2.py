"""A TF2 definition: its objects are made eagerly, and its entry is traced into a graph, as a Keras model is."""

import gc
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf
from msgspec.structs import replace
from tensorflow.python.ops.lookup_ops import LookupInterface

from agent.builder.context import BuildContext
from agent.builder.graph import graphdef
from agent.builder.graph.network import Draft, TableReader
from agent.builder.sources.code import entry
from agent.builder.sources.code.running import model_code
from agent.builder.sources.objects import Objects, made_by_keras3, saved_names, variable_id
from agent.builder.sources.restore import Slot, find_keys, read_value
from agent.builder.sources.signatures import declared_inputs
from agent.builder.sources.unsaved_state import layer_states
from agent.engines.layout import Route
from model_contracts.errors import ContractError
from model_contracts.model_toml import require_ends
from model_contracts.tensors import DEFAULT_SIGNATURE, Signature, TensorSpec

# Takes one tensor for each input, and returns the outputs by name.
Forward = Callable[..., Any]


def read(context: BuildContext) -> Draft:
    config = context.config
    name = entry.find_entry(config.graph, context.root)
    require_ends(config, typed=True)
    inputs = declared_inputs(context.config)
    outputs = [each.name for each in config.outputs]
    with model_code(context, "tf2", made_by_keras3(context.weights)) as importer:
        module = entry.import_entry(importer, name)
        context.stage("define")
        config = replace(config, graph=entry.with_objects(config.graph, importer))
        function, owner = entry.resolve(module, name, config.graph, context.features)
        if inspect.isclass(function):
            function = owner = entry.call(function, (), config.graph.init, name, "graph.init", context.features)
        entry.require_fit(function, len(inputs), config.graph.arguments, name, "graph.arguments")
        context.warnings += entry.training_defaults(function, config.graph.arguments)
        traced = Traced(
            lambda *feeds: function(*feeds, **config.graph.arguments), inputs, lambda r: entry.pick_outputs(r, outputs)
        )
        traced.restore(owner, context)
        return traced.draft()


class Traced:
    """A forward pass as a graph."""

    def __init__(self, forward: Forward, inputs: Sequence[TensorSpec], pick: Callable[[Any], dict[str, Any]]) -> None:
        self._forward = forward
        self._inputs = inputs
        self._pick = pick
        self._trace()

    def _trace(self) -> None:
        pick = tf.autograph.experimental.do_not_convert(self._pick)

        def run(*feeds: Any) -> list[Any]:
            outputs = pick(self._forward(*feeds))
            self._outputs = list(outputs)
            return list(outputs.values())

        specs = [tf.TensorSpec(graphdef.shape_of(spec), spec.dtype) for spec in self._inputs]
        self._function = tf.function(run).get_concrete_function(*specs).graph
        graph = self._function.as_graph_def()
        reads = {f"^{node.name}" for node in graph.node if node.op == "ReadVariableOp"}
        for node in graph.node:
            # Tracing makes the outputs wait for every read, which would keep the variables of dropped outputs.
            if node.op == "NoOp":
                node.input[:] = [source for source in node.input if source not in reads]
        ends = [tensor.name for tensor in (*self._function.inputs[: len(specs)], *self._function.outputs)]
        self._graph = graphdef.prune(graph, ends)
        nodes = graphdef.by_name(self._graph)
        self._captures = [
            (value, nodes[held.op.name]) for value, held in self._function.captures if held.op.name in nodes
        ]
        captured = {id(value) for value, _ in self._captures}
        self._variables = {id(each.handle): each for each in self._function.variables if id(each.handle) in captured}

    def restore(self, owner: Any, context: BuildContext) -> None:
        """Assign every variable from the checkpoint."""
        context.stage("restore")
        objects = Objects(owner)
        # Keras's Normalization bakes its statistics into the graph, so it must be restored and then traced again.
        baked = [each for each in objects.all if hasattr(each, "adapt_mean") and hasattr(each, "finalize_state")]
        variables = dict(self._variables)
        for layer in baked:
            for statistic in (layer.adapt_mean, layer.adapt_variance):
                key = variable_id(statistic)
                if key:
                    variables[key] = statistic
        for state in layer_states(objects.all):
            variables.pop(variable_id(state) or 0, None)
        names = objects.names(variables, context)
        keys = find_keys(list(names.values()), context, saved_names(context.weights))
        if len(set(names.values())) < len(names):
            raise ContractError(
                "Several variables share one name, so the checkpoint cannot tell them apart. Name each."
            )
        for key, variable in variables.items():
            shape = graphdef.sizes(tf.TensorShape(variable.shape).as_proto())
            variable.assign(read_value(Slot(names[key]), keys[names[key]], shape, tf.as_dtype(variable.dtype), context))
        for layer in baked:
            layer.finalize_state()
        if baked:
            self._trace()

    def draft(self) -> Draft:
        """The graph, with nodes of its own in the place of the variables, tables and tensors that it captured."""
        values: dict[str, Any] = {}
        tables: dict[str, TableReader] = {}
        for value, node in self._captures:
            variable = self._variables.get(id(value))
            if variable is not None:
                graphdef.rewrite(node, "VarHandleOp", dtype=variable.dtype, shape=variable.shape, shared_name=node.name)
                node.attr["debug_name"].s = variable.name.removesuffix(":0").encode()
                # Unlike `numpy()`, this shares the variable's memory.
                values[node.name] = np.asarray(variable.read_value(), variable.dtype.as_numpy_dtype)
            elif value.dtype == tf.resource:
                tables[node.name] = _as_table(value, node)
            else:
                graphdef.make_constant(node, value.numpy(), value.dtype)
        route = Route(
            {spec.name: tensor.name for spec, tensor in zip(self._inputs, self._function.inputs, strict=False)},
            {name: tensor.name for name, tensor in zip(self._outputs, self._function.outputs, strict=True)},
        )
        signature = Signature(DEFAULT_SIGNATURE, tuple(self._inputs), tuple(map(TensorSpec, self._outputs)))
        return Draft(
            self._graph,
            [signature],
            {DEFAULT_SIGNATURE: route},
            lambda used: {n.name: values[n.name] for n in used},
            tables,
        )


def _as_table(handle: Any, node: graphdef.Node) -> TableReader:
    # A handle does not lead back to its table, and the table may be anywhere among the model's objects.
    tables = (each for each in gc.get_objects() if issubclass(type(each), LookupInterface))
    table = next((each for each in tables if getattr(each, "_resource_handle", None) is handle), None)
    if table is None or not int(table.size()):
        raise ContractError(
            "The network uses a resource that cannot be rebuilt, such as a dataset or a table that is filled later. "
            "Give lookup tables their contents where they are made, or publish the model as a SavedModel."
        )
    graphdef.rewrite(
        node, "HashTableV2", key_dtype=table.key_dtype, value_dtype=table.value_dtype, shared_name=node.name
    )
    keys, values = (tensor.numpy() for tensor in table.export())
    return lambda: (keys, values)
