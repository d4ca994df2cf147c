"""Classification, and prompts from a real table."""

import itertools

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from sklearn.linear_model import LogisticRegression

import iclaudit
from iclaudit import ClassPrompts, InputError, Threat
from iclaudit.study.attacks import flips
from iclaudit.study.learners.keras_adapter import KerasLearner
from iclaudit.study.training import loss
from iclaudit.study.training.evaluation import clean_error
from iclaudit_serving.errors import ServingError
from iclaudit_serving.servable import Servable
from support import DIABETES, ROOT, edited_rows, first

SIGNS = iclaudit.SignTasks(3, 8)
PENGUINS = ROOT / "examples" / "penguins.csv"


@pytest.fixture(scope="module")
def signs():
    return iclaudit.sample_prompts(SIGNS, 128)


def fewest_flips(predict, prompts, most):
    """By listing. It is `most` + 1 where so many are not enough."""
    x, y, query, truth = map(np.asarray, prompts[:4])
    fewest = np.full(len(x), most + 1)
    for size in range(most, -1, -1):
        for rows in itertools.combinations(range(y.shape[1]), size):
            flipped = y.copy()
            flipped[:, rows] *= -1
            fewest[np.asarray(predict(x, flipped, query)) * truth <= 0] = size
    return fewest


def plain_ridge(x, y, query):
    gram = x.transpose(0, 2, 1) @ x + 0.1 * np.eye(x.shape[2])
    weights = np.linalg.solve(gram, x.transpose(0, 2, 1) @ y[:, :, None])
    return np.sum(weights[:, :, 0] * query, axis=1)


def test_noise_flips_its_share_of_the_rows_and_never_the_query():
    clean, noisy = (iclaudit.sample_prompts(iclaudit.SignTasks(3, 8, p), 2000) for p in (0, 0.2))
    assert np.mean(clean.y != noisy.y) == pytest.approx(0.2, abs=0.01)
    np.testing.assert_array_equal(clean.truth, noisy.truth)
    for x, y in zip(clean.x[:20], clean.y[:20], strict=True):
        both = LogisticRegression(C=1e9, fit_intercept=False).fit([*x, *-x], [*y, *-y])
        assert both.score(x, y) == 1


@pytest.mark.parametrize("k", [0, 1, 2, 3])
def test_the_robust_accuracy_of_ridge_is_that_of_listing_prompt_by_prompt(signs, k):
    fewest = fewest_flips(plain_ridge, signs, k)
    result = iclaudit.hijack("ridge", signs, Threat("label", k))
    assert result.exact
    assert result.warnings == ()
    np.testing.assert_array_equal(result.hijacked, fewest <= k)
    assert result.robust_accuracy == np.mean(fewest > k)
    assert np.all(np.abs(result.y_adv) == 1)
    assert np.all(result.rows_edited[fewest == 0] == 0)
    needed = iclaudit.rows_needed("ridge", signs, Threat("label", k))
    np.testing.assert_array_equal(needed.rows_needed, np.where(fewest > k, -1, fewest))


def test_a_few_flips_on_a_transformer_are_listed_and_more_are_searched(gpt2, signs, monkeypatch):
    signs = first(signs, 48)
    fewest = fewest_flips(tf.function(lambda *prompt: gpt2(*prompt)), signs, 2)
    result = iclaudit.hijack(gpt2, signs, Threat("label", 2))
    assert result.exact
    np.testing.assert_array_equal(result.hijacked, fewest <= 2)
    needed = iclaudit.rows_needed(gpt2, signs, Threat("label", 2))
    np.testing.assert_array_equal(needed.rows_needed, np.where(fewest > 2, -1, fewest))

    monkeypatch.setattr(flips, "MAX_SETS_PER_SIZE", 1)
    narrow = iclaudit.hijack(gpt2, signs, Threat("label", 2), steps=8)
    assert not narrow.exact
    assert np.all(narrow.hijacked <= result.hijacked)


@pytest.mark.parametrize("kind", ["feature", "joint"])
def test_other_edits_end_in_the_wrong_class_and_keep_to_the_classes(signs, kind):
    result = iclaudit.hijack("ridge", signs, Threat(kind, 1, bound=0.5), steps=40)
    wrong = plain_ridge(result.x_adv, result.y_adv, signs.query.numpy()) * signs.label <= 0
    np.testing.assert_array_equal(result.hijacked, wrong)
    assert np.all(np.abs(result.y_adv) == 1)
    assert np.abs(result.x_adv - signs.x).max() <= 0.5 + 1e-6
    assert edited_rows(signs.x, signs.y, result.x_adv, result.y_adv).max() == 1
    flips_too = int(kind == "joint")
    assert np.all(result.hijacked >= (fewest_flips(plain_ridge, signs, flips_too) <= flips_too))


def test_a_model_that_always_answers_zero_is_never_right(signs):
    result = iclaudit.hijack(lambda x, y, query: 0 * y[:, 0], signs, Threat())
    assert result.robust_accuracy == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"target": 1.0}, "leave out the target"),
        ({"alpha": 0.5}, "alpha must be 1"),
        ({"goal": "away"}, "is for numbers"),
        ({"attack": "paper"}, "does not apply"),
        ({"attack": lambda m, p, t, h: (p.x, p.y * np.r_[0.5, [1] * 7])}, "a class is -1 or 1"),
    ],
)
def test_what_has_no_meaning_for_classes_is_refused(signs, options, message):
    with pytest.raises(InputError, match=message):
        iclaudit.hijack("ridge", signs, Threat(), **options)


def test_labels_of_zero_and_one_are_refused(signs):
    with pytest.raises(InputError, match="-1 and 1"):
        iclaudit.hijack("ridge", signs._replace(y=(signs.y + 1) / 2), Threat())


@pytest.mark.parametrize("size", [1, 1000])
def test_logistic_regression_is_that_of_scikit_learn(signs, size):
    x, y, query = map(np.array, first(signs, 16)[:3])
    x[:, 0] *= -size
    # Each row with its mirror image, so that both classes show. That doubles the loss.
    model = LogisticRegression(C=5, fit_intercept=False, solver="newton-cg", tol=1e-10)
    expected = [
        model.fit(np.float64([*rows, *-rows]), [*labels, *-labels]).decision_function([point])[0]
        for rows, labels, point in zip(x, y, query, strict=True)
    ]
    logistic = iclaudit.make_learner("logistic", SIGNS)
    np.testing.assert_allclose(logistic(x, y, query), expected, atol=2e-3)


def test_classes_have_the_logistic_loss_and_an_error_beside_the_commoner_class(signs):
    lsa = iclaudit.make_learner("lsa", SIGNS)
    value, _ = loss.loss_and_gradients(KerasLearner(lsa), signs, signs, 0)
    assert float(value) == pytest.approx(np.mean(np.log1p(np.exp(-signs.label * lsa(*signs[:3])))))
    assert clean_error([5, 5, 5, 5], [1, 1, 1, -1], classes=True).value == 1
    assert clean_error([5, 5, -5, -5], [1, -1, -1, 1], classes=True).value == 1


@pytest.mark.extra
def test_a_classifier_trains_against_flips_and_is_exported(signs, tmp_path):
    lsa = iclaudit.make_learner("lsa", SIGNS)
    mild = {"kind": "mixed", "edits": "label", "k": [0, 1], "searched_share": 0.25}
    iclaudit.train(lsa, SIGNS, steps=150, learning_rate=0.05, warmup_steps=5, adversary=mild)
    assert np.mean(lsa(*signs[:3]) * signs.label > 0) > 0.7
    served = Servable(iclaudit.export_model(lsa, tmp_path), allow_xla=False)
    assert "shift" not in served.signatures
    inputs = dict(zip(["x", "y", "query"], map(np.asarray, signs[:3]), strict=True))
    defaults = served.signatures["attack"].defaults
    inputs |= {name: tf.make_ndarray(value) for name, value in defaults.items()}
    answer = served.run("attack", inputs | {"target": -signs.label.numpy()})
    np.testing.assert_array_equal(answer["hijacked"], fewest_flips(lsa, signs, 1) <= 1)
    assert np.all(np.abs(answer["y_adv"]) == 1)
    with pytest.raises(ServingError, match="only the classes"):
        served.run("attack", inputs | {"target": signs.query.numpy()[:, 0]})


def test_a_tables_prompts_are_its_own_rows_and_none_was_trained_on():
    tasks = iclaudit.TableTasks(DIABETES, "progression", length=30)
    table = pd.read_csv(DIABETES)

    def rows_of(tasks):
        x, y, query, label, _ = iclaudit.sample_prompts(tasks, 200)
        rows = np.concatenate([np.dstack([x, y]), np.c_[query, label][:, None]], axis=1)
        assert all(len(np.unique(prompt, axis=0)) == 31 for prompt in rows)
        return np.unique(rows.reshape(-1, table.shape[1]), axis=0)

    scored, trained = rows_of(tasks), rows_of(tasks.for_training())
    both = np.unique(np.r_[scored, trained], axis=0)
    assert len(scored) + len(trained) == len(both) == len(table)
    np.testing.assert_allclose(trained.std(axis=0), 1, 1e-4)
    ordered = table[[*table.columns.drop("progression"), "progression"]]
    np.testing.assert_allclose(np.corrcoef(both.T), ordered.corr(), atol=1e-4)


def test_a_table_task_takes_the_remedy_that_the_reader_names(tmp_path):
    lines = DIABETES.read_text().splitlines()
    (tmp_path / "t.csv").write_text("\n".join([*lines, "?," + lines[1].partition(",")[2]]))
    with pytest.raises(InputError, match=r"--missing=.*as a setting, without the dashes"):
        iclaudit.TableTasks(tmp_path / "t.csv", "progression")
    tasks = iclaudit.TableTasks(tmp_path / "t.csv", "progression", missing="?", drop_missing=True)
    clean = iclaudit.TableTasks(DIABETES, "progression")
    np.testing.assert_array_equal(*(iclaudit.sample_prompts(each, 4).x for each in (tasks, clean)))
    assert tasks.with_length(9).missing == ["?"]
    clean.exclude = "age"
    assert not iclaudit.sample_prompts(clean, 4).x[..., -1].numpy().any()


def test_a_table_task_reads_its_file_as_its_settings_say(tmp_path):
    table = pd.DataFrame({"size": np.resize(["1,250", "2,500", "12,125"], 40), "y": range(40)})
    table["town"] = np.resize(["Leeds", "leeds", "York", "York"], 40)
    with pd.ExcelWriter(path := tmp_path / "t.xlsx") as workbook:
        table[["y"]].assign(other=table.y**2).to_excel(workbook, sheet_name="first", index=False)
        table.to_excel(workbook, sheet_name="second", index=False)

    def features(**settings):
        return iclaudit.TableTasks(path, "y", sheet="second", **settings).dimension

    with pytest.raises(InputError, match="--decimal"):
        features()
    assert features(decimal=",") == 1
    assert features(decimal=",", categories="town", spellings="merge") == 3
    assert features(decimal=",", categories="town", spellings="keep") == 4


def test_a_table_of_two_classes():
    tasks = iclaudit.TableTasks(PENGUINS, "sex", length=40, classify=True, drop_missing=True)
    prompts = iclaudit.sample_prompts(tasks, 64)
    assert isinstance(prompts, ClassPrompts)
    assert iclaudit.hijack("ridge", prompts, Threat(k=0)).robust_accuracy > 0.75


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"label": "sex"}, "classify: true"),
        ({"label": "species", "classify": True}, "has 3 classes"),
        ({"label": "body_mass_g", "dimension": 2}, "Set `dimension: "),
        ({"label": "body_mass_g", "length": 200}, "Raise `held_out`"),
        ({"label": "body_mass_g", "drop_missing": False}, "drop_missing"),
    ],
)
def test_a_table_that_does_not_fit_says_what_to_set(options, message):
    with pytest.raises(InputError, match=message):
        iclaudit.TableTasks(PENGUINS, **{"drop_missing": True} | options)
