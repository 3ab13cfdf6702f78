"""Ids that callers stored, and what devices stored of feedback, still open. Run this file to write a new folder."""

import asyncio
import shutil
import sys
from pathlib import Path

import msgspec
import numpy as np
import pytest

from agent.feedback.tallies import FeedbackScore
from agent.feedback.trial_answers import Replayed
from agent.feedback.truth import Truth
from agent.fleet.captures import gather, on_disk
from agent.fleet.export import write_samples
from agent.telemetry import reports
from agent.telemetry.capture_truth import Captured, TruthSender
from model_contracts.predictions import Summary
from model_contracts.shadow import Evidence
from tests.feedback.test_ledger import PETS, Model
from tests.fleet.test_accuracy import WON, device
from tests.fleet.test_export import PICTURES, capture
from tests.support.fake_workers import in_event_loop, until
from tests.support.processes import REPO

FORMATS = REPO / "tests/formats"


@pytest.mark.parametrize("written", sorted(FORMATS.glob("*/feedback")), ids=lambda folder: folder.parent.name)
@in_event_loop
async def test_ids_scores_a_trial_a_report_and_captures_still_open(written, tmp_path):
    shutil.copytree(written, state := tmp_path / "state")
    told, waiting = (state / "ids.txt").read_text().split()
    model = Model(state, labels=PETS)
    assert (await model.tell([1, 1], told)).status == "repeated"
    await model.tell(["7", "cat"], waiting)
    assert model.totals() == {1: FeedbackScore(4, 2)}
    assert (model.ledger.pairs.totals.rows, model.ledger.pairs.totals.wins) == (4, 1)
    evidence = msgspec.json.decode((state / "evidence.json").read_bytes(), type=Evidence)
    assert (evidence.truth.losses, evidence.drifted, evidence.waiting) == (1, True, "For truth.")

    reported = reports.decode_report((state / "status.json").read_bytes(), "gate").models["m"]
    assert (reported.feedback[1].recent, reported.shadow.truth.is_better) == (FeedbackScore(400, 320), True)
    (samples,) = write_samples(gather(on_disk(state / "captures")), tmp_path / "s.npz")
    assert (np.load(samples.path)["truth"].tolist(), np.load(samples.path)["pixels"].shape) == ([1], (1, 3, 6, 6))

    spooled = []
    sender = TruthSender(state, lambda *file: spooled.append(file), lambda: None)
    sender.on_truth(2, {0: Truth(1)})
    sending = asyncio.create_task(sender.run())
    await until(lambda: spooled)
    sending.cancel()
    assert spooled[0][:2] == ("m", 1)


async def write(folder):
    model = Model(folder, labels=PETS)
    await model.ledger.begin_trial("old", "new")
    for serial in (1, 2):
        keys = {0: serial, 1: serial + 10}
        await model.ledger.add_replayed(Replayed(serial, keys, Summary(2, 3, (1, 0)), Summary(2, 3, (2, 0))))
    await model.tell([1, 1])
    (folder / "ids.txt").write_text(f"{model.id(1)}\n{model.id(2)}\n")
    evidence = Evidence(2, truth=model.ledger.pairs.totals, drifted=True, waiting="For truth.")
    (folder / "evidence.json").write_bytes(msgspec.json.encode(evidence))
    report = reports.Report(reports.FORMAT, "gate", "default", 0, 60, models={"m": device(0.9, 0.8, shadow=WON)})
    (folder / "status.json").write_bytes(reports.encode_report(report))
    capture(folder, "a", PICTURES[:1], [Truth(1, "dog")])
    TruthSender(folder, print, print)._write([Captured(2, "m", 1, (0,))], [])


if __name__ == "__main__":
    asyncio.run(write(Path(FORMATS, sys.argv[1], "feedback")))
