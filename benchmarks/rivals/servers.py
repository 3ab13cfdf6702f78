"""Real Triton and MLServer, from the environments that benchmarks/install makes."""

import json
import os
import shutil
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path

from benchmarks.cache import TOOLS
from benchmarks.models import MODELS, reference
from benchmarks.server import Server, environment, free_ports

_HERE = Path(__file__).parent
_PYTHON = f"{sys.version_info.major}.{sys.version_info.minor}"
_TRITON_CONFIG = """
backend: "python"
max_batch_size: 32
input {{ name: "{model.input}" data_type: TYPE_FP32 dims: {dims} }}
output {{ name: "{model.output}" data_type: TYPE_FP32 dims: {output_dims} }}
instance_group {{ kind: KIND_CPU count: {instances} }}
parameters {{ key: "runtime" value {{ string_value: {runtime} }} }}
{batching}
"""


def _environment(venv: Path, **extra: str) -> dict[str, str]:
    env = environment(PATH=f"{venv / 'bin'}:{os.environ['PATH']}", ENABLE_RUNTIME_UPTIME_TELEMETRY="0", **extra)
    env.pop("PYTHONPATH", None)
    return env


def _runtime(engine: str, model: str, threads: int) -> dict[str, object]:
    return {"engine": engine, "reference": str(reference(model)), "threads": threads}


@dataclass(frozen=True)
class Tuning:
    threads: int = 1
    instances: int = 1
    batching: bool = False

    def __str__(self) -> str:
        return f"{self.instances} × {self.threads}" + (" batching" if self.batching else "")  # noqa: RUF001


class Triton(Server):
    def __init__(self, name: str, model: str, folder: Path, engine: str, tuning: Tuning) -> None:
        super().__init__(name, model, folder)
        self.tuning = str(tuning)
        packages = (TOOLS / "triton").resolve() / f"lib/python{_PYTHON}/site-packages"
        wheel, backend = packages / "pytriton/tritonserver", folder / "backends/python"
        shutil.copytree(wheel / "backends/python", backend)
        shutil.copy(wheel / "python_backend_stubs" / _PYTHON / "triton_python_backend_stub", backend)
        about = MODELS[model]
        (version := folder / "models" / about.served_as / "1").mkdir(parents=True)
        shutil.copy(_HERE / "triton_model.py", version / "model.py")
        shutil.copy(_HERE / "runtimes.py", version)
        config = _TRITON_CONFIG.format(
            model=about,
            dims=list(about.shape),
            output_dims=[-1] * (3 if model == "tiles" else 1),
            instances=tuning.instances,
            runtime=json.dumps(json.dumps(_runtime(engine, model, tuning.threads))),
            batching="dynamic_batching {}" if tuning.batching else "",
        )
        (version.parent / "config.pbtxt").write_text(config)
        http, grpc = free_ports(2)
        self.addresses = {"http": f"127.0.0.1:{http}", "grpc": f"127.0.0.1:{grpc}"}
        self.command = [
            wheel / "bin/tritonserver",
            *("--model-repository", folder / "models", "--backend-directory", backend.parent),
            *("--http-address", "127.0.0.1", "--http-port", http, "--grpc-address", "127.0.0.1", "--grpc-port", grpc),
            *("--allow-metrics=false", "--disable-auto-complete-config", "--exit-timeout-secs=5"),
        ]
        libraries = f"{sysconfig.get_config_var('LIBDIR')}:{packages / 'nvidia_pytriton.libs'}"
        self.env = _environment(packages.parents[2], LD_LIBRARY_PATH=libraries)


class MLServer(Server):
    def __init__(self, name: str, model: str, folder: Path, threads: int) -> None:
        super().__init__(name, model, folder)
        shutil.copy(_HERE / "mlserver_model.py", folder)
        shutil.copy(_HERE / "runtimes.py", folder)
        http, grpc = free_ports(2)
        settings = {"host": "127.0.0.1", "http_port": http, "grpc_port": grpc}
        settings |= {"metrics_endpoint": None, "parallel_workers": 0, "debug": False}
        (folder / "settings.json").write_text(json.dumps(settings))
        extra = {"output": MODELS[model].output, "runtime": _runtime("tensorflow", model, threads)}
        about = {"name": MODELS[model].served_as, "implementation": "mlserver_model.Model"}
        (folder / "model-settings.json").write_text(json.dumps(about | {"parameters": {"extra": extra}}))
        # Its HTTP has no binary tensors.
        self.addresses = {"grpc": f"127.0.0.1:{grpc}"}
        self.command = [TOOLS / "mlserver/bin/mlserver", "start", folder]
        self.env = _environment(TOOLS / "mlserver")
