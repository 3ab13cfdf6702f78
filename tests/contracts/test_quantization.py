import numpy as np
import pytest

from model_contracts.tensors import Quantization


@pytest.mark.parametrize(("dtype", "zero"), [("int8", -3), ("uint8", 131), ("int16", 0)])
@pytest.mark.parametrize("shape", [(), (0, 2), (2, 128), (40, 256)])
def test_few_integers_stand_for_the_same_numbers_as_many(dtype, zero, shape):
    stored = np.resize(np.arange(256).astype(dtype), shape)
    wanted = np.asarray((stored.astype("f") - np.float32(zero)) * np.float32(0.037))
    got = Quantization(dtype, 0.037, zero).decode(stored)
    assert got.flags.writeable
    np.testing.assert_array_equal(got, wanted, strict=True)
