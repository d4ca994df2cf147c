"""What TensorBoard shows."""

import contextlib
import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams

from iclaudit.study.attacks.threat import Threat
from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.report.figure import Figure, pixels
from iclaudit.study.report.measures import filled, is_targeted, measures_of
from iclaudit.study.report.results import Results, method_name
from iclaudit.study.report.threats import edit_text, with_attackers
from iclaudit.study.training.monitor import ATTACK_STEPS, Point
from iclaudit.study.training.schedules import WarmupDecay

_STEPS_PER_POINT = 50
_MOST_POINTS = 5000


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    writer = tf.summary.create_file_writer(str(folder), flush_millis=5000)
    with contextlib.closing(writer), writer.as_default():
        yield


@contextlib.contextmanager
def training_log(
    folder: Path, settings: TrainingSettings
) -> Iterator[Callable[[list[float]], None]]:
    """Yields a function of all losses so far. After a resume, it first redraws the earlier ones."""
    rate = WarmupDecay(settings)
    logged = 0
    window = max(1, min(_STEPS_PER_POINT, settings.steps // 10), settings.steps // _MOST_POINTS)

    def log(losses: list[float]) -> None:
        nonlocal logged
        while logged + window <= len(losses):
            logged += window
            tf.summary.scalar("train/loss", np.mean(losses[logged - window : logged]), logged)
            tf.summary.scalar("train/learning_rate", rate(logged - 1), logged)

    with _writing(folder):
        yield log


def log_errors(point: Point, threat: Threat | None) -> None:
    """Logs a learner's errors at one step, from within `training_log`.

    TensorBoard opens on its first group by the alphabet, so these tags come before all others.
    """
    scale = "Predicting without the prompt scores 1."
    tf.summary.scalar("during_training/clean_error", point.clean_error, point.step, scale)
    if threat and point.error_under_attack is not None:
        about = (
            f"The error after a short search, of {ATTACK_STEPS} steps, that edits "
            f"{threat.describe()}. A full attack does more. {scale}"
        )
        tag = f"during_training/error_under_attack, {edit_text(vars(threat))}"
        tf.summary.scalar(tag, point.error_under_attack, point.step, about)


def log_evaluation(
    folder: Path,
    by_length: Sequence[Mapping[str, float]],
    settings: Mapping[str, Any],
    error: float,
) -> None:
    flat = pd.json_normalize(
        {key: settings[key] for key in ("seed", "architecture", "task", "training")}
    )
    values = {
        str(key): value if isinstance(value, int | float) else str(value)
        for key, value in flat.to_dict("records")[0].items()
        if value is not None
    }
    with _writing(folder):
        for point in by_length:
            tf.summary.scalar("error_by_context_length", point["error"], int(point["length"]))
        hparams.hparams(values, trial_id=settings["model"])
        tf.summary.scalar("final/clean_error", error, 0)


def log_figures(folder: Path, figures: Sequence[Figure]) -> None:
    with _writing(folder):
        for figure in figures:
            for number, panel in enumerate(figure.panels, 1):
                title = panel.axes[0].get_title("left").replace("\n", ": ")
                tag = f"picture: {figure.title.replace('/', ' ')}/{number:02}. {title}"
                tf.summary.image(tag, pixels(panel)[None], 0, description=figure.caption)


def _points(results: Results) -> Iterator[tuple[str, str, int, float]]:
    """Each one's model, tag, step and value. A step is k, or hundredths."""
    if (attacks := results.tables.get("attack")) is not None:
        metrics = [*measures_of(attacks), *filled(attacks, "on_target_rate")]
        alphas = attacks.groupby(["kind", "k"])["alpha"].transform("nunique")
        rows = with_attackers(attacks.assign(alphas=alphas)).to_dict("records")
        for row, metric in itertools.product(rows, metrics):
            # A chart holds the curves of one tag, so the tag names the threat.
            threat = f"{row['kind']}, {row['attacker']}"
            alpha = f", alpha {row['alpha']:g}" if is_targeted(attacks) else ""
            yield row["model"], f"{metric}_by_k/{threat}{alpha}", row["k"], row[metric]
            if row["alphas"] > 1:
                tag = f"{metric}_by_alpha_percent/{threat}, k {row['k']}"
                yield row["model"], tag, round(100 * row["alpha"]), row[metric]
    for table, of in (("shift", "weights"), ("feature_shift", "features")):
        shifts = results.tables.get(table)
        for _, curve in () if shifts is None else shifts.groupby(["model", "method"]):
            method = curve["method"].iloc[0]
            search = "whole ball" if method in WHOLE_BALL else method_name(method)
            caveat = ", no bound known" if curve["unbounded"].any() else ""
            for row in curve.to_dict("records"):
                tag = f"worst_risk_by_radius_percent/{of}, {search}{caveat}"
                yield row["model"], tag, round(100 * row["radius"]), row["worst_risk"]


def log_curves(folder: Path, results: Results) -> None:
    """The curves of attacks and shifts, in a folder for each model."""
    parts = results.by_task()
    points = sorted(
        (model, f"{tag}, {task}" if len(parts) > 1 else tag, step, value)
        for task, part in parts.items()
        for model, tag, step, value in _points(part)
    )
    for model, own in itertools.groupby(points, key=lambda point: point[0]):
        with _writing(folder / model):
            for _, tag, step, value in own:
                tf.summary.scalar(tag, value, step)
