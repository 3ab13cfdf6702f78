"""`fieldmodel run` reads plain flags itself, and leaves the rest to typer."""

import pytest
import typer

from agent.cli.app import app
from agent.cli.running import plain_flags
from agent.settings import run as settings

RUN = typer.main.get_command(app).commands["run"]


def by_typer(words):
    params = RUN.make_context("run", list(words)).params
    return {name: list(value) if isinstance(value, tuple) else value for name, value in params.items() if value}


@pytest.mark.parametrize("name", settings.KINDS)
def test_each_flag_means_what_it_does_to_typer(name):
    flag = settings.flag_of(name)
    if settings.KINDS[name] is settings.SWITCH:
        lines = [[flag], [flag, flag], [flag, "-v"]]
    else:
        lines = [[flag, "a"], [f"{flag}=a=b"], [flag, "a", flag, "b c"], [flag, "--verbose"], ["-v", flag, "-1"]]
    for words in lines:
        assert plain_flags(words) == by_typer(words)


@pytest.mark.parametrize(
    "line", ["--help", "-h", "--stor x", "store", "--store", "--verbose=1", "--", "-vv", "--config https://a:b@c/d"]
)
def test_anything_else_is_left_to_typer(line):
    assert plain_flags(["--poll", "1", *line.split()]) is None
