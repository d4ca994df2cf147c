"""How much higher each model's TAE is than a baseline's, on the same prompts and targets.

Usage: paired.py RUN_DIR BASELINE_MODEL
"""

import sys
from pathlib import Path

import numpy as np

from iclaudit.study.common import statistics


def squared_distances(path):
    with np.load(path) as saved:
        return (saved["nearest_prediction"].astype(float) - saved["target"]) ** 2


def main(run, baseline):
    for path in sorted(Path(run, "attacks").glob("*/*.npz")):
        other = path.parent.with_name(baseline) / path.name
        if other != path and other.exists() and not path.name.startswith("shift-"):
            rise = statistics.mean(squared_distances(path) - squared_distances(other))
            print(path.parent.name, path.stem, "{:+.3g} ({:+.3g} to {:+.3g})".format(*rise))


if __name__ == "__main__":
    main(*sys.argv[1:])
