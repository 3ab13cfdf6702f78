"""The ways in which a folder could be served, the likeliest first: saved models, source with weights, and graphs."""

import copy
import functools
import itertools
import posixpath
import re
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from agent.builder.context import OBJECT_GRAPH, BuildContext, Report, Weights
from agent.builder.faults import listed
from agent.builder.folder import refuse_pickle
from agent.builder.scaffold.definitions import Search
from agent.builder.scaffold.flow import DataFlow
from agent.builder.scaffold.nodes import describe_graph
from agent.builder.scaffold.project import Project
from agent.builder.scaffold.source import SourceIndex
from agent.builder.scaffold.template import Template, TemplateTable
from agent.builder.scaffold.trials import TrialFailed
from agent.builder.sources import keras_files, saved_graph
from agent.builder.sources.checkpoints import find_checkpoints, read_checkpoint
from agent.builder.sources.code.entry import DEFAULT_NAME
from agent.builder.sources.restore import has_averages
from agent.builder.sources.weights import SplitModel, split_keras_file
from model_contracts.config import ModelConfig
from model_contracts.errors import ContractError

# Of files that differ in more than their numbers.
_MOST_FILES = 3


@dataclass
class _Outline:
    """All that the search needs of saved weights. Unlike their open file, it can pass to and from a trial."""

    shapes: dict[str, tuple[int, ...]]
    object_graph: bytes | None

    @classmethod
    def of(cls, weights: Weights) -> "_Outline":
        return cls(weights.shapes, weights.read(OBJECT_GRAPH).item() if OBJECT_GRAPH in weights.shapes else None)

    def as_weights(self) -> Weights:
        weights = Weights()
        for name, shape in self.shapes.items():
            weights.add(name, shape, functools.partial(np.array, self.object_graph, object))
        return weights


def _outline_checkpoint(project: Project, prefix: str, names: list[str], _: Report) -> _Outline:
    weights = Weights()
    read_checkpoint(project.folder, prefix, names, weights, project.work)
    return _Outline.of(weights)


def _describe_file(project: Project, file: str, _: Report) -> Template:
    path = saved_graph.graph_path(project.root, file)
    project.folder.find_model(path.relative_to(project.root).as_posix())
    meta = saved_graph.read_graph(path)
    template = Template()
    if file in project.folder.files or not saved_graph.signature_names(meta):
        describe_graph(DataFlow(meta.graph_def), template)
    return template


class Proposals:
    def __init__(self, project: Project) -> None:
        self._project = project
        self._folder = project.folder
        self._root = project.root
        self._work = project.work
        self._trials = project.trials
        self._checkpoints = find_checkpoints(project.folder)
        self._own = [prefix for prefix in self._checkpoints if not prefix.endswith("variables/variables")]
        self._weights = functools.cache(self._read_checkpoint)
        self._graph = functools.cache(self._read_graph)
        # Why files were passed over.
        self.faults: list[str] = []

    @functools.cached_property
    def _source(self) -> SourceIndex:
        return SourceIndex(self._root)

    def __iter__(self) -> Iterator[Template]:
        definitions = self._definitions()
        postponed = []
        # A definition that follows our convention was written to be served, if it makes just what was saved.
        if self._own and any(each.name == DEFAULT_NAME for each in self._source.definitions):
            for template in definitions:
                if template.graph.to_confirm["entry"]:
                    postponed.append(template)
                    break
                yield template
        yield from itertools.chain(self._saved_models(), self._keras_files(), self._graphs(), postponed, definitions)

    def refusal(self) -> ContractError:
        """Why there is no proposal at all."""
        keras_names = keras_files.find(self._folder)
        if self.faults:
            return ContractError(self.faults[0])
        if keras_names:
            return ContractError(
                f"{keras_names[0]} holds only weights. Add the Python that builds the model to the folder."
            )
        if self._own:
            return ContractError(
                f"The checkpoint {self._own[0]} holds only weights. Add its .meta, or the Python that defines it."
            )
        for name, path in self._folder.files.items():
            refuse_pickle(path, name)
        return ContractError(
            "The folder holds no weights. Put a checkpoint, a SavedModel, a frozen .pb or a Keras file in it."
        )

    def _saved_models(self) -> Iterator[Template]:
        for name, doubt in _likeliest(saved_graph.find_saved_models(self._folder)):
            yield from self._from_graph(name, doubt)

    def _graphs(self) -> Iterator[Template]:
        names = saved_graph.find_graph_files(self._folder)
        # A frozen graph was made for use, so it is a surer source than a training graph.
        for group in ([n for n in names if n.endswith(".pb")], [n for n in names if not n.endswith(".pb")]):
            for name, doubt in _likeliest(group):
                yield from self._from_graph(name, doubt)

    def _from_graph(self, file: str, doubt: str | None) -> Iterator[Template]:
        template = copy.deepcopy(self._graph(file))
        if template is None:
            return
        rest = template.graph
        template.graph = TemplateTable({"file": file} | rest.values, {"file": doubt or ""} | rest.to_confirm)
        prefix = file.removesuffix(".meta")
        if prefix != file and prefix not in self._own and self._own:
            # A graph is often written once, and the weights at every step.
            prefix, doubt = _likeliest(self._own)[0]
            template.graph.set("weights", _as_written(prefix), doubt)
        yield from self._with_averages(template, prefix) if prefix in self._own else [template]

    def _read_graph(self, file: str) -> Template | None:
        try:
            return self._trials.run(functools.partial(_describe_file, self._project, file), Template)
        except TrialFailed as failure:
            self.faults.append(str(failure))
            return None

    def _keras_files(self) -> Iterator[Template]:
        for file, doubt in _likeliest(keras_files.find(self._folder)):
            context = BuildContext(ModelConfig("model"), self._root, Weights(), self._work, lambda _: None)
            try:
                split_keras_file(SplitModel(self._folder, context), file)
            except ContractError as error:
                self.faults.append(str(error))
                continue
            record = keras_files.read_record(self._folder.files[file])
            if record.config:
                yield Template(TemplateTable({"file": file}, {"file": doubt or ""}))
            architectures = keras_files.find_architectures(self._folder)
            for name in sorted(architectures, key=lambda name: Path(name).stem not in file)[:_MOST_FILES]:
                yield Template(TemplateTable({"file": name, "weights": file}, {"file": "", "weights": doubt or ""}))
            weights = _Outline.of(context.weights).as_weights()
            for template in self._search(file, weights).templates(record.dialect, []):
                template.graph.set("weights", file, doubt)
                yield template

    def _definitions(self) -> Iterator[Template]:
        for prefix, doubt in _likeliest(self._own):
            weights = self._weights(prefix)
            if weights is None:
                continue
            # The training graph knows the shapes that the definition was called with.
            trained = self._graph(f"{prefix}.meta") if f"{prefix}.meta" in self._folder.files else None
            inputs = [end.spec for end in trained.inputs] if trained else []
            for template in self._search(prefix, weights).templates(None, inputs):
                is_named = doubt or (keras_files.find(self._folder) and "dialect" in template.graph.values)
                template.graph.set("weights", _as_written(prefix) if is_named else None, doubt)
                yield from self._with_averages(template, prefix)

    def _search(self, file: str, weights: Weights) -> Search:
        return Search(self._project, self._source, file, weights)

    def _with_averages(self, template: Template, prefix: str) -> Iterator[Template]:
        weights = self._weights(prefix)
        if weights and has_averages(weights.shapes):
            averaged = copy.deepcopy(template)
            averaged.graph.set("averages", True, "the checkpoint has moving averages; false serves the raw weights")
            yield averaged
        yield template

    def _read_checkpoint(self, prefix: str) -> Weights | None:
        """Only its shapes and its tree of objects. Reading more here could start TensorFlow's threads."""
        step = functools.partial(_outline_checkpoint, self._project, prefix, self._checkpoints[prefix])
        try:
            return self._trials.run(step, _Outline).as_weights()
        except TrialFailed as failure:
            self.faults.append(str(failure))
            return None


def _as_written(prefix: str) -> str:
    """A checkpoint that was saved with no name is named by its index."""
    return prefix if posixpath.basename(prefix) else f"{prefix}.index"


def _likeliest(names: list[str]) -> list[tuple[str, str | None]]:
    """Of files that differ only in their numbers, the highest. Each comes with what to confirm."""

    def rank(name: str) -> tuple[bool, bool, list[int], str]:
        is_start = re.search("pre_?train|imagenet|notop|vgg|init|disc", name, re.IGNORECASE)
        is_result = re.search("best|final|frozen", name, re.IGNORECASE)
        return not is_start, bool(is_result), [int(n) for n in re.findall(r"\d+", name)], name

    series = dict[str, str]()
    for name in sorted(names, key=rank, reverse=True):
        series.setdefault(re.sub(r"[\d.]+", "", name), name)
    chosen = list(series.values())[:_MOST_FILES]
    others = {name: [other for other in names if other != name] for name in chosen}
    return [(name, f"the folder also has {listed(rest)}" if rest else None) for name, rest in others.items()]
