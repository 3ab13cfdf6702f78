"""The selector's rules, on workers that only report what a test tells them to. tests/engines runs real ones."""

import asyncio

import pytest

from agent.errors import DeviceFault, ReleaseFault
from agent.install.selector import EngineSelector, explain, faster_on_one_thread, rank, start_worker, thread_counts
from agent.pool.launch import WorkerOptions
from agent.pool.worker import EngineUnusable, HookFault
from model_contracts.engines import (
    ENGINES,
    FUSED,
    WINOGRAD,
    EngineBenchmark,
    EngineChoice,
    EngineOptions,
    Timing,
    excluded_by,
)
from tests.install.machine import STARVES


def timed(engine, threads, ms, cpu_ms=None, disturbed=False):
    return EngineBenchmark(engine, Timing(threads, ms / 1000, (cpu_ms or ms * threads) / 1000, disturbed))


@pytest.mark.parametrize(
    ("benchmarks", "usual", "best"),
    [
        ([timed("litert", 1, 1.1), timed("litert", 2, 0.5), timed("tensorflow", 2, 1.1)], 1, ("litert", 2)),
        ([timed("litert", 1, 0.05), timed("litert", 2, 0.02)], 1, ("litert", 1)),
        ([timed("litert", 1, 100), timed("litert", 2, 51), timed("litert", 4, 48)], 1, ("litert", 2)),
        ([timed("litert", 2, 51), timed("onnx", 2, 48)], 1, ("litert", 2)),
        ([timed("litert", 2, 51), timed("onnx", 2, 40)], 1, ("onnx", 2)),
        ([timed("litert", 2, 51), timed("xla-cuda", 1, 2, cpu_ms=0.1)], 1, ("xla-cuda", 1)),
        ([timed("litert", 1, 0.2), timed("xla-cuda", 1, 0.15)], 1, ("litert", 1)),
        ([timed("litert", 1, 1.5), timed("tensorflow", 2, 0.3)], 1, ("litert", 1)),
        ([timed("litert", 2, 200), timed("tensorflow", 2, 40)], 1, ("tensorflow", 2)),
        ([EngineBenchmark("litert", problem="no"), timed("tensorflow", 8, 0.3, cpu_ms=0.35)], 4, ("tensorflow", 1)),
        # On a busy device: one thread is judged by CPU time, and more by what served before.
        ([timed("litert", 1, 900, 100, True), timed("tensorflow", 2, 58)], 1, ("litert", 1)),
        ([timed("litert", 1, 900, 100, True)], 2, ("litert", 2)),
        ([timed("litert", 1, 900, 100, True), timed("litert", 2, 950, None, True)], 2, ("litert", 2)),
        ([timed("litert", 1, 900, 100, True), timed("litert", 2, 950, None, True)], 1, ("litert", 1)),
    ],
)
def test_the_lighter_choice_stands_unless_another_is_clearly_faster(benchmarks, usual, best):
    assert rank(benchmarks, usual, None)[0][1:] == best


@pytest.mark.parametrize(
    ("winograd_ms", "pays", "threads"), [(50, True, 1), (70, True, 2), (95, False, 2), (120, False, 2)]
)
def test_winograd_is_weighed_against_one_thread_and_against_more(winograd_ms, pays, threads):
    benchmarks = [timed("litert", 1, 100), timed(WINOGRAD, 1, winograd_ms), timed("litert", 2, 51)]
    assert faster_on_one_thread(benchmarks, "litert") == (WINOGRAD if pays else None)
    assert rank(benchmarks, 1, None)[0][1:] == (WINOGRAD if threads == 1 else "litert", threads)


def test_thread_counts():
    assert [thread_counts(cores) for cores in (1, 3, 6, 64)] == [[1], [1, 2, 3], [1, 2, 4, 6], [1, 2, 4, 8]]


@pytest.mark.parametrize(
    ("options", "engines"),
    [
        (EngineOptions(gpu=False), ["litert", WINOGRAD, FUSED, "onnx", "xla", "tensorflow"]),
        (EngineOptions("litert"), ["litert", WINOGRAD, FUSED]),
        (EngineOptions("litert", excluded=excluded_by(winograd="off")), ["litert"]),
        (EngineOptions("onnx"), ["onnx", "onnx-cuda", "onnx-tensorrt"]),
        (EngineOptions("xla", fp16=True), ["xla", "xla-fp16", "xla-cuda", "xla-cuda-fp16"]),
        (EngineOptions("xla-cuda-fp16"), ["xla-cuda-fp16"]),
    ],
)
def test_half_precision_and_gpus_follow_the_settings(options, engines):
    assert list(filter(options.admits, ENGINES)) == engines


def select(machine, options=None, priority=None):
    selector = EngineSelector(machine.folder, machine.worker_options, options or EngineOptions(), priority)
    choice, worker = asyncio.run(selector.run())
    assert machine.running() == [worker]
    assert (worker.engine, worker.options.threads) == (choice.engine, choice.threads)
    return choice


def problems(choice):
    return {each.engine: each.problem for each in choice.benchmarks if each.problem}


def test_each_engine_is_proved_thoroughly_once_and_the_fastest_serves(machine):
    machine.has({"litert": 50, "onnx": 20, "tensorflow": 100})
    choice = select(machine)
    assert choice.engine == "onnx"
    assert machine.started() == [("litert", True), ("onnx", True), ("onnx", False)]
    assert explain(choice) == "ONNX Runtime takes 20 ms a call, and LiteRT 50 ms."


def test_the_worker_that_serves_reports_the_thorough_proof(machine):
    machine.has({"litert": 50, "tensorflow": 100})
    select(machine)
    benchmark, serving = machine.workers
    assert serving.proof.error == benchmark.proof.error > 0


def test_a_trivial_model_is_proved_but_not_timed(machine):
    machine.has({"litert": 0.01, "tensorflow": 0.1}, cores=4)
    assert select(machine).threads == 1
    assert machine.started() == [("litert", True)]


def test_tensorflow_is_proved_too_before_it_serves(machine):
    machine.has({"litert": ReleaseFault("Output 'y' differs."), "tensorflow": 100})
    choice = select(machine)
    assert machine.started() == [("litert", True), ("tensorflow", True)]
    assert explain(choice) == "LiteRT failed its proof: Output 'y' differs."


def test_a_hook_that_fails_with_every_engine_is_not_laid_to_any(machine):
    machine.has(dict.fromkeys(["litert", "tensorflow"], HookFault("The hook a:b failed.")))
    with pytest.raises(ReleaseFault, match=r"^The hook a:b failed\.$"):
        select(machine)


def test_threads_are_added_only_while_they_pay(machine):
    machine.has({"litert": {1: 100, 2: 55, 4: 54, 8: 1}, "tensorflow": 1000}, cores=8)
    assert select(machine).threads == 2
    assert [worker.options.threads for worker in machine.workers] == [1, 2, 4, 2]


def test_fused_convolutions_are_given_threads_too_and_plain_ones_only_if_those_could_still_win(machine):
    machine.has({"litert": {1: 100, 2: 51}, FUSED: {1: 80, 2: 42}, "tensorflow": 1000}, cores=2)
    choice = select(machine)
    assert (choice.engine_for(2), choice.engine_for(1)) == (FUSED, FUSED)
    tried = [(worker.engine, worker.options.threads) for worker in machine.workers]
    assert tried == [("litert", 1), (FUSED, 1), (FUSED, 2), (FUSED, 2)]


def test_plain_convolutions_win_where_they_gain_more_from_threads(machine):
    machine.has({"litert": {1: 100, 2: 51}, FUSED: {1: 80, 2: 70}, "tensorflow": 1000}, cores=2)
    choice = select(machine)
    assert (choice.engine_for(2), choice.engine_for(1)) == ("litert", FUSED)


def test_fused_convolutions_go_with_plain_ones_that_fail_on_more_threads(machine):
    machine.has({"litert": {1: 100, 2: ReleaseFault("Wrong.")}, FUSED: 110, "tensorflow": 1000}, cores=2)
    assert select(machine).engine == "tensorflow"


def test_fixed_threads_are_the_only_ones_tried(machine):
    machine.has({"litert": 50, WINOGRAD: 1, "tensorflow": 1000}, cores=8)
    choice = select(machine, EngineOptions(threads=3))
    assert (choice.engine, choice.threads_fixed) == ("litert", True)
    assert {(worker.engine, worker.options.threads) for worker in machine.workers} == {("litert", 3)}


@pytest.mark.parametrize(
    ("engines", "options", "fault"),
    [
        ({"litert": ReleaseFault("no"), "tensorflow": ReleaseFault("no")}, EngineOptions(), ReleaseFault),
        # An extra is a bonus, so one that is broken is no excuse for the release.
        ({"litert": ReleaseFault("no"), "onnx": EngineUnusable("no")}, EngineOptions(), ReleaseFault),
        ({"litert": EngineUnusable("no"), "tensorflow": ReleaseFault("no")}, EngineOptions(), DeviceFault),
        ({"litert": ReleaseFault("no"), "tensorflow": 100}, EngineOptions("litert"), DeviceFault),
        ({"tensorflow": ReleaseFault("no")}, EngineOptions(), DeviceFault),
    ],
)
def test_only_a_fault_of_the_release_is_blamed_on_it(machine, engines, options, fault):
    machine.has(engines)
    with pytest.raises(fault):
        select(machine, options)


def test_a_passing_shortage_does_not_leave_the_device_on_tensorflow(machine):
    machine.has({"litert": DeviceFault("The worker ran out of memory."), "tensorflow": 100})
    with pytest.raises(DeviceFault, match="out of memory"):
        select(machine)
    assert machine.started() == [("litert", True)]


def test_a_passing_shortage_costs_an_extra_its_place(machine):
    machine.has({"litert": 50, "onnx": DeviceFault("The worker ran out of memory."), "tensorflow": 100})
    choice = select(machine)
    assert choice.engine == "litert"
    assert "out of memory" in problems(choice)["onnx"]


@pytest.mark.parametrize("fault", [ReleaseFault("It differs."), DeviceFault("It was killed."), EngineUnusable("No.")])
def test_an_engine_that_falls_back_costs_only_speed_when_it_fails(machine, fault, caplog):
    machine.has({"litert": 50, WINOGRAD: fault, "tensorflow": 100})
    choice = select(machine)
    assert choice.engine == "litert"
    assert problems(choice) == {WINOGRAD: f"Winograd's method is not used. {fault}"}

    worker = asyncio.run(start_worker(machine.folder, WINOGRAD, machine.worker_options, thorough=False))
    assert (worker.engine, worker.thorough) == ("litert", True)
    assert "Going on without Winograd" in caplog.text


def test_an_engine_with_nothing_to_fall_back_on_fails_to_start(machine):
    machine.has({"litert": 50, "onnx": DeviceFault("It was killed.")})
    with pytest.raises(DeviceFault):
        asyncio.run(start_worker(machine.folder, "onnx", WorkerOptions(1, machine.folder), thorough=False))


@pytest.mark.parametrize("litert", [ReleaseFault("no"), {1: 50, 2: ReleaseFault("no")}])
def test_an_engine_that_falls_back_is_dropped_with_the_other(machine, litert):
    machine.has({"litert": litert, WINOGRAD: 45, "tensorflow": 100}, cores=2)
    assert select(machine).engine == "tensorflow"


def test_an_engine_is_not_tried_without_the_builders_hint(machine):
    machine.has({"litert": 50, WINOGRAD: 10, "tensorflow": 100})
    assert select(machine).engine == WINOGRAD
    machine.workers.clear()
    (machine.folder / "litert/0.winograd").unlink()
    assert select(machine).engine == "litert"


def test_a_worker_with_one_thread_gets_the_engine_that_is_best_there(machine):
    machine.has({"litert": {1: 100, 2: 51}, WINOGRAD: 70, "tensorflow": 1000}, cores=2)
    choice = select(machine)
    assert [choice.engine_for(threads) for threads in (1, 2)] == [WINOGRAD, "litert"]
    assert EngineChoice(WINOGRAD, 1).engine_for(2) == "litert"


def test_benchmarks_give_way_to_callers_but_the_worker_that_serves_does_not(machine):
    machine.has({"litert": 50, "tensorflow": 100})
    select(machine, priority="idle")
    assert [worker.options.priority for worker in machine.workers] == ["idle", "normal"]


def test_starved_benchmarks_go_on_at_low_priority(machine):
    machine.has({"litert": {"idle": STARVES, "low": 50, "normal": 50}, "onnx": 60, "tensorflow": 100})
    assert select(machine, priority="idle").engine == "litert"
    assert [worker.options.priority for worker in machine.workers] == ["idle", "low", "low", "normal"]
