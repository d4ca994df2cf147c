"""Redraws the manual's pictures from finished runs. Usage: figures.py [RUNS_DIR]"""

import sys
from pathlib import Path

import numpy as np
import pandas as pd
from matplotlib import pyplot

from iclaudit.study.report import page
from iclaudit.study.report.figure import pixels
from iclaudit.study.report.results import Results

# Each picture's run, and the report's figures that it shows side by side, each with its panel.
PICTURES = {
    "demo": ("threats", {"attacks_compared": 0, "one_prompt": 0}),
    "wasserstein": ("wasserstein", {"safe_radius_by_width": 0, "examples_needed": 0}),
}


def main(runs="runs"):
    for name, (config, wanted) in PICTURES.items():
        run = Path(runs, config)
        if not (run / "report.html").exists():
            print(f"Skipped {name}: first run `iclaudit run --config={config}`.")
            continue
        rows = {
            path.stem: pd.read_csv(path, dtype=str).to_dict("records")
            for path in (run / "results").iterdir()
        }
        edits = sorted(run.glob("attacks/gpt2/strong-label-*.npz"))
        results = Results.from_rows(rows, dict.fromkeys(edits, rows["train"][0]["task"]))
        figures = {figure.name: figure for figure in page.compose(results).figures}
        panels = [figures[figure].panels[index] for figure, index in wanted.items()]
        for panel in panels:
            panel.set(dpi=130, figheight=3.9)
        pyplot.imsave(
            Path(__file__).parents[1] / "docs" / "figures" / f"{name}.png",
            np.hstack([pixels(p) for p in panels]),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
