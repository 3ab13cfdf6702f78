"""The strikes in the table of faults that take several builds."""

import pytest

from tests.faults import strikes, table

SLOW = table.strikes(slow=True)


@pytest.mark.parametrize("fault", SLOW)
def test_a_device_survives(fault, field, shelf):
    strikes.run(SLOW[fault], field, shelf)
