"""Each rule of the policy, by example. test_simulation.py searches for what the examples miss."""

import pytest
from msgspec.structs import replace

from agent.install.source import Listing
from agent.state.record import Installed, ModelRecord, Offer, TrialRecord
from agent.update import events as ev
from agent.update import policy
from agent.update.backoff import Backoff, Fault, seconds_to_wait
from agent.update.policy import ModelState, Step
from model_contracts.config import ModelConfig
from model_contracts.release import Contents, Manifest
from model_contracts.shadow import Evidence, ShadowConfig
from tests.update.simulation import DAY, SimulatedDevice, offer


def installed(version):
    return version and Installed(offer(version), "ours", f"folder{version}", "seal", "litert")


def device_on(version, **conditions):
    """It has been through every version up to this one, which is on probation."""
    device = SimulatedDevice(**conditions)
    for _ in range(version):
        device.pass_time(DAY)
        device.publish()
        device.settle()
    return device


def in_shadow(**conditions):
    """Version 1 is good and live, and version 2 stands its trial."""
    device = device_on(1, **conditions)
    device.pass_time(DAY)
    device.publish(asks_for_trial=True)
    assert device.settle().state.step is Step.SHADOW
    return device


def rejected(device):
    return [rejection.offer.version for rejection in device.record.rejected]


def kept(device):
    return [build.offer.version for build in device.record.kept()]


def count(device, action):
    return sum(isinstance(each, action) for each in device.actions)


def fail(device, fault):
    device.report(ev.Failed(fault, "It went wrong.", device.now, "when"))


# The table


def test_an_event_that_the_table_does_not_list_is_refused():
    device = device_on(1)
    device.publish()
    build = device.settle(until=Step.SAVING).state.attempt.proved
    with pytest.raises(policy.IllegalTransition, match="Serve cannot come while 'm' is in SAVING"):
        policy.apply(device.state, ev.Serve(build, device.now))


def test_the_table_has_every_step_and_every_event():
    events = {kind for kind in vars(ev).values() if isinstance(kind, type) and issubclass(kind, ev.Event)}
    assert {kind for row in policy.TRANSITIONS.values() for kind in row} == events - {ev.Event, ev.Action}
    assert set(policy.TRANSITIONS) == set(Step)


# Which release


@pytest.mark.parametrize(
    ("builds", "serving", "offered", "refused", "held", "pin", "wanted"),
    [
        ([], None, [3, 2], [], [], None, 3),
        ([], None, [3, 2], [3], [], None, 2),
        ([], None, [3, 2], [], [3], None, 2),
        ([2], None, [3, 2], [], [], None, 2),
        ([2], 2, [3, 2], [], [], None, 3),
        ([2], 2, [3, 2, 1], [3], [], None, None),
        ([2], 2, [3, 2, 1], [], [3], None, None),
        ([1], 1, [3, 2, 1], [3], [], None, 2),
        ([3, 1], 3, [3, 2, 1], [3], [], None, 1),
        ([3], 3, [2, 1], [], [], None, 2),
        ([3, 2], 3, [], [], [], None, None),
        ([3], 3, [3, 2], [], [], 1, 1),
        ([1], 1, [3, 2], [], [], 1, None),
        ([3], 3, [3], [3], [], None, None),
        ([1], 1, [4, 3, 2], [], [4], None, None),
        ([1], 1, [4, 3, 2], [], [-4], None, 3),
        ([5, 2], 5, [4, 3, 2], [], [4], None, 2),
        ([2, 3], 2, [2, 1], [2], [], None, 1),
    ],
)
def test_which_release_comes_next(builds, serving, offered, refused, held, pin, wanted):
    record = ModelRecord(
        installed(builds[0]) if builds else None, tuple(map(installed, builds[1:])), pin=pin and offer(pin)
    )
    # A negative number is a release whose own files are the trouble.
    backoffs = {offer(abs(v)): Backoff(Fault.FILES if v < 0 else Fault.IO, "why", 1, until=1) for v in held}
    state = ModelState("m", record, Listing(tuple(map(offer, offered))), serving=installed(serving), backoffs=backoffs)
    for version in refused:
        state = policy.apply(state, ev.RolledBack(offer(version), "when"))
    assert policy.next_release(state, 0) == (wanted and offer(wanted))


def test_the_last_good_version_is_kept_through_releases_that_cut_probation_short():
    device = device_on(1)
    device.pass_time(600)
    for _ in range(3):
        device.publish()
        device.settle()
    assert (kept(device), device.record.previous().offer) == ([4, 3, 1], offer(3))
    device.pass_time(600)
    device.publish()
    assert kept(device.settle()) == [5, 4]


def test_a_whole_build_stands_in_while_a_damaged_one_is_made_again():
    device = device_on(2)
    device.sound.remove(device.record.live.folder)
    assert device.boot().settle(until=Step.BUILDING).version == 1
    assert (device.settle().version, rejected(device)) == (2, [])


def test_a_rejection_goes_by_hash_not_by_number():
    anew = Offer("another", 1)
    state = policy.apply(ModelState("m", ModelRecord(), Listing((anew,))), ev.RolledBack(offer(1), "when"))
    assert policy.next_release(state, 0) == anew


@pytest.mark.parametrize(
    ("version", "last_breaking", "lineage", "withdrawn", "allowed"),
    [
        (6, 0, "ours", (), False),
        (6, 6, "ours", (), True),
        (8, 6, "ours", (), True),
        (8, 5, "ours", (), False),
        (4, 0, "ours", (), True),
        (6, 0, "ours", (5,), True),
        (1, 0, "anew", (), False),
        (1, 1, "anew", (), True),
    ],
)
def test_what_may_break_the_callers_of_version_5(version, last_breaking, lineage, withdrawn, allowed):
    manifest = Manifest(1, "m", version, lineage, "", Contents(ModelConfig("m")), (), last_breaking)
    state = ModelState("m", ModelRecord(installed(5)), Listing(withdrawn=withdrawn), serving=installed(5))
    assert policy.protects_callers(state, manifest) != allowed
    assert not policy.protects_callers(replace(state, serving=None), manifest)


def test_a_newer_release_cancels_a_build_but_not_a_proof():
    for step, served in ((Step.BUILDING, [1, 3]), (Step.PROVING, [1, 2, 3])):
        device = device_on(1)
        device.publish()
        device.settle(until=step).publish()
        assert [each.build.offer.version for each in device.settle().actions if type(each) is ev.Serve] == served


def test_a_release_whose_files_are_missing_does_not_keep_cancelling_an_older_one():
    device = device_on(1)
    device.publish()
    device.publish(files_missing=True)
    device.settle(until=Step.BUILDING).pass_time(DAY)
    assert (device.state.step, policy.upcoming_release(device.state, device.now)) == (Step.BUILDING, offer(2))


def test_a_new_store_restarts_a_download():
    device = device_on(1)
    device.publish()
    device.report(ev.Reloaded(store_changed=False))
    assert device.state.step is Step.DOWNLOADING
    device.report(ev.Reloaded(store_changed=True))
    assert (device.state.step, device.settle().version) == (Step.STOPPING, 2)


def test_the_window_holds_up_a_new_release_but_not_an_operator_or_going_back():
    device = device_on(2)
    device.publish()
    device.configure(window_opens="tomorrow")
    assert (device.settle().version, device.wakes_at) == (2, device.now + 5)
    assert policy.waits_for_window(device.state, offer(3)) == "tomorrow"
    device.roll_back()
    assert device.settle().version == 1
    device.report(ev.Hurried())
    assert device.settle().version == 3
    device.publish()
    assert device.settle().version == 3


def test_a_withdrawn_version_is_not_started_while_a_better_one_is_here():
    device = device_on(2)
    device.withdraw(offer(2))
    device.actions.clear()
    assert (device.boot().settle().version, count(device, ev.Serve)) == (1, 1)


def test_a_release_that_is_withdrawn_while_it_is_proved_never_answers():
    device = device_on(1)
    new = device.publish()
    device.settle(until=Step.PROVING).withdraw(new)
    assert (device.settle().version, count(device, ev.Serve), device.disk.live.offer) == (1, 1, offer(1))


def test_a_pin_outranks_the_channel_until_its_version_is_rejected():
    device = device_on(3)
    device.withdraw(offer(2))
    device.report(ev.Pinned(offer(2)))
    assert device.settle().boot().settle().version == 2
    device.roll_back()
    assert (device.record.pin, device.settle().version) == (None, 3)


def test_a_model_is_deleted_only_on_an_order_or_if_it_never_arrived():
    assert policy.quiet_seconds_to_delete(SimulatedDevice().state) == 0
    device = device_on(1)
    device.relist(offers=())
    assert policy.quiet_seconds_to_delete(device.state) is None
    device.relist(delete_after=30)
    assert policy.quiet_seconds_to_delete(device.state) == 30


# Failures


def test_only_a_fault_of_the_release_rejects_it():
    for fault in Fault:
        device = device_on(1)
        device.publish()
        fail(device, fault)
        expected = {Fault.RELEASE: (1, [2]), Fault.BUILD: (2, [])}.get(fault, (1, []))
        assert (device.settle().version, rejected(device)) == expected


def test_a_wait_doubles_up_to_a_limit_that_follows_the_cost():
    def waits(fault, poll=60, for_worker=False):
        return [seconds_to_wait(fault, failures, poll, for_worker=for_worker) for failures in (1, 2, 1000)]

    assert waits(Fault.IO) == [15, 30, 240]
    assert waits(Fault.DEVICE, poll=1) == [1, 2, 256]
    assert waits(Fault.DEVICE, for_worker=True) == [0.25, 0.5, 32]


def test_a_release_waits_longer_after_each_failure_unless_an_operator_asks():
    device = device_on(1, probation=0)
    device.link_down = True
    new = device.publish()
    for seconds in (15, 30, 60):
        assert device.settle().wakes_at == device.now + seconds
        assert policy.upcoming_release(device.state, device.now) == new
        assert set(policy.wanted_releases(device.state)) == {new}
        device.pass_time(seconds)
    assert not policy.builds_patiently(device.state)
    device.settle().link_down = False
    device.report(ev.Hurried())
    assert (device.settle().version, policy.wanted_releases(device.state)) == (2, [])


def test_callers_wait_through_a_few_failures_to_start_and_are_then_told_why():
    device = device_on(1)
    device.workers_fail = True
    device.boot()
    for _ in range(5):
        assert device.settle().state.absence is None
        device.pass_time(device.wakes_at - device.now)
    assert device.settle().state.absence == "'m' has no proved version on this device. DEVICE failed."


def test_a_worker_that_fails_to_start_is_tried_again_before_anything_is_downloaded():
    device = device_on(1)
    device.publish()
    device.workers_fail = True
    device.boot().step()
    device.workers_fail = False
    assert device.settle().version is None
    device.pass_time(0.25)
    assert device.settle(until=Step.DOWNLOADING).version == 1


def test_callers_do_not_wait_for_a_first_download():
    device = SimulatedDevice()
    device.publish(broken=True)
    assert "Version 1 is on its way" in device.state.absence
    assert "RELEASE failed" in device.settle().state.absence


@pytest.mark.parametrize("versions", [0, 1])
def test_an_install_that_keeps_taking_the_device_down_waits_and_is_not_rejected(versions):
    device = device_on(versions, probation=0)
    new = device.publish()
    for _ in range(3):
        assert device.settle(until=Step.PROVING).disk.step.offer == new
        device.boot()
    assert "went down 3 times" in device.settle().state.backoffs[new].problem
    device.pass_time(15)
    assert (device.settle().version, device.disk.step) == (new.version, None)


def test_an_interrupted_install_that_is_no_longer_wanted_is_forgotten():
    device = device_on(1)
    new = device.publish()
    device.settle(until=Step.BUILDING).withdraw(new)
    assert device.boot().settle().record.step is None


# The disk


def test_a_new_version_does_not_answer_if_the_switch_cannot_be_saved():
    device = device_on(1)
    device.publish()
    device.settle(until=Step.SAVING).disk_full = True
    assert (device.settle().version, policy.to_store(device.state).live.offer, rejected(device)) == (1, offer(1), [])


@pytest.mark.parametrize("stop_first", [False, True])
def test_nor_does_one_that_has_passed_its_trial(stop_first):
    device = in_shadow(stop_first=stop_first)
    device.end_trial("passed")
    device.settle(until=Step.SAVING).disk_full = True
    assert device.settle().version == 1
    # Later tries find the disk full before they stop the live worker.
    served = count(device, ev.Serve)
    device.pass_time(DAY)
    assert (device.settle().version, count(device, ev.Serve)) == (1, served)
    device.disk_full = False
    device.pass_time(DAY)
    assert device.settle().version == device.disk.live.offer.version == 2


def test_a_full_disk_stops_neither_a_start_nor_a_rollback():
    device = device_on(2)
    device.disk_full = True
    assert device.boot().settle().version == 2
    device.roll_back()
    assert device.settle().version == 1


def test_on_a_full_disk_a_build_from_a_trial_answers_if_no_other_can():
    device = in_shadow()
    device.disk_full = True
    device.sound.remove(device.record.live.folder)
    assert device.boot().settle().version == 2


# Probation


def test_a_version_that_fails_probation_stops_answering_at_once_and_for_good():
    device = device_on(2)
    device.fail_probation()
    assert (device.version, device.state.absence, rejected(device)) == (None, None, [2])
    assert device.settle().version == device.boot().settle().version == 1
    device.report(ev.Forgiven((offer(2),)))
    assert device.settle().version == 2


def test_a_first_version_has_nothing_to_go_back_to():
    device = device_on(1)
    device.fail_probation()
    assert (device.version, rejected(device), policy.can_roll_back(device.state, offer(1))) == (1, [], False)


def test_a_rejected_version_answers_until_an_older_one_has_been_downloaded():
    device = SimulatedDevice()
    device.publish()
    device.publish()
    assert policy.can_roll_back(device.settle().state, offer(2))
    device.roll_back()
    device.roll_back()
    assert (device.settle(until=Step.SAVING).version, device.settle().version, rejected(device)) == (2, 1, [2])


def test_a_version_that_is_rolled_back_while_its_worker_starts_never_answers():
    device = device_on(2)
    device.actions.clear()
    device.boot().roll_back()
    assert (device.settle().version, count(device, ev.Serve)) == (1, 1)


def test_probation_counts_only_the_time_that_a_version_runs():
    device = device_on(2)
    device.pass_time(10)
    device.shut_down().boot().settle()
    assert device.state.probation_left(device.now) == 590
    device.pass_time(589)
    assert device.state.probation
    device.pass_time(1)
    assert (device.state.probation, device.record.live.probation_left, device.wakes_at) == (None, 0, None)


def test_restarts_count_for_nothing_short_of_a_crash_loop():
    device = device_on(2)
    for _ in range(20):
        device.boot().settle().pass_time(0.1)
        device.shut_down()
    assert [device.boot().settle().version for _ in range(11)] == [2] * 10 + [1]
    assert "went down 10 times" in device.record.rejected[0].reason


# Shadow trials


@pytest.mark.parametrize(("outcome", "version", "refused"), [("passed", 2, []), ("skipped", 2, []), ("failed", 1, [2])])
def test_a_trial_decides_whether_a_release_goes_live(outcome, version, refused):
    device = in_shadow()
    device.end_trial(outcome)
    assert (device.settle().version, rejected(device), device.record.trial_build()) == (version, refused, None)


@pytest.mark.parametrize(
    ("live", "candidate", "withdrawn", "last", "skipped"),
    [
        (1, False, (), False, False),
        (1, True, (), True, False),
        (None, True, (), True, True),
        (None, False, (), False, True),
        (1, False, (1,), True, True),
        (3, False, (3,), False, True),
        (3, False, (), False, True),
        (3, True, (3,), True, True),
    ],
)
def test_a_trial_is_run_against_a_fit_version(live, candidate, withdrawn, last, skipped):
    record = ModelRecord(installed(live), trial=TrialRecord(offer(2), ShadowConfig(), installed(2)))
    listing = Listing((), withdrawn, offer(2) if candidate else None)
    state = ModelState("m", record, listing, serving=installed(live))
    assert policy.releases.trial_comes_last(state, offer(2)) == last
    assert bool(policy.releases.reason_to_skip_trial(state)) == skipped


def test_going_back_to_a_release_with_a_trial_starts_from_a_version_at_hand():
    record = ModelRecord(installed(3), (installed(1),))
    state = ModelState("m", record, Listing(withdrawn=(3,)), asks_for_trial=frozenset([offer(2)]))
    assert policy.releases.trial_comes_last(state, offer(2))


def test_a_new_device_takes_the_stable_release_before_it_tries_a_candidate():
    device = SimulatedDevice()
    device.publish()
    device.publish(candidate=True, asks_for_trial=True)
    assert (device.settle().version, device.state.step) == (1, Step.SHADOW)


def test_a_candidate_with_nothing_to_be_compared_with_goes_live():
    device = SimulatedDevice()
    device.publish(candidate=True, asks_for_trial=True)
    assert (device.settle().version, device.record.trial.outcome) == (1, "skipped")


def test_a_failed_start_does_not_skip_a_trial():
    device = in_shadow()
    device.workers_fail = True
    device.boot().settle().workers_fail = False
    device.pass_time(1)
    assert (device.settle().version, device.state.step) == (1, Step.SHADOW)


def test_a_pin_pauses_or_overrules_a_trial():
    device = in_shadow()
    device.report(ev.Pinned(offer(1)))
    assert (device.settle().state.step, device.record.trial.outcome) == (Step.IDLE, "running")
    device.report(ev.Pinned(offer(2)))
    assert (device.settle().version, device.record.trial.outcome) == (2, "skipped")


def test_a_trial_is_abandoned_when_its_release_is_withdrawn_or_passed_by():
    for end in (lambda device: device.withdraw(offer(2)), lambda device: device.publish()):
        device = in_shadow()
        build = device.record.trial_build()
        end(device)
        assert (device.settle().record.trial.outcome, rejected(device)) == ("abandoned", [])
        assert build.folder not in device.sound


def test_a_trial_does_not_go_on_with_no_listing():
    device = in_shadow()
    device.relist(offers=())
    assert (device.settle().state.step, device.version, device.record.trial.outcome) == (Step.IDLE, 1, "running")


def test_evidence_is_kept_only_against_the_same_version():
    for against, requests in ((1, 7), (9, 0)):
        device = in_shadow()
        device.report(ev.TrialProgressed(offer(against), Evidence(requests=7)))
        device.shut_down().boot().settle()
        assert device.actions[-1] == ev.RunTrial(offer(2), Evidence(requests=requests))


def test_a_trial_that_cannot_run_waits_and_a_damaged_build_is_made_again():
    for fault, installs in ((Fault.DEVICE, 2), (Fault.RELEASE, 3)):
        device = in_shadow()
        fail(device, fault)
        assert device.settle().state.step is Step.IDLE
        device.pass_time(15)
        assert (device.settle().state.step, count(device, ev.Install), rejected(device)) == (Step.SHADOW, installs, [])


def test_an_operator_who_hurries_a_trial_does_not_hurry_what_is_published_during_it():
    for go_on, version in ((lambda device: device.end_trial("passed"), 2), (lambda device: device.publish(), 1)):
        device = in_shadow()
        device.configure(window_opens="tomorrow")
        device.report(ev.Hurried())
        go_on(device)
        assert device.settle().version == version


# Outdated builds


def outdated(device):
    device.outdated |= {build.folder for build in device.record.on_disk()}
    return device.shut_down().boot()


def test_an_outdated_build_answers_until_it_is_replaced_and_its_probation_goes_on():
    device = outdated(device_on(2))
    old = device.record.live
    device.settle(until=Step.BUILDING).pass_time(100)
    assert device.state.serving == old and policy.builds_patiently(device.state)
    assert device.settle().state.serving.folder != old.folder
    assert (device.version, device.state.probation_left(device.now)) == (2, 500)


def test_both_builds_of_a_trial_are_made_again_and_it_goes_on():
    device = in_shadow()
    device.report(ev.TrialProgressed(offer(1), Evidence(requests=7)))
    outdated(device).settle()
    assert not device.outdated & {build.folder for build in device.record.on_disk()}
    assert device.actions[-1] == ev.RunTrial(offer(2), Evidence(requests=7))


def test_with_no_room_for_two_workers_callers_wait_for_one_try_only():
    device = outdated(device_on(1, stop_first=True))
    fail(device.settle(until=Step.PROVING), Fault.DEVICE)
    device.settle().pass_time(DAY)
    assert (device.settle().version, count(device, ev.Install)) == (1, 2)


@pytest.mark.parametrize("old_rules", [False, True])
def test_a_release_that_cannot_be_built_again_is_not_rejected(old_rules):
    device = device_on(1)
    folder = device.record.live.folder
    device.report(ev.Inspected(folder, outdated=True, old_rules=old_rules))
    fail(device, Fault.RELEASE)
    assert (device.settle().version, rejected(device)) == (1, [])
    assert (folder in device.state.unbuildable, offer(1) in device.state.backoffs) == (old_rules, not old_rules)


def test_a_failure_to_build_again_does_not_keep_the_old_build_from_starting():
    device = outdated(device_on(1))
    device.link_down = True
    device.settle().lose_worker()
    assert (device.settle().version, count(device, ev.Install)) == (1, 2)


# Rot


def rot(device, version):
    folder = device.record.installed(offer(version)).folder
    device.sound.discard(folder)
    device.scrub()
    return folder


def test_a_live_build_that_rots_is_made_again_while_its_worker_answers():
    device = device_on(2)
    damaged = rot(device, 2)
    assert (device.state.step, device.version) == (Step.DOWNLOADING, 2)
    assert device.settle().record.live.folder != damaged


def test_an_earlier_build_that_rots_is_repaired_without_answering_and_stays_good():
    device = device_on(2)
    damaged = rot(device, 1)
    repaired = device.settle().record.previous()
    assert (repaired.folder != damaged, repaired.probation_left, count(device, ev.Serve)) == (True, 0, 2)
    device.fail_probation()
    assert (device.settle().version, count(device, ev.Install)) == (1, 2)


def test_a_repair_that_fails_waits_and_gives_way_to_a_release():
    device = device_on(2, probation=0)
    device.link_down = True
    rot(device, 1)
    assert (device.settle().wakes_at - device.now, count(device, ev.Repair)) == (15, 1)
    device.link_down = False
    device.pass_time(15)
    assert device.state.step is Step.REPAIRING
    device.publish()
    assert (count(device, ev.Cancel), device.settle().version) == (1, 3)


def test_a_repair_that_keeps_taking_the_device_down_has_to_wait():
    device = device_on(2, probation=0)
    rot(device, 1)
    for _ in range(3):
        assert device.state.step is Step.REPAIRING
        device.save()
        device.boot().settle().scrub()
    assert (device.state.step, device.version) == (Step.IDLE, 2)
    device.pass_time(DAY)
    assert (device.settle().record.step, device.record.previous().folder in device.sound) == (None, True)


@pytest.mark.parametrize("allowed_by", ["probation", "the window", "an operator"])
def test_with_room_for_one_worker_a_repair_keeps_callers_waiting_only_when_it_may(allowed_by):
    device = device_on(2, stop_first=True, probation=600 * (allowed_by == "probation"))
    device.configure(window_opens="tomorrow")
    rot(device, 1)
    if allowed_by != "probation":
        assert count(device.settle(), ev.Repair) == 0
        assert device.wakes_at is not None
        if allowed_by == "the window":
            device.configure(window_opens=None)
        else:
            device.report(ev.Hurried())
    assert (device.settle().version, device.record.previous().folder in device.sound) == (2, True)


def test_a_worker_whose_build_is_damaged_does_not_make_room_for_a_repair():
    device = device_on(2, stop_first=True)
    device.link_down = True
    rot(device, 2)
    rot(device, 1)
    assert (count(device.settle(), ev.Repair), device.version) == (0, 2)


def test_a_stranded_model_forgets_its_long_waits_and_its_callers_wait_through_a_few_failures():
    device = device_on(2, probation=0)
    device.link_down = True
    rot(device, 1)
    rot(device, 2)
    for _ in range(8):
        device.settle().pass_time(device.wakes_at - device.now)
    assert min(backoff.failures for backoff in device.settle().state.backoffs.values()) > 3
    device.lose_worker()
    for seconds in (0.25, 0.5, 1, 2, 4):
        assert (device.settle().state.absence, device.wakes_at - device.now) == (None, seconds)
        device.pass_time(seconds)
    assert "IO failed" in device.settle().state.absence
    device.link_down = False
    device.pass_time(8)
    assert device.settle().version == 2


@pytest.mark.parametrize(("wrong_builds", "version", "refused"), [(1, 2, []), (2, 1, [2])])
def test_a_build_that_is_wrong_before_its_seal_is_made_once_more_at_once(wrong_builds, version, refused):
    device = device_on(1)
    device.publish()
    for _ in range(wrong_builds):
        fail(device.settle(until=Step.PROVING), Fault.BUILD)
    assert (device.settle().version, rejected(device)) == (version, refused)


def test_a_newer_build_that_is_whole_answers_before_a_damaged_one_is_made_again():
    device = device_on(2, probation=0)
    device.boot()
    fail(device, Fault.DEVICE)
    assert device.settle().version == 1
    device.sound.discard(device.record.live.folder)
    assert (device.boot().settle().version, count(device, ev.Install)) == (2, 2)
