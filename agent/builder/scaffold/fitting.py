"""Calls a definition once, in a trial's fork, and measures how well its variables fit the saved weights."""

import inspect
import math
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from agent.builder.blobs import Arrays
from agent.builder.context import BuildContext, Weights
from agent.builder.graph import graphdef
from agent.builder.graph.graphdef import node_name
from agent.builder.scaffold import nodes
from agent.builder.scaffold.calls import EntryCall, Shapes
from agent.builder.scaffold.flow import DataFlow
from agent.builder.scaffold.template import Template, TensorTable, unique
from agent.builder.sources import tf1
from agent.builder.sources.code import entry
from agent.builder.sources.code.built import BuiltGraphs
from agent.builder.sources.code.running import model_code
from agent.builder.sources.compat.libraries import tf1_graph
from agent.builder.sources.keras import detection
from agent.builder.sources.keras.model import make_model
from agent.builder.sources.objects import made_by_keras3, saved_names
from model_contracts.errors import ContractError
from model_contracts.tensors import FREE, TensorSpec

_OPTIMIZER = re.compile(r"optimizer|OPTIMIZER_SLOT|(^|/)(training|Adam|RMSprop|SGD)/|keras_api/metrics")
_SLOT = re.compile(r"(.*)/(Adam|Momentum|RMSProp|Adagrad|Adadelta|Ftrl|Nadam|ExponentialMovingAverage)(_\d+)?")
_CELL = re.compile(r"/(lstm|gru|simple_rnn)_cell(_\d+)?(?=/)")
_AVERAGE = "/ExponentialMovingAverage"
# Parts of names that changed between versions of TensorFlow 1, and one spelling for each.
_OLD_NAMES = {
    r"/linear": "",
    r"/(weights|matrix)$": "/kernel",
    r"/biases$": "/bias",
    r"/cell_(\d)": r"/cell\1",
    "_": "",
}


@dataclass
class Fit:
    # The ends, and the keys of [graph] that the call itself does not give.
    template: Template
    # How many of the saved weights it uses, and how many it does not.
    used: int = 0
    unused: int = 0
    # How many variables it needs that were not saved.
    missing: int = 0
    # Sizes that should be equal: ours, and the one that the weights or the samples have.
    misfits: list[tuple[int, int]] = field(default_factory=list)

    @property
    def distance(self) -> int:
        return self.missing + len(self.misfits) + self.unused

    @property
    def restores(self) -> bool:
        return bool(self.used) and not self.missing and not self.misfits


def network_shapes(weights: Weights) -> Shapes:
    """The saved tensors that a network could use: not an optimizer's, and no counters."""
    found = {}
    for name in weights.variables():
        slot = _SLOT.fullmatch(name)
        is_slot = slot and (slot[1] in weights.shapes or not name.endswith(_AVERAGE))
        if weights.shapes[name] and not is_slot and not _OPTIMIZER.search(name):
            found[name] = weights.shapes[name]
    return found


def fit(call: EntryCall, returned: list[str], samples: Arrays, context: BuildContext) -> Fit:
    """`returned` has the source's names for what the entry returns."""
    if call.dialect == "tf1":
        return _fit_tf1(call, returned, samples, context)
    context.emulation = detection.emulations(context)[0]
    if call.dialect == "tf2":
        return _fit_tf2(call, returned, context)
    return _fit_keras(call, returned, samples, context)


def _fit_tf1(call: EntryCall, returned: list[str], samples: Arrays, context: BuildContext) -> Fit:
    with tf1_graph() as graph:
        try:
            built = tf1.run_definition(call.entry, call.specs(), context)
        except ContractError:
            batch = tf1.reshaped_batch(graph)
            if batch is None or not call.inputs:
                raise
        else:
            return _fit_graph(call, built, returned, samples, context)
    # The builder, too, gives the inputs the batch size that the source reshapes them to.
    with tf1_graph():
        built = tf1.run_definition(call.entry, [graphdef.with_batch(spec, batch) for spec in call.specs()], context)
        return _fit_graph(call, built, returned, samples, context)


def _fit_tf2(call: EntryCall, returned: list[str], context: BuildContext) -> Fit:
    with model_code(context, "tf2", made_by_keras3(context.weights)) as importer:
        module = entry.import_entry(importer, call.entry)
        context.stage("define")
        settings = entry.with_objects(context.config.graph, importer)
        function, _ = entry.resolve(module, call.entry, settings, context.features)
        if inspect.isclass(function):
            function = entry.call(function, (), settings.init, call.entry, "graph.init", context.features)
        variables, result = _trace(lambda *feeds: function(*feeds, **settings.arguments), call)
    template = Template.of_inputs(call.specs())
    usable = {key: tensor.shape.rank != 0 for key, tensor in _returned(result).items()}
    if not any(usable.values()):
        raise ContractError(f"{call.entry} returns no answer for each row.")
    template.outputs = _outputs_in_order(result, usable, returned, template)
    return _by_shape(variables, context.weights, template)


def _fit_keras(call: EntryCall, returned: list[str], samples: Arrays, context: BuildContext) -> Fit:
    template = Template.of_inputs(call.specs())
    with model_code(context, call.dialect, call.dialect == "keras3") as importer:
        model = make_model(call.entry, importer, context)
        # Only a subclass is given inputs. Any other model describes its own ends.
        if call.inputs:
            _, result = _trace(lambda feed: model(feed, training=False), call)
            template.outputs = _outputs_in_order(result, dict.fromkeys(_returned(result), True), returned, template)
    found = _by_shape(model.weights, context.weights, template)
    own = [TensorSpec("", shape=_sizes(each.shape)) for each in getattr(model, "inputs", None) or ()]
    found.misfits += _against_samples(own, samples)
    return found


def _trace(function: Any, call: EntryCall) -> tuple[list[Any], Any]:
    specs = [tf.TensorSpec(graphdef.shape_of(spec), spec.dtype) for spec in call.specs()]
    traced = tf.function(function).get_concrete_function(*specs)
    return list(traced.variables), traced.structured_outputs


def _sizes(shape: Any) -> tuple[int, ...] | None:
    return graphdef.sizes(tf.TensorShape(shape).as_proto())


def _by_shape(variables: list[Any], weights: Weights, template: Template) -> Fit:
    """For weights that are not found by name. Each shape that was not saved is compared with the nearest that was."""
    ours = [tuple(each.shape) for each in variables if len(each.shape)]
    theirs = Counter(network_shapes(weights).values())
    found = Fit(template, used=(Counter(ours) & theirs).total())
    spare = list((theirs - Counter(ours)).elements())
    for shape in sorted((Counter(ours) - theirs).elements(), key=len, reverse=True):
        nearest = min(
            (each for each in spare if len(each) == len(shape)),
            key=lambda each: len(_differing(shape, each)),
            default=None,
        )
        if nearest is None:
            found.missing += 1
        else:
            spare.remove(nearest)
            found.used += 1
            found.misfits += _differing(shape, nearest)
    found.unused = len(spare)
    return found


def _differing(ours: tuple[int, ...], theirs: tuple[int, ...]) -> list[tuple[int, int]]:
    return [(one, other) for one, other in zip(ours, theirs, strict=True) if one not in (other, FREE)]


def _against_samples(inputs: list[TensorSpec], samples: Arrays) -> list[tuple[int, int]]:
    """Sizes that no weight depends on, such as a sequence's length, show in the samples."""
    misfits = []
    for spec in inputs:
        shape = spec.shape or ()
        alike = [array for array in samples.values() if array.ndim == len(shape)]
        array = samples.get(spec.name, next(iter(alike), None) if len(inputs) == 1 else None)
        if array is not None and array.ndim == len(shape):
            misfits += _differing(shape[1:], array.shape[1:])
    return misfits


def _returned(result: Any) -> dict[str | int, Any]:
    """The tensors at the top of a result, by key or position. slim's inner layers and a cell's state lie deeper."""
    items = (
        result.items()
        if isinstance(result, Mapping)
        else enumerate(result if isinstance(result, list | tuple) else [result])
    )
    return {key: each for key, each in items if isinstance(each, tf.Tensor | tf.TensorSpec)}


def _outputs_in_order(
    result: Any, usable: dict[str | int, bool], returned: list[str], template: Template
) -> list[TensorTable]:
    """`usable` says of each tensor in `_returned` whether callers could want it."""
    ends: list[TensorTable] = []
    names = getattr(result, "_fields", returned)
    count = len(result) if isinstance(result, list | tuple) else 1
    for key in (key for key, wanted in usable.items() if wanted):
        if isinstance(key, str):
            ends.append(TensorTable(name=key, free_name=False))
        else:
            own = names[key] if len(names) == count and names[key] else f"output_{key}" if count > 1 else "output"
            ends.append(TensorTable(name=unique(own, Template(inputs=template.inputs, outputs=ends))))
            if key != len(ends) - 1:
                ends[-1].set("node", f"result[{key}]")
    return ends


def _fit_graph(call: EntryCall, built: BuiltGraphs, returned: list[str], samples: Arrays, context: BuildContext) -> Fit:
    graph = max(built.graphs, key=lambda each: len(each.get_operations()))
    attributes = {path: each for path, each in built.attributes().items() if isinstance(each, tf.Tensor)}
    paths = {each.name: path for path, each in reversed(attributes.items()) if each.graph is graph}
    names = {node_name(tensor): path.rpartition(".")[2] for tensor, path in paths.items() if re.search(r"\.\w+$", path)}
    tensors = _returned(built.result)
    if len(returned) == len(tensors):
        names = {each.op.name: name for each, name in zip(tensors.values(), returned, strict=True) if name} | names
    flow = DataFlow(graph.as_graph_def(add_shapes=True), names)
    template = Template.of_inputs(call.specs())
    usable = {
        key: flow.is_answer(each.op.name) and each.shape.rank != 0 and not each.op.type.startswith("Placeholder")
        for key, each in tensors.items()
    }
    outputs = [tensors[key].name for key, wanted in usable.items() if wanted]
    template.outputs = _outputs_in_order(built.result, usable, returned, template)
    if not outputs:
        outputs, template.spares = nodes.find_outputs(flow)
        for tensor in outputs:
            nodes.add_output(flow, template, tensor)
    nodes.add_feeds(flow, template, outputs, [each.name for each in built.feeds])
    for end in (*template.inputs, *template.outputs):
        # An attribute outlasts a change to the source, where a name such as Placeholder_2 does not.
        node = graphdef.tensor_name(end.values.get("node", ""))
        if node in paths and not nodes.is_named(flow.all_nodes[node_name(node)]):
            end.values["node"] = paths[node]
    needed = graphdef.ancestors(flow.all_nodes, outputs)
    if not all(each.op.name in needed for each in built.feeds):
        raise ContractError(f"The answers of {call.entry} do not depend on all that it takes.")
    found = _by_name(graph, needed, context.weights, template)
    found.misfits += _flattenings(flow, needed)
    found.misfits += _against_samples(
        [TensorSpec(each.name, shape=each.spec.shape) for each in template.inputs], samples
    )
    for end, tensor in zip(template.outputs, outputs, strict=True):
        end.spec = TensorSpec(end.name, flow.dtype(tensor), flow.shape(tensor))
    return found


def _by_name(graph: Any, needed: set[str], weights: Weights, template: Template) -> Fit:
    variables = {}
    for each in graph.get_collection(tf.compat.v1.GraphKeys.GLOBAL_VARIABLES):
        part = each._save_slice_info
        shape = tuple(part.full_shape) if part else _sizes(each.shape) or ()
        variables[part.full_name if part else each.op.name] = (shape, each.op.name in needed)
    saved = {name.removesuffix(_AVERAGE): shape for name, shape in weights.shapes.items()} | weights.shapes
    saved |= {name: weights.shapes[key] for name, key in saved_names(weights).items() if key in weights.shapes}
    wanted = [name for name, (_, is_needed) in variables.items() if is_needed]
    scope = _scope(wanted, saved, {name: shape for name, (shape, _) in variables.items()})
    template.graph.set("scope", scope or None)
    spare = {_plain(name): name for name in saved}
    renames = {}
    found = Fit(template)
    taken = set()
    for own, (shape, is_needed) in variables.items():
        name = f"{scope}/{own}" if scope else own
        if name not in saved and _plain(name) in spare and is_needed:
            renames[name] = spare[_plain(name)]
        # The builder itself finds the weights of Keras's cells, which older versions saved without the cell's scope.
        key = renames.get(name) or (name if name in saved else _CELL.sub("", name))
        if key in saved and len(saved[key]) == len(shape):
            taken.add(key)
            found.misfits += _differing(shape, saved[key]) if is_needed else []
        else:
            found.missing += is_needed
    template.graph.set("rename", renames, "the checkpoint has these under the names of another version")
    all_saved = {name.removesuffix(_AVERAGE) for name in network_shapes(weights)}
    found.used = len(taken & all_saved) or len(taken)
    found.unused = max(len(all_saved) - found.used, 0)
    return found


def _scope(wanted: list[str], saved: Shapes, shapes: Shapes) -> str:
    """The variable scope in which the training script made the call."""
    votes = Counter[str]()
    for name in wanted:
        for key in (key for key in saved if f"/{key}".endswith(f"/{name}")):
            votes[key.removesuffix(name).rstrip("/")] += 1 + (saved[key] == shapes[name])
    return max(
        votes, key=lambda scope: (votes[scope], not re.search("target|old|disc", scope), -len(scope)), default=""
    )


def _plain(name: str) -> str:
    name = name.lower()
    for old, new in _OLD_NAMES.items():
        name = re.sub(old, new, name)
    return name


def _flattenings(flow: DataFlow, needed: set[str]) -> list[tuple[int, int]]:
    """`reshape(x, [-1, 3136])` builds with a picture of any size, but only one size gives each picture one row."""
    misfits = []
    for node in (flow.nodes[name] for name in flow.nodes if name in needed and flow.data[name]):
        before, after = (flow.shape(node.input[0]), flow.shape(node.name)) if node.op == "Reshape" else (None, None)
        if not before or not after or FREE in (*before[1:], *after[1:]) or after[0] != FREE:
            continue
        is_flattening = len(before) == 4 and len(after) == 2 and after[1] != before[-1]
        if is_flattening or (len(after) == 4 and graphdef.tensor_name(node.input[0]) in flow.sources):
            misfits += _differing((math.prod(before[1:]),), (math.prod(after[1:]),))
    return misfits
