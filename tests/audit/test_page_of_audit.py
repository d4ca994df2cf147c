"""The HTML page of an audit: what it claims, what it shows, and that it is safe to open."""

import dataclasses
import html
import re
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
from matplotlib.path import Path

import iclaudit
from iclaudit.audit.output.charts import BoundsChart
from iclaudit.audit.output.data import csv_tables
from iclaudit.audit.output.page import audit_page
from support import DIABETES

HOSTILE = '<img src="http://x.invalid" onerror="a()">{{ 7 * 7 }}{count}'


def text_of(page):
    body = page.partition("<body>")[2] or page
    return " ".join(html.unescape(re.sub(r"<[^>]*>", "", body)).split())


def tables_under(page, heading):
    section = page.split(f">{heading}</h2>")[1].split("<h2")[0]
    return [
        [list(map(text_of, re.findall(r"<t[hd][ >].*?</t[hd]>", row))) for row in rows]
        for rows in (re.findall(r"<tr>.*?</tr>", each) for each in section.split("<table")[1:])
    ]


def loans():
    random = np.random.default_rng(0)
    income = random.integers(300, 700, 40)
    return pd.DataFrame(
        {
            "客户": [f"顧客-{number}" for number in range(40)],
            "収入": income,
            "शहर": random.choice(["दिल्ली", "กรุงเทพ"], 40),
            "结果": np.where(income + random.normal(0, 60, 40) > 500, "批准", "مرفوض"),
        }
    )


@pytest.fixture(scope="module")
def diabetes():
    return iclaudit.audit_table(DIABETES, "progression", move=30)


def with_bounds(result, bounds):
    first = result.open_queries[0]
    queries = [
        dataclasses.replace(first, at_least=low, at_most=high, exact=low == high)
        for low, high in bounds
    ]
    return dataclasses.replace(result, queries=queries)


def test_it_opens_with_the_verdict_and_names_what_was_tested(diabetes):
    text = text_of(audit_page(diabetes, 20))
    assert text.startswith(f"Changing the progression in {diabetes.at_most} of the 432 rows is")
    wanted = ["requirement is broken", "diabetes.csv", "ridge", ", ".join(diabetes.features)]
    for words in [*wanted, diabetes.threat, diabetes.covers]:
        assert words in text


@pytest.mark.parametrize(
    ("bounds", "said", "gate"),
    [
        ((3, 3), "proved that fewer rows cannot", "is proved to hold"),
        ((2, 9), "proved that it takes at least 2", "is neither broken nor proved"),
        ((1, 2), "nothing is proved", "is broken"),
        ((4, None), "in fewer than 4 of the 432 rows cannot", "is proved to hold"),
        ((1, None), "nothing is proved", "is neither broken nor proved"),
        ((None, None), "No allowed edit can", "is proved to hold"),
        ((0, 0), "It takes no edit", "is broken"),
    ],
)
def test_it_claims_a_proof_only_where_there_is_one(diabetes, bounds, said, gate):
    opening = text_of(audit_page(with_bounds(diabetes, [bounds]), 3).split("<h2")[0])
    assert said in opening
    assert f"The requirement {gate}" in opening


def verdict_of(result, min_rows):
    return text_of(audit_page(result, min_rows).split('<div class="box')[1].split("</div>")[0])


@pytest.mark.parametrize("min_rows", [None, 2])
def test_the_verdict_holds_what_the_proofs_assume(diabetes, min_rows):
    result = dataclasses.replace(diabetes, assumes=["Text is not edited.", HOSTILE])
    assert verdict_of(result, min_rows).endswith(f"Text is not edited.{HOSTILE}")


@pytest.mark.parametrize(
    ("gap", "said"),
    [({"unanswered": [7, 9]}, "query rows 7, 9"), ({"unfinished": True}, "There is no verdict")],
)
def test_what_was_not_tested_is_not_called_proved(diabetes, gap, said):
    result = dataclasses.replace(with_bounds(diabetes, [(None, None)]), assumes=[], **gap)
    assert said in verdict_of(result, 2)
    opening = text_of(audit_page(result, 2).split("<h2")[0])
    assert "is proved" not in opening


@pytest.mark.parametrize("scale", [1, 50])
def test_the_band_is_drawn_at_the_shares_that_were_found_and_proved(diabetes, scale):
    bounds = [(1, 2 * scale), (2 * scale, 2 * scale), (3 * scale, 7 * scale), (5 * scale, None)]
    band = BoundsChart(with_bounds(diabetes, [*bounds, (None, None)]).queries, None)
    heights = (np.arange(5) + 0.5) * 20
    for rows in range(1, 8 * scale, scale):
        found = sum(high is not None and high <= rows for _, high in bounds)
        possible = sum(low <= rows for low, _ in bounds)
        probes = [(band.x.position(rows), height) for height in heights]
        for polygon, count in ((band.found, found), (band.possible, possible)):
            corners = [tuple(map(float, pair.split(","))) for pair in polygon.split()]
            assert Path(corners).contains_points(probes).sum() == count
        assert band.counts(rows) == (found, possible - found, 5 - possible)


@pytest.mark.parametrize("kind", ["label", "joint", "drop", "add", "pool"])
def test_the_weakest_query_has_its_rows_in_full_and_by_name(kind):
    table = loans()
    pool = table.assign(结果=table["结果"].map({"批准": "مرفوض", "مرفوض": "批准"}))
    threat = {"kind": "add", "pool": pool} if kind == "pool" else {"kind": kind}
    result = iclaudit.audit_table(table, "结果", id="客户", holdout=1, budget=20, **threat)
    weakest = result.open_queries[0]
    asked, (head, *lines) = tables_under(audit_page(result, None), "The weakest query")
    columns = ["结果", "収入", "शहर"]

    def line(number, source=table):
        row = source.loc[number - 1]
        return [f"{row['客户']} (row {number})", *(str(row[name]) for name in columns)]

    assert asked[1] == line(weakest.row)
    assert head[1:] == columns
    if kind == "add":
        assert sum(int(each[0].split()[0]) for each in lines) == weakest.at_most
        assert lines[0][1] == weakest.added_rows[0]["结果"]
        return
    expected = {n: line(n, threat.get("pool", table)) for n in weakest.touched_rows}
    assert expected
    for edit in weakest.edits.itertuples():
        new = f"{edit.new:g}" if edit.column == "収入" else edit.new
        expected[edit.row][1 + columns.index(edit.column)] += f" → {new}"
    assert lines == list(expected.values())


def test_a_probability_is_shown_as_the_prediction():
    table = loans()[["収入", "结果"]]
    model = "sklearn.linear_model:LogisticRegression"
    result = iclaudit.audit_table(table, "结果", model=model, threshold=0.5, to="批准", holdout=2)
    assert "the probability that the model gives to 批准 is" in text_of(audit_page(result, None))
    assert csv_tables(result)["queries"].prediction.between(0, 1).all()


def test_the_damaging_rows_are_those_of_the_most_edits(diabetes):
    ((_, first, *_),) = tables_under(audit_page(diabetes, None), "The rows that do most damage")
    uses = pd.concat([query.edits for query in diabetes.queries]).row.value_counts()
    assert first[1] == f"{uses.max()} of 10 queries"
    assert uses[int(first[0])] == uses.max()


def test_users_text_stays_text_and_nothing_is_fetched():
    table = loans().replace({"批准": HOSTILE, "दिल्ली": HOSTILE})
    table["客户"] += HOSTILE
    table = table.rename(columns={"结果": HOSTILE, "収入": f"a{HOSTILE}"})
    result = iclaudit.audit_table(table, HOSTILE, id="客户")
    page = audit_page(dataclasses.replace(result, notes=[HOSTILE], table=HOSTILE), 2)
    assert f"Changing the {HOSTILE} in" in text_of(page)
    assert not re.search(r"<(img|script|link|iframe)|url\(|href=\"[^#]", page)


def test_ten_thousand_queries_make_a_small_page(diabetes):
    many = with_bounds(diabetes, [(1 + i // 3, 1 + i) for i in range(10_000)])
    page = audit_page(many, None)
    assert "weakest of 10,000 cases" in page
    assert "The other 9,900 are in queries.csv" in page
    assert len(page) < 300_000


def test_the_page_needs_neither_tensorflow_nor_matplotlib():
    program = (
        "import sys, iclaudit.audit.output.page\n"
        "assert not {'tensorflow', 'matplotlib'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
