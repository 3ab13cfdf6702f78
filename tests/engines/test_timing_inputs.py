"""Every engine is timed on inputs that it can read in place."""

import numpy as np
import pytest

from agent.engines.in_place import _can_be_read_in_place
from agent.engines.timing import as_on_a_lane


@pytest.mark.parametrize("offset", [0, 4, 16, 48])
def test_wherever_the_samples_lay(offset):
    samples = np.arange(100_000, dtype=np.uint8)[offset : offset + 80_000].reshape(2, 200, 200)
    placed = as_on_a_lane(samples)
    assert _can_be_read_in_place(placed)
    np.testing.assert_array_equal(placed, samples, strict=True)
