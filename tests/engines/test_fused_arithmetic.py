"""The fusing delegate computes what plain arithmetic does, with each instruction set that this processor has."""

import platform
import re
import shutil
from pathlib import Path

import numpy as np
import pytest

from agent.engines import compiled, fused
from agent.host.usage import cpu_features
from tests.support.blocks import CHECKS, Network, Runner, random_block, takes_int8

LIBRARIES = compiled.libraries(fused.FOLDER)

pytestmark = pytest.mark.skipif(not (shutil.which("cc") or LIBRARIES), reason="it needs a C compiler")


def test_there_is_a_library_for_each_instruction_set_and_the_fastest_comes_first():
    present = [feature for feature in compiled.FEATURES if feature in cpu_features().split()]
    assert [library.stem for library in LIBRARIES] == [f"delegate-{feature}" for feature in present] != []


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("library", LIBRARIES, ids=lambda library: library.stem)
def test_each_library_agrees_with_plain_arithmetic(library, check):
    check(library)


@pytest.mark.skipif(platform.machine() == "aarch64", reason="LiteRT rounds otherwise there")
def test_the_plain_arithmetic_is_litert_s_own_to_the_last_step():
    for seed in range(20):
        network, _, least = random_block("int8", seed)
        pictures = network.sample(1, least + 5, least + 6)
        np.testing.assert_array_equal(Runner(network.file())(pictures), network.plainly(pictures))


def test_int8_is_refused_where_the_processor_has_no_dot_product():
    network, block, _ = random_block("int8", 0)
    with pytest.raises((RuntimeError, ValueError), match="int8 needs"):
        Runner(network.file(), next(each for each in LIBRARIES if not takes_int8(each)), block)


@pytest.mark.linux
def test_threads_that_share_a_wide_picture_do_not_each_have_room_for_it():
    """A worker's limit counts memory that is never touched, too."""

    def allocated():
        return int(re.search(r"VmData:\s*(\d+) kB", Path("/proc/self/status").read_text())[1]) << 10

    network = Network(3)
    network.convolve(network.convolve(network.convolve(network.input, 256), taps=3), 16)
    pictures = network.sample(1, 40, 500)
    between_layers = 40 * 500 * 256 * 4
    runner = Runner(network.file(), LIBRARIES[0], "0 1 2,", threads=8)
    before = allocated()
    runner(pictures)
    assert allocated() - before < 2 * between_layers


def separable(depthwise=(), project=(), channels=16):
    network = Network(16)
    middle = network.convolve(network.input, **{"taps": 3, **dict(depthwise)})
    got = network.convolve(middle, channels, **dict(project))
    network.add(got, network.input)
    return network, middle, got


@pytest.mark.parametrize(
    ("terms", "blocks"),
    [
        ({"depthwise": {"taps": 7}}, "0 1,"),
        ({"depthwise": {"stride": 3}}, "0 1,"),
        ({"depthwise": {"dilation": 2}}, "0 1,"),
        ({"project": {"taps": 3}}, "0 1,"),
        ({"channels": 8}, "0 1,"),
        ({"depthwise": {"stride": 2}}, "0 1 2,"),
        ({"depthwise": {"same": False}}, "0 1 2,"),
        ({"channels": 32}, "0 1 2,"),
        *(({}, blocks) for blocks in ("0,", "1 0,", "1 2,", "2,", "9,", "-1,", "0 1", "0 1 2 2 2,", "x,", ",")),
    ],
)
def test_a_block_that_does_not_suit_is_refused(terms, blocks):
    with pytest.raises((RuntimeError, ValueError), match="do not suit"):
        Runner(separable(**terms)[0].file(), LIBRARIES[0], blocks)


def test_a_block_is_refused_if_what_passes_between_its_layers_is_wanted():
    network, middle, got = separable()
    with pytest.raises(RuntimeError, match="do not suit"):
        Runner(network.file(got, middle), LIBRARIES[0], "0 1,")(network.sample(1, 8, 8))


@pytest.mark.parametrize(("shape", "words"), [((1, 8, 8, 32), "wrong number"), ((1, 2, 8, 16), "too small")])
def test_a_picture_that_does_not_fit_is_refused(shape, words):
    network, _, got = separable({"same": False})
    with pytest.raises(RuntimeError, match=words):
        Runner(network.file(got), LIBRARIES[0], "0 1,")(np.zeros(shape, "f"))
