"""What a TF1 definition leaves behind, and the tensors in it that model.toml names.

Most TF1 source makes its own placeholders, and keeps its tensors as attributes of an object or a module. Many of them
have no name in the graph worth writing down, so a `node` is either a node's name or the path to such an attribute.
"""

import contextlib
import inspect
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf
from tensorflow.python.client.session import BaseSession

from agent.builder.graph import graphdef
from agent.builder.sources.code.imports import PACKAGE
from agent.builder.sources.compat.patches import Patches
from model_contracts.errors import ContractError, suggest

v1 = tf.compat.v1

# How far below `self` or `result` a tensor is looked for.
_DEPTH = 4


@dataclass
class BuiltGraphs:
    # The default graph, and then those that the code made for itself.
    graphs: list[Any]
    # The placeholders that the entry was called with.
    feeds: list[Any] = field(default_factory=list)
    result: Any = None
    # The instance or module that holds the entry.
    owner: Any = None
    # Those with which the code restored a checkpoint, in order.
    savers: list[Any] = field(default_factory=list)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Notes the graphs that the code makes, and skips its restores: a device has no checkpoint files."""
        sessions = []

        def make_graph(original: Any, graph: Any, *arguments: Any, **keywords: Any) -> None:
            original(graph, *arguments, **keywords)
            if type(graph) is tf.Graph:
                self.graphs.append(graph)

        def restore(_: Any, saver: Any, sess: Any, save_path: Any) -> None:
            self.savers.append(saver)
            sessions.append(sess)

        def run(original: Any, session: Any, fetches: Any, *arguments: Any, **keywords: Any) -> Any:
            if all(isinstance(each, tf.Operation) for each in tf.nest.flatten(fetches)):
                # An initialiser fails if the code has put its variables on a GPU, and its values are never used.
                with contextlib.suppress(tf.errors.InvalidArgumentError):
                    return original(session, fetches, *arguments, **keywords)
                return None
            if session in sessions:
                raise RuntimeError(
                    "the code reads values from its session after restoring a checkpoint, which is done only once the "
                    "graph is built. Name an entry that only builds the graph"
                )
            return original(session, fetches, *arguments, **keywords)

        with Patches() as patches:
            patches.wrap(tf.Graph, "__init__", make_graph)
            patches.wrap(tf.Graph, "finalize", lambda *_: None)
            patches.wrap(v1.train.Saver, "restore", restore)
            patches.wrap(v1.train, "init_from_checkpoint", lambda *_, **__: None)
            patches.wrap(BaseSession, "run", run)
            yield

    def attributes(self) -> dict[str, Any]:
        """Each tensor that the code kept or returned, by its path, such as `self.ends.logits` or `result[0]`."""
        found: dict[str, Any] = {}
        level = {"self": self.owner, "result": self.result}
        for _ in range(_DEPTH + 1):
            found |= {path: value for path, value in level.items() if isinstance(value, tf.Tensor | tf.Variable)}
            level = {path + step: member for path, value in level.items() for step, member in _members(value)}
        return found

    def tensor(self, node: str, key: str) -> Any:
        """`key` is the place in model.toml that names it."""
        for graph in reversed(self.graphs):
            with contextlib.suppress(KeyError, ValueError):
                found = graph.get_tensor_by_name(graphdef.tensor_name(node))
                # `tf.summary.histogram("logits", self.logits)` takes the name of the tensor that it shows.
                if not found.op.type.endswith("Summary"):
                    return found
        attributes = self.attributes()
        by_steps = {_steps(path): tensor for path, tensor in attributes.items()}
        for steps in (_steps(node), ("self", *_steps(node)), ("result", *_steps(node))):
            if steps in by_steps:
                return by_steps[steps]
        names = [op.name for graph in self.graphs for op in graph.get_operations()]
        ending = [name for name in names if name.endswith(f"/{graphdef.node_name(node)}")]
        advice = f"Did you mean {ending[0]!r}?" if ending else suggest(node, [*attributes, *names])
        raise ContractError(f"{key}: the code makes no node and keeps no tensor called {node!r}. {advice}")


def _steps(path: str) -> tuple[str, ...]:
    """The same for `ends.logits` and `ends["logits"]`."""
    return tuple(re.findall(r"""[^.\[\]'"]+""", path))


def _members(value: Any) -> list[tuple[str, Any]]:
    if isinstance(value, Mapping):
        members = [(f".{key}", each) for key, each in value.items()]
    elif isinstance(value, list | tuple):
        members = [(f".{name}", each) for name, each in zip(getattr(value, "_fields", ()), value, strict=False)]
        members += [(f"[{index}]", each) for index, each in enumerate(value)]
    elif (value.__name__ if inspect.ismodule(value) else type(value).__module__).startswith(f"{PACKAGE}."):
        members = [(f".{name}", each) for name, each in getattr(value, "__dict__", {}).items() if name[:2] != "__"]
    else:
        members = []
    # A vocabulary may have a million of these.
    return [(step, each) for step, each in members if not isinstance(each, str | bytes | int | float)]
