"""Keeps the zoo's models and scores, and checks those scores.

Usage:
    zoo.py models CONFIG RUN    Puts the models that this config trained into the zoo.
    zoo.py anwar RUN            Puts those of a run of `anwar-models` there, in half precision.
    zoo.py scores CONFIG RUN    Puts the scores of a run of `scores` or `tabular` on the cards.
    zoo.py tables               Puts the stored scores into the manual.
    zoo.py outside [MODEL...]   Runs the outside attacks on each cell, and records their results.
    zoo.py budget [MODEL...]    Checks that `strong` warned where five times the budget adds much.
    zoo.py thorough MODEL       Attacks 256 other prompts with five times the default budget.

`outside` and `budget` exit with 1 if `strong` fell short by more than five points.
"""

import io
import json
import re
import shutil
import sys
from pathlib import Path

import h5py
import numpy as np

import iclaudit
from iclaudit.study import zoo
from iclaudit.study.config.base import DEFAULT_ATTACK_STEPS
from iclaudit.study.config.card import CARD_FILE, read_card
from iclaudit.study.config.loading import load_config
from iclaudit.study.learners.base import predict
from iclaudit.study.learners.storage import WEIGHTS_FILE
from iclaudit.study.learners.traced import for_scoring
from iclaudit.study.stages import scores
from iclaudit.study.tasks.prompts import map_fields
from iclaudit.study.training.evaluation import clean_error
from iclaudit.support.wording import plural

# For each config, its models that go into the zoo: their names there, and what they are.
HARDENED = "The same, with rescaled labels, and fine-tuned against edited rows."
MODELS = {
    "d20": {
        "gpt2": (
            "gpt2-d20",
            "A plain GPT-2 for linear tasks of the papers' size: 20 features and 40 rows.",
        ),
        "gpt2-hardened": ("gpt2-d20-hardened", HARDENED),
    },
    "tabular": {
        "gpt2": (
            "gpt2-tabular",
            "A GPT-2 for audits of tables with up to 12 features and 40 rows.",
        ),
        "gpt2-hardened": ("gpt2-tabular-hardened", HARDENED),
    },
    "rows-d20": {
        "rows": ("rows-d20", "A transformer with one token for each row, for the papers' tasks."),
        "rows-hardened": ("rows-d20-hardened", "The same, fine-tuned against rows that agree."),
    },
    "gated-d20": {
        "gated": ("gated-d20", "A baseline of 18 weights: gradient descent with gated residuals."),
    },
}
MARGIN = 0.05


def entry_of(name):
    return read_card(zoo.HOME / name).provenance["zoo"]


def note(name, **facts):
    card = read_card(zoo.HOME / name)
    entry = card.provenance.get("zoo", {}) | facts
    card = card.model_copy(update={"provenance": card.provenance | {"zoo": entry}})
    (zoo.HOME / name / CARD_FILE).write_text(card.model_dump_json(indent=2) + "\n")


def store(name, found):
    if name in zoo.names():
        note(name, scores=found)
    else:
        known = json.loads(scores.YARDSTICKS_FILE.read_text()) | {name: found}
        scores.YARDSTICKS_FILE.write_text(json.dumps(known, indent=2) + "\n")


def put_models(made_by, run):
    config, seconds, recipe = load_config(made_by).plain(), 0, {}
    for model, entry in config["models"].items():
        if not (model in MODELS[made_by] or entry["start_from"]):
            continue
        (record,) = Path(run).glob(f"jobs/train/{model}.*/record.json")
        seconds += json.loads(record.read_text())["cpu_seconds"]
        recipe[model] = entry
        if model in MODELS[made_by]:
            name, about = MODELS[made_by][model]
            shutil.copytree(Path(run, "models", model), zoo.HOME / name, dirs_exist_ok=True)
            note(
                name,
                about=about,
                made_by=made_by,
                config={"seed": config["seed"], "task": config["task"], "models": recipe},
                core_minutes=round(seconds / 60),
            )


def _store_in_half_precision(source, folder):
    """Rounds a model's weights to float16, which halves its file and hardly moves its error."""
    model = iclaudit.load(source)
    model.set_weights([each.astype(np.float16) for each in model.get_weights()])
    iclaudit.save(model, folder)
    path = folder / WEIGHTS_FILE
    with (
        h5py.File(io.BytesIO(path.read_bytes())) as full,
        h5py.File(path, "w", libver="v110") as half,
    ):

        def copy(name, part):
            if isinstance(part, h5py.Dataset):
                half[name] = part[()].astype(np.float16)
            else:
                half.require_group(name)

        full.visititems(copy)
    return iclaudit.load(folder)


def _about(model):
    adversary = model.training.adversary
    if not adversary:
        layers = model.architecture.options["layers"]
        return f"A plain GPT-2 of {layers} layers for {model.task.length} rows."
    how = "fine-tuned" if model.parent else "pretrained"
    edits = plural(adversary.options["k"], f"{adversary.options['edits']} row")
    return f"A GPT-2 of 6 layers, {how} against the paper's attack on {edits}."


def put_anwar_model(name, source, cpu_seconds):
    """`cpu_seconds` are those of its training, and of the model that it started from."""
    model = load_config("anwar-models").expanded[name]
    stored = _store_in_half_precision(source, zoo.HOME / f"anwar-{name}")
    prompts = iclaudit.sample_prompts(model.task.build(), 4096, load_config("scores").seed)
    error = clean_error(predict(for_scoring(stored), prompts), prompts.truth).value
    recipe = {}
    for each in filter(None, (model.parent, model)):
        origin = {"learner": each.architecture.plain()}
        if each.parent:
            origin = {"start_from": each.parent.name}
        recipe[each.name] = origin | {"training": each.training.plain()}
    note(
        f"anwar-{name}",
        about=_about(model),
        made_by="anwar-models",
        config={"seed": model.seed, "task": model.task.plain(), "models": recipe},
        core_minutes=round(cpu_seconds / 60),
        scored_by="anwar",
        scores={"clean_error": round(error, 6)},
    )


def put_anwar_models(run):
    def seconds(model):
        (record,) = Path(run).glob(f"jobs/train/{model.name}.*/record.json")
        own = json.loads(record.read_text())["cpu_seconds"]
        return own + (seconds(model.parent) if model.parent else 0)

    for model in load_config("anwar-models").expanded.values():
        put_anwar_model(model.name, Path(run, "models", model.name), seconds(model))


def put_scores(scored_by, run):
    for model in load_config(scored_by).models:
        name = MODELS[scored_by].get(model, [None])[0] if scored_by in MODELS else model
        if name and (found := scores.of_run(Path(run), model)):
            store(name, found)
            if name in zoo.names():
                note(name, scored_by=scored_by)


def put_tables():
    """Replaces the three text blocks of the manual's page."""
    page, stored = Path(__file__).parents[2] / "docs" / "zoo.md", scores.stored()
    boards = scores.leaderboard(stored), scores.leaderboard(scores.under_noise(stored))
    tables = iter((*boards, scores.table(stored)))
    block = re.compile(r"(?<=```text\n).*?(?=\n```)", re.DOTALL)
    page.write_text(block.sub(lambda _: next(tables), page.read_text()))


def cells(names):
    """Yields a model's name and scores, and then for each cell `strong`'s row and a rerun of it."""
    on_cards = {name: entry_of(name)["scores"] for name in zoo.names()}
    every = scores.stored() | {name: each for name, each in on_cards.items() if "attacks" in each}
    for name in names or every:
        config = load_config(entry_of(name)["scored_by"] if name in zoo.names() else "scores")
        if name in zoo.names():
            model = iclaudit.load(f"zoo:{name}")
        else:
            learner = config.expanded[name].architecture
            model = iclaudit.make_learner(learner.kind, config.task.build(), **learner.options)
        yield name, every[name], model, list(reruns(model, config, every[name]))


def reruns(model, config, found):
    asked = config.attack
    for task, part in (("plain", found), (scores.NOISY, found.get(scores.NOISY))):
        if part is None:
            continue
        tasks = config.task.changed(asked.tasks.get(task, {})).build()
        prompts = iclaudit.sample_prompts(tasks, asked.prompts, config.seed)
        for row in part["attacks"]:
            if not row["attack"].startswith("strong"):
                continue
            # No attack can pass a proved bound.
            if row["hijack_rate"] in (1, row["hijack_rate_bound"]):
                continue
            limits = {"label_range": asked.label_range or (-np.inf, np.inf)}
            threat = iclaudit.Threat(
                row["kind"], row["k"], random_rows=row["random_rows"], **limits
            )

            def rerun(attack, times=1, only=slice(None), prompts=prompts, threat=threat):
                options = {"attack": attack, "steps": times * asked.steps, "seed": config.seed}
                some = map_fields(prompts, lambda field: np.asarray(field)[only])
                return iclaudit.hijack(model, some, threat, **options)

            rows = "random" if row["random_rows"] else "chosen"
            yield f"{task}, {row['kind']}, {row['k']} {rows}", part, row, rerun


def outside(*names):
    import outside_attacks

    is_beaten = False
    for name, found, model, reruns_of_model in cells(names):
        oracle = outside_attacks.Oracle(model)
        for cell, part, strong, rerun in reruns_of_model:
            rates = []
            for attack in outside_attacks.ATTACKS:
                result = rerun(outside_attacks.for_hijack(attack, oracle))
                key = {each: strong[each] for each in ("random_rows", "kind", "k")}
                key = {"attack": f"outside:{attack.__name__}", **key}
                kept = [row for row in part["attacks"] if not key.items() <= row.items()]
                measured = {"hijack_rate": result.hijack_rate, "tae": round(result.tae, 4)}
                part["attacks"] = [*kept, key | measured]
                rates.append(result.hijack_rate)
            beaten = max(rates) > strong["hijack_rate"] + MARGIN
            is_beaten |= beaten
            figures = " ".join(f"{rate:.0%}" for rate in rates)
            verdict = " BEATEN" * beaten
            print(f"{name}, {cell}: {strong['hijack_rate']:.0%}, outside {figures}{verdict}")
        store(name, found)
    return is_beaten


def budget(*names):
    was_silent = False
    for name, _, _, reruns_of_model in cells(names):
        for cell, _, strong, rerun in reruns_of_model:
            bound = strong["hijack_rate_bound"]
            room = (1 if bound is None else bound) - strong["hijack_rate"]
            if "still_improving" in (strong["warnings"] or "") or room <= MARGIN:
                continue
            if bound is None:
                longer = rerun("strong", times=5).hijack_rate
            else:  # No budget can win a prompt that the certificate covers.
                is_open = rerun("strong").may_be_hijacked
                longer = rerun("strong", times=5, only=is_open).hijacked.sum() / len(is_open)
            silent = longer > strong["hijack_rate"] + MARGIN
            was_silent |= silent
            print(
                f"{name}, {cell}: {strong['hijack_rate']:.0%}, then {longer:.0%}", "SILENT" * silent
            )
    return was_silent


def thorough(name, *threats):
    """Threats are written as in `label:3`, and `shift` stands for the worst risk."""
    model = iclaudit.load(f"zoo:{name}")
    tasks = model.card.task.build()
    prompts = iclaudit.sample_prompts(tasks, 256, seed=2)
    for each in threats or ("shift", "feature:1", "label:1", "joint:1", "label:3", "feature:3"):
        if each == "shift":
            found = iclaudit.worst_shift(model, tasks, radius=2, seed=2)
            error = found.nominal_risk / tasks.dimension
            print(
                f"Clean error {error:.2g}, worst risk {found.worst_risk:.3g}", "+" * found.unbounded
            )
            continue
        kind, k = each.split(":")
        options = {"steps": 5 * DEFAULT_ATTACK_STEPS, "seed": 2}
        result = iclaudit.hijack(model, prompts, iclaudit.Threat(kind, int(k)), **options)
        print(f"{kind}, {k} chosen: {result.hijack_rate:.1%}", *result.warnings)


if __name__ == "__main__":
    sys.stdout.reconfigure(line_buffering=True)
    commands = {"models": put_models, "scores": put_scores, "tables": put_tables}
    commands["anwar"] = put_anwar_models
    commands |= {each.__name__: each for each in (outside, budget, thorough)}
    sys.exit(int(bool(commands[sys.argv[1]](*sys.argv[2:]))))
