"""`iclaudit query` ignores no flag, and its table says no more and no less than is known."""

import re

import numpy as np
import pytest

from iclaudit.cli import main as cli
from iclaudit.cli.query_tables import format_answers


@pytest.mark.parametrize(
    ("needed", "exact", "shown"),
    [
        (0, True, "0 of 5 exact"),
        (1, True, "1 of 5 exact"),
        (1, False, "1 of 5 exact"),  # As an export of an earlier release replies.
        (3, True, "3 of 5 exact"),
        (3, False, "at most 3 of 5 found"),
        (-1, False, "none found unknown"),
        (-1, True, "cannot be done exact"),
    ],
)
def test_the_status_agrees_with_the_rows_needed(needed, exact, shown):
    inputs = {"x": np.zeros((1, 5, 2)), "y": np.zeros((1, 5)), "target": [1.0]}
    outputs = {"x_adv": inputs["x"], "y_adv": inputs["y"], "prediction": [0.0]}
    outputs |= {"clean_prediction": [0.0], "rows_needed": [needed], "exact": [exact]}
    assert shown in re.sub(" +", " ", format_answers("robustness", inputs, outputs))


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--label=stable", "--label works only with --table.*--model_label"),
        ("--features=a", "--features works only with --table"),
        ("--signature=robustness --rows=2", "--rows works only with --signature=attack,"),
        ("--signature=attack --max_rows=2", "--max_rows works only with --signature=robustness"),
        ("--target=0", "--target works only .* the signature is predict"),
        ("--kind=label", "--kind works only"),
        ("--signature=attack --radius=1", "--radius works only with --signature=shift"),
        ("--signature=shift --table=t.csv --label=y", "--table works only"),
        ("--model_version=0 --model_label=stable", "--model_version or --model_label, not both"),
        ("--table=t.csv --signs", "--signs or --table, not both"),
        ("--table=t.csv --queries=q.csv --prompts=2", "--prompts or --queries, not both"),
        ("--table=t.csv --seed=1", "--seed has no effect"),
    ],
)
def test_a_flag_that_would_have_no_effect_is_refused(flags, words, capsys, monkeypatch):
    monkeypatch.setattr("iclaudit.support.quiet.import_tensorflow_without_keras", pytest.fail)
    assert cli.run(["query", *flags.split()]) == 2
    assert re.search(words, capsys.readouterr().err)
