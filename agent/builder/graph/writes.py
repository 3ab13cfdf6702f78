"""Makes sure that no served signature writes to a variable or a table, so that no answer depends on another caller.

A variable that the default signature writes, and that its outputs depend on, is state: `lifting` makes it an input and
an output, for each stream to keep. Any other write, such as a step counter's, is dropped.

This goes by the graph, and runs nothing: a call would overwrite the weights, and a write may wait for a rare input.
Unlike the rewrites in `table`, it works on the finished network, since it may take signatures away.
"""

import re
from collections.abc import Iterable, Mapping
from typing import Any

import tensorflow as tf

from agent.builder.context import BuildContext
from agent.builder.faults import listed
from agent.builder.graph import graphdef
from agent.builder.graph.frozen import inline_calls
from agent.builder.graph.lifting import Unliftable, functions_called, lift
from agent.builder.graph.network import Draft, Network
from model_contracts.errors import ContractError
from model_contracts.tensors import DEFAULT_SIGNATURE

_WRITES = re.compile(
    r"(Resource)?(Assign|Scatter(?!Nd$|NdNonAliasing)|(Sparse)?Apply|CountUpTo|StridedSliceAssign)"
    r"|DestroyResource|LookupTable(Insert|Remove|Import)|InitializeTable"
)
_RESOURCES = re.compile(r"Variable(V2)?$|VarHandleOp|.*HashTable")
_RANDOM_STATE = ("Stateless", "Stateful", "Rng")


def without_writes(network: Network, context: BuildContext) -> Network:
    """Leave out each other signature that writes. In the default one, make state of the writes or drop them."""
    writers = [each.name for each in network.signatures if any(map(_is_write, network.nodes(each.name)))]
    default = _default_among(network, writers)
    left_out = {name: "it writes to a variable or a table" for name in writers if name != default}
    if default:
        lifted: set[str] = set()
        # A variable may reach the outputs only through another's next value.
        while variables := _state_of(network, default):
            network = _with_state(network, default, variables, context)
            lifted |= variables
        network.signatures.sort(key=lambda each: each.name != default)
        for each in network.signatures:
            if each.name != default and lifted & {node.name for node in network.nodes(each.name)}:
                left_out.setdefault(each.name, "it reads a variable that streams keep as their state")
    for name, reason in left_out.items():
        context.warnings.append(f"Signature {name!r} is left out: {reason}.")
    return network.with_signatures([each.name for each in network.signatures if each.name not in left_out])


def warn_of_updates_not_run(draft: Draft, context: BuildContext) -> None:
    """A TensorFlow 1 program may run a state's update beside its outputs, and pruning would drop it.

    It is not made state, since a trainer's own running average looks much the same, and must stay as it was saved.
    """
    nodes = graphdef.by_name(draft.graph)
    route = draft.routes[draft.signatures[0].name]
    fed = set(map(graphdef.node_name, route.inputs.values()))
    needed = graphdef.ancestors(nodes, route.outputs.values(), route.inputs.values())
    for node in draft.graph.node:
        if node.op not in ("Assign", "AssignVariableOp") or node.name in needed:
            continue
        variable = nodes.get(graphdef.node_name(node.input[0]))
        if variable is None or variable.op not in graphdef.VARIABLE_OPS or variable.name not in needed:
            continue
        # Batch norm's averages have one axis, and a step of training needs labels.
        has_rows = len(graphdef.sizes(variable.attr["shape"].shape) or ()) > 1
        sources = graphdef.ancestors(nodes, node.input[1:2])
        placeholders = {name for name in sources if nodes[name].op == "Placeholder"}
        if has_rows and variable.name in sources and placeholders and placeholders <= fed:
            context.warnings.append(
                f"{node.name!r} updates {variable.name} from the input, but no output waits for it, so it is not run. "
                "If that is the model's state, put the outputs under tf.control_dependencies, or make it an output."
            )


def _default_among(network: Network, writers: list[str]) -> str | None:
    """The one writer that is served, if any. One with no inputs, such as `reset` or `get_state`, is no model."""
    if network.signatures[0].name == DEFAULT_SIGNATURE:
        return DEFAULT_SIGNATURE if DEFAULT_SIGNATURE in writers else None
    models = [each.name for each in network.signatures if each.inputs] or [network.signatures[0].name]
    return models[0] if set(models) <= set(writers) else None


def _is_write(node: graphdef.Node) -> bool:
    return bool(_WRITES.match(node.op))


def _state_of(network: Network, signature: str) -> set[str]:
    """The variables that it writes and that its outputs depend on. If there are none, its writes are dropped.

    Batch norm in training mode updates averages that it never reads, and is sound without that.
    """
    route = network.plan.routes[signature]
    graph = inline_calls(network.graph, [*route.inputs.values(), *route.outputs.values()])
    nodes = graphdef.by_name(graph)
    library = graphdef.library(graph)
    written = _resources(nodes, [tensor for node in graph.node for tensor in _written_by(node, library)])
    state = written & _read(nodes, list(route.outputs.values()))
    if not state:
        for node in filter(_is_write, network.nodes(signature)):
            _remove_write(node)
    if tables := [nodes[name] for name in state if "Table" in nodes[name].op]:
        raise _stateful_error(f"the table {_names_of(tables)}", "a state must be a tensor")
    # Whether it is meant to be random is for the probes to ask.
    return {name for name in state if not (_is_seed(nodes[name]) and _draws_by_seed(network, signature))}


def _with_state(network: Network, signature: str, variables: set[str], context: BuildContext) -> Network:
    nodes = graphdef.by_name(network.graph)
    try:
        lifted, saved = lift(network, signature, variables)
    except Unliftable as error:
        raise _stateful_error(f"the variable {_names_of(nodes[name] for name in variables)}", str(error)) from None
    if saved:
        context.warnings.append(
            f"Each stream starts from the saved value of {_names_of(nodes[name] for name in saved)}, which is not "
            "zero. If that is left over from training, reset the state before saving."
        )
    return lifted


def _remove_write(node: graphdef.Node) -> None:
    # A TF1 write gives the variable back.
    if node.op.startswith(("Assign", "Scatter", "Apply")) and "T" in node.attr:
        graphdef.rewrite(node, "Identity", node.input[:1], T=tf.as_dtype(node.attr["T"].type))
    else:
        graphdef.rewrite(node, "NoOp", [each for each in node.input if each.startswith("^")])


def _resources(nodes: Mapping[str, graphdef.Node], handles: list[str]) -> set[str]:
    """The variables and tables that these handles may stand for. In a function, its arguments."""

    def sources(tensor: str) -> list[str]:
        node = nodes.get(graphdef.node_name(tensor))
        if node is None or _RESOURCES.match(node.op):
            return []
        if node.op.endswith("While"):
            # A loop gives each handle back in the place where it took it.
            return [node.input[int(graphdef.tensor_name(tensor).rpartition(":")[2])]]
        passes_first = node.op.endswith(("Switch", "Enter")) or _is_write(node)
        return node.input[:1] if passes_first else graphdef.operands(node)

    reached = set(map(graphdef.node_name, graphdef.reachable(handles, sources)))
    return {name for name in reached if name not in nodes or _RESOURCES.match(nodes[name].op)}


def _written_by(node: graphdef.Node, library: Mapping[str, Any]) -> list[str]:
    """The handles that it writes through. A branch, a loop or a call writes through those that its functions do."""
    if _is_write(node):
        return list(node.input[:1])
    if not node.op.endswith(("If", "While", "Case", "PartitionedCall")):
        return []
    handles = []
    for _, reference in functions_called(node):
        function = library[reference.name]
        inner = [tensor for each in function.node_def for tensor in _written_by(each, library)]
        written = _resources({each.name: each for each in function.node_def}, inner)
        # A branch's first operand chooses, and is no argument.
        arguments = zip(reversed(function.signature.input_arg), reversed(graphdef.operands(node)), strict=False)
        handles += [tensor for argument, tensor in arguments if argument.name in written]
    return handles


def _read(nodes: dict[str, graphdef.Node], outputs: list[str]) -> set[str]:
    """The nodes whose values reach the outputs. Merely waiting for a node does not count."""

    def sources(tensor: str) -> list[str]:
        name, _, port = tensor.partition(":")
        operands = graphdef.operands(nodes[name])
        # In training mode, batch norm's result does not depend on the old averages, which are its last operands.
        if port in ("", "0") and graphdef.uses_batch_statistics(nodes[name]):
            return operands[:3]
        return operands

    return set(map(graphdef.node_name, graphdef.reachable(outputs, sources)))


def _is_seed(node: graphdef.Node) -> bool:
    """A generator of random numbers keeps its state in a short integer variable."""
    short = "shape" in node.attr and graphdef.sizes(node.attr["shape"].shape) in ((2,), (3,))
    return short and tf.as_dtype(node.attr["dtype"].type).is_integer


def _draws_by_seed(network: Network, signature: str) -> bool:
    return any(node.op.startswith(_RANDOM_STATE) for node in network.nodes(signature))


def _names_of(nodes: Iterable[graphdef.Node]) -> str:
    names = set()
    for node in nodes:
        given = node.attr["debug_name"].s.decode().rstrip("/") if "debug_name" in node.attr else ""
        names.add(given or node.name)
    return listed(sorted(names))


def _stateful_error(cause: str, obstacle: str) -> ContractError:
    return ContractError(
        f"The graph's outputs depend on earlier calls, through {cause}. A stream cannot keep that, because {obstacle}. "
        "Pass the state in as an input, return it as an output, and pair them under [state] in model.toml."
    )
