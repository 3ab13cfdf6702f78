"""One shadow trial: copies of the live version's requests go to the new one, until its terms hold or fail.

The trial is a request observer, so it sees a request only after the caller has been answered, and nothing that it does
can change an answer. It keeps the copies in a bounded queue. While that is full it asks for none, so a new version that
is slow costs a longer trial and no memory.

Usually each copy is replayed as soon as it comes. With `swap = "stop-first"` there is no room for two workers, so
copies are gathered, and then replayed together while the live worker is paused and callers wait.

The trial fails if the new version crashes, raises or gives NaN on a request that the live one answered, or if `scoring`
finds it less accurate, or that the answers disagree. A fault of the device only interrupts it, and it resumes from its
`evidence`.
"""

import asyncio
import math
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace

from agent.errors import InvalidInput, ModelFailure, ReleaseFault, TooLarge
from agent.feedback.truth import Truth
from agent.ipc.frames import Frame, Reply, Tensors, size_of
from agent.pool.calls import WorkerCall
from agent.serving.observers import ObservedRequest
from agent.serving.version import ServedVersion
from agent.shadow.answers import AnswerPairs
from agent.shadow.plans import ComparisonPlan
from agent.shadow.scoring import TRUTH_LULL_SECONDS, TrialScore, TruthOutlook, Verdict
from agent.shadow.sequences import ReplayedStates
from agent.shadow.worker import ShadowWorker
from model_contracts.shadow import Evidence, ShadowConfig

MAX_QUEUED = 128
_MAX_QUEUED_BYTES = 32 << 20
# Between requests, since handing them on takes the supervisor's time, which is not at idle priority.
_PACE_SECONDS = 0.02
# With stop-first: the most requests and the most work in one pause, and the longest that a request is kept for one.
_MAX_GATHERED = 1024
_MAX_PAUSE_SECONDS = 5
_MAX_GATHER_SECONDS = 3600
# With no request, it still looks this often whether gathered ones are due.
_RECHECK_SECONDS = 600
# A trial that waits may do so for days. Once it has replayed so many requests, it rests after each round, so that it
# wears neither the processor nor the flash. With stop-first, a round holds up callers.
_EAGER_REQUESTS = 5000
_REST_SECONDS = 10
_EAGER_PAUSES = 5
# Traffic has stopped when no request has come for this long.
_LULL_SECONDS = 3

# Told the request, the new version's outputs, and the rows that differ (none if it has no rows).
OnDisagreement = Callable[[ObservedRequest, Tensors, list[int]], None]


class ShadowTrial:
    def __init__(
        self,
        served: ServedVersion,
        shadow_worker: ShadowWorker,
        plans: dict[str, ComparisonPlan],
        terms: ShadowConfig,
        so_far: Evidence,
        on_disagreement: OnDisagreement,
        *,
        stop_first: bool,
        pairs: AnswerPairs | None = None,
    ) -> None:
        """With `pairs`, the answers are kept in the live version's ledger, to be held against truth."""
        self.share = terms.share
        self._served = served
        self._shadow_worker = shadow_worker
        self._plans = plans
        self._terms = terms
        self._on_disagreement = on_disagreement
        self._stop_first = stop_first
        self._score = TrialScore(terms, so_far)
        self._pairs = pairs
        self._ledger = served.ledger if pairs else None
        self._truth_at = -math.inf
        self._queue: deque[ObservedRequest] = deque()
        self._live_states = ReplayedStates()
        self._new_states = ReplayedStates()
        self._arrived = asyncio.Event()
        self._replaying = False
        now = time.monotonic()
        self._active_at = now
        self._arrived_at = now - so_far.quiet
        self._replayed_at = now
        self._began_at = now - so_far.seconds
        self._deadline = self._began_at + terms.timeout
        # A trial that resumes must go on measuring as it began.
        for agreement in so_far.agreement:
            if agreement.signature in plans:
                plans[agreement.signature].set_measure(agreement.output, agreement.measure)

    @property
    def evidence(self) -> Evidence:
        now = time.monotonic()
        return self._score.evidence(now - self._began_at, quiet=now - self._arrived_at)

    @property
    def is_moving(self) -> bool:
        """Requests or truth are coming, so its verdict is worth waiting for."""
        now = time.monotonic()
        if now - self._truth_at < TRUTH_LULL_SECONDS + 1:
            return True
        return not self._score.waiting and (self._replaying or now - self._active_at < _LULL_SECONDS)

    def is_late(self, evidence: Evidence) -> bool:
        """Whether more time would change nothing."""
        awaits_truth = evidence.waiting and not evidence.drifted
        return min(evidence.seconds, evidence.quiet) >= self._terms.timeout and not awaits_truth

    async def run(self) -> Verdict:
        """Raises FieldmodelError, but not ReleaseFault, if the device cannot go on with it for now."""
        try:
            if self._ledger and self._pairs:
                # First, so that no request is missed while the disk is read.
                self._subscribe()
                self._ledger.listeners.add(self._on_truth)
                await self._ledger.begin_trial(self._served.release, self._pairs.release)
            while (verdict := self._verdict()) is None:
                self._subscribe()
                if self._replay_is_due():
                    await self._replay()
                else:
                    await self._wait_for_request()
            return verdict
        except ReleaseFault as fault:
            self._score.errors += 1
            return Verdict(False, f"In shadow it failed on a request that the live version answers. {fault}")
        finally:
            self._served.unsubscribe(self)
            if self._ledger:
                self._ledger.listeners.discard(self._on_truth)
            await asyncio.shield(self._shadow_worker.close())

    def _on_truth(self, _serial: int, _rows: dict[int, Truth]) -> None:
        self._arrived.set()

    def _verdict(self) -> Verdict | None:
        self._score.drifted |= self._served.has_drifted
        if ledger := self._ledger:
            so_far = ledger.pairs.totals
            if so_far.size > self._score.truth.so_far.size:
                self._truth_at = time.monotonic()
            quiet = time.monotonic() - self._truth_at
            is_possible = bool(so_far.size or ledger.pairs.waiting)
            self._score.truth = TruthOutlook(so_far, is_possible, ledger.has_feedback, quiet)
        # Traffic is not too little while some of it is still to be compared.
        if self._replay_is_due() and self._score.requests < self._terms.min_count:
            return None
        now = time.monotonic()
        return self._score.verdict(now - self._began_at, quiet=now - self._arrived_at)

    # Gathering requests

    def observe(self, request: ObservedRequest) -> None:
        if request.signature in self._plans and not self._is_full():
            self._active_at = time.monotonic()
            self._arrived_at = self._active_at
            self._queue.append(request)
            self._arrived.set()
            self._subscribe()

    def _subscribe(self) -> None:
        # The live worker need not even copy what would be dropped.
        self.share = 0 if self._is_full() else self._terms.share
        self._served.subscribe(self)

    def _rest_left(self) -> float:
        eager = _EAGER_PAUSES * self._terms.min_count if self._stop_first else _EAGER_REQUESTS
        if not self._score.waiting or self._score.requests < eager:
            return 0
        rest = _MAX_GATHER_SECONDS if self._stop_first else _REST_SECONDS
        return max(self._replayed_at + rest - time.monotonic(), 0)

    def _is_full(self) -> bool:
        if self._rest_left():
            return True
        size = sum(size_of(request.inputs) + size_of(request.outputs) for request in self._queue)
        if size >= _MAX_QUEUED_BYTES:
            return True
        if not self._stop_first:
            return len(self._queue) >= MAX_QUEUED
        # A trial that is extended past `min_count` gathers as many again.
        missing = self._terms.min_count - self._score.requests % self._terms.min_count
        seconds = sum(request.seconds for request in self._queue)
        return len(self._queue) >= min(missing, _MAX_GATHERED) or seconds >= _MAX_PAUSE_SECONDS

    async def _wait_for_request(self) -> None:
        self._arrived.clear()
        now = time.monotonic()
        waits = (self._deadline - now, self._truth_at + TRUTH_LULL_SECONDS - now, self._rest_left())
        recheck = min(self._terms.timeout, _RECHECK_SECONDS)
        with suppress(TimeoutError):
            await asyncio.wait_for(self._arrived.wait(), min([recheck, *(wait for wait in waits if wait > 0)]))

    # Replaying them

    def _replay_is_due(self) -> bool:
        if not self._queue:
            return False
        if not self._stop_first or self._is_full():
            return True
        now = time.monotonic()
        just_timed_out = self._replayed_at < self._deadline <= now
        return just_timed_out or now - self._replayed_at > _MAX_GATHER_SECONDS

    async def _replay(self) -> None:
        self._replaying = True
        if self._stop_first:
            gathered = list(self._queue)
            self._queue.clear()
            requests = await self._with_live_answers(gathered)
            answers = await self._answer_in_pause(requests)
        else:
            requests = await self._with_live_answers([self._queue.popleft()])
            answers = [await self._answer(request) for request in requests]
        for request, answer in zip(requests, answers, strict=True):
            await self._compare(request, answer)
            await asyncio.sleep(_PACE_SECONDS)
        self._replaying = False
        self._replayed_at = time.monotonic()
        # A full queue took no requests meanwhile, which is no sign that traffic has stopped.
        self._active_at = max(self._active_at, self._replayed_at - _LULL_SECONDS / 2)

    async def _with_live_answers(self, requests: list[ObservedRequest]) -> list[ObservedRequest]:
        """A stream's steps are run again on the live version: see `sequences`. Any that it fails are left out."""
        answered = []
        for request in requests:
            if request.sample is None:
                answered.append(request)
                continue
            call = WorkerCall(request.signature, self._live_states.inputs_of(request), bulk=True)
            with suppress(ModelFailure):
                reply, tensors = await self._served.pool.run(call)
                if not reply.error and not reply.suspect:
                    answered.append(replace(request, outputs=self._live_states.outputs_of(request, tensors)))
        return answered

    async def _answer_in_pause(self, requests: list[ObservedRequest]) -> list[Frame[Reply]]:
        async with self._served.pool.paused():
            try:
                return [await self._answer(request) for request in requests]
            finally:
                await self._shadow_worker.stop_worker()

    async def _answer(self, request: ObservedRequest) -> Frame[Reply]:
        with_state = replace(request, inputs=self._new_states.inputs_of(request))
        reply, tensors = await self._shadow_worker.answer(self._plans[request.signature].signature, with_state)
        if reply.suspect:
            raise ReleaseFault(reply.suspect)
        return Frame(reply, dict(self._new_states.outputs_of(request, tensors)))

    async def _compare(self, request: ObservedRequest, answer: Frame[Reply]) -> None:
        plan = self._plans[request.signature]
        error = answer.header.error
        if error is None:
            self._score.add_times(request.seconds, answer.header.seconds)
        else:
            self._score.errors += 1
            # To refuse what the live version takes is to disagree. Any other error was excused by the worker.
            if error.code not in (InvalidInput.code, TooLarge.code):
                return
        try:
            comparison = await self._shadow_worker.compare(plan, request, answer.tensors)
        except TooLarge:
            return
        plan.learn_from(comparison)
        if self._ledger and self._pairs:
            replayed = self._pairs.of(request, answer.tensors, comparison)
            if replayed:
                await self._ledger.add_replayed(replayed)
        missed = self._score.add(request.signature, comparison)
        if missed:
            rows = [comparison.rows[place] for place in missed] if comparison.rows else []
            self._on_disagreement(request, answer.tensors, rows)
