"""Rounds, and what is made of them."""

import math
import statistics
from collections.abc import Iterator, Sequence


def turns(contenders: Sequence, rounds: int) -> Iterator:
    """Each once in every round, in an order that shifts, so that a drift in the machine favours none."""
    for number in range(rounds):
        first = number % len(contenders)
        order = [*contenders[first:], *contenders[:first]]
        yield from reversed(order) if number % 2 else order


def quantile(values: Sequence[float], share: float) -> float:
    """The smallest value that this share of the values does not exceed."""
    return sorted(values)[max(math.ceil(round(share * len(values), 9)) - 1, 0)]


def of_calls(rounds: Sequence[Sequence[float]]) -> dict:
    """From the seconds of each call in each round."""
    calls = [seconds for each in rounds for seconds in each]
    return of_rounds([statistics.median(each) for each in rounds]) | {"p99": quantile(calls, 0.99), "calls": len(calls)}


def of_rounds(figures: Sequence[float]) -> dict:
    return {"median": statistics.median(figures), "rounds": list(figures)}


def middle_half(figure: dict) -> tuple[float, float]:
    rounds = figure.get("rounds", [figure["median"]])
    return quantile(rounds, 0.25), quantile(rounds, 0.75)
