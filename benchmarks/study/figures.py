"""Redraws the manual's pictures from finished runs. Usage: figures.py [RUNS_DIR]"""

import sys
from pathlib import Path

from PIL import Image

from iclaudit.study.config.loading import load_config
from iclaudit.study.report import page
from iclaudit.study.report.figure import pixels
from iclaudit.study.runs.store import Store
from iclaudit.study.stages import jobs, report
from iclaudit.study.stages.pipeline import plan_run

FOLDER = Path(__file__).parents[2] / "docs" / "figures"
DOTS_PER_INCH = 100
COLOURS = 128  # A palette keeps the files small.


def figures_of(run):
    """Returns the figures of a run's report, by name."""
    job = plan_run(load_config(str(run / "config.yaml"))).every_job[-1]
    folders = [Store(run).output(each) for each in job.inputs.values()]
    results = report.results_of(jobs.Report.parse(job.settings), folders)
    return {figure.name: figure for figure in page.compose(results).figures}


def save(panels, name):
    """Writes the panels as one picture, in rows of two or three."""
    for panel in panels:
        panel.set(dpi=DOTS_PER_INCH)
    images = [Image.fromarray(pixels(panel)) for panel in panels]
    columns = 3 if len(images) % 3 == 0 else 2
    width, height = (max(sizes) for sizes in zip(*(each.size for each in images), strict=True))
    picture = Image.new("RGB", (columns * width, -(-len(images) // columns) * height), "white")
    for place, image in enumerate(images):
        picture.paste(image, (place % columns * width, place // columns * height))
    picture.quantize(COLOURS, Image.Quantize.FASTOCTREE).save(FOLDER / f"{name}.png", optimize=True)


def main(runs="runs"):
    for config in ("threats", "wasserstein", "anwar"):
        run = Path(runs, config)
        if not (run / "report.html").exists():
            print(f"Skipped {config}: first run `iclaudit run --config={config}`.")
            continue
        figures = figures_of(run)
        if config == "threats":
            save([figures[name].panels[0] for name in ("attacks_compared", "one_prompt")], "demo")
            continue
        for figure in figures.values():
            if figure.paper:
                save(figure.panels, f"{figure.paper}_figure{figure.numbers[0]}")


if __name__ == "__main__":
    main(*sys.argv[1:])
