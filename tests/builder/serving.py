"""The part of a worker that the builder's tests need. It runs in a child of the fork server."""

from functools import partial
from pathlib import Path

import numpy as np

from agent import engines
from agent.engines.batching import run_rows
from model_contracts.acceptance import compare
from model_contracts.build import read_build, read_tensor
from model_contracts.tensors import Tensor


def serve(name, signature):
    folder = Path("moved")
    build = read_build(folder)
    engine = engines.load(name, folder, build, 1)

    def run(signature, inputs):
        return run_rows(partial(engine.run, signature), inputs, build.findings[signature])

    def arrays(stored):
        return {each.name: read_tensor(folder / "cases", each).to_array() for each in stored}

    for case in build.cases:
        got = run(case.samples.signature, arrays(case.samples.inputs))
        if build.findings[case.samples.signature].repeatable:
            compare(got, arrays(case.samples.outputs), build.acceptance.tolerance, case.label)
    inputs = {key: Tensor.from_array(array).to_array() for key, array in np.load("inputs.npz").items()}
    outputs = run(signature or build.signatures[0].name, inputs)
    np.savez("outputs.npz", **{key: a.astype(bytes) if a.dtype == object else a for key, a in outputs.items()})
