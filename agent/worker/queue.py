"""The worker's one queue. Every request passes through it, whether it came on a lane or from the supervisor.

There is no I/O here. The worker's loop reads whatever has arrived, calls `turn` once, and reads again. A turn lasts
about `SLICE_SECONDS`, or one run of the engine if that is longer. These rules hold:

- No batching delay. An idle worker runs a request at once, and only requests that have already queued are merged,
  where that has proved quicker.
- Small requests go first, and large ones advance a slice at a time. After each such slice the small ones get a bounded
  share of the time, so neither kind can starve the other.
- An answer depends on its request alone. Requests share a run only if the build shows that their rows are independent.
  If a shared run fails, each is run again alone, so that only the bad one fails.
- A request that runs out of memory is tried once more, after room has been made.
- A job's `done` is called exactly once, unless the job is cancelled.
- While a request's input is being worked on, and only then, `WorkerStatus.ticket` names it. If the worker dies, that
  tells the supervisor whose input to suspect.

The engine pushes everything else out of the processor's caches, so a Python call here costs several times what it does
in a tight loop. So a lone small request passes through few of them, and reads the clock only twice.
"""

from collections import deque
from collections.abc import Callable
from contextlib import nullcontext
from itertools import islice
from random import random
from time import perf_counter
from typing import Protocol

from agent.engines.batching import SLICE_SECONDS, Arrays, Run, can_merge
from agent.host.memory import GrowthLimit
from agent.ipc.lane import MAX_MESSAGE
from agent.ipc.worker_status import IDLE, MERGED, WorkerStatus
from agent.worker.model import Model, ModelAnswer, Task

_SMALL_ROW_BYTES = 1 << 20
# A larger request may lie in its client's memory, and be written over as soon as it has its answer.
_OWN_MEMORY_BYTES = MAX_MESSAGE // 2
# Each holds a decoded piece, so only this many large requests are under way at once.
_INTERLEAVED = 4
# After a slice of a large request, small ones may have this many times as long.
_SMALL_SHARE = 3
_SMALL_SHARE_OF_BULK = 20
# A request that looked small counts as large once it has taken this long.
_SMALL_SECONDS = 0.1
# How far down the queue to look for requests to merge.
_LOOKAHEAD = 128
# A job starts no further step after this long, since that step may itself take a whole slice.
_TURN_SECONDS = SLICE_SECONDS / 2

Outcome = ModelAnswer | Exception


class TrafficWatcher(Protocol):
    """`agent.worker.drift.watcher.DriftWatcher` is the one there is."""

    # Of the answered requests, to show to `sketch`.
    share: float

    def sketch(self, task: Task, answer: ModelAnswer) -> None: ...

    def digest(self) -> None: ...


class QueueJob:
    """One request. Once it is done it may be added again, and then reads its tensors afresh."""

    __slots__ = ("alone", "bulk", "done", "is_over", "is_retry", "run", "seconds", "task", "ticket")

    def __init__(
        self,
        ticket: int,
        task: Task,
        done: Callable[["QueueJob", Outcome], None],
        *,
        alone: bool = False,
        bulk: bool = False,
    ) -> None:
        """`alone`: merge it with no other. `bulk`: others go first."""
        self.ticket = ticket
        self.task = task
        self.done = done
        self.alone = alone
        self.bulk = bulk
        # Spent on it, and not on waiting.
        self.seconds = 0.0
        self.is_over = False
        self.is_retry = False
        # The run whose outputs it waits for.
        self.run: Run | None = None


class RequestQueue:
    def __init__(self, model: Model, status: WorkerStatus, limit: GrowthLimit | None = None) -> None:
        self._model = model
        self._limit = limit
        self._status = status
        self._small: deque[QueueJob] = deque()
        self._large: deque[QueueJob] = deque()
        self._owed_to_small = 0.0
        # Only the live version's worker has one.
        self.watcher: TrafficWatcher | None = None

    def __len__(self) -> int:
        return len(self._small) + len(self._large)

    def add(self, job: QueueJob) -> None:
        task = job.task
        job.seconds = 0.0
        job.is_over = False
        job.run = task.start()
        fits_one_run = task.rows == 1 or task.rows <= self._model.batcher.rows_at_once(task.graph_signature)
        if fits_one_run and task.size <= task.rows * _SMALL_ROW_BYTES and not job.bulk:
            self._small.append(job)
        else:
            self._large.append(job)

    def cancel(self, job: QueueJob) -> None:
        for jobs in (self._small, self._large):
            if job in jobs:
                jobs.remove(job)
        job.is_over = True
        job.run = None
        self._status.queued = len(self)

    def turn(self) -> bool:
        """Do one short piece of work, if there is any. Returns whether there is more."""
        small = self._small
        large = self._large
        status = self._status
        waiting = len(small) + len(large)
        if waiting == 0:
            return False
        status.queued = waiting - 1
        if self._owed_to_small > 0 and small:
            started = perf_counter()
            self._serve_small()
            self._owed_to_small -= perf_counter() - started
        elif large:
            self._serve_large()
        else:
            self._serve_small()
        waiting = len(small) + len(large)
        status.queued = waiting
        status.beats += 1
        return waiting > 0

    def _serve_small(self) -> None:
        first = self._small.popleft()
        # Whatever a merged run left unfinished, as when it failed, goes on alone here.
        for job in self._merge(first) if self._small else (first,):
            if self._advance(job, _TURN_SECONDS):
                (self._small if job.seconds < _SMALL_SECONDS else self._large).append(job)

    def _serve_large(self) -> None:
        started = perf_counter()
        job = self._large.popleft()
        if self._advance(job, _TURN_SECONDS):
            self._large.insert(_INTERLEAVED - 1, job)
        share = _SMALL_SHARE_OF_BULK if job.bulk else _SMALL_SHARE
        self._owed_to_small = share * (perf_counter() - started)

    def _merge(self, first: QueueJob) -> list[QueueJob]:
        """Run `first` together with the waiting jobs that can share its run. Returns it and them."""
        group = self._take_group(first)
        if len(group) == 1:
            return group
        self._status.ticket = MERGED
        run_at = perf_counter()
        try:
            with self._limit or nullcontext():
                parts = self._model.batcher.run_merged([job.run for job in group if job.run])
        except Exception:
            return group
        self._status.merged += len(group)
        seconds_each = (perf_counter() - run_at) / len(group)
        for job, outputs in zip(group, parts, strict=True):
            job.seconds += seconds_each
            self._advance(job, 0, outputs)
        return group

    def _take_group(self, first: QueueJob) -> list[QueueJob]:
        started = perf_counter()
        group = [first]
        run = self._next_run(first)
        if first.alone or run is None or run.pace is None or not can_merge(run) or not run.pace.should_merge():
            return group
        room = run.pace.rows - run.rows
        for job in list(islice(self._small, _LOOKAHEAD)):
            if job.alone or job.task.signature != first.task.signature or job.task.rows > room:
                continue
            other = self._next_run(job)
            if other and other.pace is run.pace and other.rows <= room and can_merge(other):
                room -= other.rows
                group.append(job)
                self._small.remove(job)
            elif job.is_over:
                # It failed before it came to a run.
                self._small.remove(job)
            if not room or perf_counter() - started > SLICE_SECONDS:
                break
        return group

    def _next_run(self, job: QueueJob) -> Run | None:
        """None if the job is done, or has more to decode first."""
        if job.run is None:
            self._advance(job, 0)
        return job.run

    def _advance(self, job: QueueJob, seconds: float, outputs: Arrays | None = None) -> bool:
        """Take one step, and more for up to `seconds`. Returns whether the job needs another turn.

        `outputs` are those of the run that it waits for, if that has been done for it.
        """
        if job.is_over:
            return False
        task = job.task
        self._status.ticket = job.ticket
        started = perf_counter()
        outcome: Outcome | None = None
        limit = self._limit if task.may_take_much else None
        try:
            if limit is None:
                outcome = self._work(job, outputs, started + seconds)
            else:
                with limit:
                    outcome = self._work(job, outputs, started + seconds)
        except MemoryError:
            # Not the error itself, whose traceback holds on to what the job had allocated.
            outcome = MemoryError()
        except Exception as error:
            outcome = error
        if limit and isinstance(outcome, MemoryError):
            # This also lets go of the steps that it had taken.
            job.run = task.start()
            limit.make_room()
            if not job.is_retry:
                # What earlier requests left behind may be all that kept it from fitting.
                job.is_retry = True
                outcome = None
        job.seconds += perf_counter() - started
        # Before the answer leaves, or a death just after it would be laid to a request that is over.
        self._status.ticket = IDLE
        if outcome is None:
            return True
        job.is_over = True
        job.is_retry = False
        job.run = None
        watcher = self.watcher
        if watcher and random() < watcher.share and isinstance(outcome, ModelAnswer) and not job.bulk:
            self._answer_watched(job, outcome, watcher)
        else:
            job.done(job, outcome)
        return False

    def _answer_watched(self, job: QueueJob, answer: ModelAnswer, watcher: TrafficWatcher) -> None:
        """As much as possible is left until the answer has gone."""
        if job.task.size > _OWN_MEMORY_BYTES:
            watcher.sketch(job.task, answer)
            job.done(job, answer)
        else:
            job.done(job, answer)
            watcher.sketch(job.task, answer)
        watcher.digest()

    def _work(self, job: QueueJob, outputs: Arrays | None, until: float) -> ModelAnswer | None:
        """None if it is not done by then."""
        task = job.task
        while True:
            if job.run is not None and outputs is None:
                try:
                    outputs = self._model.batcher.run(job.run)
                except Exception as error:
                    task.fail(error)
            step = task.advance(outputs)
            if isinstance(step, ModelAnswer):
                return step
            job.run = step
            outputs = None
            if perf_counter() >= until:
                return None
