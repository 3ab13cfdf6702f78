"""From an answer to its id, and from feedback on that to a version's score."""

from decimal import Decimal

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from agent.client._feedback import feedback_request
from agent.errors import InvalidInput, Unavailable
from agent.feedback import ledger as ledger_module
from agent.feedback.ledger import Ledger
from agent.feedback.outputs import ScoredOutputs, release_check
from agent.feedback.tallies import FeedbackScore
from agent.feedback.trial_answers import Replayed
from model_contracts.build import FORMAT, Build
from model_contracts.config import Acceptance
from model_contracts.predictions import Summary, parse_id
from model_contracts.tensors import Signature, Tensor, TensorSpec
from model_contracts.views import Result, View
from tests.support.fake_workers import in_event_loop, until

PETS = ["cat", "dog", "7"]
SCORES = np.float32([[0.1, 0.8, 0.1], [0.7, 0.2, 0.1]])


def outputs_of(answer, name="y", labels=(), **more):
    tensor = Tensor.from_array(answer)
    signature = Signature("s", (TensorSpec("x"),), (TensorSpec(name, tensor.dtype, (-1, *tensor.shape[1:])),))
    return ScoredOutputs(
        Build(FORMAT, (signature,), {}, (), (), Acceptance(), {name: labels} if labels else {}, **more)
    )


class Model:
    def __init__(self, state, answer=SCORES, version=1, **about):
        self.answer = answer
        outputs = outputs_of(answer, **about)
        self.issuer = outputs.issuer("m", version, "gate", str(version))
        self.ledger = Ledger(state, "m")
        self.ledger.went_live(version, str(version), outputs)

    def id(self, serial=1, row=None):
        answer = self.answer if row is None else self.answer[row : row + 1]
        return self.issuer.id_of(serial, self.issuer.scored.get(""), Tensor.from_array(answer), row)

    async def tell(self, truth, its_id=None):
        (entry,) = feedback_request(its_id or self.id(), truth).feedback
        (outcome,) = await self.ledger.add([(parse_id(entry.id), entry.truth)])
        if isinstance(outcome, Exception):
            raise outcome
        return outcome

    def totals(self):
        return {each.version: each.total for each in self.ledger.scores()}


@pytest.mark.parametrize(
    ("answer", "about", "truth", "rows", "correct"),
    [
        (SCORES, {}, [1, 1], 2, 1),
        (SCORES, {}, np.uint8([[1], [0]]), 2, 2),
        (SCORES, {}, np.eye(3)[[1, 2]], 2, 1),
        (SCORES, {}, [None, "0"], 1, 1),
        (SCORES, {}, {"y": np.int64([1, 1]), "other": 0.5}, 2, 1),
        (SCORES, {"labels": PETS}, ["Dog", b"cat"], 2, 2),
        # Text is a label before it is a number.
        (SCORES[:1, [0, 2, 1]], {"labels": PETS}, "7", 1, 1),
        (SCORES[:1].astype("float16"), {}, np.int64(1), 1, 1),
        (np.log(SCORES), {}, [1, 2], 2, 1),
        (np.float32([[0.9], [0.3]]), {}, [True, True], 2, 1),
        (np.float32([0.3, -2]), {"name": "logit"}, [1, 0], 2, 2),
        (np.float32([[np.nan, np.nan]]), {"name": "probabilities"}, 0, 1, 0),
        (np.int64([2, 0]), {"labels": PETS}, [2, "dog"], 2, 1),
        (np.array([b"yes", b"no"], object), {}, ["yes", "yes"], 2, 1),
        (np.tile(SCORES, (5000, 1)), {}, [1, 0] * 5000, 256, 256),
    ],
)
@in_event_loop
async def test_a_classifier_is_scored(tmp_path, answer, about, truth, rows, correct):
    model = Model(tmp_path, answer, **about)
    assert len(model.id()) < 3000
    assert (await model.tell(truth)).status == "recorded"
    assert model.totals() == {1: FeedbackScore(rows, correct)}


@in_event_loop
async def test_a_ranking_is_scored_by_its_first_label(tmp_path):
    graph = Build(FORMAT, (Signature("s", (), ()),), {}, (), (), Acceptance(), {"scores": PETS})
    views = (View("s", "s", results=(Result("y", "classes", "scores"),)),)
    model = Model(tmp_path, np.array([[b"dog", b"cat"], [b"cat", b"dog"]], object), views=views, graph=graph)
    assert (await model.tell([1, "dog"])).correct == 1


@pytest.mark.parametrize(
    ("answer", "truth", "error"),
    [
        (np.float32([[2.5], [0.5]]), [Decimal("3.5"), 1], 0.75),
        (np.float32([[1, 5, 3]]), [2, 5, 1], 1),
        (np.float64([[1, 5], [2, 2]]), [[1, 6], ["2.5", 2.5]], 0.5),
        (np.zeros((1, 4, 3), "f"), np.full((4, 3), -2), 2),
    ],
)
@in_event_loop
async def test_a_regression_is_scored(tmp_path, answer, truth, error):
    model = Model(tmp_path, answer)
    await model.tell(truth)
    assert (model.totals()[1].error, model.totals()[1].correct) == (error, None)


@pytest.mark.parametrize(
    ("truth", "words"),
    [
        (1, "2 rows, but the truth has 1"),
        ([1, 3], "from 0 to 2"),
        ([1, -1], "from 0 to 2"),
        ([1, 0.5], "from 0 to 2"),
        (["dog", "dgo"], "no label 'dgo'"),
        ([1, float("nan")], "not nan"),
        ([1, "inf"], "finite"),
        ([1, 10**400], "not int"),
        ({"a": 1}, "output that is scored: 'y'"),
        ({"y": {"y": 1}}, "not dict"),
        ([[], []], "0 numbers"),
        (None, "missing"),
        ([None, None], "missing"),
    ],
)
@in_event_loop
async def test_malformed_truth_is_refused_and_spoils_nothing(tmp_path, truth, words):
    model = Model(tmp_path, labels=PETS)
    with pytest.raises(InvalidInput, match=words):
        await model.tell(truth)
    await model.tell([1, 0])
    assert model.totals() == {1: FeedbackScore(2, 2)}


@in_event_loop
async def test_a_mask_has_an_id_but_takes_no_feedback(tmp_path):
    with pytest.raises(InvalidInput, match="Masks and detections"):
        await Model(tmp_path, np.zeros((1, 32, 32, 2), "f")).tell(1)


@given(st.data())
def test_an_id_that_was_changed_or_cut_is_no_id(data):
    issuer = outputs_of(SCORES).issuer("my-model-2", 3, "gate", "")
    whole = issuer.id_of(data.draw(st.integers(0, 2**64)), issuer.scored[""], Tensor.from_array(SCORES))
    assert parse_id(f" {whole}\n")[:2] == ("my-model-2", 3)
    at = data.draw(st.integers(0, len(whole) - 1))
    letter = data.draw(st.sampled_from("abz27-.é").filter(lambda letter: letter != whole[at]))
    assert parse_id(whole[:at] + letter + whole[at + 1 :]) is parse_id(whole[:at]) is None


@in_event_loop
async def test_nothing_counts_twice_through_restarts_upgrades_and_torn_lines(tmp_path):
    old = Model(tmp_path, labels=PETS)
    await old.tell([1, 0])
    await old.tell("dog", old.id(2, row=1))
    with (tmp_path / "feedback/m/scores.jsonl").open("ab") as file:
        file.write(b"\n[12,\xff")
        # Of one row, with nine of them right.
        file.write(b"\n[13,-1,0,2,%d,1,9,[0,0,0]]" % release_check("2"))

    new = Model(tmp_path, np.float32([[0, 0, 0, 1]]), version=2, labels=[*PETS, "fox"])
    assert (await new.tell(["dog", "cat"], old.id())).status == "repeated"
    for truth, its_id in (([1, 1], old.id()), (1, old.id(1, row=0)), ([1, 1], old.id(2))):
        with pytest.raises(InvalidInput, match="already"):
            await new.tell(truth, its_id)
    await new.tell("dog", old.id(2, row=0))
    await new.tell("fox", new.id(3))

    again = Model(tmp_path, version=3, labels=["other", "labels", "now"])
    with pytest.raises(InvalidInput, match="Give a number"):
        await again.tell(["other", "now"], old.id(4))
    assert again.totals() == {1: FeedbackScore(4, 3), 2: FeedbackScore(1, 1)}


@in_event_loop
async def test_the_space_is_bounded_and_what_is_forgotten_no_longer_counts(tmp_path, monkeypatch):
    monkeypatch.setattr(ledger_module, "_FILE_BYTES", 1000)
    model = Model(tmp_path)
    for serial in [*range(100), 0]:
        await model.tell([1, 1], model.id(serial))
    stored = b"".join(path.read_bytes() for path in tmp_path.glob("feedback/m/*"))
    assert 1000 < len(stored) < 2100
    assert model.totals()[1].rows == 2 * stored.count(b"\n")


@in_event_loop
async def test_the_latest_rows_are_also_scored_apart(tmp_path):
    model = Model(tmp_path, np.tile(SCORES[:1], (250, 1)))
    for serial, truth in enumerate((1, 1, 0, 0)):
        await model.tell([truth] * 250, model.id(serial))
    (score,) = model.ledger.scores()
    assert (score.total, score.recent) == (FeedbackScore(1000, 500), FeedbackScore(500, 0))


@in_event_loop
async def test_feedback_that_cannot_be_saved_is_not_counted(tmp_path):
    (tmp_path / "feedback").touch()
    model = Model(tmp_path)
    with pytest.raises(Unavailable, match="again later"):
        await model.tell([1, 0])
    (tmp_path / "feedback").unlink()
    assert (await model.tell([1, 0])).status == "recorded"


@in_event_loop
async def test_a_trial_pairs_truth_that_comes_early_or_after_a_restart_and_each_input_once(tmp_path):
    def replayed(serial, keys):
        return Replayed(serial, dict(enumerate(keys)), Summary(2, 3, (1, 0)), Summary(2, 3, (2, 0)))

    model = Model(tmp_path)
    await model.ledger.begin_trial("old", "new")
    await model.tell([2, 0], model.id(1))
    for each in (replayed(1, [10, 11]), replayed(2, [12, 11])):
        await model.ledger.add_replayed(each)
    model = Model(tmp_path)
    await model.tell([1, 0], model.id(2))
    await model.ledger.begin_trial("old", "new")
    totals = model.ledger.pairs.totals
    assert (totals.rows, totals.live_correct, totals.wins, totals.losses) == (3, 2, 1, 1)
    await model.ledger.begin_trial("old", "newer")
    assert model.ledger.pairs.totals.rows == 0


@in_event_loop
async def test_a_trial_that_was_cut_short_is_forgotten_when_another_version_goes_live(tmp_path):
    ledger = Model(tmp_path).ledger
    await ledger.begin_trial("1", "2")
    await ledger.add_replayed(Replayed(1, {0: 10}, Summary(1, 3, (1,)), Summary(1, 3, (2,))))
    for version, waiting in ((1, 1), (2, 0)):
        ledger.went_live(version, str(version), outputs_of(SCORES))
        await until(lambda waiting=waiting: ledger.pairs.waiting == waiting)
    assert not list(tmp_path.glob("feedback/m/trial.*"))
