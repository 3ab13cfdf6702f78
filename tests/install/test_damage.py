"""Damage to a build's own files, before it has a seal, is told from a fault of the release."""

import asyncio
from pathlib import Path

import pytest

from agent.errors import DeviceFault, ReleaseFault
from agent.install import installer
from agent.install.building import BuildLimits
from agent.install.installer import BuildFault
from agent.pool.worker import Worker
from model_contracts.config import ModelConfig
from model_contracts.engines import EngineOptions
from model_contracts.release import Blob, Contents, File, digest

CODE = b"import tensorflow"
CONTENTS = Contents(ModelConfig("m"), (File("model.py", Blob(digest(CODE), len(CODE))),), ())


@pytest.mark.parametrize(
    ("left", "fails", "fault"),
    [
        ({"work/release/model.py": CODE}, True, ReleaseFault),
        ({}, True, ReleaseFault),
        ({"work/release/model.py": b"import tensorflov"}, True, BuildFault),
        ({"work/release/other": b""}, True, BuildFault),
        ({"work/release/model.py": CODE, "build/cases/some": b""}, True, BuildFault),
        ({"build/build.json": b"rot"}, False, BuildFault),
    ],
)
def test_a_builders_failure_is_doubted_if_it_may_have_read_damage(tmp_path, monkeypatch, left, fails, fault):
    async def run_builder(job, *_):
        for name, data in left.items():
            Path(job.out, name).parent.mkdir(parents=True, exist_ok=True)
            Path(job.out, name).write_bytes(data)
        if fails:
            raise ReleaseFault("It failed.")

    monkeypatch.setattr(installer, "run_builder", run_builder)
    (tmp_path / digest(CODE)).write_bytes(CODE)
    with pytest.raises(ReleaseFault) as failure:
        asyncio.run(installer.build(CONTENTS, tmp_path, tmp_path / "work", (), BuildLimits(), print))
    assert failure.type is fault


def test_a_build_that_changes_while_it_is_proved_is_not_used(machine, monkeypatch):
    machine.has({"litert": 1})
    start = Worker.start

    async def start_and_rot(*arguments, **options):
        (machine.folder / "litert/0.tflite").write_bytes(b"rot")
        return await start(*arguments, **options)

    monkeypatch.setattr(Worker, "start", start_and_rot)
    with pytest.raises(DeviceFault, match="changed while it was being proved"):
        asyncio.run(installer.prove(machine.folder, machine.worker_options, EngineOptions()))
    assert not machine.running()


def test_a_blob_that_has_changed_since_its_download_is_not_built(tmp_path):
    (tmp_path / digest(CODE)).write_bytes(CODE.upper())
    with pytest.raises(DeviceFault, match="changed after they were downloaded"):
        asyncio.run(installer.build(CONTENTS, tmp_path, tmp_path / "work", (), BuildLimits(), print))
