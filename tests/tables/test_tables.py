"""Tests that each file format and notation is read correctly, or refused with a clear error."""

import gzip

import numpy as np
import pandas as pd
import pytest

from iclaudit import InputError, audit_table
from iclaudit.tables import limits
from iclaudit.tables.reading import read_queries, read_table

CLEAN = "size,age,price\n1.5,30,1200.25\n2.25,41,980.5\n0.125,25,1500\n"
# Other ways to save the same table, each of which must be read exactly as CLEAN is.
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
    "saved index": "Unnamed: 0,size,age,price\n0,1.5,30,1200.25\n1,2.25,41,980.5\n2,0.125,25,1500",
    "spaced thousands": CLEAN.replace("1200", "1 200").replace("1500", "1\u202f500"),
    "spaces and commas": "size;age;price\n1,5;30;1\xa0200,25\n2,25;41;980,5\n0,125;25;1 500\n",
    "swiss thousands": CLEAN.replace("1200", "1'200"),
    "units": CLEAN.replace("price\n", "price\nm²,years,€\n"),
    "one unit": CLEAN.replace("price\n", "price\n,,(EUR)\n"),
    "two header rows": "Flat,,Sale\n" + CLEAN,
    "R's row names": '"size" "age" "price"\n"1" 1.5 30 1200.25\n"2" 2.25 41 980.5\n'
    '"7" 0.125 25 1500\n'.replace(" ", "\t"),
    "full-width digits": CLEAN.replace("41", "４１"),
}


@pytest.fixture
def saved(tmp_path):
    """Return a function that writes text or bytes to a temporary file, and returns its path."""

    def save(text, name="table.csv"):
        (tmp_path / name).write_bytes(text if isinstance(text, bytes) else text.encode())
        return tmp_path / name

    return save


def assert_clean(table):
    """Check that a `table` has exactly the features, labels and row numbers of the CSV `CLEAN`."""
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
        (CLEAN.replace("age", "size "), "two columns called 'size'"),
        (CLEAN.replace("price", "prices"), "no column 'price'. Did you mean 'prices'"),
        (CLEAN + "1,2,3,4\n", "data row 4: there are more cells"),
        (CLEAN.replace("30", "thirty"), "data row 1, column 'age': 'thirty' is not a number"),
        (CLEAN.replace("41", "4 1"), "data row 2, column 'age': '4 1' is not a number"),
        (CLEAN.replace("41", "?"), r"data row 2, column 'age'.* pass --missing='\?'"),
        ('a,price\n"1,500",2\n"2,250",4\n', "unclear whether the comma of '1,500'"),
        ("a;price\n2;980\n5;1.250\n", "unclear whether the point of '1.250'"),
        (CLEAN.replace("size", "größe").encode("latin-1"), "not UTF-8"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
        ("", "empty"),
        ("size,price\n", "no data rows"),
    ],
)
def test_a_bad_or_ambiguous_file_is_refused_with_the_cause(saved, text, message):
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


def test_points_group_thousands_only_where_that_is_said_or_shown(saved):
    text = "a;price\n2;980\n5;1.250\n"
    assert list(read_table(saved(text), "price", decimal=",").y) == [980, 1250]
    assert list(read_table(saved(text.replace("5;", "0,5;")), "price").y) == [980, 1250]
    assert list(read_table(saved(text.replace("5;", "0.5;")), "price").y) == [980, 1.25]


def test_each_column_or_row_that_is_left_out_gets_a_note(saved):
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


def test_a_gzipped_file_is_read_and_its_unpacked_size_is_limited(saved, monkeypatch):
    packed = gzip.compress((CLEAN + "\n" * 2000).encode())
    assert_clean(read_table(path := saved(packed, "table.csv.gz"), "price"))
    with pytest.raises(InputError, match="Cannot read"):
        read_table(saved(packed[:-12], "cut.csv.gz"), "price")
    monkeypatch.setattr(limits, "MAX_BYTES", 1000)
    with pytest.raises(InputError, match="unpacks to more than"):
        read_table(path, "price")


def test_json_lines_read_as_the_clean_file(saved):
    lines = pd.read_csv(saved(CLEAN)).to_json(orient="records", lines=True)
    assert_clean(read_table(saved("\ufeff" + lines.replace("\n", "\r\n\n"), "t.jsonl"), "price"))
    assert_clean(read_table(saved(gzip.compress(lines.encode()), "t.jsonl.gz"), "price"))
    listed = pd.read_csv(saved(CLEAN)).to_json(orient="records", indent=2)
    assert_clean(read_table(saved(listed, "t.json"), "price"))
    for text, message in [
        (lines.replace('"age":41,', ""), "data row 2, column 'age': the value is missing"),
        (lines + "{oops\n", "line 4: .* one object a line"),
        ('[{"price": 1}, 2]', "entry 2: this is not a JSON object"),
        ('[\n{"price": 1},\n{oops}]', "line 3: .* a list of objects"),
    ]:
        with pytest.raises(InputError, match=message):
            read_table(saved(text, "t.json"), "price")


@pytest.fixture
def workbook(saved, tmp_path):
    """Return a workbook's path, whose data sheet follows a hidden, a cover and a summary sheet."""
    frame = pd.read_csv(saved(CLEAN))
    with pd.ExcelWriter(tmp_path / "book.xlsx") as book:
        (frame * 2).to_excel(book, sheet_name="Old", index=False)
        cover = pd.DataFrame({"Column": ["size", "price"], "Meaning": ["In m²", "In euros"]})
        cover.to_excel(book, sheet_name="About", index=False)
        frame[["price", "size"]].max().to_excel(book, sheet_name="Peaks", header=False)
        frame.to_excel(book, sheet_name="Flats", index=False)
        book.sheets["Old"].sheet_state, book.book.active = "hidden", 1
    return tmp_path / "book.xlsx"


def test_hidden_and_cover_sheets_are_passed_over(workbook):
    assert_clean(table := read_table(workbook, "price"))
    assert table.notes[0].endswith("--sheet can name another: 'About', 'Peaks', 'Old' (hidden).")
    with pytest.raises(InputError, match=r"no column 'rent'.* --sheet can name another"):
        read_table(workbook, "rent")


def test_a_sheet_can_be_named(workbook, saved):
    table = read_table(workbook, "price", sheet="old")
    assert list(table.y) == [2400.5, 1961, 3000]
    assert_clean(read_queries(saved(CLEAN), table, sheet="old"))
    with pytest.raises(InputError, match=r"no sheet 'Flat'\. Did you mean 'Flats'"):
        read_table(workbook, "price", sheet="Flat")
    with pytest.raises(InputError, match="not a workbook"):
        read_table(saved(CLEAN), "price", sheet="Flats")


def with_column(name, cells):
    """Return the CSV text `CLEAN` with a further column, which has this `name` and `cells`."""
    rows = zip(CLEAN.splitlines(), [name, *cells], strict=True)
    return "".join(f'{row},"{cell}"\n' for row, cell in rows)


@pytest.mark.parametrize(
    "cells",
    [
        ["2024-01-03", "2024-02-15T10:30:00Z", "2024-03-01 08:00"],
        ["03.01.2024", "15.02.2024", "1.3.24"],
        ["1/3/2024", "2/15/2024", ""],
        ["3 Jan 2024", "February 15, 2024", "1. März 2024"],
        [45294, 45337, 45352.5],
        [20240103, 20240215, 20240301],
    ],
    ids=lambda cells: str(cells[0]),
)
def test_dates_are_left_out_with_a_note(saved, cells):
    assert_clean(table := read_table(saved(with_column("Sale date", cells)), "price"))
    assert table.notes[0].startswith("Column 'Sale date' holds dates")


def test_numbers_that_only_resemble_dates_are_kept(saved):
    table = read_table(saved(with_column("income", [45294, 28000, 61500])), "price")
    assert ("income" in table.features, table.notes) == (True, [])
    assert_clean(read_table(saved(with_column("signed", [45294, 45337, 45352])), "price"))
    path = saved(with_column("date", [45294, 45337, 45352]))
    assert read_table(path, "price", ["date"]).features == ["date"]


@pytest.mark.parametrize(
    ("form", "note"), [("saved index", "Column 1 has no name"), ("units", "holds units")]
)
def test_a_saved_index_or_a_row_of_units_gets_a_note(saved, form, note):
    assert note in read_table(saved(FORMS[form]), "price").notes[0]


def test_a_column_that_counts_the_rows_gets_a_note():
    frame = pd.DataFrame({"index": range(12), "price": np.sin(range(12))})
    assert "'index' counts the rows, and was kept" in read_table(frame, "price").notes[0]


def test_accountants_negatives_are_negative(saved):
    table = read_table(saved(with_column("gain", ["(1,200.5)", "7.5-", "3"])), "price")
    assert list(table.x[:, 2]) == [-1200.5, -7.5, 3]


@pytest.mark.parametrize(
    ("cell", "markers"),
    [("?", ["?"]), ("Unknown", ["-", "unknown"]), ("-999.0", ["-999"]), ("N/A", [])],
)
def test_marked_cells_are_missing(saved, cell, markers):
    path = saved(CLEAN.replace("41", cell))
    table = read_table(path, "price", missing=markers, drop_missing=True)
    assert (list(table.rows), list(table.x[:, 1])) == ([1, 3], [30, 25])


def test_a_model_may_take_missing_features_but_never_a_missing_label(saved):
    table = read_table(saved(CLEAN.replace("41", "")), "price", keep_missing=True)
    np.testing.assert_array_equal(table.x[:, 1], [30, np.nan, 25])
    with pytest.raises(InputError, match="data row 2, column 'age'"):
        table.refuse_missing()
    with pytest.raises(InputError, match="data row 2, column 'price'"):
        read_table(saved(CLEAN.replace("980.5", "")), "price", keep_missing=True)


@pytest.mark.parametrize("unit", ["{} m2", "{}kg", "{} km/h", "{} °C", "EUR {}", "{} sq ft"])
def test_numbers_with_a_unit_are_refused_and_not_left_out(saved, unit):
    frame = pd.DataFrame(
        {"area": [unit.format(n) for n in (48.5, 71, 33.2, 95)], "n": [1, 7, 2, 5]}
    )
    for label, features in [("n", []), ("n", ["area"]), ("area", [])]:
        with pytest.raises(InputError, match=r"row 1, column 'area': .* is a number with a unit"):
            read_table(frame, label, features)
    assert read_table(frame, "n", categories=["area"]).features == ["area"]


def test_a_few_values_with_digits_are_categories():
    frame = pd.DataFrame(
        {
            "drive": list("44f4r44f"),
            "term": ["36 months", "60 months"] * 4,
            "kids": ["0", "1", "2", "3+"] * 2,
            "price": np.sin(range(8)),
        }
    )
    table = read_table(frame, "price", categories=["all"])
    assert [len(column.values) for column in table.context.features] == [3, 2, 4]
    assert read_table(frame, "term", exclude=["kids"]).features == ["drive", "price"]
    with pytest.raises(InputError, match="--missing"):
        read_table(frame.replace("3+", "?"), "price", categories=["all"])


@pytest.mark.parametrize(
    "texts",
    [
        ['"Never again, she said.', "Dull.", 'Worst of the year," he wrote.', '"Superb" it is.'],
        ['"Never again', "Dull.", 'A nail of 5"'],
        ["Fine.", 'It said "no".', '"Unclosed'],
    ],
)
def test_stray_quotation_marks_join_no_rows(saved, texts):
    lines = "text\tmood\n" + "".join(f"{text}\t{at % 2}\n" for at, text in enumerate(texts))
    table = read_table(saved(lines, "t.tsv"), "mood", verbatim=True)
    assert table.context.features[0].values == tuple(texts)


def test_an_unclosed_quotation_mark_is_refused_and_valid_quoting_is_read(saved):
    with pytest.raises(InputError, match="line 3: a cell starts with a quotation mark"):
        read_table(saved('text,mood\nFine,a\n"Superb" it is,b\n'), "mood", verbatim=True)
    frame = pd.DataFrame({"text": ['Two\n"lines"', "a\tb"], "mood": ["a", "b"]})
    table = read_table(saved(frame.to_csv(sep="\t", index=False)), "mood", verbatim=True)
    assert table.context.features[0].values == tuple(frame.text)
    assert_clean(read_table(saved(CLEAN.replace("41", '"41" ')), "price"))


def test_a_merged_cell_stands_in_each_row_that_it_covers(tmp_path):
    frame = pd.DataFrame({"town": list("AAABB"), "flat": list("vwxyz"), "price": [5, 1, 9, 2, 7]})
    with pd.ExcelWriter(path := tmp_path / "merged.xlsx") as book:
        frame.set_index(["town", "flat"]).to_excel(book, startrow=2, startcol=1)
    assert list(read_table(path, "price", ["town"]).x[:, 0]) == [0, 0, 0, 1, 1]


def test_a_named_index_is_a_feature_only_in_parquet_for_a_built_in_model(saved, tmp_path):
    frame = pd.read_csv(saved(CLEAN)).set_index("size")
    frame.to_parquet(path := tmp_path / "indexed.parquet")
    assert_clean(table := read_table(path, "price"))
    assert_clean(read_queries(frame, table))
    for table in read_table(frame, "price"), read_table(path, "price", takes=lambda _: True):
        assert table.features == ["age"]
        assert "the index 'size' was left out" in table.notes[0]
    assert read_table(frame, "price", exclude=["size"]).notes == []


def test_an_exact_name_wins(saved):
    path = saved(CLEAN.replace("size,age", "p95,P95"))
    table = read_table(path, "price", ["P95", "p95"])
    assert table.x[0].tolist() == [30, 1.5]
    with pytest.raises(InputError, match="none called 'p95'"):
        read_queries(saved("P95,b\n1,2\n", "q.csv"), table)
    with pytest.raises(InputError, match="could be any of 'Age', 'AGE'"):
        read_table(saved(CLEAN.replace("size,age", "Age,AGE")), "price", ["age"])


def test_a_long_cell_is_read_and_cut_short_in_messages(saved):
    long = "word " * 40_000
    path = saved(with_column("text", [long, "b", "c"]))
    assert read_table(path, "price", ["text"], verbatim=True).context.features[0].values[0] == long
    with pytest.raises(InputError, match="data row 2, column 'age'") as refusal:
        read_table(saved(CLEAN.replace("41", long)), "price")
    assert len(str(refusal.value)) < 600


@pytest.mark.parametrize("name", ["long.parquet", "long.xlsx", None])
def test_repeated_long_texts_are_refused_unless_they_are_unused(saved, tmp_path, monkeypatch, name):
    monkeypatch.setattr(limits, "MAX_LONG_TEXT", 2000)
    source = pd.read_csv(saved(CLEAN)).assign(terms=pd.Categorical(["word " * 200] * 3))
    if name:
        save = source.to_parquet if name.endswith("parquet") else source.to_excel
        save(source := tmp_path / name, index=False)
    with pytest.raises(InputError, match=r"of long texts, and the limit .* 'terms'"):
        read_table(source, "price")
    assert_clean(read_table(source, "price", exclude=["terms"]))
    assert_clean(table := read_table(source, "price", ["size", "age"]))
    assert_clean(read_queries(source, table))


def test_categories_that_would_fill_the_memory_are_refused():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"shop": rng.integers(3000, size=20_000), "y": rng.normal(size=20_000)})
    with pytest.raises(InputError, match=r"the limit is 1,50\d\. 'shop' has"):
        audit_table(frame, "y", categories="shop")
