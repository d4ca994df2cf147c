"""What TensorBoard shows."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import tensorflow as tf
from tensorboard.plugins.hparams import api as hparams

from iclaudit.study.config.training import TrainingSettings
from iclaudit.study.report.figure import Figure, pixels
from iclaudit.study.report.results import Results, method_name
from iclaudit.study.report.threats import attack_name, rows_text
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


def log_evaluation(
    folder: Path,
    by_length: Sequence[Mapping[str, float]],
    settings: Mapping[str, Any],
    error: float,
) -> None:
    """OLS is a run of its own under the same tag, so that both curves share a chart."""
    for place, column in ((folder, "error"), (folder / "ols-reference", "ols_error")):
        with _writing(place):
            for point in by_length:
                tf.summary.scalar("error_by_context_length", point[column], int(point["length"]))
    flat = pd.json_normalize(
        {key: settings[key] for key in ("seed", "architecture", "task", "training")}
    )
    values = {
        str(key): value if isinstance(value, int | float) else str(value)
        for key, value in flat.to_dict("records")[0].items()
        if value is not None
    }
    with _writing(folder):
        hparams.hparams(values, trial_id=settings["model"])
        tf.summary.scalar("clean_error", error, 0)


def log_report(folder: Path, results: Results, figures: Sequence[Figure]) -> None:
    """Curves of attacks and shifts, whose steps are k or hundredths, and the report's figures."""
    parts = results.by_task()
    for task, part in parts.items():
        # A chart holds the curves of one tag, so each task has tags of its own.
        _log_curves(folder, part.tables, f"/{task}" if len(parts) > 1 else "")
    with _writing(folder):
        for figure in figures:
            for number, panel in enumerate(figure.panels, 1):
                tf.summary.image(
                    f"{figure.name}/{number}", pixels(panel)[None], 0, description=figure.caption
                )


def _log_curves(folder: Path, tables: Mapping[str, pd.DataFrame], task: str) -> None:
    attackers = ["model", "attack", "random_rows"]
    for (model, attack, random_rows), rows in _grouped(tables, "attack", attackers):
        # The folder's name is the curve's label, so it names the threat too.
        label = f"{attack_name(attack)}, {rows_text(random_rows)}".replace(":", ".")
        with _writing(folder / model / label):
            for row in rows.sort_values(["k", "alpha"]).to_dict("records"):
                for metric in ("hijack_rate", "on_target_rate", "tae"):
                    tag = f"{metric}_by_k/{row['kind']}_alpha{row['alpha']:g}{task}"
                    tf.summary.scalar(tag, row[metric], row["k"])
                    tag = f"{metric}_by_alpha_percent/{row['kind']}_k{row['k']}{task}"
                    tf.summary.scalar(tag, row[metric], round(100 * row["alpha"]))
    for (model, method), rows in _grouped(tables, "shift", ["model", "method"]):
        label = method_name(method) + (", no bound known" if rows["unbounded"].any() else "")
        with _writing(folder / model / label):
            for row in rows.sort_values("radius").to_dict("records"):
                step = round(100 * row["radius"])
                tf.summary.scalar(f"worst_risk_by_radius_percent{task}", row["worst_risk"], step)


def _grouped(tables: Mapping[str, pd.DataFrame], name: str, keys: list[str]) -> Any:
    return tables[name].groupby(keys) if name in tables else ()
