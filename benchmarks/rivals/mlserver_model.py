"""MLServer's custom runtime. It answers in the server's own process, which is faster than its pool of workers."""

import runtimes
from mlserver import MLModel
from mlserver.codecs import NumpyCodec
from mlserver.types import InferenceResponse


class Model(MLModel):
    async def load(self):
        extra = self.settings.parameters.extra
        self._output, self._run = extra["output"], runtimes.load(**extra["runtime"])
        return True

    async def predict(self, payload):
        answer = self._run(NumpyCodec.decode_input(payload.inputs[0]))
        return InferenceResponse(model_name=self.name, outputs=[NumpyCodec.encode_output(self._output, answer)])
