"""Enforces that answers depend on inputs alone: not on earlier calls, and on chance only where that is meant."""

import copy
import dataclasses
import re

import numpy as np

from agent.builder import graphs
from agent.builder.blobs import Array, Arrays
from agent.builder.faults import listed
from agent.builder.logits import logits_route
from agent.builder.network import Network
from agent.builder.rows import close
from agent.engines.tensorflow import GraphSession
from agent.errors import InvalidInput, ModelFailure
from model_contracts.errors import ContractError

_RANDOM = re.compile(r"Random|Multinomial|TruncatedNormal|SampleDistorted|CandidateSampler|Rng")
_WRITES = re.compile(r"Assign|Scatter(?!Nd$)|Apply|CountUpTo")
_REPEATS = 4


def is_repeatable(network: Network, session: GraphSession, signature: str, inputs: Arrays, random: bool) -> bool:
    """Refuses a stateful graph, and a random one unless it is meant to be."""
    nodes = network.nodes(signature)
    chance = [node for node in nodes if _RANDOM.search(node.op)]
    signature = logits_route(signature)
    first = session.run(signature, inputs)
    repeats = all(_same(session.run(signature, inputs), first) for _ in range(_REPEATS if chance else 1))
    if any(_WRITES.match(node.op.removeprefix("Resource")) for node in nodes):
        _refuse_state(network, session, signature, inputs, seeded=any("Stateless" in node.op for node in chance))
    if not repeats and not chance:
        raise _stateful("something that each call changes")
    if not repeats and not random:
        raise ContractError(
            f"The outputs are random: one input gave different answers (see {listed((n.name for n in chance), 3)}). "
            "If dropout or noise is still in training mode, switch it off with graph.arguments or graph.constants. "
            "If the model is meant to be random, set random = true under [graph]."
        )
    return repeats and not (random and chance)


def _same(one: Arrays, other: Arrays) -> bool:
    return all(close(one[name], other[name], 1e-5) for name in one)


def _refuse_state(network: Network, session: GraphSession, signature: str, inputs: Arrays, seeded: bool) -> None:
    """Writing to a variable is harmless, as batch norm in training mode shows, unless the outputs then read it."""
    now = session.session.run(network.readers)
    changed = {
        name: np.asarray(value, network.values[name].dtype)
        for name, value in now.items()
        # With stateless random operations, a short integer variable is the generator's seed.
        if not np.array_equal(value, network.values[name]) and not (seeded and _is_seed(network.values[name]))
    }
    if not changed:
        return
    # Both sides draw the same random numbers, so only the variables can tell them apart.
    graph = copy.deepcopy(network.graph)
    for node in graphs.all_nodes(graph):
        if _RANDOM.search(node.op) and not node.op.startswith(("Stateless", "Stateful", "Rng")):
            node.attr["seed"].i = node.attr["seed2"].i = 1
    before = dataclasses.replace(network, graph=graph).start().run(signature, inputs)
    # A nudge as well, since a slow drift would not show after so few calls.
    for state in (changed, {name: _nudged(value) for name, value in changed.items()}):
        try:
            after = (
                dataclasses.replace(network, graph=graph, values=network.values | state).start().run(signature, inputs)
            )
        except (InvalidInput, ModelFailure):
            after = None
        if after is None or not _same(after, before):
            nodes = graphs.by_name(graph)
            variables = (nodes[nodes[f"{name}/fill"].input[0]] for name in changed)
            raise _stateful(f"the variable {listed(dict.fromkeys(map(_variable_name, variables)))}, which calls change")


def _variable_name(node: graphs.Node) -> str:
    given = node.attr["debug_name"].s.decode().rstrip("/") if "debug_name" in node.attr else ""
    return given or str(node.name)


def _is_seed(value: Array) -> bool:
    return value.dtype.kind in "iu" and value.shape in ((2,), (3,))


def _nudged(value: Array) -> Array:
    return np.asarray(value + 1, value.dtype) if value.dtype.kind in "fiu" else value


def _stateful(cause: str) -> ContractError:
    return ContractError(
        f"The graph is stateful: its outputs depend on earlier calls, through {cause}. "
        "Pass the state in as an input and return the new state as an output, so that each caller keeps its own."
    )
