"""The C client against a real daemon, on Linux and on Windows."""

import io
import json
import os
import subprocess
import time
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np
import psutil
import pytest
from onnx.helper import make_node
from PIL import Image

from agent.builder.ready import pipeline
from model_contracts.release import Contents
from tests.c_client.driver import Driver, Failure, Input, Spec
from tests.support.processes import REPO, Device, environment, wait_for
from tests.support.ready_files import classifier, value, write_onnx
from tests.support.releases import Package, Team
from tests.support.streams import chunk, read, sums

LABELS = ["cat", 'a "dog"', "back\\slash", "Föhn", "猫", "🐈", "tab\tbed", "h", "i", "j"]
X = np.float32([[1, 2]])


def package(file):
    work = file.parent.with_suffix(".packed")
    (work / "work").mkdir(parents=True)
    (file.parent / "model.toml").write_text(f'name = "{file.stem}"\n')
    pipeline.pack(file.parent, work, work / "work", True, lambda event: None)
    return Package(msgspec.json.decode((work / "contents.json").read_bytes(), type=Contents), work / "blobs")


def scale(folder, gain):
    ends = [value("x", ["n", "m"])], [value("y", ["n", "m"])]
    nodes = [make_node("Mul", ["x", "gain"], ["y"])]
    return package(write_onnx(folder / f"scale-{gain}/scale.onnx", nodes, *ends, {"gain": np.float32(gain)}))


def echo(folder):
    kinds = {"pixels": (["n", "h", "w", "c"], "uint8"), "half": (["n", "m"], "float16"), "text": (["n"], object)}
    nodes = [make_node("Identity", [name], [f"same {name}"]) for name in kinds]
    ends = ([value(prefix + name, *kind) for name, kind in kinds.items()] for prefix in ("", "same "))
    return package(write_onnx(folder / "echo/echo.onnx", nodes, *ends))


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("c-client")
    team = Team(folder / "team").init()
    pets = classifier().describe([0], [255], LABELS).write(folder / "pets/pets.tflite")
    # LiteRT first: under Wine it crashes in a process that has run ONNX Runtime.
    for each in (package(pets), scale(folder, 1), echo(folder), sums(folder)):
        team.publish(each)
    # Longer than a socket's address may be.
    socket = folder / ("long" * 20) / "sock"
    settings = {"socket": socket, "probation": 0, "threads": 1, "max_request": "40MB"}
    device = Device(folder / "device", store=team.store, root=team.root, **settings)
    socket.parent.mkdir()
    try:
        device.start()
        for model in ("scale", "echo", "pets", "sums"):
            device.wait_live(model, 1)
        yield team, device
    finally:
        device.kill()
    assert "Traceback" not in device.log


@pytest.fixture
def device(fleet):
    return fleet[1]


@pytest.fixture
def c(device):
    with Driver(device.socket) as driver:
        yield driver


@contextmanager
def paused(pid):
    process = psutil.Process(pid)
    process.suspend()
    try:
        yield
    finally:
        process.resume()


def check_scale(answer, x):
    np.testing.assert_array_equal(answer.outputs["y"], x * np.float32(answer.version))


def picture(seed, height=16, width=16):
    return np.random.default_rng(seed).integers(0, 256, (1, height, width, 3), np.uint8)


def test_it_describes_a_model(c, device):
    description = c.describe("pets")
    assert json.loads(description["json"]) == device.client.describe("pets")
    (signature,) = description["signatures"].values()
    assert signature["inputs"] == [Spec("pixels", "float32", [-1, 16, 16, 3], True, [])]
    assert signature["outputs"] == [Spec("scores", "float32", [-1, 10], False, LABELS)]
    assert (description["version"], signature["state"]) == (1, False)


def test_tensors_of_any_size_go_straight_to_the_worker(c, device):
    c.predict("scale", X)
    # In the message, at its edge, in regions that grow, and twice in one that is too large to keep.
    sizes = [1, *range(16340, 16390, 7), 100_000, 400_000, 3, 100_000, 8_500_000, 8_500_000, 100_000]
    for size in sizes:
        x = np.arange(size, dtype=np.float32)[None]
        check_scale(c.predict("scale", x), x)
    with paused(device.process.pid):
        check_scale(c.predict("scale", x + 1, timeout=20), x + 1)
        check_scale(c.call("again", "scale", timeout=20).answer(), x + 1)


@pytest.mark.parametrize("side", [4, 200])
def test_several_inputs_strings_and_padded_lines(c, side):
    padded = np.random.default_rng(0).integers(0, 256, (2, side, side + 3, 3), np.uint8)
    given = {"pixels": padded[:, :, :side], "half": np.float16([[1.5], [-2]]), "text": np.array([b"", b"a\0b"], object)}
    # The last line has no padding after it.
    lines = Input(padded.ravel()[:-9], given["pixels"].shape, stride=padded.strides[1])
    outputs = c.predict("echo", given | {"pixels": lines}).outputs
    for name, array in given.items():
        np.testing.assert_array_equal(outputs[f"same {name}"], array)


def test_pixels_and_files_get_the_python_clients_answers(c, device):
    pixels = picture(0, 300, 200)
    Image.fromarray(pixels[0]).save(file := io.BytesIO(), "PNG")
    expected = device.client.predict("pets", pixels).outputs["scores"]
    np.testing.assert_array_equal(c.predict("pets", pixels).outputs["scores"], expected)
    np.testing.assert_array_equal(c.call("picture", "pets", file.getvalue()).answer().outputs["scores"], expected)
    with pytest.raises(Failure, match="invalid_input"):
        c.call("picture", "pets", b"no picture")


def test_a_ring_of_buffers_longer_than_a_lane_holds(c):
    x = np.arange(20_000, dtype=np.float32)[None]
    for number in range(20):
        c.new_buffer(number, x.nbytes + 100)
    for turn in range(50):
        check_scale(c.predict("scale", Input(x + turn, buffer=turn % 20, offset=turn % 3 * 32)), x + turn)
        if turn % 7 == 0:
            c.new_buffer(turn % 20, x.nbytes + 100)
    beside = {"half": np.float16([[1]]), "text": np.array([b"t" * 70_000], object)}
    outputs = c.predict("echo", beside | {"pixels": Input(picture(1, 160, 160), buffer=0)}).outputs
    np.testing.assert_array_equal(outputs["same pixels"], picture(1, 160, 160))
    assert outputs["same text"] == beside["text"]


@pytest.mark.linux
def test_the_worker_reads_a_buffer_in_place_until_it_is_freed(c, device):
    def shared(pid):
        return {line.split()[4] for line in Path(f"/proc/{pid}/maps").read_text().splitlines() if "memfd:" in line}

    frame = picture(2, 480, 640)
    worker = device.model("pets")["worker_pid"]
    c.new_buffer(0, frame.nbytes)
    (buffer,) = shared(c.process.pid)
    scores = c.predict("pets", Input(frame, buffer=0)).outputs["scores"]
    np.testing.assert_array_equal(scores, device.client.predict("pets", frame).outputs["scores"])
    assert shared(c.process.pid) == {buffer} <= shared(worker)
    c.new_buffer(0, 0)
    wait_for(lambda: buffer not in shared(worker))


@pytest.mark.linux
def test_whoever_is_given_a_buffer_cannot_write_to_it(c):
    c.new_buffer(0, 100)
    (link,) = (each for each in Path(f"/proc/{c.process.pid}/fd").iterdir() if "memfd:" in str(each.readlink()))
    with link.open("r+b", buffering=0) as buffer, pytest.raises(PermissionError):
        buffer.write(b"x")


@pytest.mark.parametrize(
    ("model", "inputs", "options", "words"),
    [
        ('sc"ale\n', X, {}, "not_found"),
        ("scale", X, {"version": 99}, "not_found"),
        ("scale", X, {"signature": "other"}, "not_found: The model has no signature 'other'"),
        ("scale", X.astype(float), {}, "invalid_input: Input 'x' must be float32"),
        ("scale", {}, {}, "invalid_input: There are no inputs"),
        ("scale", Input(X, (-1, 2)), {}, "invalid_input.*negative size"),
        ("scale", Input(X, (1,) * 33), {}, "invalid_input.*rank"),
        ("scale", Input(X, (2**62, 2**62, 4)), {}, "too_large"),
        ("pets", Input(picture(0), stride=16), {}, "invalid_input.*stride is shorter"),
        ("scale", X, {"timeout": float("nan")}, "invalid_input.*timeout"),
        ("sums", X, {}, "invalid_input.*only in a stream"),
    ],
)
def test_a_wrong_request_is_explained_and_the_next_is_answered(c, model, inputs, options, words):
    c.predict("scale", X)
    with pytest.raises(Failure, match=words):
        c.predict(model, inputs, **options)
    check_scale(c.predict("scale", X), X)


def test_a_result_that_the_program_declared_is_refused(c):
    c.predict("scale", X)
    with pytest.raises(Failure, match=r"invalid_input.*fm_result_new"):
        c.call("copy", "scale")


def test_a_request_that_the_daemon_hangs_up_on_is_explained(c):
    with pytest.raises(Failure, match=r"too_large.*max_request"):
        c.predict("scale", np.zeros((1, 11_000_000), np.float32))


def test_a_late_answer_goes_to_no_other_call(c, device):
    c.predict("scale", X)
    with paused(device.model("scale")["worker_pid"]), pytest.raises(Failure, match=r"deadline_exceeded.*0\.2 s"):
        c.predict("scale", X + 1, timeout=0.2)
    check_scale(c.predict("scale", X + 2), X + 2)


def test_feedback_on_a_lanes_answers_and_a_streams(c):
    answer = c.predict("pets", picture(3))
    right = LABELS[answer.outputs["scores"].argmax()]
    assert c.feedback(answer.id, right) == {"is_repeat": 0, "version": 1, "rows": 1, "correct": 1, "error": -1}
    assert c.feedback(answer.id, right)["is_repeat"]
    batch = np.concatenate([picture(seed) for seed in range(3)])
    answer = c.predict("pets", batch)
    best = answer.outputs["scores"].argmax(1).tolist()
    receipt = c.feedback(answer.id, [best[0], None, LABELS[best[2] - 1]])
    assert (receipt["rows"], receipt["correct"]) == (2, 1)
    assert c.feedback(c.predict("pets", batch).id, np.array(best))["correct"] == 3
    c.open_stream("sums")
    assert c.feedback(c.step(X).id, np.array([1.25, 2]))["error"] == 0.125

    with pytest.raises(Failure, match="invalid_input: The model has no label 'lion'"):
        c.feedback(c.predict("pets", picture(3)).id, "lion")
    with pytest.raises(Failure, match="not_found"):
        c.feedback(answer.id[:-3], "cat")
    with pytest.raises(Failure, match=r"invalid_input.*JSON"):
        c.call("json", answer.id, "cat")
    with pytest.raises(Failure, match=r"invalid_input.*finite"):
        c.feedback(answer.id, np.array([np.nan]))


def test_a_stream_keeps_its_state_through_a_step_that_fails(c, device):
    assert [signature["state"] for signature in c.open_stream("sums")["signatures"].values()] == [True]
    assert [read(c.step(chunk(number))) for number in (1, 2)] == [(1, 1), (1, 3)]
    with paused(device.process.pid), pytest.raises(Failure, match="deadline_exceeded"):
        c.step(chunk(100), timeout=0.2)
    with pytest.raises(Failure, match="invalid_input"):
        c.step(np.float32([1]))
    with pytest.raises(Failure, match="not_found: The stream is on version 1"):
        c.step(chunk(100), version=2)
    assert read(c.step(chunk(4), version=1)) == (1, 7)
    with pytest.raises(Failure, match="not_found"):
        c.call("reset", version=2)
    c.call("reset")
    assert read(c.step(chunk(4))) == (1, 4)
    with pytest.raises(Failure, match="not_found"):
        c.open_stream("nothing")
    device.wait(lambda: not device.model("sums")["streams"])


def test_with_no_daemon_a_call_fails_at_once(tmp_path):
    with Driver(env={"FIELDMODEL_SOCKET": str(tmp_path / "nöne")}) as c:
        began = time.monotonic()
        with pytest.raises(Failure, match=r"unavailable: No daemon answers at .*nöne"):
            c.predict("scale", X)
        assert time.monotonic() - began < 9


@pytest.mark.linux
def test_a_forked_child_has_its_own_connections(c):
    c.open_stream("sums")
    c.step(chunk(1))
    c.predict("scale", X)
    c.call("fork")
    childs = c.predict("scale", X).id
    with pytest.raises(Failure, match="After a fork"):
        c.step(chunk(10))
    c.call("exit")
    assert c.predict("scale", X).id != childs
    assert read(c.step(chunk(2))) == (1, 3)


@pytest.mark.linux
@pytest.mark.parametrize("spare", [0, 1])
def test_with_no_descriptor_for_a_lane_or_a_region_the_daemon_answers(c, spare):
    c.describe("scale")
    process = psutil.Process(c.process.pid)
    limits = process.rlimit(psutil.RLIMIT_NOFILE)
    process.rlimit(psutil.RLIMIT_NOFILE, (process.num_fds() + spare, limits[1]))
    for x in (X, np.ones((1, 100_000), np.float32)):
        check_scale(c.predict("scale", x, timeout=20), x)
    # The sanitizer needs some at the end.
    process.rlimit(psutil.RLIMIT_NOFILE, limits)


@pytest.mark.linux
def test_each_allocation_may_fail(device):
    def use(c):
        c.describe("pets")
        c.new_buffer(0, 100_000)
        c.predict("echo", {"pixels": picture(0), "half": np.float16([[1]]), "text": np.array([b"a"], object)})
        c.open_stream("sums")
        answer = c.step(X)
        assert read(answer) == (1, 1)
        c.feedback(answer.id, X[0])
        c.describe("nothing")

    for doomed in range(1, 100):
        with Driver(device.socket) as c:
            c.call("doom", "", doomed)
            with pytest.raises(Failure, match=r"no_memory|not_found"):
                use(c)
            came_to_pass = c.call("doom", "", 0).number()
            check_scale(c.predict("scale", X), X)
        if not came_to_pass:
            break
    assert 15 < doomed < 99


@pytest.mark.linux
def test_the_example_builds_by_cmake_and_by_pkg_config_and_classifies(device, tmp_path):
    def run(*command, **options):
        done = subprocess.run(command, capture_output=True, cwd=tmp_path, env=variables, **options)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout.decode()

    variables = environment({"FIELDMODEL_SOCKET": str(device.socket), "PKG_CONFIG_PATH": "prefix/lib/pkgconfig"})
    run("cmake", "-S", REPO / "clients/c", "-B", "library", "-DCMAKE_INSTALL_LIBDIR=lib")
    run("cmake", "--build", "library")
    run("cmake", "--install", "library", "--prefix", tmp_path / "prefix")
    run("cmake", "-S", REPO / "examples/cpp", "-B", "example", f"-DCMAKE_PREFIX_PATH={tmp_path}/prefix")
    run("cmake", "--build", "example")
    assert not (tmp_path / "example/fieldmodel").exists()
    flags = run("pkg-config", "--cflags", "--libs", "fieldmodel").split()
    run("c++", "-std=c++11", "-Wall", "-Wextra", "-Wpedantic", "-Werror", REPO / "examples/cpp/classify.cpp", *flags)

    # `c++ program.cpp fieldmodel.c` takes it for C++.
    run("c++", "-fsyntax-only", "-Wall", "-Werror", REPO / "clients/c/fieldmodel.c")
    run("c++", "-fsyntax-only", "-xc++", "-Iprefix/include", "-", input=b'extern "C" {\n#include <fieldmodel.h>\n}')

    frames = [picture(seed, 120, 200) // (seed + 1) for seed in range(4)]
    expected = [LABELS[device.client.predict("pets", frame).outputs["scores"].argmax()] for frame in frames]
    for program in ("example/classify", "./a.out"):
        lines = run(program, "pets", "200", "120", "3", input=b"".join(map(bytes, frames))).splitlines()
        assert [line.partition(": ")[2].rpartition(" (")[0] for line in lines] == expected

    # It has no variable that threads would share, and no name that could clash with a program's.
    symbols = [line.split() for line in run("objdump", "--syms", "prefix/lib/libfieldmodel.a").splitlines()]
    assert [symbol for symbol in symbols if "O" in symbol and {".data", ".bss", ".data.rel.local"} & set(symbol)] == []
    assert {symbol[-1][:3] for symbol in symbols if symbol[1:2] == ["g"]} == {"fm_"}


@pytest.mark.linux
def test_numbers_do_not_follow_the_programs_locale(device, tmp_path):
    definition = 'LC_NUMERIC\ndecimal_point ","\nthousands_sep "."\ngrouping 3\nEND LC_NUMERIC\n'
    (tmp_path / "commas.def").write_text(definition)
    subprocess.run(["localedef", "--force", "--quiet", "-i", tmp_path / "commas.def", tmp_path / "commas"])
    variables = {"LOCPATH": str(tmp_path), "LC_NUMERIC": "commas", "LC_ALL": "", "LANG": "C"}
    assert subprocess.check_output(["printf", "%.1f", "2"], env=os.environ | variables) == b"2,0"
    with Driver(device.socket, variables) as c:
        c.open_stream("sums")
        assert c.feedback(c.step(X, timeout=30.5).id, np.array([1.25, 2]))["error"] == 0.125


def test_no_call_fails_through_an_update_a_crash_and_a_restart(c, fleet, tmp_path):
    team, device = fleet
    x = np.arange(20_000, dtype=np.float32)[None]
    c.new_buffer(0, x.nbytes)

    def ask():
        check_scale(answer := c.predict("scale", Input(x, buffer=0)), x)
        return answer.version

    assert ask() == 1
    team.publish(scale(tmp_path, 2))
    device.wait(lambda: ask() == 2)
    device.wait_live("scale", 2)
    psutil.Process(device.model("scale")["worker_pid"]).kill()
    assert ask() == 2

    c.open_stream("sums")
    c.step(chunk(1))
    family = device.children()
    device.kill()
    psutil.wait_procs(family)
    c.begin_predict("scale", Input(x + 1, buffer=0))
    device.launch()
    check_scale(c.receive().answer(), x + 1)
    with pytest.raises(Failure, match="state_lost"):
        c.step(chunk(2))
    assert read(c.step(chunk(3))) == (1, 3)
