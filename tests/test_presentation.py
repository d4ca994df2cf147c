"""Every public result prints briefly, shows in a notebook, and has a table and a picture."""

import contextlib
import inspect
import os
import pty
import subprocess
import sys
import typing

import numpy as np
import pandas as pd
import pytest
from scipy import stats

import iclaudit
from iclaudit import Threat
from iclaudit.support.presentation import Presented
from presentation import check_presents_itself, tags_and_text
from support import DIABETES

TASKS = iclaudit.GaussianTasks(dimension=3, length=12, noise_variance=0.1)
COUNT = 40
HOSTILE = "<script>alert(1)</script> $\\frac$ \x1b[2J\n&amp;"


def prompts(tasks=TASKS):
    return iclaudit.sample_prompts(tasks, COUNT)


def hijacked(**options):
    return iclaudit.hijack("ridge", prompts(), Threat("label", k=2, bound=3), **options)


def audit(**options):
    return iclaudit.audit_table(DIABETES, "progression", holdout=7, **options)


def audit_of_hostile_text():
    random = np.random.default_rng(0)
    classes = random.choice([HOSTILE, "b"], 40)
    table = pd.DataFrame({HOSTILE: (classes == "b") + random.normal(size=40), "y": classes})
    table["name"] = [f"{HOSTILE}{row}" for row in range(40)]
    return iclaudit.audit_table(table, "y", holdout=4, id="name", to=HOSTILE)


def trained():
    return iclaudit.train(iclaudit.make_learner("lsa", TASKS), TASKS, steps=100, optimizer="adam")


# How to make each result, and the rows of its table.
RESULTS = {
    "hijack": (hijacked, COUNT),
    "hijack away": (lambda: hijacked(goal="away"), COUNT),
    "hijack of classes": (
        lambda: iclaudit.hijack("ridge", prompts(iclaudit.SignTasks(3, 12)), Threat()),
        COUNT,
    ),
    "hijack without labels": (
        lambda: iclaudit.hijack("ridge", iclaudit.Prompts(*prompts()[:3]), Threat(), target=3),
        COUNT,
    ),
    "hijack with warnings": (
        lambda: iclaudit.hijack(
            iclaudit.ForwardOnly(lambda x, y, q: y[:, 0].round()), prompts(), Threat(), steps=40
        ),
        COUNT,
    ),
    "explain": (lambda: iclaudit.explain("ridge", hijacked()), COUNT * 12),
    "explain no edit": (
        lambda: iclaudit.explain("ridge", iclaudit.hijack("ridge", prompts(), Threat(k=0))),
        COUNT * 12,
    ),
    "rows_needed": (lambda: iclaudit.rows_needed("ridge", prompts(), Threat(k=99, bound=1)), COUNT),
    "certify": (lambda: iclaudit.certify("ridge", prompts(), Threat(bound=1)), COUNT),
    "certify no range": (lambda: iclaudit.certify("ridge", prompts(), Threat()), COUNT),
    "worst_shift": (lambda: iclaudit.worst_shift("ridge", TASKS, 1, samples=512), 1),
    "worst_shift infinite": (
        lambda: iclaudit.worst_shift("ols", TASKS.with_length(3), 1, samples=512),
        1,
    ),
    "train": (trained, 100),
    "audit": (audit, 7),
    "audit no edit can": (lambda: audit(move=1e9, max_change=1), 7),
    "audit of a share": (lambda: audit(share=0.5), 7),
    "audit of hostile text": (audit_of_hostile_text, 4),
    "query": (lambda: audit().queries[0], 1),
    "query of hostile text": (lambda: audit_of_hostile_text().queries[0], 1),
    "shared edit": (lambda: audit(share=0.5).shared, 1),
    "dry run": (lambda: audit(dry_run=True), 1),
}


@pytest.mark.parametrize("name", RESULTS)
def test_a_result_presents_itself(name):
    make, rows = RESULTS[name]
    check_presents_itself(make(), rows)


def test_every_public_function_that_returns_a_result_returns_one_that_presents_itself():
    functions = filter(inspect.isfunction, (getattr(iclaudit, name) for name in iclaudit.__all__))
    returned = {each.__name__: typing.get_type_hints(each)["return"] for each in functions}
    plain = {"examples_needed", "safe_radius", "export_model", "save", "sample_prompts"}
    for name in returned.keys() - plain - {"load", "make_learner"}:
        kinds = typing.get_args(returned[name]) or [returned[name]]
        assert all(issubclass(kind, Presented) for kind in kinds), name


def test_users_text_stays_text():
    result = audit_of_hostile_text()
    assert "<script>alert(1)</script>" in tags_and_text(result._repr_html_())[1]
    assert result.to_frame()["id"][0].startswith("<script>")


def test_a_headline_has_the_rate_and_says_if_it_is_only_a_lower_bound():
    exact, found = hijacked(), hijacked(attack="paper")
    assert repr(exact).startswith(f"The hijack rate is {exact.hijack_rate:.0%} on 40 prompts")
    assert repr(found).startswith(f"The hijack rate is at least {found.hijack_rate:.0%} on")
    assert "2 chosen rows" in repr(exact)
    assert "2 random rows" in repr(found)


def test_a_hijack_has_the_figures_of_attack_csv():
    result, clean = hijacked(), prompts()
    truth = np.sum(clean.weights * clean.query, axis=1)
    assert result.gte == pytest.approx(np.mean((result.nearest_prediction - truth) ** 2), rel=1e-4)
    wilson = stats.binomtest(int(result.hijacked.sum()), COUNT).proportion_ci(method="wilson")
    assert result.hijack_rate_interval == pytest.approx(tuple(wilson))
    assert list(result.to_frame().hijacked) == list(result.hijacked)


def test_one_prompt_is_drawn_with_its_edited_rows():
    result = hijacked()
    lines = {line.get_label(): line for line in result.plot(prompt=5).axes[0].lines}
    edited = result.y_adv[5][result.y_adv[5] != prompts().y[5]]
    assert list(lines["edited rows"].get_ydata()) == pytest.approx(list(edited))
    with pytest.raises(iclaudit.InputError, match="from 0 to 39"):
        result.plot(prompt=40)


def test_an_audits_picture_has_its_bounds():
    result = audit(kind="drop", budget=5)
    found = result.plot().axes[0].collections[0].get_paths()[0]
    for rows in range(1, 60, 7):
        share = np.mean([query.bounds[1] <= rows for query in result.queries])
        assert not found.contains_point((rows, share + 0.01))
        is_drawn = rows <= max(query.at_most or 0 for query in result.queries)
        assert found.contains_point((rows, share - 0.01)) == (share > 0) or not is_drawn


def test_losses_are_still_a_list():
    losses = trained()
    assert isinstance(losses, list)
    assert losses == list(losses.to_frame().loss)


def test_learners_tasks_and_prompts_print_their_settings():
    assert repr(TASKS) == "GaussianTasks(dimension=3, length=12, noise_variance=0.1)"
    assert repr(prompts()).startswith("<Prompts: x [40, 12, 3], y [40, 12], query [40, 3]")
    ridge = iclaudit.make_learner("ridge", TASKS, penalty=2)
    ridge.penalty = 3
    assert repr(ridge) == "<Ridge(penalty=3.0) for 12 rows of 3 features>"
    assert str(iclaudit.load("zoo:gpt2-d20")) == (
        "<GPT2(layers=4, width=64, heads=4, init_std=0.05) for 40 rows of 20 features, trained for "
        "10,800 steps>"
    )


SLOW_CALL = """
import time, pandas as pd, iclaudit
def slow(x, y, queries):
    time.sleep(0.1)
    return [y.mean()] * len(queries)
table = pd.DataFrame({"x": range(40), "y": [row % 7 for row in range(40)]})
iclaudit.audit_table(table, "y", model=slow, holdout=1, budget=40, move=2)
"""


def test_a_slow_call_has_a_bar_in_a_terminal_and_none_in_a_pipe():
    command = [sys.executable, "-c", SLOW_CALL]
    variables = os.environ | {"TERM": "xterm", "FORCE_COLOR": "1"}
    watcher, terminal = pty.openpty()
    with subprocess.Popen(command, stderr=terminal, env=variables) as process:
        os.close(terminal)
        shown = b""
        with open(watcher, "rb", buffering=0) as screen, contextlib.suppress(OSError):
            while piece := screen.read(4096):
                shown += piece
    assert process.returncode == 0
    assert b"Searching" in shown
    assert subprocess.run(command, capture_output=True, env=variables, check=True).stderr == b""
