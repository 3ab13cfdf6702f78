"""What the doctor says of machines unlike this one. The tests give the machine's answers."""

from types import SimpleNamespace

import pytest

from agent.doctor import checks, machine, probe
from agent.doctor.findings import CheckContext
from agent.doctor.probe import ProbeResult
from agent.errors import DeviceFault
from agent.host import conventions, files, gpu, sandbox, usage
from agent.install import runtimes
from agent.settings.run import Settings

MB = 10**6


def said(check, **settings):
    return "\n".join(f"{each.level}: {each.text} {each.fix}" for each in check(CheckContext(Settings(**settings))))


def answering(outcome):
    def answer(*_, **__):
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    return answer


@pytest.mark.parametrize(
    ("free", "held", "level"), [(4, 0, "failed"), (99, 0, "warning"), (100, 0, "ok"), (200, 70, "warning")]
)
def test_the_disk_needs_room_for_the_next_release(tmp_path, monkeypatch, free, held, level):
    (tmp_path / "blobs").mkdir()
    with (tmp_path / "blobs/weights").open("wb") as file:
        file.truncate(held * MB)
    monkeypatch.setattr("shutil.disk_usage", answering(SimpleNamespace(free=free * MB)))
    assert said(machine.disk, state=tmp_path).startswith(level)


def test_state_in_memory_or_on_a_read_only_disk(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "file_system_of", answering("tmpfs"))
    assert "Put it on a disk" in said(machine.disk, state=tmp_path)
    monkeypatch.setattr(files, "is_mounted_read_only", answering(True))
    assert "mount it for writing" in said(machine.disk, state=tmp_path)


@pytest.mark.parametrize(
    ("available", "words"),
    [(None, "Mount /proc"), (99 * MB, "stop-first"), (599 * MB, "--prebuild"), (600 * MB, "ok: ")],
)
def test_memory_for_a_swap_and_for_a_build(monkeypatch, available, words):
    monkeypatch.setattr(usage, "available_memory", answering(available))
    assert words in said(machine.memory)


@pytest.mark.parametrize(
    ("setting", "outcome", "start"),
    [
        ("off", None, "warning: It is switched off"),
        ("auto", ProbeResult(), "ok"),
        ("auto", ProbeResult(reads_outside=True), f"warning: {sandbox.IF_IT_READS.text}"),
        ("auto", ProbeResult(reads_secrets=True), f"warning: {sandbox.IF_IT_READS_SECRETS.text}"),
        ("auto", ProbeResult(writes_outside=True), f"warning: {sandbox.IF_IT_WRITES.text}"),
        ("require", ProbeResult(opens_sockets=True), f"failed: {sandbox.IF_IT_OPENS_SOCKETS.text}"),
        ("auto", DeviceFault("was killed"), "failed: A confined process was killed"),
    ],
)
def test_confinement_is_judged_by_what_a_child_could_do(monkeypatch, setting, outcome, start):
    monkeypatch.setattr(probe, "attempt", answering(outcome))
    assert said(machine.confinement, confinement=setting).startswith(start)


@pytest.mark.parametrize(
    ("outcome", "words"),
    [
        (ProbeResult("2.4"), "ok: ai_edge_litert 2.4 loads, for litert"),
        (DeviceFault("crashed (Illegal instruction)"), "This CPU is too old"),
        (DeviceFault("ran out of memory"), "Free some memory"),
        (DeviceFault("exited with 1"), "Install fieldmodel again"),
    ],
)
def test_a_runtime_that_does_not_load_gets_the_fix_for_how_it_ended(monkeypatch, outcome, words):
    monkeypatch.setattr(probe, "attempt", answering(outcome))
    assert words in said(machine.engines)


def test_a_slim_device_with_a_gpu_is_told_what_it_lacks(monkeypatch, tmp_path):
    monkeypatch.setattr(probe, "attempt", answering(ProbeResult()))
    monkeypatch.setattr(runtimes, "can_build", answering(False))
    monkeypatch.setattr(runtimes, "engines_for", answering(["litert"]))
    monkeypatch.setattr(gpu, "is_present", answering(True))
    found = said(machine.engines)
    assert ("ok: There is no TensorFlow" in found, "Winograd" in found, "no engine for it" in found) == (True,) * 3
    assert "failed: There is no TensorFlow" in said(machine.engines, model=tmp_path)
    monkeypatch.setattr(runtimes, "engines_for", answering([]))
    assert said(machine.engines).startswith("failed: No engine can run")


def test_a_real_child_imports_a_module_or_says_how_it_ended():
    assert probe.attempt("json", confined=False).version
    with pytest.raises(DeviceFault):
        probe.attempt("no_such_module", confined=False)


def test_a_check_that_breaks_does_not_stop_the_next(tmp_path, monkeypatch):
    monkeypatch.setattr("shutil.disk_usage", answering(PermissionError("not allowed")))
    found = dict(
        checks.run_checks({"store": "store", "root": "root.json", "state": str(tmp_path)}, None, ["disk", "memory"])
    )
    assert (found["disk"].fix, "memory" in found) == (f"Try again {conventions.AS_ADMINISTRATOR}.", True)
