"""How well the learners learned."""

from collections.abc import Iterator

from iclaudit.study.report.figure import Figure, line_panels
from iclaudit.study.report.measures import filled
from iclaudit.study.report.results import INTERVALS, Results, pooled


def section(results: Results) -> Iterator[Figure]:
    if "context_length" not in results.tables:
        return
    errors = pooled(results.tables["context_length"], ["group", "length"], ["error"])
    classes = bool(filled(results.tables["train"], "clean_accuracy"))
    blind = "the commoner class" if classes else "0"
    labels = ("Clean error", "Examples in the prompt", "Error: 1 is nothing learnt")
    panels = line_panels(errors, "length", "error", "group", labels, log=not classes)
    caption = f"Clean error on fresh prompts. Predicting {blind} scores 1. {INTERVALS}"
    yield Figure("context_length", "Error against context length", caption, errors, panels)


def training_section(results: Results) -> Iterator[Figure]:
    if "training_curve" in results.tables:
        losses = pooled(results.tables["training_curve"], ["group", "step"], ["loss"])
        panels = line_panels(losses, "step", "loss", "group", ("Training loss", "Step", "Loss"))
        caption = (
            "Losses weigh positions differently, and some are on attacked prompts, so compare a "
            "curve only with itself. Intervals are 95%, over seeds."
        )
        yield Figure("training", "Training", caption, losses, panels)
