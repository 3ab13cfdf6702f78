"""A build takes at most 600 MB plus four times its weights. tests/soak has the same for every source."""

import pytest

from tests.operators.running import run_apart
from tests.system.build_memory import assert_within_bound, write_models


@pytest.mark.parametrize("name", ["frozen-convolutions", pytest.param("keras3-dense", marks=pytest.mark.thorough)])
def test_a_build_takes_at_most_600_mb_and_four_times_its_weights(tmp_path_factory, tmp_path, name):
    heavy = tmp_path_factory.mktemp("heavy")
    write_models(heavy, 150, [name])
    assert_within_bound(heavy / name, tmp_path)


def test_weights_that_the_converter_does_not_see_give_the_same_operators_and_answers():
    printed = run_apart("from tests.operators.large_weights import *; print(surplus_operators())")
    # In a branch the converter leaves a BATCH_MATMUL, which is no faster.
    assert printed.splitlines()[-1] == "{'_branch': {'FULLY_CONNECTED'}}"
