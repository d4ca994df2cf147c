"""The figures of how well the models learnt: error against context length, and training loss."""

import functools
from collections.abc import Iterator

from iclaudit.study.report.figure import ReportFigure, line_panels
from iclaudit.study.report.measures import nonempty_columns
from iclaudit.study.report.results import INTERVALS_NOTE, Results, pool_seeds


def section(results: Results) -> Iterator[ReportFigure]:
    """Yield the figure of clean error against the number of examples, for one task's `results`."""
    if "context_length" not in results.tables:
        return
    errors = pool_seeds(results.tables["context_length"], ["group", "length"], ["error"])
    has_classes = bool(nonempty_columns(results.tables["train"], "clean_accuracy"))
    baseline = "the more common class" if has_classes else "0"
    labels = ("Clean error", "Examples in the prompt", "Error: 1 is nothing learnt")
    draw = functools.partial(
        line_panels, errors, "length", "error", "group", labels, log=not has_classes
    )
    caption = (
        f"The error on fresh, unedited prompts is scaled so that always predicting {baseline} "
        f"scores 1. {INTERVALS_NOTE}"
    )
    yield ReportFigure("context_length", "Error against context length", caption, errors, draw)


def training_section(results: Results) -> Iterator[ReportFigure]:
    """Yield the figure of training loss against the step, if the `results` include any training."""
    if "training_curve" not in results.tables:
        return
    losses = pool_seeds(results.tables["training_curve"], ["group", "step"], ["loss"])
    draw = functools.partial(
        line_panels, losses, "step", "loss", "group", ("Training loss", "Step", "Loss")
    )
    caption = (
        "Do not compare one curve with another: the losses weight a prompt's positions "
        "differently, and some are measured on attacked prompts. The 95% intervals are over seeds."
    )
    yield ReportFigure("training", "Training", caption, losses, draw)
