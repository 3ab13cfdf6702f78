"""A device with no processes, files or clock: the real policy, and a stand-in for the updater and the world.

`SimulatedDevice` checks the promises that hold at every moment as it goes, against what it knows of the world and not
against the policy's own helpers. `DeviceMachine` lets Hypothesis choose what happens to it.
"""

import dataclasses
import itertools

from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec import Struct
from msgspec.structs import replace

from agent.install.source import Listing
from agent.state.record import Installed, ModelRecord, Offer
from agent.update import events as ev
from agent.update import policy
from agent.update.backoff import Fault
from agent.update.policy import ModelState, Step
from model_contracts.shadow import Evidence, ShadowConfig

# More actions than this with no time passing and no news is a loop.
LONGEST_RUN = 400
DAY = 86400


def offer(version):
    return Offer(f"id{version}", version)


class Release(Struct, frozen=True):
    broken: bool = False
    asks_for_trial: bool = False
    files_missing: bool = False


class SimulatedDevice:
    def __init__(self, **conditions):
        self.conditions = ev.Conditions(**{"probation": 600} | conditions)
        self.now = 1000.0
        self.releases = {}
        self.listing = Listing()
        self.link_down = False
        self.disk_full = False
        self.workers_fail = False
        # The next build of each of these is damaged before it is sealed.
        self.unlucky = set()
        self.disk = ModelRecord()
        # By folder: the builds that are whole, those that have ever answered, and those that are outdated.
        self.sound = set()
        self.has_answered = set()
        self.outdated = set()
        # The releases against which there is evidence.
        self.blamed = set()
        self.actions = []
        self._numbers = itertools.count()
        self.boot()

    @property
    def record(self):
        return self.state.record

    @property
    def version(self):
        return self.state.serving and self.state.serving.offer.version

    # What the world does

    def publish(self, *, candidate=False, **traits):
        new = offer(len(self.releases) + 1)
        self.releases[new] = Release(**traits)
        self.relist(offers=(new, *self.listing.offers[:3]), candidate=new if candidate else None)
        return new

    def withdraw(self, gone):
        offers = tuple(each for each in self.listing.offers if each != gone)
        self.relist(offers=offers, withdrawn=(*self.listing.withdrawn, gone.version))

    def relist(self, **changes):
        self.listing = dataclasses.replace(self.listing, **changes)
        self.report(ev.Listed(self.listing))

    def configure(self, **changes):
        self.conditions = replace(self.conditions, **changes)
        self.report(self.conditions)

    def pass_time(self, seconds):
        self.now += seconds
        self._advance()

    def roll_back(self):
        self.blamed.add(self.record.live.offer)
        self.report(ev.RolledBack(self.record.live.offer, "when"))

    def fail_probation(self):
        self.blamed.add(self.state.serving.offer)
        self.report(ev.FailedProbation(self.state.serving.offer, "It gave NaN.", "when"))

    def end_trial(self, outcome):
        if outcome == "failed":
            self.blamed.add(self.record.trial.offer)
        self.report(ev.TrialProgressed(self.state.serving.offer, Evidence(requests=100)))
        self.report(ev.TrialEnded(outcome, "So it was found.", "when"))

    def scrub(self):
        for build in self.record.kept():
            if build.folder not in self.sound:
                self.report(ev.FoundDamaged(build.folder))

    def lose_worker(self):
        self.report(ev.WorkerGone(self.now))

    def boot(self):
        """After a power cut, unless `shut_down` came first. The monotonic clock starts again."""
        self.now = 10.0
        self._work = None
        self._save_failed = False
        self._failed_at = {}
        if self.disk.short_runs >= policy.CRASH_LOOP:
            self.blamed.add(self.disk.live.offer)
        self.state = ModelState("m", self.disk, self.listing, self.conditions)
        self.report(ev.Booted(self.now, "when"))
        return self

    def shut_down(self):
        self._apply(ev.WorkerGone(self.now))
        self._apply(ev.ShutDown())
        self.save()
        return self

    def save(self):
        if not self.disk_full:
            self.disk = policy.to_store(self.state)
        return not self.disk_full

    # The updater's part

    def report(self, event):
        self._apply(event)
        self._advance()

    def step(self):
        """Take the work under way to its next event."""
        self.report(ev.Ended() if self.state.step is Step.STOPPING else next(self._work))

    @property
    def is_busy(self):
        if self.state.step is Step.SHADOW:
            return self.workers_fail or self.record.trial_build().folder not in self.sound
        return self.state.step is not Step.IDLE

    def settle(self, until=None):
        """Work until there is nothing to do but wait, or until the step `until`."""
        for _ in range(LONGEST_RUN):
            if not self.is_busy or self.state.step is until:
                return self
            self.step()
        raise AssertionError(f"It loops without back-off: {self.actions[-12:]}")

    def _apply(self, event):
        was_stranded = policy.is_stranded(self.state)
        self.state = policy.apply(self.state, event)
        is_news = isinstance(event, ev.Hurried | ev.Pinned | ev.Forgiven | ev.Reloaded | ev.Listed)
        if is_news or policy.is_stranded(self.state) > was_stranded:
            self._failed_at.clear()

    def _advance(self):
        for _ in range(LONGEST_RUN):
            action = policy.decide(self.state, self.now)
            if isinstance(action, ev.Wait):
                assert action.until is None or action.until > self.now, "It would spin."
                self.wakes_at = action.until
                return
            self.actions.append(action)
            self._check(action)
            self._apply(action)
            match action:
                case ev.Install(release):
                    self._work = self._install(release)
                case ev.Start(build, check_disk):
                    self._work = self._start(build, check_disk)
                case ev.Resume(build, save_first):
                    self._work = self._resume(build, save_first)
                case ev.RunTrial():
                    self._work = self._interrupt_trial()
                case ev.Repair(build):
                    self._work = self._repair(build)
                case ev.Clean():
                    self._work = self._clean()
                case ev.Inspect(build):
                    self._apply(ev.Inspected(build.folder, build.folder in self.outdated))
        raise AssertionError(f"It decides without end: {self.actions[-12:]}")

    def _check(self, action):
        if isinstance(action, ev.Install):
            assert self._failed_at.get(action.offer) != self.now, "It tries again with no back-off."
            if self.state.serving is None:
                whole = {each.offer for each in self.record.kept() if each.folder not in self.state.damaged}
                starts = [
                    b for each, b in self.state.backoffs.items() if each in whole and not self.record.rejection(each)
                ]
                is_due = any(each.of_start and each.is_hopeful and each.until > self.now for each in starts)
                assert not is_due, "Callers wait for a build, though a worker is about to be started again."
        if not isinstance(action, ev.Serve):
            return
        build = action.build
        if self.disk.live is None or self.disk.live.folder != build.folder:
            # Only a disk that cannot be written excuses this, and only for a build that was on record before.
            assert self._save_failed, "It answers before the switch is on disk."
            assert build in self.record.on_disk()
            assert build.folder in self.has_answered or not self.state.is_fit(self.state.serving_offer)
        if self.releases[build.offer].asks_for_trial and not self.record.installed(build.offer):
            trial = self.record.trial
            assert trial.offer == build.offer and trial.outcome in ("passed", "skipped"), "Its trial is not over."
        self.has_answered.add(build.folder)

    def _install(self, wanted):
        release = self.releases[wanted]

        def failure(fault):
            self._failed_at[wanted] = self.now
            return self._failure(fault)

        if not self.save() or self.link_down:
            yield failure(Fault.IO)
        yield ev.ManifestRead(release.asks_for_trial)
        yield failure(Fault.FILES) if release.files_missing else ev.Downloaded()
        if not self.save():
            yield failure(Fault.IO)
        if release.broken:
            self.blamed.add(wanted)
            yield failure(Fault.RELEASE)
        yield ev.Built()
        if not self.save():
            yield failure(Fault.IO)
        yield from self._make_room()
        if self.workers_fail:
            yield failure(Fault.DEVICE)
        if wanted in self.unlucky:
            self.unlucky.remove(wanted)
            if wanted in self.state.doubted:
                # Twice in a row is more than a device can tell from a fault of the release.
                self.blamed.add(wanted)
            yield self._failure(Fault.BUILD)
        folder = f"{wanted.version}-{next(self._numbers)}"
        self.sound.add(folder)
        build = Installed(wanted, "ours", folder, "seal", "litert", probation_left=self.conditions.probation)
        yield ev.Proved(build, self.now, ShadowConfig() if release.asks_for_trial else None)
        yield self._save_switch()

    def _start(self, build, check_disk):
        if check_disk and not self.save():
            yield self._failure(Fault.IO, ev.NotSaved)
        yield from self._make_room()
        yield self._start_failure(build) or ev.Proved(build, self.now)
        yield self._save_switch()

    def _resume(self, build, save_first):
        self._save_failed = save_first and not self.save()
        yield self._start_failure(build) or ev.Proved(build, self.now)

    def _interrupt_trial(self):
        yield self._start_failure(self.record.trial_build())

    def _repair(self, damaged):
        if not self.save() or self.link_down or self.workers_fail:
            yield self._failure(Fault.IO)
        folder = f"{damaged.offer.version}-{next(self._numbers)}"
        self.sound.add(folder)
        # It has answered before, as far as a rollback to it is concerned.
        self.has_answered.add(folder)
        yield ev.Repaired(replace(damaged, folder=folder, probation_left=self.conditions.probation))
        yield ev.Ended()

    def _clean(self):
        self.save()
        self.sound &= {build.folder for build in self.record.on_disk()}
        yield ev.Ended()

    def _make_room(self):
        if self.conditions.stop_first and self.state.serving:
            yield ev.WorkerGone(self.now)

    def _save_switch(self):
        self._save_failed = not self.save()
        return self._failure(Fault.IO, ev.NotSaved) if self._save_failed else ev.Saved()

    def _start_failure(self, build):
        if build.folder not in self.sound:
            # A build that turns out to be damaged is made again at once.
            self._failed_at.pop(build.offer, None)
            return self._failure(Fault.RELEASE)
        return self._failure(Fault.DEVICE) if self.workers_fail else None

    def _failure(self, fault, kind=ev.Failed):
        return kind(fault, f"{fault.name} failed.", self.now, "when")

    # The promises that hold once it has nothing to do but wait

    def startable(self):
        """The kept builds that are whole and not rejected, and that have not just failed to start."""
        backoffs = self.state.backoffs
        paused = [each for each, backoff in backoffs.items() if backoff.of_start and backoff.until > self.now]
        whole = [build for build in self.record.kept() if build.folder in self.sound - self.state.damaged]
        return [build for build in whole if not self.record.rejection(build.offer) and build.offer not in paused]

    def check_at_rest(self):
        serving = self.state.serving_offer
        if serving is None:
            # Callers may wait a few seconds for a worker that failed to start, which is quicker than any build.
            is_restarting = any(backoff.of_start for backoff in self.state.backoffs.values())
            soon = is_restarting and not self.state.absence and self.wakes_at < self.now + 5
            assert soon or not self.startable(), "Nothing answers, though a proved build could."
            assert self.state.absence or self.wakes_at, "Callers wait for nothing."
        elif self.record.rejection(serving):
            assert not self.startable(), "A rejected version answers, though another could."
        elif serving.version in self.listing.withdrawn and serving != self.record.pin:
            better = [build for build in self.startable() if build.offer.version not in self.listing.withdrawn]
            assert not better, "A withdrawn version answers, though a better one is on disk."

    def check_recovery(self):
        """With every fault mended, it gets to the best release that it can have, with nobody's help."""
        self.link_down = self.disk_full = self.workers_fail = False
        self.releases = {each: replace(release, files_missing=False) for each, release in self.releases.items()}
        self.unlucky.clear()
        self.configure(window_opens=None)
        self.scrub()
        for _ in range(30):
            self.settle()
            if self.state.step is Step.SHADOW:
                self.end_trial("passed")
            elif self.wakes_at is None:
                break
            else:
                self.pass_time(max(self.wakes_at - self.now, DAY))
        assert (self.state.step, self.wakes_at) == (Step.IDLE, None), "It never comes to rest."
        chosen = [self.record.pin] if self.record.pin else self.listing.offers
        usable = [each for each in chosen if not self.record.rejection(each)]
        assert not usable or self.state.serving_offer == usable[0]
        if self.state.serving:
            fit = [build for build in self.record.kept() if self.state.is_fit(build.offer)]
            assert all(build.folder in self.sound for build in fit), "A damaged build is never made again."


def rarely():
    return st.sampled_from([False, False, False, True])


class DeviceMachine(RuleBasedStateMachine):
    device = None

    @initialize(stop_first=st.booleans(), probation=st.sampled_from([600, 0]), history=st.integers(0, 3))
    def install(self, stop_first, probation, history):
        self.device = SimulatedDevice(stop_first=stop_first, probation=probation)
        for _ in range(history):
            self.device.publish()
            self.device.settle()

    @rule(candidate=rarely(), broken=rarely(), asks_for_trial=st.booleans(), files_missing=rarely())
    def publish(self, **traits):
        self.device.publish(**traits)

    @precondition(lambda self: self.device.listing.offers)
    @rule(which=st.integers(0, 3))
    def withdraw(self, which):
        offers = self.device.listing.offers
        self.device.withdraw(offers[which % len(offers)])

    @precondition(lambda self: self.device.releases)
    @rule(which=st.none() | st.integers(0, 9))
    def pin(self, which):
        pin = None if which is None else offer(which % len(self.device.releases) + 1)
        if pin is None or not self.device.record.rejection(pin):
            self.device.report(ev.Pinned(pin))

    @rule(command=st.sampled_from(["rollback", "retry", "update", "reload"]))
    def operate(self, command):
        device = self.device
        record = device.record
        if command == "rollback" and record.live and policy.can_roll_back(device.state, record.live.offer):
            device.roll_back()
        elif command == "retry":
            device.report(ev.Forgiven(tuple(rejection.offer for rejection in record.rejected[-1:])))
        else:
            device.report(ev.Hurried() if command == "update" else ev.Reloaded(store_changed=True))

    @rule(link_down=rarely(), disk_full=rarely(), workers_fail=rarely(), window_closed=rarely())
    def change_the_weather(self, link_down, disk_full, workers_fail, window_closed):
        self.device.link_down = link_down
        self.device.disk_full = disk_full
        self.device.workers_fail = workers_fail
        self.device.configure(window_opens="tomorrow" if window_closed else None)

    @precondition(lambda self: self.device.record.on_disk())
    @rule(which=st.integers(0, 3), rots=st.booleans())
    def spoil_a_build(self, which, rots):
        builds = self.device.record.on_disk()
        folder = builds[which % len(builds)].folder
        if rots:
            self.device.sound.discard(folder)
        else:
            self.device.outdated.add(folder)

    @precondition(lambda self: self.device.state.attempt)
    @rule()
    def spoil_the_next_build(self):
        self.device.unlucky.add(self.device.state.attempt.offer)

    @rule()
    def scrub(self):
        self.device.scrub()

    @precondition(lambda self: self.device.state.serving)
    @rule(on_a_request=st.booleans())
    def fail_while_serving(self, on_a_request):
        if on_a_request and self.device.state.probation:
            self.device.fail_probation()
        else:
            self.device.lose_worker()

    @precondition(lambda self: self.device.state.step is Step.SHADOW)
    @rule(outcome=st.sampled_from(["passed", "failed", "skipped"]))
    def end_trial(self, outcome):
        self.device.end_trial(outcome)

    @rule(how=st.sampled_from(["power cut", "cut after a flush", "clean", "crash loop"]))
    def restart(self, how):
        if how == "clean":
            self.device.shut_down()
        for _ in range(policy.CRASH_LOOP + 1 if how == "crash loop" else 1):
            if how != "power cut":
                self.device.save()
            self.device.boot()

    @rule(seconds=st.sampled_from([0.3, 20, 700, 400 * DAY]))
    def pass_time(self, seconds):
        self.device.pass_time(seconds)

    @rule(steps=st.integers(1, 6))
    def work(self, steps):
        for _ in range(steps):
            if self.device.is_busy:
                self.device.step()

    @rule()
    def settle(self):
        self.device.settle()

    @invariant()
    def keeps_its_promises(self):
        device = self.device
        record = device.record
        serving = device.state.serving
        assert {rejection.offer for rejection in record.rejected} <= device.blamed, "It rejected a blameless release."
        if record.live and device.state.attempt:
            assert not device.state.absence, "Callers are turned away while a version is on its way back."
        if serving:
            assert serving.folder == record.live.folder
            assert not (record.rejection(serving.offer) and record.previous()), "A rollback does not hold at once."
        if device.state.step in (Step.IDLE, Step.SHADOW):
            device.check_at_rest()

    def teardown(self):
        if self.device:
            self.device.check_recovery()
