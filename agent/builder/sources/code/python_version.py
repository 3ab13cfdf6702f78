"""Builds a model in the Python that its source was written for.

A file can parse in both and compute different things, above all with `/`. So unless the folder settles it, the model
is built in both. Mostly only one of them fits the weights, or they agree. If they do not, the answers among the samples
choose, and then the signs in the files that the network is made of or imported by. With neither, the model is refused.

The choice is written into the release's [graph] table, since a device has only some of the files.
"""

import ast
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from msgspec.structs import replace

from agent.builder.context import BuildContext
from agent.builder.faults import listed
from agent.builder.graph.network import Network
from agent.builder.keras_versions import RECENT_TENSORFLOW
from agent.builder.sources import comparison
from agent.builder.sources.code.entry import likely_python, parsed_sources
from agent.builder.sources.compat.python2_syntax import ParsedFile, has_future
from model_contracts.errors import ContractError


@dataclass
class _Attempt:
    version: str
    outcome: Network | ContractError
    # What the build left on the context.
    left: dict[str, Any]


def build_in_its_python(build: Callable[[], Network], context: BuildContext, samples: comparison.Samples) -> Network:
    if context.config.graph.python_version:
        return build()
    sources = {name: each for name, each in parsed_sources(context.root) if isinstance(each, ParsedFile)}
    shown = {each.python for each in sources.values()} - {None}
    first = _attempt(likely_python(context.root), build, context)
    used = {name: sources[name] for name in sorted(context.modules) if name in sources}
    # From 2.2 on, TensorFlow had no Python 2.
    is_recent = first.left["emulation"].version.tensorflow >= RECENT_TENSORFLOW
    if not used or ("2" not in shown and (shown or is_recent)):
        chosen = first
    elif any(each.has_old_syntax for each in used.values()):
        chosen = first if first.version == "2" else _attempt("2", build, context)
    elif shown or isinstance(first.outcome, ContractError) or any(map(_may_differ, used.values())):
        second = _attempt("3" if first.version == "2" else "2", build, context)
        chosen = _choose(first, second, sources, context, samples)
    else:
        chosen = first
    vars(context).update(chosen.left)
    if not used:
        _set_version(context, None)
    if isinstance(chosen.outcome, ContractError):
        raise chosen.outcome
    if used and chosen.version == "2":
        context.warnings.append(
            "The source is read as Python 2, in which `/` between integers rounds down. "
            'If it was trained with Python 3, set python_version = "3" under [graph].'
        )
    return chosen.outcome


def _attempt(version: str, build: Callable[[], Network], context: BuildContext) -> _Attempt:
    """Leaves the context as it was, but for what it says of the modules."""
    before = {key: getattr(context, key) for key in ("config", "warnings", "features", "emulation", "old_behaviours")}
    _set_version(context, version)
    context.warnings = list(context.warnings)
    context.features = set(context.features)
    outcome: Network | ContractError
    try:
        outcome = build()
    except ContractError as error:
        outcome = error
    left = {key: getattr(context, key) for key in before}
    vars(context).update(before)
    return _Attempt(version, outcome, left)


def _set_version(context: BuildContext, version: str | None) -> None:
    context.config = replace(context.config, graph=replace(context.config.graph, python_version=version))


def _may_differ(source: ParsedFile) -> bool:
    """In a way that is worth a second build even though nothing points to Python 2."""
    nodes = list(ast.walk(source.tree))
    divides = any(isinstance(node, ast.Div) for node in nodes) and not has_future(source.tree, "division")
    return divides or any(isinstance(node, ast.Name) and node.id == "round" for node in nodes)


def _choose(
    first: _Attempt,
    second: _Attempt,
    sources: dict[str, ParsedFile],
    context: BuildContext,
    samples: comparison.Samples,
) -> _Attempt:
    if not isinstance(second.outcome, Network):
        return first
    if not isinstance(first.outcome, Network):
        return second
    by_version = {each.version: each for each in (first, second)}
    given = comparison.first_samples(first.outcome, context, samples)
    if comparison.agree(first.outcome, second.outcome, given):
        return by_version["3"]
    best = comparison.closest([first.outcome, second.outcome], given) if given and given.outputs else None
    if best is not None:
        return (first, second)[best]
    used = {name.rpartition(".")[2] for name in context.modules}
    related = (each for name, each in sources.items() if name in context.modules or used & _imported(each.tree))
    shown = {each.python for each in related if each.python}
    if len(shown) == 1:
        return by_version[shown.pop()]
    if context.lost_fraction and not shown:
        return by_version["3"]
    raise ContractError(
        f"The source ({listed(sorted(context.modules))}) does not show which Python it was written for, and the "
        "model's answers depend on it: in Python 2, `/` between integers rounds down. Under [graph] in model.toml, set "
        'python_version = "2" or "3". Or add the trained model\'s own answers to the samples.'
    )


def _imported(tree: ast.Module) -> set[str]:
    """Each part of each name that the file imports."""
    names = [node.name for node in ast.walk(tree) if isinstance(node, ast.alias)]
    names += [node.module or "" for node in ast.walk(tree) if isinstance(node, ast.ImportFrom)]
    return {part for name in names for part in name.split(".")}
