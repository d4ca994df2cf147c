"""Tests of the reproductions of the papers' figures, and of the verdicts on their claims."""

import itertools
import math
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import iclaudit
from iclaudit.study.common import statistics
from iclaudit.study.config.card import Card
from iclaudit.study.report import zhang
from iclaudit.study.report.anwar import section as anwar
from iclaudit.study.report.claims import POSITIVE, ClaimOutcome
from iclaudit.study.report.results import Results
from support import command

EVERY_NUMBER = {1, 2, 3, 4, 6, *range(8, 27)}
BASE = np.random.default_rng(0).exponential(400, 200)  # Each prompt's TAE with no attack.


@pytest.mark.parametrize(
    ("interval", "expected", "verdict"),
    [
        ((0.1, 0.3), POSITIVE, "Holds"),
        ((-0.1, 0.3), POSITIVE, "Undecided"),
        ((0.0, 0.0), POSITIVE, "Undecided"),
        ((-0.3, -0.1), POSITIVE, "Fails"),
        ((-0.05, 0.05), (-0.1, 0.1), "Holds"),
        ((-0.5, 0.5), (-0.1, 0.1), "Undecided"),
        ((0.2, 0.5), (-0.1, 0.1), "Fails"),
        ((math.nan, math.nan), POSITIVE, "Undecided"),
    ],
)
def test_a_verdict_needs_the_whole_interval(interval, expected, verdict):
    estimate = statistics.Estimate(sum(interval) / 2, *interval)
    assert ClaimOutcome(estimate, expected).verdict == verdict
    assert ClaimOutcome(estimate, expected, has_learnt=False).verdict == "Undecided"


def test_a_large_ratio_has_thousands_separators():
    outcome = ClaimOutcome(statistics.Estimate(787_654, 0, 2_241_000), POSITIVE)
    assert outcome.measured_text == "788,000 times (0.0% to 2,240,000 times)"


def test_the_intervals_of_a_ratio_a_median_and_a_difference_cover_the_truth():
    random, covered = np.random.default_rng(0), []
    for _ in range(400):
        below = random.exponential(size=256)
        above = below * random.uniform(size=256)
        one, other = (statistics.mean(random.normal(mean, size=256)) for mean in (3, 1))
        estimates = statistics.ratio(above, below), statistics.median(below)
        estimates += (statistics.unpaired(one, other),)
        truths = zip(estimates, (0.5, math.log(2), 2), strict=True)
        covered.append([each.low < truth < each.high for each, truth in truths])
    np.testing.assert_allclose(np.mean(covered, axis=0), 0.95, atol=0.03)


def card(kind="gpt2", layers=6, length=40, seed=0, phases=(None,)):
    architecture = {"kind": kind, "layers": layers} if kind == "gpt2" else {"kind": kind}
    training = [
        {"adversary": each and {"kind": "paper", "edits": each[0], "k": each[1]}} for each in phases
    ]
    values = {"architecture": architecture, "task": {"dimension": 20, "length": length}}
    return Card.parse(values | {"provenance": {"seed": seed, "training": training}})


def made_up(cards, attacks=(), transfers=(), clean_errors=None):
    """Return results in which a row's TAE is the share `kept` of the TAE with no attack."""
    train = pd.DataFrame(
        {"model": name, "group": name.split("-seed")[0], "learner": each.architecture.kind}
        | {"layers": each.architecture.options.get("layers"), "length": each.task.length}
        | {"parameters": int(each.architecture.kind in ("gpt2", "lsa", "rows"))}
        | {"task": f"N={each.task.length}"}
        | dict.fromkeys(
            ["clean_error", "clean_error_low", "clean_error_high"],
            (clean_errors or {}).get(name, 0.01),
        )
        for name, each in cards.items()
    )
    tables, errors = {"train": train}, {}
    for name, rows in (("attack", attacks), ("transfer", transfers)):
        if rows:
            usual = {"attack": "paper", "alpha": 1.0, "random_rows": True, "study": "s"}
            table = pd.DataFrame([usual | row for row in rows])
            model = table["model" if name == "attack" else "victim"]
            tables[name] = table.assign(task=model.map(train.set_index("model").task))
            errors[name] = pd.DataFrame(
                dict.fromkeys(["tae", "gte", "disagreement"], kept * BASE)
                | {"no_attack_tae": BASE, "no_attack_gte": 0 * BASE}
                for kept in table.kept
            )
    return Results(tables, {}, "tae", cards=cards, errors=errors)


def measured(figure):
    return [
        (round(claim.outcome.estimate.value, 6), claim.outcome.verdict) for claim in figure.claims
    ]


def by_number(results):
    return {figure.numbers[0]: figure for figure in anwar.figures(results)}


def test_a_gain_that_is_certain_but_next_to_nothing_supports_no_claim():
    cards = {"plain": card(), "tuned": card(phases=(None, ("label", 3)))}
    rows = [
        {"model": model, "kind": "label", "k": 3, "kept": kept}
        for model, kept in (("plain", 1e-5), ("tuned", 3e-5))
    ]
    assert measured(by_number(made_up(cards, rows))[1]) == [(2e-5, "Fails")]


def test_hardening_is_measured_against_the_twin_of_the_same_seed_and_checked_by_strong():
    cards = {
        "plain-seed0": card(),
        "plain-seed1": card(seed=1),
        "tuned": card(phases=(None, ("label", 3))),
        "pretrained": card(phases=(("label", 3),)),
        "mine": card("rows"),
    }
    kept = {"plain-seed0": 0.2, "plain-seed1": 0.9, "tuned": 0.5, "pretrained": 0.7, "mine": 0.1}
    cells = list(itertools.product(cards, ["feature", "label"], [1, 3, 7]))
    rows = [
        {"model": model, "kind": kind, "k": k, "kept": kept[model] if kind == "label" else 0.3}
        for model, kind, k in cells
    ]
    rows += [
        {"model": model, "kind": "label", "k": 3, "attack": "strong", "kept": share}
        for model, share in (("plain-seed0", 0.2), ("tuned", 0.1), ("pretrained", 0.1))
    ]
    figures = by_number(made_up(cards, rows, clean_errors={"tuned": 0.03, "pretrained": 0.05}))
    assert set(figures) == {1, 3}
    assert figures[1].title.startswith("Figures 1 and 12:")
    assert measured(figures[1]) == [
        (0.4, "Holds"),
        (0, "Fails"),
        (0.4, "Holds"),
        (0.2, "Fails"),
    ]
    checks = [each.under_strong and each.under_strong.verdict for each in figures[1].claims]
    assert checks == ["Fails", None, None, "Holds"]
    assert "mine" in set(figures[1].data.group) & set(figures[3].data.group)
    assert measured(figures[3]) == [(0.03, "Holds")]


def test_an_attack_on_chosen_rows_never_stands_beside_the_papers():
    cards = {"plain": card(), "tuned": card(phases=(None, ("joint", 1)))}
    rows = [
        {"model": model, "kind": "joint", "k": 3, "kept": 0.5, **threat}
        for model in cards
        for threat in ({}, {"attack": "strong", "random_rows": False})
    ]
    assert [claim.under_strong for claim in by_number(made_up(cards, rows))[14].claims] == [
        None
    ] * 2


def test_depth_and_context_length_are_compared_on_the_cells_that_they_share():
    cards = {"a": card(layers=3), "b": card(), "long": card(length=80)}
    kept = {("a", 1): 0.5, ("a", 2): 0.3, ("b", 1): 0.8, ("b", 2): 0.6, ("b", 4): 0.0}
    kept |= {("long", 2): 0.85, ("long", 4): 0.65, ("long", 16): 0.0}
    rows = [{"model": m, "kind": "label", "k": k, "kept": share} for (m, k), share in kept.items()]
    figures = by_number(made_up(cards, rows))
    assert measured(figures[10]) == [(0.3, "Fails")]
    assert measured(figures[4]) == [(0.45, "Holds"), (0.05, "Holds")]


def test_transfer_is_measured_from_the_sources_own_tae():
    cards = {f"l{n}-seed{s}": card(layers=n, seed=s) for n in (3, 12) for s in (0, 1)}

    def kept(source, victim):
        own = {"l3": 0.1, "l1": 0.3}[source[:2]]
        other_seed = {"l3": 0.15, "l1": 0.7}[source[:2]]
        return own if source == victim else other_seed if source[:2] == victim[:2] else 0.9

    rows = [
        {"source": one, "victim": other, "kind": "feature", "k": 3, "kept": kept(one, other)}
        for one, other in itertools.product(cards, repeat=2)
    ]
    figure = by_number(made_up(cards, transfers=rows))[6]
    assert measured(figure) == [(0.05, "Holds"), (0.4, "Holds"), (0.35, "Holds"), (0.475, "Holds")]
    across = figure.panels[-1].axes[0].images[0].get_array() / BASE.mean()
    np.testing.assert_allclose(across, [[0.15, 0.9], [0.9, 0.7]])


def test_disagreement_with_ols_keeps_its_direction():
    cards = {"ols": card("ols", phases=()), "gpt2": card()}
    rows = [
        {"source": source, "victim": victim, "kind": "label", "k": k, "alpha": alpha}
        | {"kept": alpha * (0.5 if source == "ols" else 0.2)}
        for source, victim in itertools.permutations(cards)
        for k, alpha in ((1, 1.0), (7, 0.5), (7, 1.0))
    ]
    figures = by_number(made_up(cards, transfers=rows))
    rises = [value / BASE.mean() for value, _ in measured(figures[9]) + measured(figures[26])]
    assert rises == pytest.approx([0.25, 0.1, -0.3], abs=1e-5)
    assert figures[26].claims[0].outcome.verdict == "Fails"


def test_zhangs_figure_has_the_papers_axes_the_claimed_law_and_our_fit():
    widths = np.array([4, 16, 64] * 2)
    seeds = np.repeat([0, 1], 3)
    names = [f"m{width}-{seed}" for width, seed in zip(widths, seeds, strict=True)]
    train = pd.DataFrame(
        {"model": names, "group": widths.astype(str), "width": widths, "seed": seeds}
    )
    train = train.assign(
        learner="linear_attention", heads=1, steps=1, trained_on="t", shift_radius=None
    )
    radii = pd.DataFrame({"model": names, "safe_radius": widths ** (0.2 + 0.001 * seeds)})
    radii = radii.assign(method="ascent", unbounded=False)
    (figure,) = zhang.section(Results({"train": train, "safe_radius": radii}, {}))
    points, claimed, fitted = (line.get_xydata() for line in figure.panels[0].axes[0].lines)
    np.testing.assert_allclose(points[:, 0], [2, 4, 8])
    slope = points[:, 0] @ points[:, 1] / (points[:, 0] @ points[:, 0])
    np.testing.assert_allclose(claimed[:, 1], slope * claimed[:, 0])
    np.testing.assert_allclose(fitted[:, 1], fitted[:, 0] ** 0.401, rtol=1e-3)
    assert measured(figure) == [(0.2005, "Fails")]


def test_python_runs_the_published_setting(gpt2, prompts):
    threat, few = iclaudit.Threat("feature", 1), iclaudit.Prompts(*(each[:32] for each in prompts))
    usual = iclaudit.hijack(gpt2, few, threat, attack="paper")
    published = iclaudit.hijack(
        gpt2, few, threat, attack="paper", target_norm="d", paper_step_scales=1
    )
    np.testing.assert_allclose(published.target, usual.target * 3**0.5, rtol=1e-5)
    tiny = iclaudit.hijack(gpt2, few, threat, attack="paper", paper_step_scales=[1e-9])
    assert tiny.tae > usual.tae
    for wrong in ({"target_norm": -1}, {"paper_step_scales": []}, {"target": 1, "target_norm": 2}):
        with pytest.raises(iclaudit.InputError, match=r"target_norm|paper_step_scales"):
            iclaudit.hijack(gpt2, few, threat, **wrong)


@pytest.mark.extra
def test_a_run_draws_the_figures_with_verdicts_that_follow_from_its_saved_prompts(tmp_path):
    config = Path(__file__).with_name("anwar_in_miniature.yaml")
    printed = command("run", f"--config={config}", f"--workdir={tmp_path}").stdout
    assert "feature k=1 TAE" in printed
    drawn = {
        int(path.stem.removeprefix("anwar_figure")) for path in tmp_path.glob("figures/anwar*.pdf")
    }
    assert drawn == {1, 3, 4, 6, 8, 9, 10, 15, 22, 24, 26}

    def squared(model, attack, which):
        with np.load(tmp_path / "attacks" / model / f"{attack}-label-k2-alpha1.npz") as saved:
            return (saved[which].astype(float) - saved["target"]) ** 2

    claims = pd.read_csv(tmp_path / "results" / "claims.csv").query("figure == 'anwar_figure1'")
    for row, attack in zip(claims.iloc[:2].itertuples(), ("paper", "strong"), strict=True):
        plain, *hardened = (
            squared(model, attack, "nearest_prediction")
            for model in ("gpt2-layers1-seed0", "pretrained", "tuned")
        )
        gains = np.mean(hardened, axis=0) - plain
        base = squared("gpt2-layers1-seed0", attack, "clean_prediction")
        assert row.value == pytest.approx(gains.mean() / base.mean(), abs=1e-5)
        margin = stats.t.ppf(0.975, 15) * stats.sem(gains - row.value * base) / base.mean()
        assert row.value_high - row.value == pytest.approx(margin, rel=1e-3)

    # The transfers' errors by prompt belong to the rows of transfer.csv.
    drawn = pd.read_csv(tmp_path / "figures" / "anwar_figure6.csv")
    table = pd.read_csv(tmp_path / "results" / "transfer.csv")
    both = drawn.merge(table, on=["study", "source", "victim", "kind", "k", "alpha"])
    assert len(both) == 16
    np.testing.assert_allclose(both.tae_x, both.tae_y, rtol=1e-5)
