"""Tests that a row of totals is detected from its numbers, and that an ordinary row is not."""

import numpy as np
import pandas as pd
import pytest

from iclaudit import InputError
from iclaudit.tables.reading import read_queries, read_table
from support import DIABETES


def flats(count=24):
    rng = np.random.default_rng(0)
    area = rng.uniform(30, 140, count).round(1)
    return pd.DataFrame(
        {
            "town": [f"Town {at}" for at in range(count)],
            "area": area,
            "rooms": rng.integers(1, 6, count),
            "rent": (11 * area + rng.normal(200, 60, count)).round(2),
        }
    )


def summary(frame, caption="Yhteensä", how="sum"):
    """Return one row that aggregates a `frame`, by default under the Finnish word for "total".

    The reader does not know that caption, so it must recognise the row by its numbers.
    """
    return frame.select_dtypes("number").agg([how]).round(2).assign(town=caption)


def stacked(*parts):
    return pd.concat(parts, ignore_index=True)


FLATS = flats()
TOTAL = summary(FLATS)
GROUPS = FLATS[:7], FLATS[7:15], FLATS[15:]
SUBTOTALS = stacked(*(part for group in GROUPS for part in (group, summary(group))))
RATED = FLATS.assign(rate=FLATS.rent / FLATS.area, number=range(1, 25))
# Each table comes with a pattern for the number of the row that the error must name.
WITH_TOTALS = {
    "last": (stacked(FLATS, TOTAL), 25),
    "first": (stacked(TOTAL, FLATS), 1),
    "sorted in": (stacked(FLATS[:9], TOTAL, FLATS[9:]), 10),
    "no caption": (stacked(FLATS, TOTAL).drop(columns="town"), 25),
    "only the label": (stacked(FLATS, TOTAL[["rent"]]), 25),
    "rounded for show": (stacked(FLATS, TOTAL).round(0), 25),
    "negative": (stacked(FLATS, TOTAL).drop(columns="town") * -1, 25),
    "beside a rate and an id": (stacked(RATED, TOTAL.assign(rate=13.4, number=25)), 25),
    "below other figures": (stacked(FLATS, summary(FLATS, "a", "max"), TOTAL), 26),
    "caption among numbers": (stacked(RATED, TOTAL.assign(number="Yhteensä")), 25),
    "subtotals": (SUBTOTALS, "(8|17|27)"),
    "subtotals above": (SUBTOTALS[::-1], "(1|11|20)"),
    "subtotals and total": (stacked(SUBTOTALS, TOTAL), "(8|17|27|28)"),
    "out of date": (stacked(FLATS[5:], summary(FLATS, "Total")), 20),
    "tiny": (pd.DataFrame({"n": ["x", "y", "Total"], "a": [1, 2, 3], "rent": [2, 3, 5]}), 3),
}


@pytest.mark.parametrize("form", WITH_TOTALS)
def test_a_row_of_totals_is_refused(form):
    frame, row = WITH_TOTALS[form]
    with pytest.raises(InputError, match=f"data row {row}: this is a row of totals"):
        read_table(frame, "rent", drop_missing=True)


def test_a_row_of_totals_is_refused_whichever_columns_are_used(tmp_path):
    stacked(FLATS, TOTAL).to_csv(tmp_path / "t.csv", index=False, sep=";", decimal=",")
    with pytest.raises(InputError, match=r"data row 25: .* the sum of the other rows"):
        read_table(tmp_path / "t.csv", "rent", ["rooms"])


def test_a_captioned_row_of_means_is_refused_except_as_a_query():
    frame = stacked(FLATS, summary(FLATS, "Average", "mean"))
    with pytest.raises(InputError, match="data row 25: this is a row of means"):
        read_table(frame, "rent")
    table = read_table(FLATS, "rent")
    assert len(read_queries(frame, table).rows) == 25
    with pytest.raises(InputError, match="row of totals"):
        read_queries(stacked(FLATS, TOTAL), table)


def test_a_row_that_may_be_chance_is_kept_with_a_note():
    frame = pd.DataFrame({"a": [3, 7, 4, 9, 23], "rent": [5, 2, 8, 4, 19]})
    assert (
        "data row 5 is the sum of the other rows. It was kept" in read_table(frame, "rent").notes[0]
    )


def imputed():
    """Return the table of flats, with two cells of its last row replaced by the column means."""
    frame = FLATS.astype({"rooms": float})
    frame.loc[23, ["area", "rooms"]] = frame[["area", "rooms"]][:23].mean()
    return frame


STEPS, DOUBLED = np.arange(1, 13), 2 ** np.arange(24)
WITHOUT_TOTALS = {
    "one average flat": FLATS.assign(state=["good"] * 12 + ["poor"] * 11 + ["average"]),
    "many average flats": FLATS.assign(state=["good", "poor", "average"] * 8),
    "total damage": FLATS.assign(damage=["none"] * 23 + ["total"]),
    "one giant": stacked(FLATS, TOTAL.assign(area=1900.4, rooms=61, rent=25_107.35)),
    "gaps filled with means": imputed(),
    "counts and fractions": pd.DataFrame(
        {"a": [1, 3, 4, 2, 8 / 3, 2], "rent": [2, 1, 3, 13 / 7, 5, 1]}
    ),
    "a grid": pd.DataFrame({"a": 100 * STEPS, "rent": (314.159 * STEPS).round(2)}),
    "doubling": pd.DataFrame({"a": DOUBLED, "b": 8 * DOUBLED + 1, "rent": FLATS.rent}),
    "half of all shares": pd.DataFrame({"a": [4, 9, 2, 7], "rent": [12.37, 50, 30.12, 7.51]}),
    "centred": (FLATS.iloc[:, 1:] - FLATS.iloc[:, 1:].mean()),
    "a ledger": pd.DataFrame({"a": [3, 8, 1, 5, 2], "rent": [812.37, 455.2, 1267.57, 90.1, 640]}),
    "diabetes": pd.read_csv(DIABETES, sep=None, engine="python").set_axis(
        [*"abcdefghij", "rent"], axis=1
    ),
}


@pytest.mark.parametrize("form", WITHOUT_TOTALS)
def test_a_table_without_totals_is_read_whole(form):
    assert len(read_table(WITHOUT_TOTALS[form], "rent").rows) == len(WITHOUT_TOTALS[form])


def random_table(rng, rows):
    columns = [
        rng.integers(0, 2, rows),
        rng.integers(1, 6, rows),
        rng.integers(-3, 4, rows),
        rng.poisson(0.4, rows),
        50 * rng.integers(1, 20, rows),
        np.arange(rows),
        rng.normal(0, 1, rows).round(1),
        rng.lognormal(3, 2, rows).round(),
        rng.pareto(0.8, rows).round(1),
    ]
    frame = pd.DataFrame(np.transpose(columns)[:, rng.permutation(9)[: rng.integers(2, 6)]])
    return frame.assign(derived=1.2 * frame[0] + frame[1])


def is_refused(frame):
    """Return whether reading a `frame` fails because it has a row of totals or means."""
    try:
        read_table(frame, "derived", ["0", "1"])
    except InputError as error:
        assert "row of" in str(error)
        return True
    return False


@pytest.mark.parametrize("count", [30, pytest.param(600, marks=pytest.mark.extra)])
def test_random_tables_are_refused_only_with_their_totals(count):
    rng = np.random.default_rng(count)
    frames = [random_table(rng, rng.choice([4, 6, 10, 20, 50, 200])) for _ in range(count)]
    assert not any(map(is_refused, frames))
    # A few hold only numbers so small that their sums could be chance.
    found = [is_refused(stacked(f, f.agg(["sum"]))) for f in frames if len(f) >= 20]
    assert np.mean(found) >= 0.97


@pytest.mark.parametrize("rows", [8, 12])
def test_standardised_columns_do_not_pass_for_sums(rows):
    """Check that standardised columns, with many digits but few distinct values, are accepted."""
    for seed in range(150):
        x = np.random.default_rng(seed).normal(size=(rows, 2)).round(2)
        table = pd.DataFrame((x - x.mean(axis=0)) / x.std(axis=0), columns=["a", "b"])
        assert len(read_table(table.assign(y=np.arange(rows) % 3), "y").rows) == rows
