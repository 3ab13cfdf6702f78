"""Predictions on piles of data, with no daemon. docs/bulk.md is its manual."""

from agent.bulk._job import Failure
from agent.bulk._local import LocalModel
from agent.bulk._outcome import Outcome

__all__ = ["Failure", "LocalModel", "Outcome"]
