"""Makes a release's notes from what the trainer gives, and from git."""

import math
import subprocess
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from agent.errors import UsageError
from model_contracts.notes import MAX_METRICS, MAX_NOTE, MAX_WORD, ReleaseNotes

_GIT_SECONDS = 20


def make_notes(
    source: Path, note: str | None, metrics: Mapping[str, Any], run_id: object, git_commit: str | None
) -> ReleaseNotes:
    """Without `git_commit`, git is asked about the repository that holds `source`."""
    if len(metrics) > MAX_METRICS:
        raise UsageError(f"A release holds up to {MAX_METRICS} metrics, not {len(metrics)}.")
    numbers = {_text("A metric's name", name, MAX_WORD): _number(name, value) for name, value in metrics.items()}
    commit, is_dirty = (git_commit, False) if git_commit else _git_state(source)
    return ReleaseNotes(
        note=_text("The note", note, MAX_NOTE) or None,
        metrics=numbers,
        run_id=_text("The run id", run_id, MAX_WORD) or None,
        git_commit=_text("The commit", commit, MAX_WORD) or None,
        git_dirty=is_dirty,
    )


def _text(what: str, value: object, limit: int) -> str:
    # A command line can hold bytes that are not UTF-8, and a manifest cannot.
    text = "" if value is None else str(value).encode(errors="replace").decode()
    if len(text) > limit:
        raise UsageError(f"{what} has {len(text)} characters, and the limit is {limit}. Shorten it.")
    return text


def _number(name: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError):
        number = math.nan
    if not math.isfinite(number):
        raise UsageError(f"The metric {name!r} must be a finite number, not {value!r}.")
    return number


def _git_state(source: Path) -> tuple[str | None, bool]:
    folder = source if source.is_dir() else source.parent
    commit = _git(folder, "rev-parse", "--verify", "HEAD")
    return commit, bool(commit and _git(folder, "status", "--porcelain", "--untracked-files=no"))


def _git(folder: Path, *arguments: str) -> str | None:
    """None outside a repository, and without git."""
    command = ["git", "--no-optional-locks", "-c", "core.fsmonitor=false", *arguments]
    try:
        done = subprocess.run(command, cwd=folder, capture_output=True, timeout=_GIT_SECONDS, check=True)
    except (OSError, subprocess.SubprocessError):
        return None
    return done.stdout.decode(errors="replace").strip()
