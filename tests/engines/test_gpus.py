"""What a GPU's worker is given, as far as that can be tested with no GPU."""

import json
import socket
import subprocess
import sys

import pytest

from agent.engines.onnx import providers, translated
from agent.errors import InvalidInput, ModelFailure
from agent.host import sandbox
from model_contracts.build import Findings
from model_contracts.errors import ContractError
from model_contracts.tensors import Signature, TensorSpec
from tests.support.processes import environment

CONFINED = """
import json, os, socket, sys, threading
from pathlib import Path
from agent.host.linux import gpu
from agent.host.linux.sandbox import confine
on_gpu = sys.argv[1] == "gpu"
confine([Path("/proc/self")], gpu.writable() if on_gpu else [], gpu=on_gpu)
def name_a_thread():
    (thread := threading.Thread(target=threading.Event().wait, daemon=True)).start()
    Path(f"/proc/self/task/{thread.native_id}/comm").write_text("driver")
tries = {
    "name a thread": name_a_thread,
    "bind": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET).bind(f"\\0fieldmodel-test-{os.getpid()}"),
    "datagrams": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM),
    "raw datagrams": lambda: socket.socket(socket.AF_UNIX, socket.SOCK_RAW),
    "network": lambda: socket.socket(socket.AF_INET),
    "connect": lambda: socket.socket(socket.AF_UNIX).connect(sys.argv[2]),
}
worked = []
for name, attempt in tries.items():
    try:
        attempt()
        worked.append(name)
    except OSError:
        pass
print(json.dumps(worked))
"""


def test_tensorrt_gets_no_profile_that_a_split_graph_would_refuse(tmp_path):
    def ask(*shape):
        signature = Signature("s", (TensorSpec("x", "float32", shape),), ())
        return providers("onnx-tensorrt-fp16", signature, Findings(rows_independent=True), tmp_path / "0")

    (_, options), (_, cuda), _ = ask(-1, 224, 224, 3)
    assert not [key for key in options if "profile" in key]
    assert options["trt_fp16_enable"] and options["trt_engine_cache_path"] == str(tmp_path / "0")
    assert not cuda["use_tf32"]
    with pytest.raises(ContractError, match="free size"):
        ask(-1, -1, -1, 3)


@pytest.mark.skipif(bool(sandbox.missing_confinement()), reason="this kernel cannot confine")
@pytest.mark.parametrize(("kind", "allowed"), [("cpu", []), ("gpu", ["name a thread", "bind"])])
def test_only_a_gpu_worker_may_do_what_cuda_needs(tmp_path, kind, allowed):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(str(tmp_path / "sock"))
        listener.listen()
        command = [sys.executable, "-c", CONFINED, kind, tmp_path / "sock"]
        assert json.loads(subprocess.check_output(command, env=environment())) == allowed


@pytest.mark.parametrize(
    ("kind", "text", "blamed"),
    [
        (
            "Fail",
            "Non-zero status code. Status Message: CUBLAS failure 13: CUBLAS_STATUS_EXECUTION_FAILED",
            ModelFailure,
        ),
        ("Fail", "Status Message: CUDA error cudaErrorIllegalAddress:an illegal memory access", ModelFailure),
        ("Fail", "TensorRT EP execution context enqueue failed.", ModelFailure),
        ("EPFail", "The provider gave up.", ModelFailure),
        ("RuntimeException", "Status Message: Failed to allocate memory for requested buffer", MemoryError),
        ("InvalidArgument", "Status Message: indices element out of data bounds, idx=7", InvalidInput),
    ],
)
def test_an_engines_own_failure_is_not_the_callers_fault(kind, text, blamed):
    assert type(translated(type(kind, (Exception,), {})(text))) is blamed
