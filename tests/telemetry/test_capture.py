"""What a capture holds, and how many are kept."""

import io
import json

import numpy as np
import pytest

from agent.errors import FieldmodelError
from agent.shadow.plans import OutputRule
from agent.telemetry import capture
from agent.telemetry.spool import Spool
from model_contracts.shadow import ShadowOutputConfig
from model_contracts.tensors import Tensor


def test_a_capture_holds_only_the_unsure_rows_and_needs_no_pickle():
    files = Tensor.from_array(np.array([b"sure", b"unsure\0\0", b"sure too"], object))
    logits = Tensor.from_array(np.array([[9, 0], [0.2, 0], [0, 9]], "float32"))
    tensors = {"inputs": {"image": files}, "outputs": {"logits": logits}}
    rules = [OutputRule(ShadowOutputConfig("logits"))]
    saved = np.load(io.BytesIO(capture.pack(capture.CaptureJob({"reason": "r"}, tensors, True, [], rules, 0.6)).data))
    assert set(saved) == {"about.json", "inputs/image/0", "outputs/logits"}
    assert (saved["inputs/image/0"].tobytes(), json.loads(saved["about.json"])["confidence"]) == (
        b"unsure\0\0",
        [0.5498],
    )
    assert capture.pack(capture.CaptureJob({"reason": "r"}, tensors, True, [], rules, 0.5)) is None


def test_captures_are_bounded_across_restarts_and_outages(tmp_path, monkeypatch):
    def fill(day, hour):
        monkeypatch.setattr("time.time", lambda: day * 86400 + hour * 3600)
        (spool := Spool(tmp_path, 10_000)).load()
        return sum(spool.add("line", 1, bytes(1000)) for _ in range(12))

    assert [fill(1, 0), fill(1, 0), fill(1, 23), fill(1, 23), fill(2, 23)] == [1, 0, 9, 0, 0]
    for file, _ in Spool(tmp_path, 1).waiting():
        file.unlink()
    assert [fill(1, 23), fill(2, 23)] == [0, 10]


def test_a_capture_larger_than_the_limit_is_refused_by_name(tmp_path):
    with pytest.raises(FieldmodelError, match="capture_limit"):
        Spool(tmp_path, 100).add("line", 1, bytes(101))
