"""Bulk jobs on a model that gives its inputs back, to see what the readers make of a file."""

from contextlib import ExitStack

import numpy as np

from agent.bulk._inputs import FileFinder, items_of
from agent.bulk._job import BulkJob
from agent.bulk._types import CALL_BYTES, BulkTask, Options
from agent.serving.inputs import check_inputs
from model_contracts.interface import Description
from model_contracts.tensors import Signature, State, Tensor, TensorSpec


def spec(name, shape, dtype="float32", **more):
    return TensorSpec(name, dtype, tuple(shape), **more)


class Echo:
    """After `run`, it has the job's `rows` by input name, its `errors` by row, and its `remarks`."""

    concurrency = 2
    call_bytes = CALL_BYTES

    def __init__(self, *specs, independent=True, stateful=False):
        self._signature = Signature("default", specs, specs)
        signature = Signature("default", specs, specs, state=(State("in", "out"),) if stateful else ())
        self.description = Description(1, (signature,), independent=("default",) if independent else ())
        # The shape of each call's first input, with "reset" where a stream starts.
        self.calls = []

    def predict(self, signature, inputs):
        check_inputs(self._signature, {name: Tensor.from_array(array) for name, array in inputs.items()})
        self.calls.append(next(iter(inputs.values())).shape)
        return dict(inputs)

    def stream(self):
        self.calls.append("reset")
        return self.predict

    def run(self, inputs, **options):
        self.rows, self.errors = {}, {}
        with ExitStack() as stack:
            items = items_of(inputs, BulkTask.of("echo", self.description, None), FileFinder(stack, None))
            job = BulkJob("echo", self, items, Options(**options))
            job.run(None, [self])
        self.remarks = job.remarks
        return self

    def add(self, span):
        if span.error:
            self.errors[span.start] = span.error
        for name, array in (span.outputs or {}).items():
            self.rows.setdefault(name, []).extend(np.atleast_1d(array))

    def values(self, name="x"):
        assert self.errors == {}
        return np.array(self.rows[name]).tolist()

    @property
    def error(self):
        (error,) = self.errors.values()
        return error
