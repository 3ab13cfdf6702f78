"""Chooses among the checkpoints that a training run has left: the latest, or else whether the named one is overtaken.

A checkpoint's step is read from its name, since the `checkpoint` file often lies and copying changes file times. Names
that differ only in their step, and in the figures after it, are one series: `model.ckpt-900` and `model.ckpt-1000`, or
`weights.09-0.41.h5` and `weights.10-0.38.h5`. Only a later one of its own series overtakes a checkpoint.
"""

import posixpath
import re
import zipfile
from collections import defaultdict
from collections.abc import Collection
from typing import NamedTuple

from agent.builder.context import Weights
from agent.builder.faults import is_device_fault, listed
from agent.builder.sources import keras_files
from agent.builder.sources.checkpoints import find_checkpoints, read_checkpoint
from agent.builder.sources.signatures import names_nodes
from agent.builder.sources.weights import SplitModel
from agent.ipc.jobs import CheckpointChoice
from model_contracts.errors import ContractError

LATEST = "latest"

_ENDING = re.compile(r"(\.weights)?\.(h5|hdf5|keras)\Z", re.IGNORECASE)
_METRIC = re.compile(
    r"(?:(?<=loss)|(?<=acc)|(?<=accuracy))[-_=.]*(\d+(\.\d+)?(e-?\d+)?|nan)|(?<![\d.a-z])\d+\.\d+(e-?\d+)?|(?<![\d.])0\.\d+",
    re.IGNORECASE,
)
# A number that stands by itself, unlike that of "resnet50" or "1e-3", or that follows a word for a step.
_NUMBER = re.compile(
    r"(?:(?<![a-z])(?P<word>step|iter|iteration|epoch|ep|(?<!\d)e|ckpt|checkpoint|cp)s?[-_=.]?|(?<![a-z\d])(?<!\de-))"
    r"(?P<number>\d+)(?![a-z\d])",
    re.IGNORECASE,
)
# What TensorFlow writes first, and renames when it is whole. And a SavedModel, which is an export and not a step.
_NO_CHECKPOINT = re.compile(r"_temp(_[0-9a-f]+)?/part-|variables/variables\Z")


class Step(NamedTuple):
    series: tuple[object, ...]
    number: int


def steps_of(names: Collection[str]) -> dict[str, Step]:
    """For those of the names that have one."""
    alike: defaultdict[str, dict[str, list[re.Match[str]]]] = defaultdict(dict)
    for name in names:
        plain = _METRIC.sub("", _ENDING.sub("", name))
        if numbers := list(_NUMBER.finditer(plain)):
            alike[_NUMBER.sub(lambda found: found[0].removesuffix(found["number"]) + "#", plain)][name] = numbers
    steps = {}
    for pattern, members in alike.items():
        place = _place_of_step(list(members.values()), is_keras=bool(_ENDING.search(next(iter(members)))))
        for name, numbers in members.items():
            before = [int(each["number"]) for each in numbers[:place]]
            steps[name] = Step((pattern, *before), int(numbers[place]["number"]))
    return steps


def _place_of_step(members: list[list[re.Match[str]]], *, is_keras: bool) -> int:
    """Which of the numbers in names of one pattern is the step."""
    numbers = members[0]
    plain = numbers[0].string
    if not is_keras and re.search(r"-\d+\Z", plain) and numbers[-1].end() == len(plain):
        # Where TensorFlow's savers put it.
        return len(numbers) - 1

    def likelihood(place: int) -> tuple[bool, ...]:
        varies = len({int(each[place]["number"]) for each in members}) > 1
        in_file_name = numbers[place].start() > plain.rfind("/")
        return bool(numbers[place]["word"]), varies and in_file_name, varies

    # After a date or a size, the step is the last number that changes.
    return max(reversed(range(len(numbers))), key=likelihood)


def choose_checkpoint(model: SplitModel) -> CheckpointChoice | None:
    """Puts the name of the latest one in the place of "latest" in the model's [graph] table."""
    graph = model.context.config.graph
    named = graph.weights or graph.file
    if not named:
        return None
    saved = _Saved(model)
    is_a_name = model.folder.below(named) or named in saved.names
    if graph.weights and posixpath.basename(named) == LATEST and not is_a_name:
        choice = saved.latest(posixpath.dirname(named))
        model.set_graph_keys(weights=choice.taken)
        return choice
    return saved.named(named)


class _Saved:
    """The folder's checkpoints and Keras files."""

    def __init__(self, model: SplitModel) -> None:
        self._model = model
        self._folder = model.folder
        found = find_checkpoints(model.folder)
        self._checkpoints = {prefix: files for prefix, files in found.items() if not _NO_CHECKPOINT.search(prefix)}
        self.names = list(self._checkpoints)
        if model.context.config.graph.dialect not in ("tf1", "tf2"):
            self.names += keras_files.find(model.folder)

    def latest(self, inside: str) -> CheckpointChoice:
        names = [name for name in self.names if not inside or name.startswith(f"{inside}/")]
        steps = {name: step.number for name, step in steps_of(names).items()}
        if not names:
            raise ContractError(f'weights = "latest" finds no checkpoint in {inside or "the model folder"}.')
        if not steps and len(names) > 1:
            raise ContractError(
                f'weights = "latest" goes by the step or epoch in a name, and these have none: {listed(names, 20)}. '
                "Name one of them."
            )
        unfinished: list[str] = []
        for number in sorted(set(steps.values()) or {0}, reverse=True):
            tied = [name for name in steps or names if steps.get(name, 0) == number]
            whole = [name for name in tied if self._is_whole(name)]
            if len(whole) > 1:
                raise ContractError(
                    f'weights = "latest" could be any of {listed(whole)}, which have the same step. '
                    'Name one, or give its folder, as in weights = "run2/latest".'
                )
            unfinished += [name for name in tied if name not in whole]
            if whole:
                return CheckpointChoice(whole[0], len(names), tuple(unfinished))
        raise ContractError(
            f'weights = "latest" finds no whole checkpoint: {listed(unfinished)} cannot be read. '
            "Wait until one has been written, or copy them again."
        )

    def named(self, named: str) -> CheckpointChoice | None:
        own = (name for name in self.names if named in (name, f"{name}.meta", *self._checkpoints.get(name, ())))
        taken = next(own, None)
        if taken is None or len(self.names) == 1:
            return None
        steps = steps_of(self.names)
        if taken not in steps:
            return CheckpointChoice(taken)
        series, number = steps[taken]
        later = [name for name, step in steps.items() if step.series == series and step.number > number]
        later.sort(key=lambda name: -steps[name].number)
        return CheckpointChoice(taken, newer=next(filter(self._is_whole, later), None))

    def _is_whole(self, name: str) -> bool:
        """Whether every tensor can be read."""
        context = self._model.context
        try:
            if name not in self._checkpoints:
                weights = Weights()
                keras_files.split(self._folder.files[name], weights, context.work)
                return bool([weights.read(each).size for each in weights.variables()])
            read_checkpoint(self._folder, name, self._checkpoints[name], Weights(), context.work)
        except (ContractError, OSError, KeyError, ValueError, RuntimeError, zipfile.BadZipFile) as error:
            if is_device_fault(error):
                raise
            return False
        # A saver writes the graph last.
        graphs = {each for each in self._checkpoints if f"{each}.meta" in self._folder.files}
        graph = context.config.graph
        needs_graph = names_nodes(context.config) and not graph.file and not graph.entry and graphs
        return name in graphs or not needs_graph
