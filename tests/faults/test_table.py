"""Runs the table's quick strikes, and sees that each of its other rows has its test."""

import pytest

from tests.faults import strikes, table
from tests.support.processes import REPO

QUICK = table.strikes(slow=False)


@pytest.mark.parametrize("fault", QUICK)
def test_a_device_survives(fault, field, shelf):
    strikes.run(QUICK[fault], field, shelf)


def test_each_row_names_a_test_of_its_own():
    named = [each.split("::") for each in table.NAMED_TESTS]
    missing = [name for file, name in named if f"def {name}(" not in (REPO / file).read_text()]
    assert not missing, "These were renamed or deleted. Mend their rows in tests/faults/table.py."
    assert len(set(table.NAMED_TESTS)) == len(named)
