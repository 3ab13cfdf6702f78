"""Commands agree on how they are given a store, its keys and their waiting."""

import json

import pytest
import typer
from typer.testing import CliRunner

from agent.cli import device, stores
from agent.cli.app import app
from agent.errors import FieldmodelError
from tests.support.releases import Team

STORE_COMMANDS = typer.main.get_command(stores.app).commands


def invoke(*words, **variables):
    variables = {f"FIELDMODEL_{name.upper()}": str(value) for name, value in variables.items()}
    return CliRunner().invoke(app, list(map(str, words)), env=variables)


def parse(command, words):
    return STORE_COMMANDS[command].make_context(command, words).params


@pytest.mark.parametrize("command", STORE_COMMANDS)
def test_the_store_is_a_flag_a_variable_or_the_first_argument(command, monkeypatch):
    arguments = {"rollback": ["digits"], "retire": ["digits"], "export": ["stick"], "diff": ["digits", "1", "2"]}
    rest = arguments.get(command, [])
    wanted = parse(command, [*rest, "--store", "here", "--keys", "keys"])
    assert wanted["store"] == "here"
    assert parse(command, ["here", *rest, "--keys", "keys"]) == wanted
    assert parse(command, ["--keys", "keys", "here", *rest]) == wanted
    assert parse(command, ["--keys=keys", "--", "here", *rest]) == wanted
    monkeypatch.setenv("FIELDMODEL_STORE", "elsewhere")
    assert parse(command, ["here", *rest, "--keys", "keys"]) == wanted
    monkeypatch.setenv("FIELDMODEL_STORE", "here")
    assert parse(command, [*rest, "--keys", "keys"]) == wanted


def test_the_value_of_an_option_is_not_taken_for_the_store():
    found = parse("rollback", ["--channel", "digits", "--anonymous", "here", "--to", "2", "digits", "--keys", "here"])
    assert (found["store"], found["name"], found["channel"]) == ("here", "digits", "digits")


@pytest.mark.parametrize(("words", "message"), [([], "--store"), (["one", "--store", "two"], "extra argument")])
def test_no_store_or_two_is_wrong_usage(words, message):
    result = invoke("store", "list", *words)
    assert result.exit_code == 2
    assert message in result.output


def test_the_variables_serve_every_command_of_a_store(team, shelf):
    for version in (1, 2):
        team.publish(shelf.line(version))
    variables = {"store": team.store, "keys": team.keys}
    assert "Withdrew version 2" in invoke("store", "rollback", "line", **variables).output
    assert json.loads(invoke("rollout", "line", "--json", **variables).output)["stable"] == 1


def test_the_variables_verify_their_own_store_and_no_other(team, tmp_path):
    other = Team(tmp_path / "other").init()
    for variables in ({"keys": team.keys}, {"root": team.root}):
        assert "on trust" not in invoke("store", "verify", store=team.store, **variables).output
        assert isinstance(invoke("store", "verify", store=other.store, **variables).exception, FieldmodelError)
        assert "on trust" in invoke("store", "verify", other.store, store=team.store, **variables).output


@pytest.mark.parametrize(
    ("words", "waits"),
    [("update", False), ("unpin m", False), ("rollback m", True), ("pin m 1", True), ("retry m", True)],
)
def test_each_control_command_takes_wait_and_no_wait(words, waits, monkeypatch):
    sent = []
    monkeypatch.setattr(device, "_control", lambda _, request: sent.append(request.wait))
    for flags in ([], ["--wait"], ["--no-wait"]):
        assert invoke(*words.split(), *flags).exit_code == 0
    assert sent == [waits, True, False]


@pytest.mark.parametrize(
    "command", [("update", "--from"), ("store", "export", "store"), ("store", "verify", "s", "--root")]
)
def test_a_url_is_not_taken_for_a_path(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    refusal = str(invoke(*command, "http://user:hunter2@127.0.0.1:1/store").exception)
    assert "not a URL" in refusal and "hunter2" not in refusal
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("url", ["http://user:hunter2@127.0.0.1:1/s", "az://c/p?sig=hunter2", "user:a\\hunter2@host/s"])
@pytest.mark.parametrize("words", ["URL", "store URL", "status URL", "store list a URL", "store prune s --keep=URL"])
def test_a_word_that_the_parser_refuses_is_shown_without_its_secret(words, url):
    result = invoke(*words.replace("URL", url).split())
    assert result.exit_code == 2
    assert "Error" in result.output and "hunter2" not in result.output
