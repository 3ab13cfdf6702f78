"""Leases: a bulk job holds one version from its first row to its last, whatever goes live meanwhile.

All the leases on one version share a `LeasedVersion`. It serves the same build from a pool of spare workers at low
priority, so a job neither slows other callers nor holds up a swap. Where there is no room for spare workers it shares
the live worker, behind other callers, and a swap waits for it.

A lease ends when its holder ends it, when it has gone unused for `EXPIRY_SECONDS`, or when its version is rejected.
The workers stop with the last lease.
"""

import asyncio
import logging
import random
import secrets
import time
from collections.abc import Callable
from contextlib import ExitStack

from agent.errors import Busy, DeviceFault, NotFound
from agent.host import usage
from agent.host.transport import Connection
from agent.ipc.frames import Tensors
from agent.ipc.workers import Proof
from agent.pool.pool import NoWorker, WorkerPool
from agent.serving.inputs import check_inputs
from agent.serving.version import Outputs, Retired, ServedVersion
from model_contracts.predictions import Issuer
from model_contracts.tensors import Signature

log = logging.getLogger(__name__)

EXPIRY_SECONDS = 600
MAX_LEASES = 64
# Room for the requests that a worker holds, beyond its model.
_WORKING_MEMORY = 64 << 20


class LeasedVersion:
    """The workers behind all the leases on one version."""

    def __init__(self, live: ServedVersion, on_stopped: Callable[["LeasedVersion"], None]) -> None:
        self.live = live
        self.version = live.version
        self.build = live.build
        self.served = live
        self.issuer: Issuer | None = None
        if live.start_spare:
            pool = WorkerPool(live.start_spare, size=_spare_workers(live.pool.proof))
            self.served = ServedVersion(live.name, live.version, live.build, pool)
            self.served.model_counts = live.model_counts
        self.end_reason: str | None = None
        self._shares_live = self.served is live
        self._calls = 0
        self._used_at = 0.0
        self._cleanup = ExitStack()
        self._cleanup.callback(on_stopped, self)
        self._cleanup.enter_context(live.keep_build())
        self._stopping: asyncio.Task[None] | None = None

    @property
    def workers(self) -> int:
        return max(len(self.served.pool.workers), 1)

    async def start(self) -> None:
        """Wait for its workers. Raises DeviceFault, or Retired if it is ended meanwhile."""
        if self._shares_live:
            return
        pool = self.served.pool
        try:
            await pool.fill()
        except NoWorker as error:
            if self.end_reason:
                raise Retired from None
            raise DeviceFault(f"No worker could be started for the job. {error}") from None
        if self.end_reason:
            raise Retired
        if self.workers < pool.size:
            log.warning("A job on %s has %d workers of %d. %s", self.live.name, self.workers, pool.size, pool.problem)

    async def predict(
        self, signature: Signature, tensors: Tensors, deadline: float, lane: int | None
    ) -> tuple[Outputs, int]:
        """As `ServedVersion.predict`."""
        self._require_running()
        inputs = check_inputs(signature, tensors)
        serial = random.getrandbits(64)
        self._calls += 1
        try:
            outputs = await self.served.run(
                signature.name, inputs, deadline=deadline, bulk=self._shares_live, lane=lane, serial=serial
            )
            return outputs, serial
        finally:
            self._calls -= 1
            self._used_at = time.monotonic()

    def open_lane(self, max_request: int) -> tuple[int, Connection] | None:
        if self._shares_live:
            # A request on a lane would not give way to other callers.
            return None
        self._require_running()
        return self.served.open_lane(max_request)

    def used_at(self) -> float:
        """When it was last found to be in use. Requests on lanes show only as work done."""
        spares_worked = not self._shares_live and self.served.pool.has_worked()
        if self._calls or spares_worked:
            self._used_at = time.monotonic()
        return self._used_at

    def end(self, reason: str) -> None:
        """It gives no more answers, from this moment."""
        if self.end_reason:
            return
        self.end_reason = reason
        if not self._shares_live:
            self.served.retire()
        self._stopping = asyncio.create_task(self._stop())

    def _require_running(self) -> None:
        if self.served.retired:
            # So that taking the lease again starts new workers.
            self.end(f"The workers of version {self.version} of {self.live.name!r} have stopped.")
        if self.end_reason:
            raise NotFound(self.end_reason)

    async def _stop(self) -> None:
        with self._cleanup:
            if not self._shares_live:
                await self.served.close()


def _spare_workers(proof: Proof) -> int:
    if proof.accelerated:
        return 1
    affordable = usage.free_memory() // 2 // (proof.memory + _WORKING_MEMORY)
    return max(min(usage.cores(), affordable), 1)


class GrantedLease:
    def __init__(self, leased: LeasedVersion, on_end: Callable[["GrantedLease"], None]) -> None:
        self.id = secrets.token_hex(12)
        self.leased = leased
        self.used_at = time.monotonic()
        self._on_end = on_end
        self._check_later()

    def end(self) -> None:
        self._timer.cancel()
        self._on_end(self)

    def _check_later(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(EXPIRY_SECONDS / 20, self._expire_if_unused)

    def _expire_if_unused(self) -> None:
        if time.monotonic() - max(self.used_at, self.leased.used_at()) < EXPIRY_SECONDS:
            self._check_later()
        else:
            self.end()


class Leases:
    """The leases on one model."""

    def __init__(self) -> None:
        # Each stays until its workers have stopped.
        self.versions: list[LeasedVersion] = []
        self._leases: dict[str, GrantedLease] = {}
        self._none = asyncio.Event()
        self._none.set()

    def __len__(self) -> int:
        return len(self._leases)

    async def take(self, live: ServedVersion) -> GrantedLease:
        if len(self._leases) >= MAX_LEASES:
            raise Busy(f"{MAX_LEASES} bulk jobs already hold {live.name!r}. Try again when one has finished.")
        lease = GrantedLease(self._leased_version(live), self._on_lease_ended)
        self._leases[lease.id] = lease
        try:
            await lease.leased.start()
        except BaseException:
            lease.end()
            raise
        return lease

    def find(self, lease_id: str) -> GrantedLease:
        lease = self._leases.get(lease_id)
        if lease is None:
            raise NotFound(f"The lease has ended: it was unused for {EXPIRY_SECONDS} s, or the daemon was restarted.")
        lease.used_at = time.monotonic()
        return lease

    def end(self, reason: str, version: int | None = None) -> None:
        """All of them, or those on one version. Their holders are told `reason`."""
        for leased in self.versions:
            if version in (None, leased.version):
                leased.end(reason)

    async def none_left(self) -> None:
        await self._none.wait()

    def _leased_version(self, live: ServedVersion) -> LeasedVersion:
        for leased in self.versions:
            if leased.live is live and not leased.end_reason and not leased.served.retired:
                return leased
        leased = LeasedVersion(live, self._on_version_stopped)
        self.versions.append(leased)
        self._none.clear()
        return leased

    def _on_lease_ended(self, lease: GrantedLease) -> None:
        self._leases.pop(lease.id, None)
        if not any(other.leased is lease.leased for other in self._leases.values()):
            lease.leased.end("The lease has ended.")

    def _on_version_stopped(self, leased: LeasedVersion) -> None:
        self.versions.remove(leased)
        if not self.versions:
            self._none.set()
