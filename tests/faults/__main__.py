"""Prints the tests that run the table, for pytest."""

from tests.faults.table import NAMED_TESTS

print("tests/faults", "tests/system/test_strikes.py", *NAMED_TESTS)
