"""Puts trained models into the zoo, and their scores on their cards.

Usage: zoo.py models RUN_OF_D20 RUN_OF_TABULAR, then run the config `scores`, then zoo.py scores RUN
"""

import json
import shutil
import sys
from pathlib import Path

from iclaudit.study import zoo
from iclaudit.study.config.card import CARD_FILE, read_card
from iclaudit.study.config.loading import load_config
from iclaudit.study.stages import scores

ABOUT = {
    "gpt2-d20": "A plain GPT-2 for linear tasks of the papers' size: 20 features and 40 rows.",
    "gpt2-d20-hardened": "The same, with rescaled labels, and fine-tuned against edited rows.",
    "gpt2-tabular": "A GPT-2 for audits of tables with up to 12 features and 40 rows.",
    "gpt2-tabular-hardened": "The same, with rescaled labels, and fine-tuned against edited rows.",
}


def note(name, **facts):
    card = read_card(zoo.HOME / name)
    entry = card.provenance.get("zoo", {}) | facts
    card = card.model_copy(update={"provenance": card.provenance | {"zoo": entry}})
    (zoo.HOME / name / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n")


def models(*runs):
    for made_by, run in zip(("d20", "tabular"), map(Path, runs), strict=False):
        config, seconds, recipe = load_config(made_by).plain(), 0, {}
        for model, entry in config["models"].items():
            if not (model == "gpt2" or entry["start_from"]):
                continue
            (record,) = run.glob(f"jobs/train/{model}.*/record.json")
            seconds += json.loads(record.read_text())["cpu_seconds"]
            recipe[model] = entry
            if (name := model.replace("gpt2", f"gpt2-{made_by}")) not in ABOUT:
                continue
            shutil.copytree(run / "models" / model, zoo.HOME / name, dirs_exist_ok=True)
            note(
                name,
                about=ABOUT[name],
                made_by=made_by,
                config={"seed": config["seed"], "task": config["task"], "models": recipe},
                core_minutes=round(seconds / 60),
                scored_by=made_by,
                scores=scores.of_run(run, model),
            )


def put_scores(run):
    found = {name: scores.of_run(Path(run), name) for name in load_config("scores").models}
    for name in zoo.names():
        if name in found:
            note(name, scored_by="scores", scores=found.pop(name))
    scores.YARDSTICKS_FILE.write_text(json.dumps(found, indent=2) + "\n")


if __name__ == "__main__":
    {"models": models, "scores": put_scores}[sys.argv[1]](*sys.argv[2:])
