"""Every rule about which version of a model a device runs, as a state machine with no I/O and no clock.

`decide` looks at a `ModelState` and names one action. `apply` takes an event and returns the next state, or raises if
`TRANSITIONS` does not allow it. `to_store` is what the disk should hold in a state. The updater does the rest.

These hold, and tests/update/simulation.py tries to break them:

- Something proved answers if anything can. With nothing fit to answer, a build that is here comes before any download.
- A rejected version stops answering at once if there is an earlier one. A withdrawn one answers until its
  replacement is ready.
- Only a fault of the release rejects it. Any other failure makes it wait, for longer each time, so nothing loops.
- A model that has answered here is *stranded* once it has no build left to start. Its callers then wait, and its
  back-offs start afresh and are short.
- A switch is on disk before the new version answers. A full disk may keep a device from moving on, but never from
  starting or going back: see `decisions._must_save`.

A version is *fit* if it is neither rejected nor withdrawn. A build is *kept* if it is live or was so before, and may
then answer at any time. The build of a shadow trial is not kept until it has gone live. An `Offer` names a release, and
an `Installed` is this device's build of one; both are in `agent.state.record`.

Read the modules in this order: `state`, `decisions`, `releases`, `changes`.
"""

from agent.update.policy.changes import CRASH_LOOP, apply, to_store
from agent.update.policy.decisions import (
    builds_patiently,
    can_roll_back,
    decide,
    protects_callers,
    quiet_seconds_to_delete,
)
from agent.update.policy.releases import is_stranded, next_release, upcoming_release, waits_for_window, wanted_releases
from agent.update.policy.state import ANY_STEP, TRANSITIONS, IllegalTransition, ModelState, Step

__all__ = [
    "ANY_STEP",
    "CRASH_LOOP",
    "TRANSITIONS",
    "IllegalTransition",
    "ModelState",
    "Step",
    "apply",
    "builds_patiently",
    "can_roll_back",
    "decide",
    "is_stranded",
    "next_release",
    "protects_callers",
    "quiet_seconds_to_delete",
    "to_store",
    "upcoming_release",
    "waits_for_window",
    "wanted_releases",
]
