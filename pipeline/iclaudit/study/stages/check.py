"""Detection of changes in a user's learner, task family or attack since a run last used it.

A job's key covers the source files, but code may also read a checkpoint or a setting from anywhere.
So each run starts by building the user's parts anew and taking their fingerprint: their weights,
and their outputs on fixed inputs. If that differs from the stored one, their jobs run again.
"""

import itertools
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from numpy.typing import NDArray

from iclaudit.study.attacks.engine import local_engine
from iclaudit.study.attacks.goals import prepare
from iclaudit.study.attacks.own import call_own
from iclaudit.study.attacks.threat import KINDS, Threat
from iclaudit.study.common.randomness import Stream, stream_seed
from iclaudit.study.learners import cards, storage
from iclaudit.study.learners.as_learner import build_learner
from iclaudit.study.learners.base import Learner, check_fits, predict
from iclaudit.study.learners.keras_adapter import KerasLearner
from iclaudit.study.runs.job import UNCHANGED, Workspace
from iclaudit.study.stages import jobs
from iclaudit.study.tasks.prompts import Prompts, sample_prompts
from iclaudit.support import quiet
from iclaudit.support.errors import InputError

Fingerprint = dict[str, NDArray[np.float64]]
# The entries of a fingerprint, each a name and an array of numbers.
Entries = Iterator[tuple[str, Any]]

_FILE = "fingerprint.npz"
_PROMPTS = 16
# A defence such as clipping shows only on rows of an unusual size.
_ROW_SCALES = (0.01, 3.0, 30.0, 1e3, 1e6)
# The tolerance is relative to an entry's largest value. Another processor's rounding must not
# cause a model to be trained again.
_TOLERANCE = 1e-4
_NUDGE = 1e-7  # About one unit in float32's last place.
_ATTACK_STEPS = 3


def _weight_entries(learner: Learner, job: jobs.CodeCheck) -> Entries:
    """Yield a fingerprint of a learner's weights, as named arrays.

    That is their exact hash if they are scored as they are. If they will be replaced, it is four
    random projections of each weight, which can be compared up to rounding.
    """
    if not job.is_trained:  # These very weights are scored, so any change counts.
        yield "hash", list(bytes.fromhex(cards.card_of(learner).model_hash))
        return
    generator = np.random.default_rng(0)
    for number, weight in enumerate(getattr(learner, "weights", [])):
        values = np.ravel(weight).astype(np.float64)
        yield f"weight{number}", [values @ generator.normal(size=len(values)) for _ in range(4)]


def _perturb_weights(learner: Learner) -> None:
    """Add fixed Gaussian noise to a learner's trainable weights, in place.

    An untrained model may predict 0 for everything, which would hide what its code does.
    """
    generator = np.random.default_rng(0)
    for weight in getattr(learner, "trainable_weights", []):
        if isinstance(weight, keras.Variable):
            weight.assign_add(generator.normal(0, 0.05, weight.shape).astype(weight.dtype))


def _stable_predictions(learner: Learner, prompts: Prompts) -> NDArray[np.float32]:
    """Return a learner's predictions, with NaN where it fails or where rounding decides them."""
    nudges = 1 + np.random.default_rng(0).normal(0, _NUDGE, prompts.x.shape).astype(np.float32)
    try:
        first = predict(learner, prompts)
        second = predict(learner, prompts._replace(x=prompts.x * nudges))
    except (InputError, tf.errors.OpError):  # A huge row may make a matrix singular.
        return np.full(len(prompts.x), np.nan, np.float32)
    with np.errstate(invalid="ignore"):
        is_stable = np.abs(first - second) <= _TOLERANCE / 10 * np.abs(first)
    return np.where(is_stable, first, np.nan)


def _prediction_entries(learner: Learner, prompts: Prompts) -> Entries:
    """Yield a learner's named predictions on clean prompts, and on ones with a rescaled row."""
    yield "clean", predict(learner, prompts)
    rows = prompts.x.shape[1]
    edited = np.arange(rows) == np.arange(len(prompts.x))[:, None] % rows
    for scale in _ROW_SCALES:
        factors = np.where(edited, scale, 1).astype(np.float32)
        x, y = prompts.x * factors[:, :, None], prompts.y * factors
        yield f"label{scale}", _stable_predictions(learner, prompts._replace(y=y))
        yield f"feature{scale}", _stable_predictions(learner, prompts._replace(x=x))


def _training_mode_entries(learner: KerasLearner, prompts: Prompts) -> Entries:
    """Yield a Keras learner's predictions and its layers' loss under `training=True`, by name."""
    training = KerasLearner(learner.keras_model, training=True)
    # Training uses the predictions at every position, if the model gives them.
    forward = getattr(training, "predict_sequence", training)
    yield "training", forward(*prompts[:3])
    yield "layer_loss", training.layer_loss()


def _attack_entries(learner: Learner, prompts: Prompts, attacks: list[str]) -> Entries:
    """Yield the named edits that the user's `attacks` make to `prompts`, for each kind of edit."""
    engine = local_engine(learner)
    for attack, kind in itertools.product(attacks, KINDS):
        threat = Threat(kind, k=1, bound=1.0)
        try:
            problem = prepare(engine, prompts, threat)
            edit, _ = call_own(attack, learner, problem, threat, _ATTACK_STEPS, seed=0)
        except InputError:  # It may be made for another threat. Its own job reports any fault.
            continue
        yield f"{attack}-{kind}", np.concatenate([part.ravel() for part in edit])


def _entries(job: jobs.CodeCheck) -> Entries:
    """Build the user's task, learner and attacks, and yield their fingerprint's named arrays."""
    task = job.scored_on or job.task
    prompts = sample_prompts(task.build(), _PROMPTS)
    if task.is_plugin:
        for name, field in prompts._asdict().items():
            if field is not None:
                yield name, field
    learner = build_learner(job.architecture, job.task, job.seed)
    check_fits(learner, *prompts.x.shape[1:])
    checks_learner = job.architecture.is_plugin and job.scored_on is None
    if checks_learner:
        yield from _weight_entries(learner, job)
    if job.is_trained:
        _perturb_weights(learner)
    if checks_learner:
        yield from _prediction_entries(learner, prompts)
    if job.adversary and job.adversary.is_plugin:
        seen = job.adversary.build()(learner, prompts, stream_seed(0, Stream.ADVERSARY))
        yield "adversary_x", seen.x
        yield "adversary_y", seen.y
    yield from _attack_entries(learner, prompts, job.attacks)
    if checks_learner and job.is_trained and isinstance(learner, KerasLearner):
        yield from _training_mode_entries(learner, prompts)


def _fingerprint(job: jobs.CodeCheck) -> Fingerprint:
    """Return named arrays that capture how the user's code behaves under the job's seed."""
    with storage.seeded(job.seed):
        return {name: np.asarray(values, np.float64) for name, values in _entries(job)}


def _differing(first: Fingerprint, second: Fingerprint) -> set[str]:
    """Return the names of the arrays that one fingerprint lacks, or that differ beyond rounding."""

    def agree(one: NDArray[np.float64], other: NDArray[np.float64]) -> bool:
        if one.shape != other.shape:
            return False
        known = np.isfinite(one) & np.isfinite(other)
        size = np.abs(one[known]).max(initial=0)
        return np.allclose(one[known], other[known], rtol=0, atol=_TOLERANCE * size)

    shared = first.keys() & second.keys()
    differing = {name for name in shared if not agree(first[name], second[name])}
    return differing | (first.keys() ^ second.keys())


def run(space: Workspace) -> dict[str, Any]:
    """Run one check job: take a fingerprint of the user's code, and compare it with the last one.

    Returns:
        `UNCHANGED` if the two agree, which keeps the results of the jobs that depend on this one.
        Otherwise the notes for the job's new record, which outdates those results.
    """
    quiet.make_gpus_exact()
    job = jobs.CodeCheck.parse(space.settings)
    now = _fingerprint(job)
    np.savez(space.output / _FILE, allow_pickle=False, **now)
    if space.previous is None:
        return {}
    with np.load(space.previous / _FILE, allow_pickle=False) as stored:
        changed = _differing(dict(stored), now)
    if changed and job.is_trained and job.scored_on is None:
        # Initial weights that no seed fixes differ each time, so a training could never resume.
        # Whatever differs between two fingerprints taken now is therefore ignored.
        changed -= _differing(_fingerprint(job), now)
    if not changed:
        return UNCHANGED
    return {"findings": ["Your code's behaviour has changed, so the jobs that use it run again."]}
