"""CSV files and DataFrames."""

import io

import numpy as np
import pandas as pd
import pytest

from agent.errors import InvalidInput
from agent.media.dataframes import arrays_of
from model_contracts.tensors import ImageSpec, Signature
from tests.bulk.echo import Echo, spec

NAMED = spec("x", [-1, 2], columns=("sepal_length", "größe"))
UNNAMED = spec("x", [-1, 2])
PLAIN = "sepal_length,größe\n1.5,2\n-3,1250.25\n"
VALUES = [[1.5, 2], [-3, 1250.25]]


@pytest.fixture
def run(tmp_path):
    def run(content, *specs, name="table.csv", independent=True, stateful=False, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return Echo(*specs or [NAMED], independent=independent, stateful=stateful).run(tmp_path / name, **options)

    return run


@pytest.mark.parametrize(
    "content",
    [
        PLAIN,
        PLAIN.encode("utf-8-sig"),
        PLAIN.replace(",", "\t").replace("\n", "\r\n").encode("utf-16"),
        PLAIN.replace("\n", "\r"),
        PLAIN.replace(",", "|").rstrip(),
        "sepal_length;größe\r\n1,5;2\r\n-3;1250,25\r\n",
        "sepal_length;größe\n1,500;2\n\u22123;1.250,25\n",
        "sepal_length;größe\n1,5;2\n-3;1\u202f250,25\n",
        'sepal_length,größe\n"1,5",2\n-3,"1250,25"\n',
        '"sepal_length","größe"\n"1.500","2"\n"-3","1,250.25"\n',
        "sep=;\nsepal_length;größe\n1.5;2\n-3;1.25025E+03\n",
        "sepal_length,größe,,\n1.5,2,,\n,,,\n-3,1250.25,,\n,,,\n\n",
        " Sepal Length , GRÖSSE \n 1.5 , 2 \n-3, 1250.25\n",
        'id,größe,note,SepalLength\n7,2,"a;b,\n""c""",1.5\n8,1250.25,,-3\n',
        "Field survey, May\n\n,sepal_length,größe\n0,1.5,2\n1,-3,1250.25\n",
        "# sepal_length,größe\n1.5,2\n-3,1250.25\n",
        PLAIN.encode().replace(b"\n", b",\xb0C\n"),
    ],
    ids=lambda _: "",
)
def test_a_table_means_the_same_however_it_was_saved(run, content):
    echo = run(content)
    assert (echo.values(), echo.remarks) == (VALUES, [])


def test_inputs_are_found_by_their_own_names_and_get_their_types(run):
    specs = spec("age", [-1], "int64"), spec("town", [-1, 1], "string"), spec("owns", [-1], "bool"), spec("v", [-1, 2])
    echo = run("V_2,Town,owns,v_1,Age\n2,Köln,TRUE,1,9007199254740993\n4,007,0,3,41.0\n", *specs)
    assert [echo.values(name) for name in ("age", "owns", "v")] == [[2**53 + 1, 41], [True, False], [[1, 2], [3, 4]]]
    assert echo.values("town") == [["Köln".encode()], [b"007"]]


def test_names_that_differ_only_in_case_do_not_stand_in_for_each_other(run):
    both = spec("x", [-1, 2], columns=("T", "t"))
    assert run("t,T\n1,2\n", both).values() == [[2, 1]]
    assert "needs a column named 'T'" in run("t,u\n1,2\n", both).error


@pytest.mark.parametrize(
    ("cell", "dtype", "words"),
    [
        ("n/a", "float32", "Row 3, column 'b': 'n/a' is not a number."),
        ("", "float32", "Row 3, column 'b': it is empty."),
        ("nan", "float32", "not a finite number"),
        ("1e39", "float32", "that float32 can hold"),
        ("1_0", "float32", "is not a number"),
        ("12%", "float32", "is not a number"),
        ('"1,234"', "float32", "may be 1234 or 1.234"),
        ("2.5", "int32", "is not a whole number"),
        ("256", "uint8", "from 0 to 255"),
        ("2,5", "float32", "Row 3 has 3 cells, but the table has 2 columns"),
    ],
)
def test_a_bad_cell_is_named_and_costs_only_its_row(run, cell, dtype, words):
    echo = run(f"a,b\n1,2\n3,{cell}\n5,6\n", spec("x", [-1, 2], dtype, columns=("a", "b")))
    assert (list(echo.errors), np.array(echo.rows["x"]).tolist()) == ([1], [[1, 2], [5, 6]])
    assert words in echo.error


def test_a_point_between_semicolons_is_read_only_if_the_file_shows_what_it_means(run):
    assert "may be 1.234 or 1234" in run("x;y\n1.234;0\n", spec("x", [-1])).error
    assert run("x;y\n1.250;0\n0,5;0\n", spec("x", [-1])).values() == [1250, 0.5]
    assert run("x;y\n1.250;0\n0.5;0\n", spec("x", [-1])).values() == [1.25, 0.5]


def test_one_column_keeps_its_decimal_commas_and_the_place_of_a_gap(run):
    echo = run("x\n1,5\n\n2\n\n", spec("x", [-1, 1]))
    assert (np.ravel(echo.rows["x"]).tolist(), list(echo.errors)) == ([1.5, 2], [1])


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ("", "It is empty."),
        ("sepal_length,size\n1,2\n", "needs a column named 'größe', but the table has 'sepal_length', 'size'"),
        (PLAIN.encode("cp1252"), "Save it as CSV UTF-8"),
        ("größe,sepal_length,größe\n1,2,3\n", "2 columns are named 'größe'"),
        ('sepal_length,größe,note\n1,2,"open\n3,4,\n', "Row 2 cannot be read"),
        ("1,2,3\n", "Add the headings 'sepal_length', 'größe'"),
        (b"PK\3\4" + bytes(40), "Save it as CSV."),
    ],
    ids=lambda _: "",
)
def test_a_table_that_cannot_be_used_says_why(run, content, words):
    assert words in run(content).error


def test_without_names_order_is_used_only_when_it_is_all_there_is_and_is_said(run):
    echo = run("ID,b,a\n7,1.5,2\n", UNNAMED)
    assert echo.values() == [[1.5, 2]]
    assert "input 'x' gets 'b', 'a', in that order" in echo.remarks[0]
    for content in ("a,b,label\n1,2,3\n", "id,a\n1,2\n"):
        assert "does not say which columns fill it" in run(content, UNNAMED).error
    assert run("a,b,label\n1,2,3\n", UNNAMED, columns=("b", "a")).values() == [[2, 1]]


def test_an_input_called_like_one_column_still_takes_them_all(run):
    assert run("x,y\n1,2\n3,4\n", UNNAMED).values() == [[1, 2], [3, 4]]
    assert run("review\ngood \nx\n", spec("x", [-1], "string")).values() == [b"good", b"x"]


@pytest.mark.parametrize(
    ("content", "values"),
    [("0,1\n2,3\n", [[0, 1], [2, 3]]), ("0,1\n2.5,3.0\n", [[2.5, 3]]), (",0,1\n0,2,3\n", [[2, 3]])],
)
def test_a_table_without_headings_is_an_array(run, content, values):
    assert run(content, UNNAMED).values() == values


def test_later_files_follow_the_order_of_the_first(tmp_path):
    (tmp_path / "1.csv").write_text("a,b\n1,2\n")
    (tmp_path / "2.csv").write_text("b,a\n4,3\n")
    assert Echo(UNNAMED).run(tmp_path).values() == [[1, 2], [3, 4]]


def test_a_time_series_is_cut_into_windows(run):
    content = "a,b\n" + "".join(f"{n},{-n}\n" for n in range(7))
    names = {"columns": ("a", "b")}
    echo = run(content, spec("x", [-1, 3, 2], **names))
    assert np.array_equal(echo.rows["x"], np.stack([np.arange(6), -np.arange(6)], 1).reshape(2, 3, 2))
    assert echo.errors == {2: "The model takes 3 rows at a time, and from row 8 there are only 1."}
    assert run(content, spec("x", [-1, 2, 7], **names)).values() == [[list(range(7)), list(range(0, -7, -1))]]
    assert run(content, spec("x", [-1, -1, 2], **names)).calls == [(1, 7, 2)]
    assert [len(row) for row in run(content, spec("x", [-1, -1, 2], **names), window=3).rows["x"]] == [3, 3, 1]
    assert run(content, spec("x", [1, -1, 2], **names), stateful=True).calls == ["reset", *[(1, 1, 2)] * 7]


def test_rows_that_depend_on_each_other_go_and_fail_together(run):
    assert run(PLAIN, independent=False).calls == [(2, 2)]
    assert run(PLAIN, spec("x", [2], columns=NAMED.columns), independent=False).calls == [(2,), (2,)]
    echo = run(PLAIN + "1,?\n", independent=False)
    assert (echo.calls, "Row 4" in echo.error) == ([], True)


def test_a_bad_row_ends_its_stream_and_the_next_file_starts_afresh(tmp_path):
    (tmp_path / "1.csv").write_text("x\n1\n?\n3\n")
    (tmp_path / "2.csv").write_text("x\n4\n")
    echo = Echo(spec("x", [-1]), stateful=True).run(tmp_path)
    assert (echo.rows["x"], echo.calls) == ([1, 4], ["reset", (1,), "reset", (1,)])
    assert "the rows after it got no answer" in echo.error


def test_a_table_is_known_without_its_suffix_and_holds_pixels_for_an_image(run):
    assert run(PLAIN, name="export.txt").values() == Echo(NAMED).run(io.BytesIO(PLAIN.encode())).values() == VALUES
    assert run("0,9,99,255\n", spec("x", [-1, 2, 2, 1], image=ImageSpec())).rows["x"][0].dtype == np.uint8


def test_a_long_table_is_read_in_blocks(run):
    echo = run("x\n" + "\n".join(map(str, range(5000))), spec("x", [-1], "int32"))
    assert (echo.values(), len(echo.calls) < 100) == (list(range(5000)), True)


def arrays(frame, *specs):
    found = arrays_of(frame, Signature("", specs, ()))
    return {name: (array.dtype.name, array.tolist()) for name, array in found.items()}


def test_a_data_frame_is_matched_as_a_table_is():
    frame = pd.DataFrame({"Größe": [2, 1250.25], "town": ["a", "b"], "sepal length": [1.5, -3], "n": [1, 2]})
    frame = frame.astype({"n": "Int64", "town": "category"})
    assert arrays(frame, NAMED, spec("town", [-1], "string"), spec("n", [-1, 1], "int32")) == {
        "x": ("float32", VALUES),
        "town": ("object", ["a", "b"]),
        "n": ("int32", [[1], [2]]),
    }
    assert arrays(pd.DataFrame(VALUES), UNNAMED) == {"x": ("float32", VALUES)}
    with pytest.warns(UserWarning, match="gets 'b', 'a', in that order"):
        assert Echo(UNNAMED).run(pd.DataFrame(VALUES, columns=["b", "a"])).values() == VALUES


@pytest.mark.parametrize(
    ("values", "dtype", "words"),
    [
        ([1, None], "float32", "missing"),
        ([1, "2"], "float32", "takes a number"),
        ([1, 1e39], "float32", "float32 cannot hold"),
        ([1, 2.5], "int32", "int32 cannot hold"),
        ([1, -1], "uint8", "uint8 cannot hold"),
        (["a", 2], "string", "takes text"),
    ],
)
def test_a_bad_value_in_a_data_frame_is_named(values, dtype, words):
    with pytest.raises(InvalidInput, match=f"Row second, column 'x': .*{words}"):
        arrays(pd.DataFrame({"x": values}, ["first", "second"]), spec("x", [-1], dtype))
