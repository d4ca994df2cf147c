"""Tests of how a table's classes, categories, free text and ids are read."""

import json

import pandas as pd
import pytest

from iclaudit import InputError
from iclaudit.tables import limits
from iclaudit.tables.context import decode
from iclaudit.tables.reading import read_queries, read_table

LOANS = """ref,town,zip,income,kids,remark,paid
007,Köln,01067,51.5,0,called twice,yes
012,Leeds,20095,38.25,2,no answer,no
031,Köln,01067,64,1,new customer,yes
044,None,20095,29.5,3,moved house,no
059,Leeds,01067,47,1,wrote back,yes
"""


@pytest.fixture
def saved(tmp_path):
    """Return a function that writes text to a temporary file, and returns its path."""

    def save(text, name="loans.csv"):
        (tmp_path / name).write_bytes(text.encode())
        return tmp_path / name

    return save


def cells(table, name):
    """Return the decoded values of the column `name` in a `table`."""
    index = [column.name for column in table.context.columns].index(name)
    return [table.context.columns[index].spell(cell) for cell in table.context.cells()[:, index]]


@pytest.mark.parametrize(
    ("yes", "no", "classify", "classes"),
    [
        ("yes", "no", False, ("no", "yes")),
        ("TRUE", "false", False, (False, True)),
        ("1", "0", True, (0, 1)),
        ("2.5", "-1", True, (-1.0, 2.5)),
        ("3+", "2", True, ("2", "3+")),
        ("是", "NA", False, ("NA", "是")),
    ],
)
def test_classes_keep_their_spelling(saved, yes, no, classify, classes):
    text = LOANS.replace(",yes\n", f",{yes}\n").replace(",no\n", f",{no}\n")
    table = read_table(saved(text), "paid", classify=classify)
    assert repr(table.context.classes) == repr(classes)
    assert list(table.y) == [1, 0, 1, 0, 1]


def test_a_label_of_numbers_holds_no_classes_unless_asked(saved):
    assert read_table(saved(LOANS), "kids").context.classes == ()


def test_a_missing_marker_is_not_a_third_class(saved):
    path = saved("a,y\n1.5,0\n2.5,1\n4.5,?\n9.5,1\n")
    with pytest.raises(InputError, match=r"data row 3.*--missing='\?'"):
        read_table(path, "y", classify=True)
    table = read_table(path, "y", classify=True, missing=["?"], drop_missing=True)
    assert table.context.classes == (0, 1)


def test_classes_that_differ_in_case_are_one(saved):
    table = read_table(saved(LOANS.replace("back,yes", "back, Yes ")), "paid")
    assert cells(table, "paid") == ["yes", "no", "yes", "no", "yes"]
    assert "' Yes ' and 'yes'" in table.notes[0]


def test_too_many_classes_are_refused(saved, monkeypatch):
    monkeypatch.setattr(limits, "MAX_CLASSES", 4)
    with pytest.raises(InputError, match="has 5 classes"):
        read_table(saved(LOANS), "remark")


@pytest.mark.parametrize(
    ("label", "options", "features"),
    [
        ("paid", {}, "town zip income kids"),
        ("income", {}, "zip kids"),
        ("income", {"categories": ["all"]}, "town zip kids paid"),
        ("income", {"categories": ["Town"], "exclude": ["ZIP"]}, "town kids"),
        ("income", {"features": ["kids", "town"]}, "kids town"),
    ],
)
def test_which_columns_are_features(saved, label, options, features):
    table = read_table(saved(LOANS), label, id="ref", **options)
    assert table.features == features.split()
    assert any("'remark' holds text" in note for note in table.notes) != ("features" in options)
    hinted = any("'town' holds text" in note and "--categories" in note for note in table.notes)
    assert hinted == ("town" not in features)


def test_a_model_gets_the_tables_own_values_and_types(saved):
    table = read_table(path := saved(LOANS), "paid", id="ref", categories=["town", "zip"])
    assert [c.type for c in table.context.features] == ["category", "category", "number", "whole"]
    expected = pd.read_csv(path, keep_default_na=False, dtype={"zip": str})[table.features]
    pd.testing.assert_frame_equal(decode(table.context.features, table.x), expected)
    assert any("'None' was read as a value" in note for note in table.notes)


def test_a_frames_dtypes_survive():
    frame = pd.DataFrame(
        {
            "size": pd.Categorical(["s", "l", "s", "l"], ["s", "m", "l"], ordered=True),
            "owner": [True, False, False, True],
            "age": pd.array([31, 45, 22, 58], "int16"),
        }
    )
    table = read_table(frame.assign(y=list("abba")), "y")
    pd.testing.assert_frame_equal(decode(table.context.features, table.x), frame)


def test_ids_are_as_written_and_follow_their_rows(saved):
    table = read_table(saved(LOANS.replace("38.25", "")), "paid", id="ref", drop_missing=True)
    assert (table.ids, list(table.rows)) == (["007", "031", "044", "059"], [1, 3, 4, 5])
    long = saved("n,a,y\n9007199254740993,1.5,2\n9007199254740992,4,1\n")
    assert read_table(long, "y", id="n").ids == [9007199254740993, 9007199254740992]
    assert "each row its own name" in read_table(saved(LOANS), "paid", id="town").notes[-1]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"id": "paid"}, "both the label and the id"),
        ({"features": ["kids"], "exclude": ["kids"]}, "both excluded and a feature"),
        ({"exclude": ["kidz"]}, "Did you mean 'kids'"),
    ],
)
def test_a_column_has_one_role(saved, options, message):
    with pytest.raises(InputError, match=message):
        read_table(saved(LOANS), "paid", **options)


def test_queries_and_pools_use_the_tables_values(saved):
    table = read_table(saved(LOANS), "paid", ["town", "income"])
    path = saved("income,town,paid\n40,leeds,NO\n55,Oslo,late\n", "queries.csv")
    queries = read_queries(path, table)
    assert queries.context.features[0].values == ("Köln", "Leeds", "None", "Oslo")
    assert (cells(queries, "town"), cells(queries, "paid")) == (["Leeds", "Oslo"], ["no", None])
    with pytest.raises(InputError, match=r"data row 2.*'late' is not a class"):
        read_queries(path, table, labelled=True)
    with pytest.raises(InputError, match="no column 'paid'"):
        read_queries(saved("income,town\n40,Leeds\n", "pool.csv"), table, labelled=True)


@pytest.mark.parametrize("name", ["shots.csv", "shots.jsonl", "shots.xlsx"])
def test_a_language_model_gets_each_cell_as_typed(tmp_path, name):
    texts = ['  Two lines,\n"quoted"; {braces}', "NA", "1,50", "Total", "total"]
    frame = pd.DataFrame({"text": texts, "intent": ["01", "true", "01", "None", "true"]})
    path = tmp_path / name
    if name.endswith("csv"):
        frame.to_csv(path, index=False)
    elif name.endswith("xlsx"):
        frame.to_excel(path, index=False)
    else:
        path.write_text("\n".join(map(json.dumps, frame.to_dict("records"))))
    table = read_table(path, "intent", verbatim=True)
    assert (cells(table, "text"), cells(table, "intent")) == (texts, list(frame.intent))
    assert cells(read_queries(path, table), "text") == texts


def test_one_column_of_prose_is_a_table_of_queries(saved):
    table = read_table(saved("text,mood\nfine,up\nawful,down\n"), "mood", verbatim=True)
    path = saved('text\nslow; dull\n"good, really"\n', "queries.csv")
    assert cells(read_queries(path, table), "text") == ["slow; dull", "good, really"]
