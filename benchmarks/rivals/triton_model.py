"""The model.py of Triton's Python backend."""

import json

import numpy as np
import runtimes
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, arguments):
        config = json.loads(arguments["model_config"])
        self._input, self._output = config["input"][0]["name"], config["output"][0]["name"]
        self._run = runtimes.load(**json.loads(config["parameters"]["runtime"]["string_value"]))

    def execute(self, requests):
        parts = [triton.get_input_tensor_by_name(request, self._input).as_numpy() for request in requests]
        if len(parts) == 1:
            answers = [self._run(parts[0])]
        else:
            answers = np.split(self._run(np.concatenate(parts)), np.cumsum([len(part) for part in parts[:-1]]))
        return [triton.InferenceResponse([triton.Tensor(self._output, answer)]) for answer in answers]
