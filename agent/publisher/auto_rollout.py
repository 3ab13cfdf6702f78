"""`rollout --auto`: reads the devices' reports, asks `fleet.health.decide`, and moves the candidate's share.

The store holds all the state: the candidate, its share, and when that share began. So a run may be killed at any
moment, and may come from cron or from several machines.

A decision is about one candidate at one share. It is applied only if the channel still has both, so of two runs that
judged the same share only one widens it, and a change by hand is never overwritten. A rollback is the exception: a
release that failed is withdrawn whatever its share has become.
"""

from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass
from datetime import datetime

from agent.fleet.health import Health, Rollout, RolloutAction, RolloutDecision, RolloutPolicy, decide
from agent.fleet.snapshot import FleetSnapshot
from agent.publisher import rollouts
from agent.publisher.repository import Repository
from model_contracts.channel import Candidate, Entry


@dataclass(frozen=True)
class RolloutStep:
    action: RolloutAction
    reason: str
    counts: Counter[Health]
    # As it is afterwards.
    entry: Entry


class AutoRollout:
    def __init__(
        self,
        repository: Repository,
        channel: str,
        name: str,
        policy: RolloutPolicy,
        snapshot: Callable[[], FleetSnapshot],
        *,
        dry_run: bool = False,
    ) -> None:
        self.channel = channel
        self.name = name
        self.dry_run = dry_run
        self._repository = repository
        self._policy = policy
        self._take_snapshot = snapshot
        self._judged: Candidate | None = None

    def step(self) -> RolloutStep:
        catalog = self._repository.read()
        entry = rollouts.entry_of(catalog, self.channel, self.name)
        last = self._judged
        if last and last.release.version in entry.withdrawn:
            return RolloutStep(
                "roll back", f"Another command withdrew version {last.release.version}.", Counter(), entry
            )
        candidate = entry.candidate
        if candidate is None:
            return RolloutStep("hold", "No rollout is under way.", Counter(), entry)
        if not self.dry_run:
            # A missing key should show on the first run, and not when a release has to be rolled back.
            self._repository.require_key(catalog, "rollout")
        self._judged = candidate
        published = datetime.fromisoformat(catalog.outline(self.name, candidate.release.version).published)
        stable = entry.stable.version if entry.stable else None
        rollout = Rollout(self.name, self.channel, candidate, published.timestamp(), catalog.accepted(), stable)
        decision = decide(rollout, self._take_snapshot(), self._policy)
        if decision.action == "hold" or self.dry_run:
            return RolloutStep(decision.action, decision.reason, decision.counts, entry)
        moved = rollouts.move(
            self._repository, self.channel, self.name, lambda _, now: _apply(now, candidate, decision)
        )
        if moved.before != moved.after:
            return RolloutStep(decision.action, decision.reason, decision.counts, moved.after)
        action: RolloutAction = "roll back" if candidate.release.version in moved.after.withdrawn else "hold"
        return RolloutStep(action, "Another command moved the rollout meanwhile.", decision.counts, moved.after)


def _apply(entry: Entry, judged: Candidate, decision: RolloutDecision) -> Entry:
    if decision.action == "roll back" and entry.candidate and entry.candidate.release == judged.release:
        return entry.without_candidate()
    if entry.candidate != judged:
        return entry
    if decision.action == "finish":
        return entry.with_stable(judged.release)
    return rollouts.with_share(entry, judged.release, decision.percent)
