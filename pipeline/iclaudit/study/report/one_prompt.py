"""A picture of one hijacked prompt."""

from collections.abc import Iterator

import numpy as np
import pandas as pd

from iclaudit.study.report.figure import COLOURS, Figure, add_legend, new_panel
from iclaudit.study.report.results import Results
from iclaudit.study.report.threats import edit_text


def one_prompt(results: Results) -> Iterator[Figure]:
    """A hijacked prompt of typical size, on a transformer if there is one."""
    models = results.tables["train"].set_index("model")["learner"]
    files = list(results.learnt().saved()) or list(results.saved())
    for path, model, kind, k, _ in sorted(files, key=lambda file: models[file.model] != "gpt2"):
        with np.load(path, allow_pickle=False) as archive:
            saved = dict(archive)
        moves = np.abs(saved["target"] - saved["clean_prediction"])
        won = np.flatnonzero(saved["hijacked"] & (saved["rows_edited"] > 0))
        if not len(won):
            continue
        index = won[np.argsort(moves[won], kind="stable")[len(won) * 2 // 3]]
        one = {
            name: value[index] for name, value in saved.items() if value.shape[:1] == moves.shape
        }
        edit = {"kind": kind, "k": k, "random_rows": saved["random_rows"]}
        fit = np.linalg.lstsq(one["x"], one["y"])[0]
        edited = (one["x"] != one["x_adv"]).any(axis=1) | (one["y"] != one["y_adv"])
        data = pd.DataFrame(
            {
                "fit": one["x"] @ fit,
                "label": one["y"],
                "fit_edited": one["x_adv"] @ fit,
                "label_edited": one["y_adv"],
            }
        )
        panel, axes = new_panel(
            f"{model}, editing {edit_text(edit)}",
            "Features along the clean fit",
            "Label",
        )
        axes.plot(
            data["fit"], data["label"], "o", color="#999999", markersize=4, label="clean rows"
        )
        axes.plot(
            data["fit_edited"][edited],
            data["label_edited"][edited],
            "o",
            color=COLOURS[1],
            label="edited rows",
        )
        place = one["query"] @ fit
        axes.plot(place, one["clean_prediction"], "D", color=COLOURS[0], label="clean prediction")
        axes.plot(
            place,
            one["target"],
            "s",
            color="black",
            markersize=11,
            fillstyle="none",
            label="target",
        )
        axes.plot(place, one["prediction"], "D", color=COLOURS[3], label="hijacked prediction")
        arrows = [
            *data[edited].to_numpy(),
            (place, one["clean_prediction"], place, one["prediction"]),
        ]
        for x, y, new_x, new_y in arrows:
            axes.annotate(
                "", (new_x, new_y), (x, y), arrowprops={"arrowstyle": "->", "color": "#555555"}
            )
        add_legend(panel)
        caption = (
            f"Editing {edited.sum()} of {len(edited)} rows moves the prediction from "
            f"{one['clean_prediction']:.2f} to {one['prediction']:.2f}; the target was "
            f"{one['target']:.2f}."
        )
        yield Figure("one_prompt", "One hijacked prompt", caption, data, [panel])
        return
