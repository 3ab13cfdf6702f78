"""Judges recent measures against their reference. It does no I/O, reads no clock, and has a fixed size.

Measures arrive in blocks of `BLOCK` rows, and the last `WINDOW` blocks are judged. A measure is an alarm if:

- it is a fault, such as a black picture, in nearly every row of the window, and rare in the reference;
- it is missing, or far beyond the reference's range, in a good share of every block;
- it is a reading that used to vary, or is zero, and does not change at all;
- or its mean rank among the reference's values has moved, by more than noise and wandering explain.

The noise is that of the reference as well as of the window. Wandering is what sets real traffic apart from independent
draws: a camera looks at one scene, a belt carries one product for a while, a temperature follows the day. Such a device
sees a narrow part of the reference at any time, and its mean can lie anywhere in it. So the detector learns, from the
blocks that leave the window with no alarm, how much each measure's mean moves and how much narrower than the reference
a block is, and allows for both. Where most measures wander, an alarm must also last longer before it is believed.

When steady traffic suddenly jumps, the detector asks for every request for a while, so that the alarm comes sooner.

The thresholds are held to account by `make bench-drift`.
"""

from __future__ import annotations

from collections.abc import Sequence
from statistics import NormalDist
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from agent.worker.drift.meters import Measure
from model_contracts.drift import DEVICE_FAULTS, Distribution

if TYPE_CHECKING:
    from model_contracts.tensors import Array

BLOCK = 32
WINDOW = 4
ROWS = BLOCK * WINDOW

_QUANTILES = (0.05, 0.15, 0.3, 0.5, 0.7, 0.85, 0.95)
EDGES = len(_QUANTILES) + 4
# The last is of missing values.
BINS = EDGES + 2
# "Far" is this share of the reference's range beyond its ends.
_FAR = 0.5
# A rank is given as a normal score. Values far beyond the reference's range get this one.
_FAR_SCORE = 3.0
_LEAST_VARIANCE = 0.25
# A small reference's variance and range are themselves uncertain. Its noise is raised by this many rows' share of it.
_DOUBTED_ROWS = 15

# In standard errors: to raise an alarm, and to keep one up.
_RAISE = 5.25
_KEEP = 4.0
# In standard deviations of the reference's scores. A smaller move is no alarm, however sure it is.
_LEAST_MOVE = 0.5
_LARGE_MOVE = 1.5
# How much more of the window than of the reference must be missing, or far out.
_MISSING_SHARE = 0.1
_FAR_SHARE = 0.25
# A reference may by chance lack a kind of row that is as common as this many of its rows.
_UNSEEN_ROWS = 10

# The history is an average over about so many blocks, and is used once it has the second number.
_MEMORY = 1000
_LEAST_HISTORY = 2
# A block is narrow if its values have less than this share of the reference's variance. It is confined if they and
# their scores have less than the second, and lie in the reference's range.
_NARROW = 0.5
_CONFINED = 0.3
# A block is of one class if that has the first share of it, and less than the second of the reference.
_ONE_CLASS = 0.85
_USUAL_CLASS = 0.7
# The variance allowed to every measure of a device that sees only part of the reference at a time.
_PARTIAL_WANDER = 0.12
# Where blocks' means wander by more than this share of their variance, an alarm waits, for up to so many blocks.
_WANDERING = 0.3
_MAX_PATIENCE = 48
# The first window is of every request, and so of a short time.
_FIRST_PATIENCE = 3
# A block jumps if a measure is stuck, or its mean score is this far off, or so great a share of it is bad or missing.
_JUMP = 1.0
_JUMP_SHARE = 0.3
# Traffic is steady after so many blocks with no jump. Where it comes in runs, a close look would see just one of them.
_STEADY_BLOCKS = 100
_CLOSE_BLOCKS = WINDOW + 1

# The traits of a block, for each measure: its mean score, its mean value, its variance as a share of the reference's,
# whether it varies at all, whether it is confined, and the chance that one of its rows was in the block before.
_TRAITS = 6
_MOVE, _LEVEL, _WIDTH, _VARIES, _IS_CONFINED, _TWINS = range(_TRAITS)

# What an alarm is about. A measure has at most one, the highest that applies.
NONE, LOWER, HIGHER, STUCK, MISSING, FAULT = range(6)


class Alarm(NamedTuple):
    measure: Measure
    kind: int
    # The move of its mean score, in the reference's standard deviations.
    size: float
    is_large: bool


def distribution_of(measure: Measure, values: Array) -> Distribution:
    """`values` are the reference's, in their order."""
    known = values[np.isfinite(values)]
    if not known.size:
        known = np.zeros(1)
    least, greatest = known.min(), known.max()
    resolution = measure.resolution or max((greatest - least) / 1000, abs(greatest) * 1e-5) or 1e-6
    margin = max(_FAR * (greatest - least), 4 * resolution)
    # No edge lies on a common value, which another engine's rounding would put on its other side.
    inner = np.quantile(known, _QUANTILES, method="lower") + resolution
    exact = np.array([least - margin, least - resolution, *inner, greatest + resolution, greatest + margin])
    digits = 2 - int(np.floor(np.log10(resolution)))
    edges = exact.round(digits)
    bins = _bins(values[:, None], edges[:, None, None])[:, 0]
    counts = np.bincount(bins, minlength=BINS)
    return Distribution(
        measure.name,
        tuple(float(f"{edge:.12g}") for edge in edges),
        tuple(counts.tolist()),
        float(f"{known.mean():.8g}"),
        float(f"{np.abs(known - known.mean()).mean():.3g}"),
        round(_effective_rows(_scores(counts)[bins]), 1),
        continuous=bool(np.unique(known, return_counts=True)[1].max() < 0.2 * len(known)),
    )


def _bins(values: Array, edges: Array) -> Array:
    """`values` are [rows, measures], and `edges` are [EDGES, 1, measures]."""
    return np.where(np.isfinite(values), (values > edges).sum(0, np.uint8), BINS - 1)


def _scores(counts: Array) -> Array:
    """For each bin, the normal score of the middle of its ranks. 0 for missing values."""
    known = counts[:-1]
    ranks = ((known.cumsum() - known / 2) / max(known.sum(), 1)).clip(0.015, 0.985)
    scores = np.array([*map(NormalDist().inv_cdf, ranks), 0])
    beyond = min(-NormalDist().inv_cdf(0.5 / max(known.sum(), 50)), _FAR_SCORE)
    scores[:2] = -_FAR_SCORE, -beyond
    scores[-3:-1] = beyond, _FAR_SCORE
    return scores


def _effective_rows(scores: Array) -> float:
    """As for an autoregressive process, less the correlation that chance would give."""
    centred = scores - scores.mean()
    correlation = (centred[1:] * centred[:-1]).sum() / max((centred * centred).sum(), 1e-9)
    if correlation < 2.5 / np.sqrt(len(scores)):
        return len(scores)
    return float(max(len(scores) * (1 - correlation) / (1 + correlation), 1))


class DriftDetector:
    def __init__(self, measures: Sequence[Measure], reference: Sequence[Distribution] | None) -> None:
        """With no reference, only faults are found."""
        self.measures = measures
        self.has_reference = reference is not None
        count = len(measures)
        known = reference or [Distribution("", (0,) * EDGES, (0,) * BINS, 0, 0, 1, continuous=False)] * count
        counts = np.array([each.counts for each in known])
        rows = np.array([each.effective_rows for each in known])
        self.reference_shares = shares = counts / np.maximum(counts.sum(1, keepdims=True), 1)
        self._edges = np.array([each.edges for each in known]).T[:, None].copy()
        self._mean = np.array([each.mean for each in known])
        self._spread = np.array([each.spread for each in known])
        self._offsets = np.arange(count) * BINS

        # Scores are standardised, so that over the reference they have a mean of 0 and a variance of up to 1.
        scores = np.array([_scores(each) for each in counts])
        present = np.maximum(1 - shares[:, -1], 1e-9)
        scores[:, :-1] -= ((scores * shares).sum(1) / present)[:, None]
        # A measure that hardly varies, such as the share of a rare class, may have values that were not seen.
        least_variance = np.clip(_UNSEEN_ROWS / 2 / rows * _FAR_SCORE**2, _LEAST_VARIANCE, 1)
        self._scores = scores / np.sqrt(np.maximum((scores**2 * shares).sum(1) / present, least_variance))[:, None]
        self._noise = (1 + _DOUBTED_ROWS / rows) / (rows * present) + 1 / ROWS

        def where(values: Sequence[object]) -> Array:
            return np.array([bool(value) for value in values])

        is_fault = where([each.cause in DEVICE_FAULTS for each in measures])
        self._is_judged = is_judged = ~is_fault & self.has_reference
        self._may_fail = is_fault & (self._mean < 0.05)
        self._may_rise = is_judged & where([each.higher for each in measures])
        self._may_fall = is_judged & where([each.lower for each in measures])
        self._may_miss = is_judged & where([each.subject for each in measures])
        self._may_stick = where([each.cause == "feature" for each in measures]) & where([d.continuous for d in known])
        is_output = where([each.cause in ("output", "confidence", "class mix", "detections") for each in measures])
        self._is_class = where([each.label is not None for each in measures]) & (self._mean < _USUAL_CLASS)
        self._is_pattern = where([each.cause == "pattern" for each in measures])
        is_plain_input = is_judged & ~is_output & ~self._is_pattern
        self._varied_inputs = np.flatnonzero(is_plain_input & where([each.continuous for each in known]))
        self._resolution = np.array([each.resolution for each in measures])
        missing = shares[:, -1]
        chance = _RAISE * np.sqrt(missing * (1 - missing) * (1 / rows + 1 / ROWS))
        self._missing_limit = missing + np.clip(_UNSEEN_ROWS / rows, _MISSING_SHARE, 0.9) + chance
        self._far_limit = np.clip(_UNSEEN_ROWS / rows, _FAR_SHARE, 0.9)
        # A class that the reference happens to lack is no stranger than the others.
        self._far_limit[self._is_class] = np.inf

        self._last_keys = np.full(BLOCK, np.nan)

        # All else that changes is in this one array, so that another worker can carry on from it.
        shapes = [(3,), (2,), (WINDOW, count, BINS), (WINDOW, _TRAITS, count), (_TRAITS + 3, count), (3, count)]
        ends = np.cumsum([np.prod(shape) for shape in shapes])
        self.state = np.zeros(ends[-1])
        parts = [part.reshape(shape) for part, shape in zip(np.split(self.state, ends[:-1]), shapes, strict=True)]
        # Blocks seen, blocks in the history, and blocks still to keep out of it.
        self._counters = parts[0]
        # Blocks still to look at closely, and blocks until the traffic counts as steady.
        self._countdowns = parts[1]
        # Of each block in the window: the share in each bin, and its traits.
        self._shares = parts[2]
        self._blocks = parts[3]
        self._moves = self._blocks[:, _MOVE]
        self._levels = self._blocks[:, _LEVEL]
        # Averages of earlier blocks' traits, and of three things more.
        self._history = parts[4]
        # The alarm that is up, the blocks on end with grounds for one, and the history's latest moves, smoothed.
        self._raised, self._streaks, self._smoothed = parts[5]

    @property
    def rows(self) -> int:
        """In the window."""
        return min(int(self._counters[0]), WINDOW) * BLOCK

    @property
    def is_starting(self) -> bool:
        """It has too few rows, or has had its doubts from the first."""
        return self.rows < ROWS or (not self._counters[1] and bool(self._streaks.any()) and not self.has_alarm)

    @property
    def wants_every_request(self) -> bool:
        return self.rows < ROWS or bool(self._countdowns[0])

    @property
    def has_alarm(self) -> bool:
        return bool(self._raised.any())

    @property
    def field_shares(self) -> Array:
        return np.asarray(self._shares.mean(0))

    @property
    def field_means(self) -> Array:
        return np.asarray(self._levels.mean(0))

    def add(self, values: Array) -> bool:
        """One block, as [BLOCK, measures]. Returns whether the alarms have changed."""
        counters = self._counters
        place = int(counters[0]) % WINDOW
        leaving = self._blocks[place].copy()
        self._summarise(values, place)
        self._notice_jump(self._blocks[place], self._shares[place])
        counters[0] += 1
        if counters[0] < WINDOW:
            return False
        before = self._raised.copy()
        self._judge()
        if self._streaks.any():
            # What is in the window now may not be how this device's traffic usually is.
            counters[2] = WINDOW if self.has_alarm else counters[2]
        elif counters[2]:
            counters[2] -= 1
        elif counters[0] > WINDOW:
            self._learn(leaving)
        return bool((before != self._raised).any())

    def alarms(self) -> list[Alarm]:
        """In the order of the measures."""
        moves = np.abs(self._moves.mean(0))
        far = self.field_shares[:, [0, -2]].sum(1)
        return [
            Alarm(self.measures[at], int(self._raised[at]), moves[at], bool(moves[at] > _LARGE_MOVE or far[at] > 0.5))
            for at in np.flatnonzero(self._raised).tolist()
        ]

    def _summarise(self, values: Array, place: int) -> None:
        bins = _bins(values, self._edges)
        shares = np.bincount((bins + self._offsets).ravel(), minlength=self._scores.size).reshape(-1, BINS) / BLOCK
        self._shares[place] = shares
        block = self._blocks[place]
        weighted = shares * self._scores
        block[_MOVE] = weighted.sum(1) / np.maximum(1 - shares[:, -1], 0.5)
        known = np.where(np.abs(values) < 1e100, values, self._mean)
        # Taken from the first row, so that a constant has its exact value and no width at all.
        changes = known - known[0]
        change = changes.sum(0) / BLOCK
        block[_LEVEL] = known[0] + change
        spread = np.abs(changes - change).sum(0) / BLOCK
        block[_WIDTH] = np.where(self._spread > 0, np.minimum((spread / self._spread) ** 2, 2), 1)
        block[_VARIES] = spread > 0
        is_inside = shares[:, 2:-3].sum(1) > 0.75
        score_variance = (weighted * self._scores).sum(1) - block[_MOVE] ** 2
        is_narrow = is_inside & (np.maximum(score_variance, block[_WIDTH]) < _CONFINED)
        block[_IS_CONFINED] = np.where(self._is_class, block[_LEVEL] > _ONE_CLASS, is_narrow)
        keys = known[:, self._varied_inputs].sum(1)
        block[_TWINS] = (keys[:, None] == self._last_keys).sum() / BLOCK**2 if (keys != keys[0]).any() else 0
        self._last_keys = keys

    def _notice_jump(self, block: Array, shares: Array) -> None:
        close, unsteady = np.maximum(self._countdowns - 1, 0)
        has_moved = self._is_judged & (np.abs(block[_MOVE]) > _JUMP)
        has_failed = self._may_fail & (block[_LEVEL] > _JUMP_SHARE)
        has_failed |= self._may_miss & (shares[:, -1] > self._missing_limit + _JUMP_SHARE)
        has_failed |= self._may_stick & (block[_VARIES] == 0)
        if self.has_alarm:
            # That jump was a real change, and says nothing of how this device's traffic usually is.
            unsteady = 0
        elif (has_moved | has_failed).any():
            if self.rows and not unsteady:
                close = _CLOSE_BLOCKS
            unsteady = _STEADY_BLOCKS
        self._countdowns[:] = close, unsteady

    def _learn(self, block: Array) -> None:
        self._counters[1] += 1
        move = block[_MOVE]
        # This weight makes it as steady as the mean of a window.
        self._smoothed += (move - self._smoothed) * max(2 / (WINDOW + 1), 1 / self._counters[1])
        latest = np.vstack([block, move**2, self._smoothed**2, np.full(len(move), self._is_partial(block))])
        self._history += (latest - self._history) / min(self._counters[1], _MEMORY)

    def _judge(self) -> None:
        raised = self._raised
        moves = self._moves
        window = self._blocks.sum(0) / WINDOW
        move = window[_MOVE]
        shares = self._shares.sum(0) / WINDOW
        is_fault = self._may_fail & (self._levels.min(0) > 0.97)
        is_odd = (np.abs(move) > _LEAST_MOVE) | (shares[:, [0, -2, -1]].max(1) > _MISSING_SHARE) | (raised > 0)
        if not (is_fault | (is_odd & self._is_judged) | (self._may_stick & (window[_VARIES] == 0))).any():
            # This is the usual case, and spares most of the work.
            raised[:] = self._streaks[:] = 0
            return
        least_shares = self._shares.min(0)
        wander, patience = self._allowances(window)

        # A few inputs that are sent over and over, as by a test, are worth only as many rows as they are.
        noise = self._noise + np.maximum(window[_TWINS] - 1 / ROWS, 0)
        # A class that the reference has too little of by chance also seems to vary too little. So, as in a test of two
        # proportions, its variance is that of the reference and the window together.
        pooled = (1 + (shares * self._scores**2).sum(1)) / 2 - move**2 / 4
        noise = noise * np.where(self._is_class, np.maximum(pooled, 1), 1)
        # An alarm that is up needs less to keep it so, or it would come and go.
        needed = np.where(raised, _KEEP * np.sqrt(noise), _RAISE * np.sqrt(noise + wander))
        has_moved = (np.abs(move) > np.maximum(needed, _LEAST_MOVE)) & (moves * move > move**2 / 4).all(0)
        has_moved &= np.abs(window[_LEVEL] - self._mean) > 2 * self._resolution
        leniency = np.where(raised, 0.5, 1)

        def often(column: int, limit: Array) -> Array:
            return np.asarray((shares[:, column] > limit * leniency) & (least_shares[:, column] > 0))

        found = np.zeros(len(move))
        found[self._may_fall & ((has_moved & (move < 0)) | often(0, self._far_limit))] = LOWER
        found[self._may_rise & ((has_moved & (move > 0)) | often(-2, self._far_limit))] = HIGHER
        is_constant = (window[_VARIES] == 0) & (self._levels == self._levels[0]).all(0)
        used_to_vary = self._history[_VARIES] > 0.99
        found[self._may_stick & is_constant & (used_to_vary | (window[_LEVEL] == 0))] = STUCK
        found[self._may_miss & often(-1, self._missing_limit)] = MISSING
        found[is_fault] = FAULT

        self._streaks[:] = np.where(found, self._streaks + 1, 0)
        raised[:] = found * (is_fault | (raised > 0) | (self._streaks > patience))

    def _allowances(self, window: Array) -> tuple[Array, Array]:
        """With nothing wrong: the variance of a window's mean score beyond chance, and the blocks that a move lasts."""
        inputs = self._varied_inputs
        between = ((self._moves - window[_MOVE]) ** 2).sum(0) / (WINDOW - 1) - 1.5 / BLOCK
        # Some readings that do not vary at all, among others that do, are stuck and not still.
        varies = window[_VARIES, inputs]
        is_still = 2 * (window[_IS_CONFINED, inputs] * (varies if varies.any() else 1)).sum() > len(inputs)
        learnt = self._counters[1]
        if learnt >= _LEAST_HISTORY:
            usual = self._history
            squares, smoothed_squares, partial = usual[_TRAITS:]
            between = squares - usual[_MOVE] ** 2 - 1.5 / BLOCK
            # Only a long history can show that blocks' moves cancel out within a window.
            trust = learnt / (learnt + 4 * WINDOW)
            wander = trust * (smoothed_squares - usual[_MOVE] ** 2 - 1.5 / ROWS) + (1 - trust) * between
            partiality = min(3 * partial[0], 1)
        else:
            usual = window
            wander = between
            has_one_class = self._blocks[:, _IS_CONFINED, self._is_class].any()
            partiality = float(has_one_class or (window[_IS_CONFINED, inputs] * varies > 0.4).any())
        # If blocks are narrower than the reference, the rest of its variance lies between them.
        narrowness = np.where(self._is_pattern, 0, 1 - usual[_WIDTH] / _NARROW)
        for_all = 1 if is_still else np.where(self._is_class, partiality, _PARTIAL_WANDER * partiality)
        wander = np.maximum(np.maximum(wander, narrowness), for_all)

        common = between[inputs].clip(0, 1).mean() if inputs.size else 0
        slowness = 1 if is_still else np.maximum(common, between * partiality)
        patience = _MAX_PATIENCE * np.clip((slowness - _WANDERING) / (1 - _WANDERING), 0, 1)
        return wander, np.maximum(patience, _FIRST_PATIENCE if self._counters[0] < 2 * WINDOW else 0)

    def _is_partial(self, block: Array) -> bool:
        """Whether it is of one part of the reference: a single class, or a short stretch of some input's range."""
        is_confined = block[_IS_CONFINED] * block[_VARIES]
        return bool(is_confined[self._varied_inputs].any() or block[_IS_CONFINED, self._is_class].any())
