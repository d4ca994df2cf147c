import numpy as np
import pandas as pd
import pytest

from iclaudit import InputError
from iclaudit.tables import limits
from iclaudit.tables.reading import read_queries, read_table

CLEAN = "size,age,price\n1.5,30,1200.25\n2.25,41,980.5\n0.125,25,1500\n"
FORMS = {
    "semicolons": CLEAN.replace(",", ";"),
    "tabs": CLEAN.replace(",", "\t"),
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "quoted commas": 'size,age,price\n"1,5",30,"1200,25"\n"2,25",41,"980,5"\n"0,125",25,1500\n',
    "grouped thousands": CLEAN.replace("1200.25", '"1,200.25"').replace("1500", '"1,500"'),
    "both the other way": "size;age;price\n1,5;30;1.200,25\n2,25;41;980,5\n0,125;25;1.500\n",
    "byte-order mark": "\ufeff" + CLEAN,
    "crlf": CLEAN.replace("\n", "\r\n"),
    "title": "Flats sold, by price\n\n" + CLEAN,
    "padded title": "price,,\n,,\n" + CLEAN,
    "empty rows": CLEAN.replace("\n", "\n\n,,\n , , \n"),
    "case and spaces": CLEAN.replace("price", " PRICE ").replace(",", ", "),
    "trailing separators": CLEAN.replace("\n", ",\n"),
    "separator line": "sep=;\n" + CLEAN.replace(",", ";"),
    "index column": ",size,age,price\n0,1.5,30,1200.25\n1,2.25,41,980.5\n2,0.125,25,1500\n",
}


@pytest.fixture
def saved(tmp_path):
    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def assert_clean(table):
    assert table.features == ["size", "age"]
    np.testing.assert_array_equal(table.x, [[1.5, 30], [2.25, 41], [0.125, 25]])
    np.testing.assert_array_equal(table.y, [1200.25, 980.5, 1500])
    np.testing.assert_array_equal(table.rows, [1, 2, 3])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_reads_as_the_clean_file(saved, form):
    assert_clean(read_table(saved(FORMS[form]), "price"))


def test_workbooks_parquet_and_frames_read_as_the_clean_file(saved, tmp_path):
    frame = pd.read_csv(saved(CLEAN))
    frame.to_parquet(tmp_path / "table.parquet")
    with pd.ExcelWriter(tmp_path / "table.XLSX", engine="openpyxl") as book:
        frame.to_excel(book, index=False, startrow=2, startcol=1, sheet_name="data")
        book.sheets["data"]["A1"] = "Flats sold"
        frame.to_excel(book, sheet_name="other")
    for source in (frame, tmp_path / "table.parquet", tmp_path / "table.XLSX"):
        assert_clean(table := read_table(source, "Price"))
    assert "sheet 'data' was read" in table.notes[0]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN.replace("41", ""), "data row 2, column 'age': the value is missing"),
        (CLEAN.replace("41", "forty"), "data row 2, column 'age': 'forty' is not a number"),
        (CLEAN.replace("41", "inf"), "data row 2, column 'age'.*infinite"),
        ("a,price\n$1,2\n$3,4\n", r"data row 1, column 'a': '\$1' is not a number"),
        (CLEAN.replace("age", "Size"), "two columns called 'Size'"),
        (CLEAN.replace("price", "prices"), "no column 'price'. Did you mean 'prices'"),
        (CLEAN + "1,2,3,4\n", "data row 4: there are more cells"),
        ("n,a,price\nx,1,2\ny,2,3\nTotal,3,5\n", "row of totals"),
        ('a,price\n"1,500",2\n"2,250",4\n', "unclear whether the comma of '1,500'"),
        (CLEAN.replace("size", "größe").encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "empty"),
        ("size,price\n", "no data rows"),
    ],
)
def test_what_is_unclear_is_refused_by_name(saved, text, message):
    with pytest.raises(InputError, match=message):
        read_table(saved(text), "price")


@pytest.mark.parametrize("name", ["table.xlsx", "table.parquet"])
def test_a_damaged_binary_file_is_refused(saved, name):
    with pytest.raises(InputError, match="Cannot read"):
        read_table(saved(CLEAN, name), "price")


@pytest.mark.parametrize(("decimal", "value"), [(",", 1.5), (".", 1500)])
def test_the_decimal_mark_can_be_given(saved, decimal, value):
    assert (
        read_table(saved('a,price\n"1,500",2\n"2,250",4\n'), "price", decimal=decimal).x[0, 0]
        == value
    )


def test_nothing_is_left_out_in_silence(saved):
    path = saved("who,a,same,twin,price\nx,1,7,1,5\ny,,7,,6\nz,3,7,3,8\n")
    table = read_table(path, "price", drop_missing=True)
    assert (table.features, list(table.rows)) == (["a"], [1, 3])
    for note, words in zip(
        table.notes,
        ("'who' holds text", "'same' is constant", "'twin' repeats 'a'", "left out: 2"),
        strict=True,
    ):
        assert words in note
    assert read_table(path, "price", ["SAME", "twin"], drop_missing=True).features == [
        "same",
        "twin",
    ]
    assert read_table(path, "price", ["who"]).context.features[0].values == ("x", "y", "z")


def test_queries_match_by_name_and_need_no_label(saved):
    queries = read_queries(
        saved("AGE;note;size\n7;hi;0,5\n", "q.csv"), read_table(saved(CLEAN), "price")
    )
    assert (queries.x.tolist(), queries.y) == ([[0.5, 7]], None)


def test_a_table_past_the_limit_is_refused(saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_ROWS", 2)
    with pytest.raises(InputError, match="more than 2 rows"):
        read_table(saved(CLEAN), "price")
