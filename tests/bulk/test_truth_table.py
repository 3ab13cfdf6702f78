"""Feedback from a CSV file, however it was saved."""

import pytest

from agent.bulk._truth_table import TruthTable
from agent.errors import InvalidInput
from model_contracts.predictions import Issuer

ID = Issuer("m", 1, 0, 0, {}).id_of(1, None, None)


def read(data):
    return [(row.id, row.problem or row.truth) for row in TruthTable("file", data).rows()]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("delimiter", ",;\t")
def test_any_encoding_line_ending_and_delimiter(encoding, ending, delimiter):
    lines = ["Checked on Monday", "", "note| ID |Truth|", 'x|a|"café, noir"|', "|b|007", "|||", "y|c|"]
    data = ending.join(lines).replace("|", delimiter).encode(encoding)
    assert read(data) == [("a", "café, noir"), ("b", "007"), ("c", None)]


@pytest.mark.parametrize(
    ("text", "truth"),
    [
        (f"{ID},cat", "cat"),
        (f"{ID};1,5;2", ["1.5", "2"]),
        (f"sep=;\nid;truth\n{ID};1.234,5", "1234.5"),
        (f"id,label\n{ID},cat", "cat"),
        (f"id,prediction_id,label_1,truth\n4,{ID},dog,cat", "cat"),
        (f"id,truth[0],truth[1]\n{ID},1,-2E-1", ["1", "-2E-1"]),
        (f'id,truth\n{ID},"[1, null]"', ["1", None]),
        (f"id,truth\n{ID},'=sum", "=sum"),
        (f"id,truth_a,truth_b\n{ID},,2", "Only some of its truth is filled in."),
        (f"id,truth\n{ID},1,5", "It has more cells than headings. Put quotes around one that holds ','."),
    ],
)
def test_columns_and_cells(text, truth):
    assert read(text.encode()) == [(ID, truth)]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "empty"),
        (b"a,b\n1,2", "headed 'id'"),
        (b"id,a,b\n", "'truth'"),
        (b"PK\3\4\xff", "workbook"),
        (b'id,truth\n"a', "quotes"),
    ],
)
def test_a_file_that_is_no_such_table_is_refused(data, words):
    with pytest.raises(InvalidInput, match=words):
        read(data)
