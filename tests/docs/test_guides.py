"""Runs the three guides in one shell, as a reader would, and holds each command to the output that they show.

In a guide, a `console` block is commands and their output, and a block that starts with `# NAME.py` or `# NAME.toml`
is a file to save. Other blocks, such as the one that needs root, are not run. In an output, `...` stands for any text,
and a measured figure for any other.
"""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import pytest

from tests.support.processes import PATIENCE, REPO, environment

GUIDES = ("guide-publish.md", "guide-call.md", "guide-fleet.md")
STEP_DONE = "--- step done ---"
NUMBER = r"\d+(?:\.\d+)?(?:e-\d+)?"
MEASURED = re.compile(rf"{NUMBER} (?:ms|s|kB|MB)\b|\d+\.\d+(?:e-\d+)?")
# A reader takes a moment to type the next command.
UNTIL_DAEMON_ANSWERS = "until fieldmodel status > /dev/null 2>&1; do kill -0 $!; done"


class Step(NamedTuple):
    command: str
    output: str


def steps_of(page):
    for language, body in re.findall(r"^```(\w+)\n(.*?)^```", page, re.DOTALL | re.MULTILINE):
        file = re.match(r"# (\w+\.(?:py|toml))\n", body)
        if file:
            yield Step(f"cat > {file[1]} <<'END'\n{body}END", "")
        elif language == "console":
            for text in re.split(r"^\$ ", body, flags=re.MULTILINE)[1:]:
                command, _, output = text.partition("\n")
                yield Step(command, output)


def script_of(steps):
    lines = ["set -e", "exec 2>&1"]
    for step in steps:
        lines.append(step.command)
        if step.command.endswith("&"):
            lines.append(UNTIL_DAEMON_ANSWERS)
        lines.append(f"echo '{STEP_DONE}'")
    return "\n".join(lines)


def is_as_shown(shown, printed):
    def normalised(text):
        return " ".join(MEASURED.sub("#", text).split())

    parts = [re.escape(part.strip()) for part in normalised(shown).split("...")]
    return re.fullmatch(".*".join(parts), normalised(printed)) is not None


def free_port():
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        return listener.getsockname()[1]


def run_in_shell(script, folder):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    log = folder / "shell.log"
    with log.open("w") as output:
        shell = subprocess.Popen(
            ["bash", "-c", script], cwd=folder, env=environment({"PATH": path}), stdout=output, start_new_session=True
        )
    with suppress(subprocess.TimeoutExpired):
        shell.wait(2 * PATIENCE)
    # A step that failed leaves its daemon running.
    with suppress(ProcessLookupError):
        os.killpg(shell.pid, signal.SIGKILL)
    shell.wait()
    return log.read_text()


@pytest.mark.linux
@pytest.mark.skipif(not shutil.which("curl"), reason="The second guide calls curl.")
def test_the_guides_run_and_print_what_they_show(tmp_path):
    for name in ("tests", "examples"):
        (tmp_path / name).symlink_to(REPO / name)
    pages = "".join((REPO / "docs" / guide).read_text() for guide in GUIDES)
    steps = list(steps_of(pages.replace("127.0.0.1:8501", f"127.0.0.1:{free_port()}")))

    *outputs, unfinished = run_in_shell(script_of(steps), tmp_path).split(f"{STEP_DONE}\n")

    assert len(outputs) == len(steps), f"$ {steps[len(outputs)].command}\n{unfinished}"
    differences = [
        f"$ {step.command}\n{printed}"
        for step, printed in zip(steps, outputs, strict=True)
        if not is_as_shown(step.output, printed)
    ]
    assert not differences, "\n".join(differences)


@pytest.mark.parametrize(
    ("shown", "printed", "same"),
    [
        ("downloads 1.52 MB.", "downloads 998 kB.", True),
        ("first\n...\nlast", "first\nlast", True),
        ("first\n...\nlast", "first\na\nb\nlast", True),
        ("version 1 is stable", "version 2 is stable", False),
        ("", "Warning: something", False),
    ],
)
def test_only_measurements_and_what_is_left_out_may_differ(shown, printed, same):
    assert is_as_shown(shown, printed) == same
