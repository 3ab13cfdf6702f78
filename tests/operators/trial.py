"""Takes a graph through the builder's own export, and holds an engine's answers against TensorFlow's."""

import tempfile
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import tensorflow as tf

from agent import engines
from agent.builder.blobs import Blobs
from agent.builder.context import BuildContext, Weights
from agent.builder.exports.table import write_export
from agent.builder.graph.frozen import freeze
from agent.builder.graph.graphdef import all_nodes, sizes
from agent.builder.graph.network import Draft
from agent.builder.graph.table import assemble
from agent.engines.layout import Route
from agent.errors import InvalidInput, Unvouched
from model_contracts.build import CASES_FOLDER, FORMAT, Build, Case, Findings
from model_contracts.config import Acceptance, ModelConfig
from model_contracts.engines import ENGINES
from model_contracts.errors import ContractError
from model_contracts.tensors import Signature, TensorSpec

NAME = "graph"


class Reference:
    """A function of tensors as a graph, and TensorFlow's answers to it."""

    def __init__(self, function, specs, *, optimised=True):
        """`specs` gives each input's type and shape, by name."""
        with tf.Graph().as_default() as self.graph:
            self.inputs = {name: tf.compat.v1.placeholder(dtype, shape, name) for name, (dtype, shape) in specs.items()}
            outputs = tf.nest.flatten(function(*self.inputs.values()))
            self.outputs = {f"y{index}": tf.identity(each) for index, each in enumerate(outputs)}
            variables = tf.compat.v1.global_variables()
        config = tf.compat.v1.ConfigProto()
        config.graph_options.rewrite_options.disable_meta_optimizer = not optimised
        self._session = tf.compat.v1.Session(graph=self.graph, config=config)
        self._session.run([each.initializer for each in variables])
        self._values = {each.op.name: self._session.run(each) for each in variables}

    @property
    def operators(self):
        return sorted({node.op for node in all_nodes(self.graph.as_graph_def())})

    def answer(self, request):
        """None if TensorFlow refuses it."""
        try:
            answers = self._session.run(self.outputs, {self.inputs[name]: array for name, array in request.items()})
        except tf.errors.OpError:
            return None
        return {name: np.asarray(array) for name, array in answers.items()}

    def _restore(self, variables):
        return {node.name: self._values[node.name] for node in variables}

    @contextmanager
    def served(self, engine, sample):
        """Raises ContractError if the engine is not given the graph. `sample` is what a fallback is proved on."""
        ends = [
            tuple(TensorSpec(name, each.dtype.name, sizes(each.shape.as_proto())) for name, each in tensors.items())
            for tensors in (self.inputs, self.outputs)
        ]
        signature, findings = Signature(NAME, *ends), Findings()
        route = Route(*({name: each.name for name, each in tensors.items()} for tensors in (self.inputs, self.outputs)))
        kind = ENGINES[engine]
        with tempfile.TemporaryDirectory() as scratch:
            folder = Path(scratch)
            draft = Draft(self.graph.as_graph_def(), [signature], {NAME: route}, self._restore)
            network = assemble(draft, BuildContext(ModelConfig(NAME), folder, Weights(), folder, lambda event: None))
            write_export([freeze(network, signature, findings)], kind.export, folder / kind.export)
            # Only that the fallback runs is asked here. Its answers are compared request by request.
            expected = self.answer(sample)
            stored = Blobs(folder / CASES_FOLDER).put_samples(NAME, sample, expected)
            case = Case("the sample", stored, tolerances=dict.fromkeys(expected, 1e30))
            build = Build(FORMAT, (signature,), {NAME: findings}, (), (case,), Acceptance())
            if kind.hint and not any((folder / kind.export).glob(kind.hint)):
                raise ContractError(f"No layer suits {kind.title}.")
            try:
                loaded = engines.load(engine, folder, build, 1)
            except Exception as error:
                # A device goes on to its next engine, whatever the reason.
                raise ContractError(f"{kind.title} does not load it: {error}") from error
            yield lambda request: _ask(loaded, request)


def _ask(engine, request):
    """The outputs, or the refusal."""
    try:
        return engine.run(NAME, request)
    except InvalidInput as refusal:
        return refusal


def is_excused(got, want):
    """An engine may turn down what it cannot vouch for, and an input that leaves a layer with nothing to work on."""
    leaves_nothing = isinstance(got, InvalidInput) and not all(array.size for array in want.values())
    return isinstance(got, Unvouched) or leaves_nothing


def difference(got, want, allowed):
    """What is wrong with the engine's outcome, if anything. `allowed` gives an output's margin for each value."""
    if want is None:
        return None if isinstance(got, InvalidInput) else "answered what TensorFlow refuses"
    if isinstance(got, InvalidInput):
        return f"refused: {str(got)[:200]}"
    for name, expected in want.items():
        if (got[name].shape, got[name].dtype) != (expected.shape, expected.dtype):
            return f"{name} is {got[name].dtype} {got[name].shape}, not {expected.dtype} {expected.shape}"
        with np.errstate(invalid="ignore", over="ignore"):
            margin = allowed(name, expected)
            # An endless margin says that the value is not to be compared. Whole numbers are right or wrong.
            right = (got[name] == expected) | (margin == np.inf)
            if expected.dtype.kind == "f":
                near = np.abs(got[name].astype(float) - expected) <= margin
                right |= (near & np.isfinite(expected)) | (np.isnan(got[name]) & np.isnan(expected))
        if not right.all():
            return f"{name} has {got[name][~right].flat[0]} for {expected[~right].flat[0]}"
    return None
