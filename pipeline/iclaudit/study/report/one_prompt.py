"""A picture of one hijacked prompt."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from iclaudit.study.attacks.pictures import prompt_panel
from iclaudit.study.report.figure import Figure
from iclaudit.study.report.results import Results
from iclaudit.study.report.threats import edit_text


def _picture(title: str, one: Mapping[str, Any]) -> Figure:
    panel, data = prompt_panel(title, one)
    caption = (
        f"Editing {one['rows_edited']} of {len(data)} rows moves the prediction from "
        f"{one['clean_prediction']:.2f} to {one['prediction']:.2f}; the target was "
        f"{one['target']:.2f}."
    )
    return Figure("one_prompt", "One hijacked prompt", caption, data, [panel])


def one_prompt(results: Results) -> Iterator[Figure]:
    """A hijacked prompt of typical size, on a transformer if there is one."""
    models = results.tables["train"].set_index("model")["learner"]
    files = list(results.learnt().saved()) or list(results.saved())
    for path, model, kind, k, _ in sorted(files, key=lambda file: models[file.model] != "gpt2"):
        with np.load(path, allow_pickle=False) as archive:
            saved = dict(archive)
        moves = np.abs(saved["target"] - saved["clean_prediction"])
        won = np.flatnonzero(saved["hijacked"] & (saved["rows_edited"] > 0))
        if len(won):
            index = won[np.argsort(moves[won], kind="stable")[len(won) * 2 // 3]]
            one = {name: v[index] for name, v in saved.items() if v.shape[:1] == moves.shape}
            edit = edit_text({"kind": kind, "k": k, "random_rows": saved["random_rows"]})
            yield _picture(f"{model}, editing {edit}", one)
            return
