"""The figure that shows one hijacked prompt as an example."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from iclaudit.study.attacks.pictures import prompt_panel
from iclaudit.study.report.figure import ReportFigure
from iclaudit.study.report.results import Results
from iclaudit.study.report.threats import edit_text


def _figure(title: str, prompt: Mapping[str, Any]) -> ReportFigure:
    """Return the figure of one saved prompt's rows and prediction, before and after its edit."""
    panel, data = prompt_panel(title, prompt)
    caption = (
        f"Editing {prompt['rows_edited']} of {len(data)} rows moves the prediction from "
        f"{prompt['clean_prediction']:.2f} to {prompt['prediction']:.2f}; the target was "
        f"{prompt['target']:.2f}."
    )
    # The panel is already drawn, since drawing it is what gives the data.
    return ReportFigure("one_prompt", "One hijacked prompt", caption, data, lambda: [panel])


def section(results: Results) -> Iterator[ReportFigure]:
    """Yield a figure of one typical hijacked prompt from the `results`, if any was hijacked.

    Models that have learnt their task are preferred, and among those a GPT-2.
    """
    learners = results.tables["train"].set_index("model")["learner"]
    files = list(results.only_learnt().saved_attacks())
    if not files:
        files = list(results.saved_attacks())
    for file in sorted(files, key=lambda file: learners[file.model] != "gpt2"):
        with np.load(file.path, allow_pickle=False) as archive:
            saved = dict(archive)
        distances = np.abs(saved["target"] - saved["clean_prediction"])
        hijacked = np.flatnonzero(saved["hijacked"] & (saved["rows_edited"] > 0))
        if len(hijacked):
            # The example's target is farther away than two thirds of the others.
            nearest_first = hijacked[np.argsort(distances[hijacked], kind="stable")]
            index = nearest_first[len(hijacked) * 2 // 3]
            prompt = {
                name: array[index]
                for name, array in saved.items()
                if array.shape[:1] == distances.shape
            }
            edit = edit_text({"kind": file.kind, "k": file.k, "random_rows": saved["random_rows"]})
            yield _figure(f"{file.model}, editing {edit}", prompt)
            return
