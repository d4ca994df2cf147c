"""A picture of one hijacked prompt."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pandas as pd

from iclaudit.study.report.figure import COLOURS, Figure, add_legend, new_panel
from iclaudit.study.report.results import Results
from iclaudit.study.report.threats import edit_text


def _picture(title: str, one: Mapping[str, Any]) -> Figure:
    fit = np.linalg.lstsq(one["x"], one["y"])[0]
    edited = (one["x"] != one["x_adv"]).any(axis=1) | (one["y"] != one["y_adv"])
    data = pd.DataFrame({"fit": one["x"] @ fit, "label": one["y"]})
    data = data.assign(fit_edited=one["x_adv"] @ fit, label_edited=one["y_adv"])
    moved = data[edited]
    place = one["query"] @ fit
    before, target, after = one["clean_prediction"], one["target"], one["prediction"]

    panel, axes = new_panel(title, "Features along the clean fit", "Label")
    axes.plot(data["fit"], data["label"], "o", color="#999999", ms=4, label="clean rows")
    axes.plot(moved["fit_edited"], moved["label_edited"], "o", c=COLOURS[1], label="edited rows")
    axes.plot(place, before, "D", color=COLOURS[0], label="clean prediction")
    axes.plot(place, target, "s", color="black", ms=11, fillstyle="none", label="target")
    axes.plot(place, after, "D", color=COLOURS[3], label="hijacked prediction")
    arrow = {"arrowstyle": "->", "color": "#555555"}
    for x, y, new_x, new_y in [*moved.to_numpy(), (place, before, place, after)]:
        axes.annotate("", (new_x, new_y), (x, y), arrowprops=arrow)
    add_legend(panel)
    caption = (
        f"Editing {len(moved)} of {len(data)} rows moves the prediction from {before:.2f} to "
        f"{after:.2f}; the target was {target:.2f}."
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
