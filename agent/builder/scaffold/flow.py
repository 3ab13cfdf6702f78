"""What flows into each node of a graph: which inputs, which weights, and whether it is part of training.

Names in training graphs say little, and often nothing, so this goes by structure:

- The backward pass, updates and summaries are left out first.
- A source of data is a feature if weights are applied to it. One that only meets the network's answer on the way to a
  loss is a label.
- What depends on a label is training, and so are the steps of a loss that come before the label does.
- Weights that are applied both to plain data and to another network's answer are a critic, such as a GAN's
  discriminator or the VGG of a perceptual loss. That is training too.
"""

import contextlib
import graphlib
import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping

import tensorflow as tf
from tensorflow.python.framework import op_def_registry

from agent.builder.graph import graphdef
from agent.builder.graph.graphdef import GraphDef, Node, node_name, tensor_name
from agent.builder.graph.network import load_graph
from model_contracts.errors import ContractError

Shape = tuple[int, ...] | None

_READERS = ("QueueDequeue", "IteratorGetNext", "Unstage")
_BACKWARD_NAME = re.compile(r"(^|/)(gradients|gradient_tape)(_\d+)?/")
_GRADIENT_OF = re.compile(r"gradients(?:_\d+)?/(.*?)_grad(_\d+)?/")
_SIDE_EFFECT = re.compile(r"Apply|Summary|^Assign|^Save|^Restore|Scatter(Add|Sub|Update)$|^Assert|Enqueue")
_ONLY_SHAPE = ("Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike")
_APPLIES_WEIGHTS = re.compile(r"Conv|MatMul|Einsum|Gather|RNN|LSTM|GRU|PartitionedCall|While$")
_COMPARES = re.compile(r"CrossEntropy|InTopK|CTCLoss")
_LABEL_NAME = re.compile(r"label|target|truth|annotation|(^|_)gt($|_)|y_?true", re.IGNORECASE)
_LOSS_NAME = re.compile(r"loss|cost|entropy|xent|accuracy|metric", re.IGNORECASE)
_RANDOM = re.compile(r"Random|TruncatedNormal")
_SUMS = ("Add", "AddV2", "AddN", "ConcatV2", "Concat")
_CARRIES = ("Identity", "Cast", "Switch", "Merge", "Enter", "PlaceholderWithDefault", "Reshape")
ANSWER_OPS = ("Softmax", "Sigmoid")


class DataFlow:
    def __init__(self, graph: GraphDef, attributes: Mapping[str, str] | None = None) -> None:
        self.graph = graph
        # By node, the name of the attribute or variable in which the source keeps it.
        self.attributes = attributes or {}
        self.all_nodes = graphdef.by_name(graph)
        # The forward pass, inputs first.
        self.nodes = self._forward()
        self.consumers = defaultdict[str, list[Node]](list)
        for node in self.nodes.values():
            for name in self.operands(node):
                self.consumers[name].append(node)
        # Those that summaries and updates read.
        self.logged = {node_name(each) for node in graph.node if node.name not in self.nodes for each in node.input}
        self._shapes = _shapes(graph)
        # Those that depend on random numbers, or on a batch's statistics.
        self.noisy = self.descendants(n.name for n in self.nodes.values() if _is_noisy(n))
        self.sources = self._sources()
        # By node: the sources that its value depends on, and the weights, as the bits of an integer.
        self.data = defaultdict[str, frozenset[str]](frozenset)
        self.weights = defaultdict[str, int](int)
        self._propagate()
        # The nodes that apply weights to data, with those weights.
        self.layers = {name: bits for name, node in self.nodes.items() if (bits := self._applied(node))}
        self._totals = self._find_totals()
        self.labels = self._find_labels()
        self.trains = bool(self.labels) or any(map(_BACKWARD_NAME.search, self.all_nodes))
        # A frozen graph keeps only what was asked for, which may be a single number.
        self.is_frozen = not any(node.op in graphdef.VARIABLE_OPS for node in self.nodes.values())
        self.trains |= any(_LOSS_NAME.search(name) or not self.is_frozen for name in self._totals - self.logged)
        self.training = self._find_training() if self.trains else set()
        # The part of that which weights were trained by, or could be. The rest is statistics for summaries.
        self.losses = self._find_losses()
        self.training |= self._find_statistics()

    def operands(self, node: Node) -> list[str]:
        return [name for name in map(node_name, graphdef.operands(node)) if name in self.nodes]

    def shape(self, tensor: str) -> Shape:
        return self._shapes.get(tensor_name(tensor))

    def dtype(self, tensor: str) -> str | None:
        """None for an operation that TensorFlow has dropped."""
        node = self.all_nodes[node_name(tensor)]
        definition = op_def_registry.get(node.op)
        types = []
        for output in definition.output_arg if definition else ():
            if output.type_list_attr:
                types += node.attr[output.type_list_attr].list.type
            else:
                count = node.attr[output.number_attr].i if output.number_attr else 1
                types += [output.type or _attribute_type(node, definition, output.type_attr)] * count
        port = int(tensor_name(tensor).rpartition(":")[2])
        return str(tf.as_dtype(types[port]).base_dtype.name) if port < len(types) and types[port] else None

    def is_float(self, tensor: str) -> bool:
        return "float" in (self.dtype(tensor) or "")

    def is_answer(self, name: str) -> bool:
        """Whether a caller could want this node: it depends on data, and is no part of training."""
        return bool(self.data[name]) and name not in self.training

    def descendants(self, names: Iterable[str]) -> set[str]:
        return graphdef.reachable(names, lambda name: (node.name for node in self.consumers[name]))

    def ancestors(self, names: Iterable[str]) -> set[str]:
        return graphdef.reachable(names, lambda name: self.operands(self.nodes[name]))

    def dropout_off(self, name: str) -> float | None:
        """If this scalar sets a dropout, the value that turns it off. Names lie: `dropout` is often the share kept."""
        pending = [(name, False)]
        seen = {name}
        while pending:
            current, inverted = pending.pop()
            for node in self.consumers[current]:
                if node.op in ("Add", "AddV2", "GreaterEqual") and self._meets_random(node, current):
                    is_share_kept = (node.op != "GreaterEqual") != inverted
                    return 1.0 if is_share_kept else 0.0
                subtracted = node.op == "Sub" and node_name(node.input[1]) == current
                if node.name not in seen and (subtracted or node.op in _CARRIES):
                    seen.add(node.name)
                    pending.append((node.name, inverted != subtracted))
        return None

    def _meets_random(self, node: Node, scalar: str) -> bool:
        """As in `floor(keep + uniform)` and `uniform >= rate`, but not in the sum that shifts `uniform` itself."""
        is_mask = node.op == "GreaterEqual" or any(each.op == "Floor" for each in self.consumers[node.name])
        return is_mask and any(name in self.noisy for name in self.operands(node) if name != scalar)

    def _forward(self) -> dict[str, Node]:
        nodes = self.all_nodes
        # Only a loop's way back makes a cycle.
        edges = {name: map(node_name, n.input) for name, n in nodes.items() if "NextIteration" not in n.op}
        depth = defaultdict[str, int](int)
        left_out = set[str]()
        for name in graphlib.TopologicalSorter(edges).static_order():
            if name in nodes:
                inputs = list(map(node_name, graphdef.operands(nodes[name])))
                depth[name] = 1 + max((depth[each] for each in inputs), default=0)
                if _BACKWARD_NAME.search(name) or _SIDE_EFFECT.search(nodes[name].op) or left_out.intersection(inputs):
                    left_out.add(name)
        return {name: nodes[name] for name in sorted(nodes, key=lambda name: depth[name]) if name not in left_out}

    def _sources(self) -> list[str]:
        """The tensors by which data enters, in the order in which the trainer made them."""
        used = {tensor_name(each) for node in self.nodes.values() for each in graphdef.operands(node)}
        ports = defaultdict[str, list[str]](list)
        for tensor in sorted(used):
            ports[node_name(tensor)].append(tensor)
        found: list[str] = []
        for node in self.graph.node:
            if node.name in self.nodes and self._is_source(node, found):
                found += ports[node.name]
        return found

    def _is_source(self, node: Node, earlier: list[str]) -> bool:
        if node.op == "Const":
            # Graphs were exported with a picture in this place, for callers to feed over.
            return any(each.op in ("DecodeJpeg", "DecodePng") for each in self.consumers[node.name])
        if node.op == "Split":
            # A batch that is shared out among GPUs: one tower is served, so the data enters after the split.
            axis = self.all_nodes[node_name(node.input[0])]
            is_first_axis = axis.op == "Const" and graphdef.constant_value(axis) == 0
            from_reader = self.all_nodes[node_name(node.input[1])].op.startswith(_READERS)
            return bool(is_first_axis and from_reader and tensor_name(node.input[1]) in earlier)
        if node.op == "PlaceholderWithDefault":
            inner = (self.nodes[name].op for name in self.ancestors(self.operands(node)))
            is_inner = any(op.startswith("Placeholder") or _APPLIES_WEIGHTS.search(op) for op in inner)
            return not is_inner and not self.is_setting(node)
        return node.op.startswith(_READERS) or (node.op.startswith("Placeholder") and not self.is_setting(node))

    def is_setting(self, node: Node) -> bool:
        """Whether a placeholder takes a number or a switch, and not data."""
        shape = self.shape(node.name)
        if shape or self.dtype(node.name) == "string":
            return False
        if shape == () or self.dtype(node.name) == "bool" or self.dropout_off(node.name) is not None:
            return True
        return bool(re.search(r"keep|drop|rate|batch_?size|temperature|phase|(^|/)lr$", node.name, re.IGNORECASE))

    def data_of(self, tensor: str) -> frozenset[str]:
        return frozenset({tensor_name(tensor)}) if tensor_name(tensor) in self.sources else self.data[node_name(tensor)]

    def _propagate(self) -> None:
        starts = set(map(node_name, self.sources))
        for index, node in enumerate(filter(_is_weight, self.nodes.values())):
            self.weights[node.name] = 1 << index
            starts.add(node.name)
        rest = [node for node in self.nodes.values() if node.name not in starts and node.op not in _ONLY_SHAPE]
        changed = True
        # Once for each loop that feeds another.
        while changed:
            changed = False
            for node in rest:
                tensors = graphdef.operands(node)
                data = frozenset[str]().union(*map(self.data_of, tensors))
                weights = 0
                for tensor in tensors:
                    # Weight decay is added to a loss, but that does not apply the weights to the data.
                    if not data or self.data_of(tensor) or _APPLIES_WEIGHTS.search(node.op):
                        weights |= self.weights[node_name(tensor)]
                changed |= (data, weights) != (self.data[node.name], self.weights[node.name])
                self.data[node.name] = data
                self.weights[node.name] = weights

    def _applied(self, node: Node) -> int:
        bits = 0
        if self.data[node.name] and _APPLIES_WEIGHTS.search(node.op):
            for tensor in graphdef.operands(node):
                bits |= 0 if self.data_of(tensor) else self.weights[node_name(tensor)]
        return bits

    def _find_totals(self) -> set[str]:
        """Numbers that sum up a batch, and from which only other such numbers are made."""

        def is_scalar(node: Node) -> bool:
            shape = self.shape(node.name)
            return shape == () or (shape is None and node.op in ("Mean", "Sum"))

        scalars = {name for name, node in self.nodes.items() if self.data[name] and is_scalar(node)}
        unknown = {name for name in self.descendants(scalars) if self.shape(name) is None}
        arrays = (name for name in self.nodes if self.data[name] and name not in scalars and name not in unknown)
        return (scalars | unknown) - self.ancestors(arrays) - self.ancestors(self.layers)

    def _find_labels(self) -> set[str]:
        features = set[str]().union(*(self.data[name] for name in self.layers))
        if not self.layers:
            # A model as small as `w * x + b`.
            features = set(self.sources[:1] if self._totals else self.sources)
        summed = set[str]().union(*(self.data[name] for name in self._totals))
        # For each source, the operations by which it first meets something that the network computed.
        meetings = defaultdict[str, set[str]](set)
        for node in self.nodes.values():
            if self.data[node.name] and (self.weights[node.name] or not self.layers):
                plain = [each for each in graphdef.operands(node) if not self.weights[node_name(each)]]
                for source in set[str]().union(*map(self.data_of, plain)):
                    meetings[source].add(node.op)
        # The second operand is the truth. CTC's later ones include the lengths, which the network may take too.
        truths = (node.input[1] for node in self.nodes.values() if _COMPARES.search(node.op))
        compared = set[str]().union(*(self.data_of(each) for each in truths if not self.weights[node_name(each)]))
        # Labels may pick rows of weights, as in a sampled softmax or a centre loss.
        doubtful = compared | {source for source in summed if _LABEL_NAME.search(node_name(source).rpartition("/")[2])}
        labels = doubtful if features - doubtful else doubtful - features
        # What is only added to the answer is an input, such as the blurred picture under a learnt residual.
        return labels | {source for source in summed - features if not meetings[source] <= set(_SUMS)}

    def _find_training(self) -> set[str]:
        found = self._totals | self.descendants(self._critics())
        found |= {name for name in self.nodes if self.data[name] & self.labels}
        # With no labels the target is the input itself, so the loss is known only by its arithmetic.
        steps = ("Log", "Log1p") if self.labels else ("Log", "Log1p", "Square", "SquaredDifference", "Abs", "Pow")
        layer_scopes = {scope for name in self.layers for scope in _scopes(name)}
        before_layers = self.ancestors(name for name in self.layers if name not in found)
        started = set[str]()
        for name, node in self.nodes.items():
            if name in before_layers or not self.data[name]:
                continue
            in_loss = any(_LOSS_NAME.search(scope) for scope in _scopes(name) if scope not in layer_scopes)
            is_step = node.op in steps or bool(_COMPARES.search(node.op))
            is_step = is_step or (in_loss and node.op not in (*ANSWER_OPS, "ArgMax", "Identity"))
            # A root turns a sum of squares into a norm, which networks divide by.
            if is_step or (node.op not in ("Sqrt", "Rsqrt") and started.intersection(self.operands(node))):
                started.add(name)
        return found | started

    def _find_losses(self) -> set[str]:
        differentiated = {found[1] for name in self.all_nodes if (found := _GRADIENT_OF.search(name))}
        sure = {name for name in self.training if name in differentiated or self.data[name] & self.labels}
        return self.ancestors(sure) & self.training if sure else set(self.training)

    def _find_statistics(self) -> set[str]:
        """Means that are logged, and the steps towards a standard deviation."""
        found = {name for name in self.ancestors(self._totals & self.logged) if name in self._totals} - self.losses
        for name in reversed(self.nodes):
            readers = {node.name for node in self.consumers[name]}
            if self.nodes[name].op in ("Sub", "Square", "Abs", "Mean") and readers and readers <= found:
                found.add(name)
        return found

    def _critics(self) -> list[str]:
        def before(name: str) -> int:
            bits = 0
            for tensor in graphdef.operands(self.nodes[name]):
                bits |= self.weights[node_name(tensor)] if self.data_of(tensor) else 0
            return bits

        on_plain_data = {bits for name, bits in self.layers.items() if not before(name)}
        judging = [
            name
            for name, bits in self.layers.items()
            if bits in on_plain_data and before(name) and not before(name) & bits
        ]
        judged = 0
        for name in judging:
            judged |= before(name)
        # In a CycleGAN each generator also takes the other's answer, and is still wanted on plain data.
        critics = {self.layers[name] for name in judging if not self.layers[name] & judged}
        return judging + [name for name, bits in self.layers.items() if bits in critics]


def _scopes(name: str) -> list[str]:
    parts = name.split("/")
    return ["/".join(parts[:depth]) for depth in range(1, len(parts))]


def _is_weight(node: Node) -> bool:
    if node.op == "Const":
        shape = graphdef.constant_shape(node)
        return len(shape) > 1 and math.prod(shape) > 1 and node.attr["dtype"].type not in (tf.int32, tf.int64)
    return node.op in graphdef.VARIABLE_OPS


def _is_noisy(node: Node) -> bool:
    return bool(_RANDOM.match(node.op)) or graphdef.uses_batch_statistics(node)


def _attribute_type(node: Node, definition: Node, key: str) -> int:
    if key in node.attr:
        return int(node.attr[key].type)
    return next(int(each.default_value.type) for each in definition.attr if each.name == key)


def _shapes(graph: GraphDef) -> dict[str, Shape]:
    """By tensor. A .meta file records them, and for another graph TensorFlow infers them if it can load it."""
    shapes = {
        f"{node.name}:{port}": graphdef.sizes(shape)
        for node in graph.node
        if "_output_shapes" in node.attr
        for port, shape in enumerate(node.attr["_output_shapes"].list.shape)
    }
    if not shapes:
        with contextlib.suppress(ContractError):
            operations = load_graph(graphdef.prune(graph, graphdef.by_name(graph))).get_operations()
            shapes = {each.name: graphdef.sizes(each.shape.as_proto()) for op in operations for each in op.outputs}
    return shapes
