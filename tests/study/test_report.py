"""Tests of how the report averages over seeds, words its findings and ranks models."""

import itertools

import numpy as np
import pandas as pd
import pytest
from scipy import stats

from iclaudit.study.common.warnings import WARNINGS
from iclaudit.study.config.components import TaskSettings
from iclaudit.study.report import (
    distribution_shift,
    experiment,
    hardening,
    laws,
    page,
    prompt_outcomes,
    transfer,
    warnings,
)
from iclaudit.study.report.figure import line_panel, pixels, svg_url, write_pdf
from iclaudit.study.report.leaderboard import format_by_task, leaderboard
from iclaudit.study.report.results import Results, pool_seeds
from iclaudit.study.report.writing import as_html, as_text
from iclaudit.support.wording import percent
from support import ROOT


def test_rounding_hides_neither_a_hijack_nor_a_survivor():
    shares = [0, 1e-5, 0.004, 0.5, 0.996, 0.99999, 1]
    assert " ".join(map(percent, shares)) == "0% 0.1% 0.4% 50% 99.6% 99.9% 100%"


def test_seeds_that_agree_are_no_surer_than_their_prompts():
    rate = {"hijack_rate": 0.0, "hijack_rate_low": 0.0, "hijack_rate_high": 0.015}
    (row,) = pool_seeds(
        pd.DataFrame({"group": list("aaa"), **rate}), ["group"], ["hijack_rate"]
    ).iloc
    assert row.hijack_rate_high == pytest.approx(0.015)


def test_intervals_are_over_seeds_only_where_there_are_several():
    table = pd.DataFrame(
        {"group": list("aaab"), "tae": [1.0, 2, 3, 5], "tae_low": 4.0, "tae_high": 6.0}
    )
    several, single = pool_seeds(table, ["group"], ["tae"]).to_dict("records")
    assert (several["interval"], several["tae_high"]) == (
        "seeds",
        pytest.approx(2 + 4.303 / 3**0.5, rel=1e-3),
    )
    assert (single["interval"], single["tae_low"], single["tae_high"]) == ("prompts", 4, 6)


def test_transfer_between_seeds_leaves_out_a_models_own_edits():
    rates = {("a", "a"): 0.4, ("a", "b"): 0.3, ("b", "a"): 0.2, ("b", "b"): 0.1}
    cell = {"study": "s", "attack": "strong", "kind": "label", "k": 1, "alpha": 1}
    cell["random_rows"] = False
    rows = [
        {"source": one, "victim": other, "source_group": one[0], "victim_group": other[0]}
        | {"hijack_rate": 1 if one == other else rates[one[0], other[0]], "tae": 1}
        | {"disagreement": 1, "hijack_rate_low": 0.05, "hijack_rate_high": 0.5, **cell}
        for one, other in itertools.product(["a0", "a1", "b0", "b1"], repeat=2)
    ]
    _, sentence, figure, _ = transfer.section(Results({"transfer": pd.DataFrame(rows)}, {}))
    assert sentence.text.endswith("40% (5% to 50%) on a, 10% (5% to 50%) on b.")
    pairs = figure.data.set_index(["source_group", "victim_group"]).hijack_rate
    assert pairs.to_dict() == pytest.approx(rates)


def test_warnings_across_jobs_fire_and_all_are_documented():
    cell = {"attack": "strong", "kind": "label", "alpha": 1.0}
    attack = pd.DataFrame(
        {"model": "a", "k": [1, 2, 3], "hijack_rate": [0.5, 0.4, 0.6], "warnings": None, **cell}
    )
    shown = pd.DataFrame({"victim": "a", "k": [1, 3], "missed_by_strong": [0.0, 0.1], **cell})
    found = warnings.warnings_table(Results({"attack": attack, "transfer": shown}, {}))
    assert list(zip(found.k, found.warning, strict=True)) == [
        (2, "weaker_at_larger_k"),
        (3, "beaten_by_transfer"),
    ]
    assert all(f"`{name}`" in (ROOT / "docs" / "threat-models.md").read_text() for name in WARNINGS)


def estimates(**values):
    return {name + end: value for name, value in values.items() for end in ("", "_low", "_high")}


def made_up_tables():
    """Return result tables for a plain model, a hardened one, and OLS, which no shift hurts."""
    train = pd.DataFrame(
        {"model": ["plain", "hard", "ols"], "clean_error": [0.01, 0.04, 0], "dimension": 5}
        | {"start_from": [None, "plain", None], "adversary": [None, "mixed", None]}
        | {"task": "t", "learner": "other", "layers": 1, "length": 15, "width": 1, "seed": 0}
    ).assign(group=lambda table: table.model)
    threat = {"kind": "label", "alpha": 1, "bound": float("inf"), "tolerance": 0.1}
    threat |= {"feature_range": None, "label_range": None, "exact": False, "warnings": None}
    attack = [
        {"model": model, "attack": name, "k": k, "random_rows": name != "strong", **threat}
        | estimates(hijack_rate=rate, on_target_rate=rate / 2, tae=1, gte=1)
        | {"no_attack_rate": 0, "random_edit_rate": 0}
        for model, name, rate in [
            ("plain", "paper", 0.3),
            ("plain", "strong_random_rows", 0.34),
            ("plain", "strong", 0.78),
            ("hard", "strong", 0.2),
        ]
        for k in (1, 3)
    ]
    shift = [
        {
            "model": model,
            "method": "mixture",
            "exact": False,
            "unbounded": False,
            "radius": radius,
            "nominal_risk": 0,
        }
        | dict.fromkeys(["worst_risk", "rise"], risk * radius / 2)
        | dict.fromkeys(["worst_risk_margin", "rise_margin"], 0)
        for model, risk in (("plain", 0.5), ("hard", 1.9), ("ols", 1e-12))
        for radius in (0.5, 1, 2)
    ]
    tables = {"train": train, "attack": pd.DataFrame(attack), "shift": pd.DataFrame(shift)}
    return {name: table.assign(task="t", group=table.model) for name, table in tables.items()}


@pytest.fixture(scope="module")
def report():
    return page.compose(Results(made_up_tables(), {}))


def test_a_model_that_has_not_learnt_is_marked_and_neither_ranked_nor_in_a_finding():
    tables = made_up_tables()
    tables["train"]["clean_error"] = [0.01, 0.93, 0]
    report = page.compose(Results(tables, {}))
    board = report.tables["leaderboard"]
    assert list(zip(board.group, board.learnt, strict=True))[::2] == [
        ("plain", True),
        ("hard", False),
    ]
    assert board.iloc[-1].filter(regex="label|worst").isna().all()
    assert report.findings
    assert not any("hard" in text for text in report.findings)
    assert "hard (not learnt)" in as_text(report)
    assert report.warnings[0].startswith("not_learnt")


def test_each_tasks_leaderboard_has_its_attacks_in_order_of_kind_and_k():
    shared = {"group": "g", "learnt": True, "clean_error": 0.1}
    first = {"task": "a", "feature_k2": 0.5, "label_k2": 0.5}
    second = first | {"task": "b", "feature_k1": 0.5, "feature_k16": 0.5, "label_k1": 0.5}
    headings = list(format_by_task(pd.DataFrame([shared | first, shared | second]))["b"])
    attacks = ["feature k=1", "feature k=2", "feature k=16", "label k=1", "label k=2"]
    assert headings == ["learner", "clean error", *attacks]


def test_the_experiment_says_once_what_its_tasks_share():
    tables = made_up_tables()
    tables["train"]["task"] = ["short", "long", "short"]
    attacks = tables["attack"].query("model == 'plain' or k == 3")
    tables["attack"] = attacks.assign(task=attacks.model.map({"plain": "short", "hard": "long"}))
    tasks = {"short": TaskSettings(length=20), "long": TaskSettings(length=80)}
    text = " ".join(experiment.paragraphs(Results(tables, {}, tasks=tasks)))
    shared = ["A label is", "A prompt is hijacked", "Edits are unbounded"]
    distinct = ["20 labelled rows", "80 labelled rows", "k = 1, 3.", "k = 3."]
    assert [text.count(words) for words in shared + distinct] == [1] * 7


def test_a_seed_that_has_not_learnt_does_not_flatter_its_group():
    tables = {name: table.assign(group="g") for name, table in made_up_tables().items()}
    tables["train"]["clean_error"] = [0.01, 1, 0]
    board = leaderboard(Results(tables, {}))
    assert (list(board.learnt), board.label_k1[0]) == ([True, False], 0.78)


@pytest.mark.parametrize(
    ("change", "cell", "words"),
    [
        ({"method": "paper"}, "0.500 (Gaussians only)", "at least 0.5 among Gaussians"),
        ({"unbounded": True}, "0.500 (no bound known)", "0.5, with no finite worst case known"),
    ],
)
def test_a_worst_risk_says_what_it_covers(change, cell, words):
    tables = made_up_tables()
    report = page.compose(
        Results({"train": tables["train"], "shift": tables["shift"].assign(**change)}, {})
    )
    assert cell in as_text(report)
    assert words in report.findings[0]


def test_every_hijack_rate_on_two_classes_says_that_it_counts_no_changed_classes():
    tables = made_up_tables()
    tables["attack"]["warnings"] = "two_classes"
    report = page.compose(Results(tables, {}))
    texts = [report.leaderboard_caption, *(text for text in report.findings if "hijack" in text)]
    assert all("need not change the class" in text for text in texts)


def test_no_two_attacks_stand_together_without_their_threats(report):
    (compared,) = (text for text in report.findings if "paper" in text and "strong" in text)
    assert compared == (
        "The attacks differ when they edit 1 label row on plain. On random rows, paper hijacks 30% "
        "(15% on target) and strong hijacks 34% (17% on target). On rows that the attacker "
        "chooses, strong hijacks 78% (39% on target)."
    )
    figures = {figure.name: figure.panels[0] for figure in report.figures}
    named = {"paper, random rows", "strong, random rows", "strong, chosen rows"}
    assert {t.get_text() for t in figures["attacks_compared"].axes[0].get_yticklabels()} == named
    assert {t.get_text() for t in figures["attack_by_k_all"].legends[0].get_texts()} == named


def test_findings_come_by_size_with_a_defences_costs_and_without_trivia(report):
    first, second, *_ = report.findings
    assert "at least 78%" in first
    assert all(change in second for change in ("78% to 20%", "0.01 to 0.04", "0.5 to 1.9"))
    assert not any("ols" in text or "R²" in text for text in report.findings)


@pytest.mark.parametrize(("bound", "is_exact"), [(0.78, True), (0.9, False), (np.nan, False)])
def test_a_rate_that_meets_its_proved_bound_is_stated_as_exact(bound, is_exact):
    tables = made_up_tables()
    attacks = tables["attack"].query("model == 'plain' and k == 1")
    tables["attack"] = attacks.assign(hijack_rate_bound=bound)
    findings = page.compose(Results(tables, {})).findings
    (text,) = (each for each in findings if each.startswith("Editing") and "78% (" in each)
    assert ("at least" not in text) == is_exact


def test_a_warning_on_the_page_marks_its_settings_as_code():
    tables = made_up_tables()
    tables["attack"]["warnings"] = "still_improving"
    html = as_html(page.compose(Results(tables, {})))
    assert "Raise <code>steps</code>." in html and "`" not in html


def test_no_line_is_drawn_through_two_values_of_k(report):
    (figure,) = (figure for figure in report.figures if figure.name == "attack_by_k_all")
    marks = [line for line in figure.panels[0].axes[0].lines if line.get_marker() != "None"]
    assert [len(line.get_xdata()) for line in marks] == [1] * 8


def test_an_attack_has_one_colour_and_marker_in_every_figure():
    def looks(tables):
        figures = {each.name: each for each in page.compose(Results(tables, {})).figures}
        legend = figures["attack_by_k_all"].panels[0].legends[0]
        return {h.get_label(): (h.get_color(), h.get_marker()) for h in legend.legend_handles}

    tables = made_up_tables()
    every = looks(tables)
    fewer = looks(tables | {"attack": tables["attack"].query("attack != 'strong'")})
    assert len(set(every.values())) == 3
    assert fewer.items() < every.items()


def test_models_are_compared_by_paired_differences(tmp_path):
    # Each model has two seeds. Seed for seed, the models differ on only 6 of 200 prompts.
    counts = {"a0": 110, "a1": 118, "b0": 104, "b1": 112}
    edits = {}
    for model, count in counts.items():
        (path := tmp_path / model / "strong-label-k1-alpha1.npz").parent.mkdir()
        numbers = ("target", "prediction", "nearest_prediction", "clean_prediction", "truth")
        zeros = dict.fromkeys(numbers, np.zeros(200))
        np.savez(path, hijacked=np.arange(200) < count, random_rows=False, **zeros)
        edits[path] = "t"
    train = pd.DataFrame({"model": list(counts), "group": list("aabb"), "clean_error": 0.1})
    tables = {"train": train.assign(start_from=None), "attack": pd.DataFrame({"warnings": [""]})}
    (row,) = prompt_outcomes.paired_differences(Results(tables, edits)).iloc
    assert (row.group, row.other, row.difference) == ("b", "a", pytest.approx(-0.03))
    gaps = np.r_[[-0.5] * 12, [0] * 188, -1, 1]
    expected = stats.ttest_1samp(gaps, 0).confidence_interval()
    assert (row.difference_low, row.difference_high) == pytest.approx(expected)
    assert (row.seeds_low, row.seeds_high) == pytest.approx((-0.07, 0.01))


def test_a_figure_is_drawn_only_when_it_is_shown_and_then_once(monkeypatch):
    drawn = []
    monkeypatch.setattr(hardening, "trade_off_panels", lambda *_: drawn.append("trade_off"))
    tables = made_up_tables()
    tables["train"]["clean_error"] = [0.01, 0.93, 0]  # The findings then need a second pass.
    figure = page.compose(Results(tables, {})).lead_figure
    assert not drawn
    assert figure.panels is figure.panels
    assert drawn == ["trade_off"]


def test_a_panel_is_laid_out_once_and_no_format_moves_it(tmp_path):
    # The values are so large that the title must move up for the axis's "1e7".
    data = pd.DataFrame({"x": [1, 2, 3], "y": [1e7, 2e7, 4e7], "line": "a"})
    panel = line_panel(data, "x", "y", "line", ("Title", "Across", "Up"))
    first = pixels(panel).copy()
    svg_url(panel)
    write_pdf([panel], tmp_path / "figure.pdf")
    panel.canvas.draw()
    assert panel.get_layout_engine() is None
    assert np.array_equal(pixels(panel), first)


def test_planning_has_its_figures_findings_and_laws():
    widths = [4, 16, 64]
    train = pd.DataFrame({"model": list("abc"), "group": list("abc"), "width": widths})
    train = train.assign(learner="linear_attention", heads=1, steps=1, seed=0, dimension=5)
    train = train.assign(trained_on="t", shift_radius=None)
    how = {"method": "exact", "unbounded": False}
    radii = {"model": list("abc"), "safe_radius": np.sqrt(widths), "tolerated_rise": 0.5}
    examples = {"model": "a", "radius": [1, 2, 3, 4], "examples_needed": [11, 14, 19, None]}
    examples |= {"baseline_length": 10, "retrained": False, "limit": 20}
    tables = {"safe_radius": pd.DataFrame(radii | how), "train": train}
    results = Results(tables | {"examples_needed": pd.DataFrame(examples | how)}, {})
    by_width, radius, by_radius, beyond = distribution_shift.section(results)
    assert list(by_width.data.safe_radius) == [2, 4, 8]
    assert radius.text.endswith("is 2 for a, and 8 for c.")
    assert list(by_radius.data.examples_needed[:3]) == [11, 14, 19]
    assert beyond.text.endswith("up to 20 is enough once the radius reaches 4.")
    assert list(laws.laws_table(results).exponent) == pytest.approx([0.5, 2])


@pytest.mark.parametrize(("high", "is_doubtful"), [(0.01, True), (-0.01, False)])
def test_a_lead_is_doubted_only_if_its_own_paired_interval_holds_zero(high, is_doubtful):
    threat = {"kind": "label", "k": 1, "random_rows": False}
    pair = {"group": "a", "other": "b", "difference_low": -0.1, "difference_high": high}
    paired = pd.DataFrame([pair | threat, pair | threat | {"k": 3, "difference_high": 1}])
    result = {"group": "a", "attack": "strong", **threat}
    assert prompt_outcomes.may_be_chance(paired, result, "b") == is_doubtful
    assert not prompt_outcomes.may_be_chance(paired, result, "c")
