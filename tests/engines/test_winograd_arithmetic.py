"""The delegate's libraries compute what plain arithmetic does, with each instruction set that this processor has."""

import shutil
import subprocess

import numpy as np
import pytest

from agent.engines import compiled, winograd
from agent.host.conventions import LIBRARY_SUFFIX
from agent.host.usage import cpu_features
from tests.support.convolutions import CHECKS, Convolution

FOLDER = winograd.FOLDER

pytestmark = pytest.mark.skipif(not (shutil.which("cc") or compiled.libraries(FOLDER)), reason="it needs a C compiler")

PRESENT = [feature for feature in ("avx512f", "avx2", "asimd") if feature in cpu_features().split()]


def test_there_is_a_library_for_each_instruction_set_and_the_widest_comes_first():
    assert PRESENT
    assert compiled.libraries(FOLDER) == [FOLDER / f"delegate-{feature}{LIBRARY_SUFFIX}" for feature in PRESENT]


@pytest.mark.parametrize("check", CHECKS)
@pytest.mark.parametrize("feature", PRESENT)
def test_each_library_agrees_with_plain_arithmetic(feature, check):
    check(FOLDER / f"delegate-{feature}{LIBRARY_SUFFIX}")


@pytest.mark.linux
@pytest.mark.skipif("avx512f" in PRESENT, reason="this processor runs the real one")
def test_the_layout_for_avx512_agrees_on_any_processor(tmp_path):
    """The compiler splits vectors that are wider than the registers."""
    library = tmp_path / "wide.so"
    flags = ["-O1", "-shared", "-fPIC", "-w", "-D__AVX512F__"]
    subprocess.run(["cc", *flags, *FOLDER.glob("*.c"), "-o", library], check=True)
    for check in CHECKS:
        check(library)


@pytest.mark.parametrize("terms", [{"side": 7}, {"stride": 2}, {"channels": (8, 16)}, {"node": 1}, {"node": -1}])
def test_a_layer_that_does_not_suit_is_refused(terms):
    with pytest.raises((RuntimeError, ValueError), match="does not suit"):
        Convolution(compiled.libraries(FOLDER)[0], **terms)


@pytest.mark.parametrize(("shape", "words"), [((1, 8, 8, 32), "wrong number"), ((1, 1, 8, 16), "too small")])
def test_a_picture_that_does_not_fit_is_refused(shape, words):
    with pytest.raises(RuntimeError, match=words):
        Convolution(compiled.libraries(FOLDER)[0], same=False)(np.zeros(shape, "f"))
