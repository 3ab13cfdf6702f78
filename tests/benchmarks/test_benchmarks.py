"""The parts of `make bench` that decide what it reports. The benchmark itself is no test."""

import subprocess
import sys
import time
from collections import Counter

import numpy as np
import pytest

from benchmarks import cache, options, report, speed, stats, targets
from benchmarks.calling import Calling, Cases
from benchmarks.routes import Route
from benchmarks.server import BenchError, Server

# The benchmarks read /proc, and pin processes to cores.
pytestmark = pytest.mark.linux


def figures(**medians):
    return {key.replace("__", "/").replace("_", "-"): stats.of_rounds([value]) for key, value in medians.items()}


def verdicts(run):
    return {each.target.measure: (round(each.ratio, 3), each.met) for each in targets.judge(run)}


@pytest.fixture
def reference(tmp_path):
    inputs = np.arange(8, dtype=np.float32).reshape(4, 2) / 20
    np.savez(tmp_path / "cases.npz", inputs=inputs, answers=inputs * 2)
    return tmp_path


def test_rivals_are_taken_at_their_best_and_we_at_our_worst():
    theirs = {"triton_litert__http": 2.0, "triton_litert__grpc": 3.0}
    run = {
        "latency": {
            "digits": {"routes": figures(fieldmodel__grpc=2, fieldmodel__http=2, **theirs)},
            "resnet50": {"routes": figures(fieldmodel__client=54, bare__litert=50)},
        },
        "throughput": figures(fieldmodel__http=5.0, **theirs),
        "memory": {"fieldmodel-ports": {"pss": 100}, "triton-litert": {"pss": 125}},
        "update": {
            "memory": {"fieldmodel-ports": {"pss": 130}},
            "quiet": {"p99": 1.0, "failures": []},
            "during": {"p99": 1.1, "failures": ["Busy"]},
        },
        "clients": {"a": {"1": {"cpu": 4}, "100": {"cpu": 2}}, "b": {"1": {"cpu": 1}, "100": {"cpu": 1.5}}},
    }
    assert verdicts(run) == {
        "digits over gRPC": (1.5, True),
        "digits over HTTP": (1.0, False),
        "8 clients over HTTP": (2.5, True),
        "ResNet-50 through `Client`": (1.08, True),
        "Memory, with ports": (1.04, False),
        "p99 during an update": (1.1, False),
        "CPU for an answer, with 100 clients": (1.5, False),
    }


def test_a_rival_has_its_best_tuning_on_each_protocol(tmp_path):
    medians = {("one", "http"): 2, ("one", "grpc"): 3, ("two", "http"): 1, ("two", "grpc"): 4}
    ways = {}
    for (tuning, protocol), median in medians.items():
        server = Server("triton", "digits", tmp_path / tuning / protocol)
        server.tuning = tuning
        ways[Route("triton", protocol, "digits"), server] = {"median": median}
    assert speed.best_tunings(ways, min) == {
        "triton/http": {"median": 1, "tuning": "two"},
        "triton/grpc": {"median": 3, "tuning": "one"},
    }


def test_the_figures_replace_only_what_is_between_the_markers():
    page = (cache.REPO / "docs/performance.md").read_text()
    twice = report.splice(report.splice(page, "old figures\n"), "new figures\n")
    assert twice == report.splice(page, "new figures\n")
    assert twice.startswith(page.partition(report.BEGIN)[0]) and twice.endswith(page.partition(report.END)[2])
    with pytest.raises(ValueError, match="needs the line"):
        report.splice("# A page", "figures")


def test_rounds_give_each_a_turn_and_shift():
    order = list(stats.turns("abc", 6))
    assert all(sorted(order[first : first + 3]) == list("abc") for first in range(0, 18, 3))
    assert Counter(order[::3]) == {"a": 2, "b": 2, "c": 2}
    assert stats.quantile(range(100, 0, -1), 0.99) == 99


def test_an_answer_that_is_not_tensorflows_fails_the_run(reference):
    cases = Cases([reference])
    right = cases.inputs[1] * 2
    cases.check(1, right + 5e-5, 1)
    for wrong in (cases.inputs[2] * 2, right + 2e-4, right * np.nan, right[0], None):
        with pytest.raises(BenchError):
            cases.check(1, wrong, 1)


def test_a_stall_counts_against_the_calls_that_it_holds_up(reference):
    calls = []

    class Faulty(Route):
        def open(self):
            return ask

    def ask(rows):
        calls.append(rows)
        if len(calls) == 3:
            time.sleep(0.05)
        if len(calls) == 10:
            raise OSError("gone")
        return rows * 2, 1

    calling = Calling(Faulty("bare", "litert", "digits"), [reference], seed=0)
    calling.first_answer()
    paced = calling.paced(200, 0.4)
    assert sum(seconds >= 0.03 for seconds in paced["times"]) >= 4
    assert paced["failures"] == ["OSError('gone')"]


def test_the_cache_follows_its_sources_and_keeps_nothing_half_made(tmp_path):
    (source := tmp_path / "source").mkdir()
    made = []

    def get(text, fill=made.append):
        (source / "code.py").write_text(text)
        return cache.cached(tmp_path / "home", cache.fingerprint([source]), fill)

    with pytest.raises(ZeroDivisionError):
        get("one", lambda _: 1 / 0)
    assert get("one") == get("one") != get("two")
    assert len(made) == 2


@pytest.mark.parametrize("words", ["--only speed", "--rounds 0", "--seconds nan", "--update-docs --models digits"])
def test_options_that_make_no_sense_are_refused(words):
    with pytest.raises(SystemExit, match="2"):
        options.parse(words.split())


def test_the_process_that_weighs_servers_shares_none_of_their_libraries():
    code = "import sys, benchmarks.__main__; print(*{'numpy', 'msgspec', 'grpc', 'agent'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], cwd=cache.REPO, text=True).strip() == ""
