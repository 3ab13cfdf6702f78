"""Folders as PowerShell completes them, with a backslash before the closing quote."""

import json
import subprocess
import sys

import pytest

pytestmark = pytest.mark.windows

SHOW = "import json, sys, agent.host.command_line as ours; ours.mend_arguments(); print(json.dumps(sys.argv[1:]))"


@pytest.mark.parametrize(
    ("line", "meant"),
    [
        (r'check ".\my 模型\"', ["check", ".\\my 模型\\"]),
        (r'".\a b\" --store="C:\c d\" --keys "e f" -v', [".\\a b\\", "--store=C:\\c d\\", "--keys", "e f", "-v"]),
        (r'".\a b\\" c\ d', [".\\a b\\", "c\\", "d"]),
        (r'--note "for the 5\" screen" x', ["--note", 'for the 5" screen', "x"]),
        (r'--note "the \"new\" one"', ["--note", 'the "new" one']),
    ],
)
def test_arguments_are_what_was_meant(line, meant):
    start = subprocess.list2cmdline([sys.executable, "-c", SHOW])
    assert json.loads(subprocess.check_output(f"{start} {line}")) == meant
