"""The two forms of a TensorFlow graph: the `Draft` that a source gives, and the `Network` that is served."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec
import tensorflow as tf

from agent.builder.blobs import Array, Arrays
from agent.builder.graph import graphdef
from agent.builder.graph.graphdef import GraphDef, Node
from agent.engines.layout import Plan, Route
from agent.engines.tensorflow import GraphSession, explain
from model_contracts.errors import ContractError
from model_contracts.tensors import DTYPES, Signature

# After a resource variable's name, that of the node which reads it back. TensorFlow's freezing asks for it so.
READER_SUFFIX = "/Read/ReadVariableOp"

# Reads a lookup table's keys and values.
TableReader = Callable[[], tuple[Array, Array]]


@dataclass
class Draft:
    """A graph as its source gave it, which the rewrites change in place. Outputs need only their names."""

    graph: GraphDef
    signatures: list[Signature]
    routes: dict[str, Route]
    # Given the variables that the outputs need, returns their values by node name.
    restore: Callable[[list[Node]], Arrays]
    # By the name of the table's node. Only the tables that are needed are read.
    tables: Mapping[str, TableReader] = field(default_factory=dict)
    # Operations to run once, before the first request.
    setup: list[str] = field(default_factory=list)
    # For each constant that names a file, that file's path in the model folder.
    assets: dict[str, str] = field(default_factory=dict)
    # Sizes that the trainer's input had along its first axis.
    batch_hints: list[int] = field(default_factory=list)
    # The nodes that serving runs. Pruning finds them.
    needed: set[str] = field(default_factory=set)
    # Of the variables that rewrites have added, by node name.
    values: Arrays = field(default_factory=dict)


@dataclass
class Network:
    """A pruned graph, the values of its variables and tables, and its signatures. It needs none of the team's code."""

    graph: GraphDef
    plan: Plan
    # The default first.
    signatures: list[Signature]
    # By the placeholder that takes each.
    values: Arrays
    # For each variable's placeholder, the tensor that reads the variable back.
    readers: dict[str, str]
    # The folder that holds the assets.
    root: Path
    batch_hints: list[int]

    def start(self) -> GraphSession:
        try:
            return GraphSession(self.graph, self.plan, self.values, self.root, threads=0)
        except tf.errors.ResourceExhaustedError:
            raise
        except tf.errors.OpError as error:
            raise ContractError(f"The graph's variables and tables cannot be set up: {explain(error)}.") from None

    def with_signatures(self, names: list[str]) -> "Network":
        """The network with no other signatures than these."""
        routes = {name: self.plan.routes[name] for name in names}
        signatures = [each for each in self.signatures if each.name in names]
        return replace(self, signatures=signatures, plan=msgspec.structs.replace(self.plan, routes=routes))

    def nodes(self, signature: str) -> list[Node]:
        """The nodes that a call of this signature may run."""
        route = self.plan.routes[signature]
        return graphdef.running_nodes(self.graph, route.outputs.values(), set(route.inputs.values()))


def load_graph(graph: GraphDef) -> Any:
    try:
        return graphdef.load(graph)
    except tf.errors.NotFoundError as error:
        missing = explain(error).partition(" in binary")[0]
        raise ContractError(f"The graph needs an operation that TensorFlow lacks ({missing}). Replace it.") from None
    except (ValueError, tf.errors.InvalidArgumentError) as error:
        raise ContractError(
            f"The graph does not load: {explain(error)}. Check each input's node, dtype and shape in model.toml."
        ) from None


def graph_tensor(loaded: Any, name: str) -> Any:
    try:
        return loaded.get_tensor_by_name(name)
    except (KeyError, ValueError):
        raise ContractError(f"The graph has no tensor {name!r}. Name a node that gives a value.") from None


def dtype_name(dtype: Any, owner: str) -> str:
    name: str = tf.as_dtype(dtype).base_dtype.name
    if name not in DTYPES:
        raise ContractError(f"{owner} is {name}, which cannot be served. Cast it to one of: {', '.join(DTYPES)}.")
    return name
