"""The one error that this package raises."""

import difflib
from collections.abc import Iterable


class ContractError(Exception):
    """A file or value breaks the contract. The message names the cause and the fix."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """The end of a message about an unknown `word`: the nearest right one, or else all of them."""
    known = list(choices)
    if nearest := difflib.get_close_matches(word.lower(), known, n=1):
        return f"Did you mean {nearest[0]!r}?"
    return f"Choose from: {', '.join(known) or '(none)'}."
