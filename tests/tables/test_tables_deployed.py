"""Tests that a model is audited on the table that it gets in production, or the user is told."""

import numpy as np
import pandas as pd
import pytest
from sklearn.compose import make_column_selector, make_column_transformer
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LinearRegression, LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import OneHotEncoder

from iclaudit import InputError, audit_table
from iclaudit.tables.context import decode
from iclaudit.tables.reading import read_queries, read_table

SAVERS = {
    "t.csv": lambda frame, path: frame.to_csv(path, index=False),
    "t.xlsx": lambda frame, path: frame.to_excel(path, index=False),
    "t.parquet": lambda frame, path: frame.to_parquet(path),
    "t.json": lambda frame, path: frame.to_json(path, orient="records"),
}


@pytest.fixture
def saved(tmp_path):
    """Return a function that saves text or a DataFrame to a temporary file, and gives its path."""

    def save(table, name="t.csv"):
        if isinstance(table, str):
            (tmp_path / name).write_text(table)
        else:
            SAVERS[name[name.index("t.") :]](table, tmp_path / name)
        return tmp_path / name

    return save


def features_of(table):
    return decode(table.context.features, table.x)


def takes_anything(context):
    return True


def two_groups(first, second, others=6):
    """Return six rows with the code `first` and a mean cost of 60, then `others` that cost 20."""
    costs = [58, 59, 60, 60, 61, 62] + [20] * others
    return pd.DataFrame({"code": [first] * 6 + [second] * others, "cost": costs})


def predict(table, query, model="ols", **options):
    """Audit a `table`, and return the first query's prediction and the audit's notes as text."""
    result = audit_table(table, "cost", model=model, queries=query, budget=1, **options)
    return result.queries[0].prediction, " ".join(result.notes)


@pytest.mark.parametrize("name", SAVERS)
@pytest.mark.parametrize("codes", [("0117", "117"), ("1.10", "1.1"), ("1e3", "1000")])
def test_codes_that_are_one_number_are_two_values(saved, name, codes):
    path = saved(two_groups(*codes), name)
    for code, mean in zip(codes, (60, 20), strict=True):
        query = saved(pd.DataFrame({"code": [code]}), "query_" + name)
        assert predict(path, query, categories="code")[0] == pytest.approx(mean)
    table = read_table(path, "code", classify=True)
    assert set(table.context.classes) == set(codes)
    np.testing.assert_array_equal(read_queries(path, table, labelled=True).y, table.y)


@pytest.mark.parametrize("name", SAVERS)
def test_codes_that_are_read_as_numbers_get_a_note(saved, name):
    table = read_table(saved(two_groups("0117", "250"), name), "cost")
    assert (table.x[0, 0], table.context.features[0].dtype) == (117, "int64")
    assert "'0117' were read as numbers" in table.notes[0]


def test_a_querys_code_with_a_leading_zero_does_not_match_a_number(saved):
    path = saved(two_groups(117, 250))
    later = saved("code,cost\n0117,1\n117,2\n", "later.csv")
    queries = read_queries(later, read_table(path, "cost", categories=["code"]))
    assert queries.context.features[0].values == ("117", "250", "0117")
    assert list(queries.x[:, 0]) == [2, 0]
    classes = read_table(path, "code", classify=True)
    with pytest.raises(InputError, match="'0117' is not a class"):
        read_queries(later, classes, labelled=True)
    resaved = saved("code,cost\n250.0,1\n117,2\n", "resaved.csv")
    assert list(read_queries(resaved, classes, labelled=True).y) == [1, 0]


@pytest.mark.parametrize("other", ["tS", "TS ", " TS", "TS."])
def test_two_common_spellings_are_refused_until_the_user_decides(saved, other):
    path = saved(two_groups("TS", other))
    query = pd.DataFrame({"code": ["TS"]})
    with pytest.raises(InputError, match="--spellings=keep"):
        predict(path, query, features="code")
    assert predict(path, query, features="code", spellings="keep")[0] == pytest.approx(60)
    assert predict(path, query, features="code", spellings="merge")[0] == pytest.approx(40)


@pytest.mark.parametrize("typo", ["Köln ", "Ko\u0308ln"])
def test_a_spelling_that_looks_identical_is_merged_as_a_typo(typo):
    table = read_table(pd.DataFrame({"a": ["Köln", typo, "Ayr"], "y": [1, 5, 2]}), "y", ["a"])
    assert table.context.features[0].values == ("Ayr", "Köln")
    assert "read as one value" in table.notes[0]


def one_hot_regression():
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    text = make_column_selector(dtype_exclude="number")
    columns = make_column_transformer((encoder, text), remainder="passthrough")
    return make_pipeline(columns, LinearRegression())


def test_a_rare_typo_is_merged_only_for_built_in_models(saved):
    path = saved(two_groups("TS", "ts ", others=1))
    query = pd.DataFrame({"code": ["TS"]})
    ours, note = predict(path, query, features="code")
    assert ours == pytest.approx(380 / 7)
    assert "read as one value" in note
    theirs, note = predict(path, query, one_hot_regression())
    assert theirs == pytest.approx(60)
    assert "kept apart" in note
    with pytest.raises(InputError, match="--spellings"):
        read_table(path, "code", verbatim=True)


def test_a_querys_spelling_is_matched_only_for_built_in_models(saved):
    path = saved(two_groups("Leeds", "York"))
    query = pd.DataFrame({"code": ["leeds "]})
    ours, note = predict(path, query, features="code")
    assert ours == pytest.approx(60)
    assert "'leeds ' was read as the table's 'Leeds'" in note
    theirs, note = predict(path, query, one_hot_regression())
    assert theirs == pytest.approx(40)
    assert "kept apart" in note


AWKWARD = """year,ref,garage,area,again,owner,pool,kids,lift,signed,day,size,empty,rent
2024,A1,None,48.5,48.5,True,True,1,1,2024-01-03,45294,48 m2,,790
2024,A2,Double,71.0,71.0,False,,,none,2024-01-15,45295,71 m2,,1120
2024,NA,none,33.2,33.2,True,False,2,2,2024-02-02,45299,33 m2,,615
2024,A4,Double ,95.2,95.2,False,True,0,1,2024-02-19,45301,95 m2,,1480
2024,A5,NA,62.4,62.4,True,False,3,2,2024-03-04,45310,62 m2,,905
2024,A6,Double,38.9,38.9,True,True,1,1,2024-03-18,45333,39 m2,,740
2024,A7,none,55.5,55.5,True,True,1,1,2024-03-19,45334,55 m2,,860
"""


@pytest.mark.parametrize("name", ["t.csv", "t.xlsx", "t.parquet"])
def test_a_users_model_gets_what_pandas_reads(saved, name):
    path = saved(AWKWARD)
    if name != "t.csv":
        frame = pd.read_csv(path, parse_dates=["signed"], keep_default_na=False, na_values=[""])
        path = saved(frame.drop(columns="pool"), name)
    read = {".csv": pd.read_csv, ".xlsx": pd.read_excel, ".parquet": pd.read_parquet}
    expected = read[path.suffix](path).drop(columns="rent")
    table = read_table(path, "rent", keep_missing=True, takes=takes_anything)
    pd.testing.assert_frame_equal(features_of(table), expected)
    assert table.left_out == {}
    queries = read_queries(path, table, keep_missing=True, is_users_own=True)
    pd.testing.assert_frame_equal(features_of(queries), expected)


def test_what_a_users_model_cannot_take_is_left_out_and_named(saved):
    def takes_categories(context):
        return not any(column.type == "text" for column in context.features)

    path = saved(AWKWARD)
    options = {"keep_missing": True, "exclude": ["size", "again"]}
    table = read_table(path, "rent", takes=takes_categories, **options)
    assert table.left_out == {"ref": 1, "signed": 8, "empty": 10}
    table = read_table(path, "rent", takes=lambda context: False, **options)
    assert table.left_out == {"ref": 1, "garage": 2, "signed": 8, "empty": 10}
    assert table.features[:2] == ["year", "area"]


def test_a_column_that_the_queries_lack_is_not_deployed(saved):
    frame = two_groups("a", "b").assign(year=2024, ref=[f"A{at}" for at in range(12)])
    prediction, note = predict(saved(frame), frame[["code"]], one_hot_regression())
    assert prediction == pytest.approx(60)
    assert "'year' is constant, and was left out" in note


def test_a_pipeline_that_picks_by_position_gets_the_files_positions(saved):
    frame = pd.DataFrame({"year": 2024, "area": [3, 1, 4, 9], "floor": [2, 7, 1, 8]})
    model = make_pipeline(make_column_transformer(("passthrough", [1])), LinearRegression())
    assert predict(saved(frame.assign(cost=10 * frame.area)), frame, model)[0] == pytest.approx(30)


def test_named_text_reaches_a_users_model_as_typed(saved):
    texts = ["A fine film. ", "a fine film", "None", "Dull and slow.", " So dull", "I loved it"]
    frame = pd.DataFrame({"text": texts, "cost": ["good", "good", "bad", "bad", "bad", "good"]})
    table = read_table(path := saved(frame), "cost", ["text"], takes=takes_anything)
    assert list(features_of(table).text) == texts
    asked = read_queries(saved("text\nN/A\n", "q.csv"), table, is_users_own=True)
    assert list(features_of(asked).text) == ["N/A"]
    unnamed = read_table(path, "cost", keep_missing=True, takes=takes_anything)
    pd.testing.assert_series_equal(features_of(unnamed).text, pd.read_csv(path).text)
    words = make_column_transformer((TfidfVectorizer(), "text"))
    model = make_pipeline(words, LogisticRegression())
    assert predict(path, pd.DataFrame({"text": ["dull"]}), model, features="text")[0] == "bad"


def test_a_table_knows_its_nameless_columns_and_its_dropped_rows(saved):
    path = saved(",a,y\n0,1.5,2\n1,4,7\n2,,1\n")
    table = read_table(path, "y", drop_missing=True)
    assert (table.left_out, table.rows_in_file) == ({"Unnamed: 0": 0}, 3)
    assert read_table(path, "y", drop_missing=True, exclude=["Unnamed: 0"]).left_out == {}


@pytest.mark.parametrize(
    ("labels", "given", "classes"),
    [
        ("b b b", ["c", "b", "a"], ("a", "b", "c")),
        ("2 10 2", ["10", "2", "1"], (1, 2, 10)),
        ("2 2 2", [1, 2], (1, 2)),
        ("117 117 117", ["0117", "117"], ("0117", "117")),
        ("True True True", ["true", "false"], (False, True)),
    ],
)
def test_classes_that_no_row_shows_can_be_named(saved, labels, given, classes):
    frame = pd.DataFrame({"x": [1.5, 2, 7], "y": labels.split()})
    result = audit_table(saved(frame), "y", queries=frame[["x"]][:1], classes=given)
    assert repr(result.classes) == repr(list(classes))
    assert str(result.queries[0].prediction) in labels.split()
    assert result.queries[0].at_most == 1


def test_a_query_without_a_usable_label_leaves_the_labels_type_alone():
    frame = pd.DataFrame({"x": [1.5, 2, 7, 9], "cost": [0, 0, 1, 1]})
    query = pd.DataFrame({"x": [8], "cost": ["unknown"]})
    assert predict(frame, query, LogisticRegression())[0] == 1


def test_classes_must_cover_the_rows_and_come_from_the_queries_otherwise():
    frame = pd.DataFrame({"x": [1.5, 2, 7, 9], "y": ["yes", "yes", "no", "no"]})
    with pytest.raises(InputError, match=r"data row 3: the label 'no' is not among --classes"):
        audit_table(frame, "y", classes=["yes", "maybe"])
    queries = pd.DataFrame({"x": [1, 5, 6, 8], "y": ["Yes", "maybe", "?", "no"]})
    result = audit_table(frame, "y", queries=queries)
    assert result.classes == ["maybe", "no", "yes"]
    assert [result.queries[at].prediction for at in (0, 3)] == ["yes", "no"]
    assert audit_table(frame, "y", queries=queries, classes=["no", "yes"]).classes == ["no", "yes"]
    with pytest.raises(InputError, match="--classes"):
        audit_table(frame.assign(y="yes"), "y")
