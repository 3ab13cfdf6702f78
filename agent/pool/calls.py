"""A call to a pool's workers, and the rule for what becomes of it when its worker dies.

This is the only retry rule. It holds for every protocol, for leases, for bulk jobs, for shadow trials and for
probation's comparisons, since they all make their calls through a `WorkerPool`.

A worker writes the ticket of the input that it is running on its status page, which outlives it. So after a death:

- The call that was running is run once more, alone, since the worker may have died of something else. If that kills
  the next worker too, the call is the cause. If it is answered, the first death has no explanation. The second run
  takes place even when the caller has gone, because probation needs to know which it was.
- A call on which the worker computed without end is the cause at once. Only an input can do that, and a second run
  would keep every other caller waiting as long again.
- Calls that were merged into one run are each run again alone, so that the next death names one of them.
- Any other call was only waiting. It is sent again, and the death is not held against it.

A request that was on a lane comes back from its client with the lane's ticket, and the same rule applies.
"""

from collections.abc import Callable
from dataclasses import dataclass

from agent.errors import FieldmodelError, ModelFailure
from agent.ipc.frames import Frame, Reply, Tensors
from agent.ipc.worker_status import IDLE, MERGED
from agent.pool.worker import Worker, WorkerLost

# A call that has seen this many workers die may be the cause in some way that does not show.
MAX_LOSSES = 8

# The worker's reply, or why there is none. It is a WorkerLost only if this call is the cause of the death.
CallOutcome = Frame[Reply] | FieldmodelError


@dataclass(slots=True, eq=False)
class WorkerCall:
    signature: str
    tensors: Tensors
    # It is not to be merged with others.
    alone: bool = False
    # Other calls go first.
    bulk: bool = False
    # The ticket of the lane on which it was sent first, and got no answer.
    lane: int | None = None
    # For observers: the number in its prediction's id.
    serial: int = 0

    # The pool keeps the rest.
    on_outcome: Callable[["WorkerCall", CallOutcome], None] | None = None
    submitted_at: float = 0
    # Who has it now, and under which ticket.
    worker: Worker | None = None
    ticket: int = IDLE
    withdrawn: bool = False
    # Every death that it has seen, and the first that came while its own input was running.
    losses: tuple[WorkerLost, ...] = ()
    suspected_of: WorkerLost | None = None

    @property
    def is_wanted(self) -> bool:
        return not self.withdrawn or self.suspected_of is not None

    def record_loss(self, lost: WorkerLost, *, was_running: bool) -> ModelFailure | None:
        """Its worker has died. Returns the error that ends the call, or None if it is to be sent again."""
        self.losses += (lost,)
        if not was_running:
            self.alone |= lost.ticket == MERGED
            return ModelFailure(str(lost)) if len(self.losses) > MAX_LOSSES else None
        if lost.spun or self.suspected_of:
            return lost
        self.suspected_of = lost
        self.alone = True
        return None
