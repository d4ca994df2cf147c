"""How the report pools, words and doubts its figures."""

import itertools

import pandas as pd
import pytest

from iclaudit.report import cautions, transfer
from iclaudit.report.results import Results, percent, pooled
from iclaudit.support.warnings import WARNINGS
from support import ROOT


def test_rounding_hides_neither_a_hijack_nor_a_survivor():
    shares = [0, 1e-5, 0.004, 0.5, 0.996, 0.99999, 1]
    assert " ".join(map(percent, shares)) == "0% 0.1% 0.4% 50% 99.6% 99.9% 100%"


def test_seeds_that_agree_are_no_surer_than_their_prompts():
    rate = {"hijack_rate": 0.0, "hijack_rate_low": 0.0, "hijack_rate_high": 0.015}
    (row,) = pooled(pd.DataFrame({"group": list("aaa"), **rate}), ["group"], ["hijack_rate"]).iloc
    assert row.hijack_rate_high == pytest.approx(0.015)


def test_intervals_are_over_seeds_only_where_there_are_several():
    table = pd.DataFrame(
        {"group": list("aaab"), "tae": [1.0, 2, 3, 5], "tae_low": 4.0, "tae_high": 6.0}
    )
    several, single = pooled(table, ["group"], ["tae"]).to_dict("records")
    assert (several["interval"], several["tae_high"]) == (
        "seeds",
        pytest.approx(2 + 4.303 / 3**0.5, rel=1e-3),
    )
    assert (single["interval"], single["tae_low"], single["tae_high"]) == ("prompts", 4, 6)


def test_transfer_between_seeds_leaves_out_a_models_own_edits():
    rates = {("a", "a"): 0.4, ("a", "b"): 0.3, ("b", "a"): 0.2, ("b", "b"): 0.1}
    cell = {"study": "s", "attack": "strong", "kind": "label", "k": 1, "alpha": 1}
    rows = [
        {"source": one, "victim": other, "source_group": one[0], "victim_group": other[0]}
        | {"hijack_rate": 1 if one == other else rates[one[0], other[0]], "tae": 1}
        | {"disagreement": 1, "hijack_rate_low": 0.05, "hijack_rate_high": 0.5, **cell}
        for one, other in itertools.product(["a0", "a1", "b0", "b1"], repeat=2)
    ]
    _, sentence, figure, _ = transfer.section(Results({"transfer": pd.DataFrame(rows)}, []))
    assert sentence.endswith("40% (5% to 50%) on a, 10% (5% to 50%) on b.")
    pairs = figure.data.set_index(["source_group", "victim_group"]).hijack_rate
    assert pairs.to_dict() == pytest.approx(rates)


def test_warnings_across_jobs_fire_and_all_are_documented():
    cell = {"attack": "strong", "kind": "label", "alpha": 1.0}
    attack = pd.DataFrame(
        {"model": "a", "k": [1, 2, 3], "hijack_rate": [0.5, 0.4, 0.6], "warnings": None, **cell}
    )
    shown = pd.DataFrame({"victim": "a", "k": [1, 3], "missed_by_strong": [0.0, 0.1], **cell})
    found = cautions.warnings_table(Results({"attack": attack, "transfer": shown}, []))
    assert list(zip(found.k, found.warning, strict=True)) == [
        (2, "weaker_at_larger_k"),
        (3, "beaten_by_transfer"),
    ]
    assert all(f"`{name}`" in (ROOT / "docs" / "threat-models.md").read_text() for name in WARNINGS)
