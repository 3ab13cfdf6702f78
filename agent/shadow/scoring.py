"""Adds up a shadow trial's comparisons, and says when its terms hold or fail. It does no I/O and reads no clock.

Agreement is counted for each output over different inputs, so a caller who repeats one input cannot decide a trial. A
`min_agreement` that the release states is exact. The default is lenient where the evidence is thin: an output that
falls short by only one or two inputs is doubtful, and the trial then runs longer before it fails on that.

Truth outranks agreement, but comes later than the requests. So a trial that would fail on agreement alone waits if the
live version has drifted, or if this model's callers give feedback. The second wait has an end. The first lasts until
truth comes, since disagreeing with a version that may be broken shows nothing, unless `on_timeout` says otherwise.
"""

import math
from collections import deque
from dataclasses import dataclass
from statistics import median

from msgspec.structs import replace

from agent.feedback.paired import lead_in, paired_in_words
from agent.shadow.plans import Comparison
from model_contracts.shadow import Agreement, Evidence, Measure, PairedTruth, ShadowConfig

MIN_AGREEMENT = 0.8
# With fewer inputs than this against it, a trial runs this many times as long in the hope of other inputs.
_FEW_MISSES = 3
_EXTENSION = 5
# Feedback may take days, so it is waited for through this many timeouts.
_TRUTH_TIMEOUTS = 7
# Truth that is coming in is waited for until it has paused for this long, even if the versions agree.
TRUTH_LULL_SECONDS = 10
# Truth cannot pass a version that gave no answer to more than this share of requests.
_MAX_ERRORS = 0.2
_KEYS_KEPT = 20_000
_TIMES_KEPT = 1000
_ROUNDING = 1e-9
_WORDS = {"label": "the same top label", "overlap": "enough overlap", "distance": "values near enough"}


@dataclass(frozen=True)
class Verdict:
    passed: bool
    reason: str


@dataclass(frozen=True)
class TruthOutlook:
    so_far: PairedTruth = PairedTruth()  # noqa: RUF009 (it is frozen)
    # The model's answers can be scored at all, and it has had feedback on this device.
    is_possible: bool = False
    is_usual: bool = False
    # Seconds since any came for this trial.
    quiet: float = math.inf


class TrialScore:
    def __init__(self, terms: ShadowConfig, so_far: Evidence) -> None:
        self.requests = so_far.requests
        self.errors = so_far.errors
        self.drifted = so_far.drifted
        self.truth = TruthOutlook(so_far.truth or PairedTruth())
        self.waiting = so_far.waiting
        self._terms = terms
        self._so_far = so_far
        self._agreement = {(each.signature, each.output): each for each in so_far.agreement}
        self._keys: set[bytes] = set()
        self._times: deque[tuple[float, float]] = deque(maxlen=_TIMES_KEPT)

    def add_times(self, live: float, shadow: float) -> None:
        self._times.append((live, shadow))

    def add(self, signature: str, comparison: Comparison) -> list[int]:
        """Returns the places in `comparison` of inputs that are new and disagree."""
        outputs = {name: output for name, output in comparison.outputs.items() if output.measure != "ignore"}
        if not outputs or any(output.has_evidence for output in outputs.values()):
            self.requests += 1
        missed = []
        for place, key in enumerate(comparison.keys):
            if not self._is_new_input(signature.encode() + key):
                continue
            for name, output in outputs.items():
                self._count(signature, name, output.measure, agrees=output.agrees[place])
            if any(output.agrees[place] is False for output in outputs.values()):
                missed.append(place)
        return missed

    def evidence(self, seconds: float, quiet: float = 0) -> Evidence:
        live_ms = self._so_far.live_ms
        shadow_ms = self._so_far.shadow_ms
        if self._times:
            live_ms = round(1000 * median(live for live, _ in self._times), 3)
            shadow_ms = round(1000 * median(shadow for _, shadow in self._times), 3)
        agreement = tuple(self._agreement.values())
        found = Evidence(self.requests, self.errors, round(seconds, 1), agreement, live_ms, shadow_ms, round(quiet, 1))
        truth = self.truth.so_far if self.truth.so_far.size else None
        return replace(found, truth=truth, drifted=self.drifted, waiting=self.waiting)

    def verdict(self, seconds: float, quiet: float = 0) -> Verdict | None:
        """None while the trial is to go on. `quiet` is the seconds since a request last came."""
        self.waiting = None
        by_agreement = self._by_agreement(seconds, quiet)
        if by_agreement is None and self.requests < self._terms.min_count:
            return None
        agrees = by_agreement is not None and by_agreement.passed
        if by_truth := self._by_truth(agrees=agrees, is_late=seconds >= self._terms.timeout):
            return by_truth
        if by_agreement is None or by_agreement.passed:
            is_coming = self.truth.quiet < TRUTH_LULL_SECONDS and seconds < self._terms.timeout
            return None if is_coming else by_agreement
        if self.requests < self._terms.min_count and self._terms.on_timeout == "reject":
            return by_agreement
        return self._on_disagreement(by_agreement, seconds)

    def _by_truth(self, *, agrees: bool, is_late: bool) -> Verdict | None:
        truth = self.truth.so_far
        if not truth.size:
            return None
        lead = lead_in(truth)
        if lead.is_surely_behind:
            figures = paired_in_words(truth)
            return Verdict(False, f"In shadow it did worse than the live version, beyond chance: {figures}.")
        # One that differs much and is a little behind may be worse, which more truth would show.
        needs_more = lead.is_behind and not agrees and not is_late
        is_enough = truth.size >= self._terms.min_count * (_EXTENSION if needs_more else 1)
        if (lead.is_surely_ahead or is_enough) and self.errors <= _MAX_ERRORS * self.requests:
            return Verdict(True, f"By feedback, {paired_in_words(truth)}.")
        return None

    def _on_disagreement(self, failure: Verdict, seconds: float) -> Verdict | None:
        """With too little truth to decide."""
        terms = self._terms
        truth = self.truth
        timed_out = seconds >= terms.timeout
        if self.errors > _MAX_ERRORS * self.requests or (timed_out and terms.on_timeout == "reject"):
            return failure
        if self.drifted and timed_out and terms.on_timeout == "accept":
            return Verdict(
                True, "It disagrees with a live version that has drifted, and shadow.on_timeout is 'accept'."
            )
        awaits_truth = truth.is_possible and truth.is_usual and seconds < _TRUTH_TIMEOUTS * terms.timeout
        if not (self.drifted or awaits_truth):
            return failure
        why = "whose inputs have drifted, so it may be the better one" if self.drifted else "and truth has yet to come"
        settles = "Pin it, or publish it with --no-shadow, once you know it to be better."
        if truth.is_possible:
            wanted = terms.min_count * (_EXTENSION if truth.so_far.size >= terms.min_count else 1)
            settles = (
                f"Feedback on {wanted} inputs that it was tried on would settle it, and {truth.so_far.size} have had "
                "that. Or pin it, or publish it with --no-shadow."
            )
        self.waiting = f"It disagrees with the live version, {why}. {settles}"
        return None

    def _by_agreement(self, seconds: float, quiet: float) -> Verdict | None:
        timed_out = seconds >= self._terms.timeout
        short = [each for each in self._agreement.values() if not self._holds(each)]
        failed = [each for each in short if not self._is_doubtful(each)]
        if self.requests >= self._terms.min_count:
            return self._failure(failed[0]) if failed else self._on_enough_requests(short, timed_out=timed_out)
        has_traffic = quiet < self._terms.timeout
        return self._on_timeout(short, failed, has_traffic=has_traffic) if timed_out else None

    def _on_enough_requests(self, doubtful: list[Agreement], *, timed_out: bool) -> Verdict | None:
        # One odd input on a signature that is hardly used does not outweigh the rest.
        most_inputs = max((each.inputs for each in self._agreement.values() if each not in doubtful), default=0)
        if all(each.inputs < most_inputs for each in doubtful):
            return Verdict(True, f"Its terms held over {self.requests} requests.")
        if timed_out or self.requests >= _EXTENSION * self._terms.min_count:
            return self._failure(doubtful[0])
        return None

    def _on_timeout(self, short: list[Agreement], failed: list[Agreement], *, has_traffic: bool) -> Verdict | None:
        terms = self._terms
        # Slow traffic is worth waiting for. With none, the device would stay on the old version for ever.
        if terms.on_timeout == "wait" and has_traffic:
            return None
        few = f"Only {self.requests} of {terms.min_count} requests came in {terms.timeout:g} s"
        if terms.on_timeout == "reject":
            return Verdict(False, f"In shadow it had too little traffic. {few}, and shadow.on_timeout is 'reject'.")
        if failed:
            return self._failure(failed[0])
        if short or self.errors > self.requests:
            # Too little to reject it on, but nothing to accept it on either.
            return None
        why = "no more are coming" if terms.on_timeout == "wait" else "shadow.on_timeout is 'accept'"
        return Verdict(True, f"{few}, and {why}.")

    def _is_new_input(self, key: bytes) -> bool:
        if key in self._keys:
            return False
        if len(self._keys) < _KEYS_KEPT:
            self._keys.add(key)
        return True

    def _count(self, signature: str, output: str, measure: Measure, *, agrees: bool | None) -> None:
        if agrees is None:
            return
        old = self._agreement.get((signature, output)) or Agreement(signature, output, measure, 0, 0)
        self._agreement[signature, output] = replace(old, inputs=old.inputs + 1, agreed=old.agreed + int(agrees))

    def _stated_minimum(self, agreement: Agreement) -> float | None:
        own = self._terms.of_output(agreement.output).min_agreement
        return self._terms.min_agreement if own is None else own

    def _holds(self, agreement: Agreement) -> bool:
        stated = self._stated_minimum(agreement)
        if stated is not None:
            return agreement.agreed >= stated * agreement.inputs - _ROUNDING
        needed = math.ceil(MIN_AGREEMENT * agreement.inputs - _ROUNDING)
        # Among a few inputs that mostly agree, one that differs is chance.
        if agreement.inputs < ShadowConfig().min_count and 2 * agreement.agreed > agreement.inputs:
            needed -= 1
        return agreement.agreed >= needed

    def _is_doubtful(self, agreement: Agreement) -> bool:
        return self._stated_minimum(agreement) is None and agreement.inputs - agreement.agreed < _FEW_MISSES

    def _failure(self, agreement: Agreement) -> Verdict:
        stated = self._stated_minimum(agreement)
        needed = MIN_AGREEMENT if stated is None else stated
        return Verdict(
            False,
            f"In shadow it disagreed with the live version: {agreement.output!r} had {_WORDS[agreement.measure]} for "
            f"{agreement.agreed} of {agreement.inputs} different inputs ({agreement.agreed / agreement.inputs:.1%}), "
            f"and needs {needed * 100:g}%. If that is expected, change [shadow] in model.toml.",
        )
