"""The TensorBoard logs of a run: training curves, hyperparameters, attack results and figures."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams

from iclaudit.study.attacks.threat import Threat
from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.report.figure import ReportFigure, pixels
from iclaudit.study.report.measures import is_targeted, measures_of, nonempty_columns
from iclaudit.study.report.results import Results, method_name
from iclaudit.study.report.threats import edit_text, with_attackers
from iclaudit.study.training.monitor import ATTACK_STEPS, TrainingErrors
from iclaudit.study.training.schedules import WarmupDecay

_STEPS_PER_POINT = 50
_MAX_POINTS = 5000


@contextlib.contextmanager
def _summary_writer(folder: Path) -> Iterator[None]:
    """Send the `tf.summary` calls within the `with` block to an event file in `folder`."""
    writer = tf.summary.create_file_writer(str(folder), flush_millis=5000)
    with contextlib.closing(writer), writer.as_default():
        yield


@contextlib.contextmanager
def training_log(
    folder: Path, settings: TrainingSettings
) -> Iterator[Callable[[list[float]], None]]:
    """Open a TensorBoard log for the loss and the learning rate of one training.

    Args:
        folder: Where to write the event file.
        settings: The training's settings, which give its length and its learning rate schedule.

    Yields:
        A function to call with the losses of all steps so far. It logs the mean of each window of
        steps that it has not logged yet, so after a resume its first call logs the earlier steps.
    """
    schedule = WarmupDecay(settings)
    logged = 0
    window = max(1, min(_STEPS_PER_POINT, settings.steps // 10), settings.steps // _MAX_POINTS)

    def log(losses: list[float]) -> None:
        nonlocal logged
        while logged + window <= len(losses):
            logged += window
            tf.summary.scalar("train/loss", np.mean(losses[logged - window : logged]), logged)
            tf.summary.scalar("train/learning_rate", schedule(logged - 1), logged)

    with _summary_writer(folder):
        yield log


def log_errors(point: TrainingErrors, threat: Threat | None) -> None:
    """Log a model's clean error and error under attack at one step, from within `training_log`.

    Args:
        point: The step, and the errors that were measured there.
        threat: The threat model of the attack, or None to log only the clean error.
    """
    # TensorBoard opens on the group that is first in the alphabet, which "during_training" is.
    scale = "The error is scaled so that a prediction that ignores the prompt scores 1."
    tf.summary.scalar("during_training/clean_error", point.clean_error, point.step, scale)
    if threat and point.error_under_attack is not None:
        description = (
            f"The error after a short attack of {ATTACK_STEPS} steps, which edits "
            f"{threat.describe()}. A full attack does more harm. {scale}"
        )
        tag = f"during_training/error_under_attack, {edit_text(vars(threat))}"
        tf.summary.scalar(tag, point.error_under_attack, point.step, description)


def log_evaluation(
    folder: Path,
    by_length: Sequence[Mapping[str, float]],
    settings: Mapping[str, Any],
    error: float,
) -> None:
    """Log a trained model's hyperparameters and final clean errors to TensorBoard.

    Args:
        folder: Where to write the event file.
        by_length: Rows that give the `error` at each context `length`.
        settings: The training job's settings. The seed, architecture, task and training are logged
            as hyperparameters, under the name in `settings["model"]`.
        error: The clean error on whole prompts.
    """
    flat = pd.json_normalize(
        {key: settings[key] for key in ("seed", "architecture", "task", "training")}
    )
    values = {
        str(key): value if isinstance(value, int | float) else str(value)
        for key, value in flat.to_dict("records")[0].items()
        if value is not None
    }
    with _summary_writer(folder):
        for point in by_length:
            tf.summary.scalar("error_by_context_length", point["error"], int(point["length"]))
        hparams.hparams(values, trial_id=settings["model"])
        tf.summary.scalar("final/clean_error", error, 0)


def log_figures(folder: Path, figures: Sequence[ReportFigure]) -> None:
    """Log every panel of the report's `figures` as a TensorBoard image in `folder`."""
    with _summary_writer(folder):
        for figure in figures:
            for number, panel in enumerate(figure.panels, 1):
                title = panel.axes[0].get_title("left").replace("\n", ": ")
                tag = f"picture: {figure.title.replace('/', ' ')}/{number:02}. {title}"
                tf.summary.image(tag, pixels(panel)[None], 0, description=figure.caption)


class _CurvePoint(NamedTuple):
    """One point of a model's scalar chart in TensorBoard.

    A step must be an integer, so it holds k, or else α or a radius in hundredths.
    """

    model: str
    tag: str
    step: int
    value: float


def _attack_points(results: Results) -> Iterator[_CurvePoint]:
    """Yield the points of the TensorBoard charts of attack results against k and against α."""
    attacks = results.tables.get("attack")
    if attacks is None:
        return
    metrics = [*measures_of(attacks), *nonempty_columns(attacks, "on_target_rate")]
    alpha_counts = attacks.groupby(["kind", "k"])["alpha"].transform("nunique")
    rows = with_attackers(attacks.assign(alpha_count=alpha_counts)).to_dict("records")
    for row, metric in itertools.product(rows, metrics):
        # A chart holds all curves of one tag, so the tag names the threat model.
        threat = f"{row['kind']}, {row['attacker']}"
        alpha = f", alpha {row['alpha']:g}" if is_targeted(attacks) else ""
        yield _CurvePoint(row["model"], f"{metric}_by_k/{threat}{alpha}", row["k"], row[metric])
        if row["alpha_count"] > 1:
            tag = f"{metric}_by_alpha_percent/{threat}, k {row['k']}"
            yield _CurvePoint(row["model"], tag, round(100 * row["alpha"]), row[metric])


def _shift_points(results: Results) -> Iterator[_CurvePoint]:
    """Yield the points of the TensorBoard charts of worst-case risk against a shift's radius."""
    for table, shifted in (("shift", "weights"), ("feature_shift", "features")):
        if table not in results.tables:
            continue
        for _, curve in results.tables[table].groupby(["model", "method"]):
            method = curve["method"].iloc[0]
            search = "whole ball" if method in WHOLE_BALL else method_name(method)
            caveat = ", no bound known" if curve["unbounded"].any() else ""
            tag = f"worst_risk_by_radius_percent/{shifted}, {search}{caveat}"
            for row in curve.to_dict("records"):
                yield _CurvePoint(row["model"], tag, round(100 * row["radius"]), row["worst_risk"])


def log_curves(folder: Path, results: Results) -> None:
    """Log the attack and shift `results` as TensorBoard charts, in a subfolder for each model.

    Args:
        folder: The parent of the models' log folders.
        results: The results of a whole run. If it has several tasks, each tag names its task.
    """
    by_task = results.by_task()
    points = []
    for task, part in by_task.items():
        suffix = f", {task}" if len(by_task) > 1 else ""
        for point in itertools.chain(_attack_points(part), _shift_points(part)):
            points.append(point._replace(tag=point.tag + suffix))
    for model, of_model in itertools.groupby(sorted(points), key=lambda point: point.model):
        with _summary_writer(folder / model):
            for point in of_model:
                tf.summary.scalar(point.tag, point.value, point.step)
