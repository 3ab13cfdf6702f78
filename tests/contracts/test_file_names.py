import pytest

from model_contracts.file_names import unportable, unportable_beside
from model_contracts.text import parse_toml


@pytest.mark.parametrize(
    ("paths", "words"),
    [
        (["aux"], "'aux' is the name of a device"),
        (["nets/con.py"], "'nets/con.py' is the name of a device"),
        (["COM1/a.py"], "'COM1' is the name of a device"),
        (["nul .tar.gz"], "name of a device"),
        (["v1./a.py"], "'v1.' ends in a dot"),
        (["notes "], "ends in a dot or a space"),
        (["12:30.txt"], "has ':'"),
        (["C:/model.py"], "has ':'"),
        (["..\\model.py"], "has '\\\\'"),
        (["Net.py", "net.py"], "'Net.py' and 'net.py' differ only in case"),
        (["Lib/a.py", "lib/b.py"], "'Lib' and 'lib' differ"),
        (["Ж.txt", "ж.txt"], "differ only in case"),
    ],
)
def test_what_windows_cannot_hold_is_named_with_the_reason(paths, words):
    assert words in unportable(paths)


def test_ordinary_names_in_any_script_are_portable():
    names = [
        "auxil.py",
        "my.aux",
        "com10",
        "./a/b.py",
        "a/c.py",
        "b/B.py",
        "模型 1/ß.txt",
        "模型 1/ss.txt",
        ".index",
    ]
    assert unportable(names) is None


def test_a_name_that_is_there_already_stays_usable():
    there = ["aux", "Net", "net"]
    assert [unportable_beside(name, there) for name in ("aux", "net", "other")] == [None] * 3
    assert "differ only in case" in unportable_beside("NET", there)


@pytest.mark.parametrize(
    ("written", "path"),
    [
        (r"'\\nas\models\new'", "//nas/models/new"),
        (r'"\\\\nas\\models\\new"', "//nas/models/new"),
        (r'"C:\models\new\"', "C:/models/new/"),
    ],
)
def test_a_share_or_a_drive_in_toml_is_kept(written, path):
    assert parse_toml(f"store = {written}".encode(), "file", ["store"]) == {"store": path}
