"""Usage: iclaudit zoo [FLAGS]

Lists the trained learners that ship with iclaudit, and their scores. zoo:NAME stands for a model's
folder in Python, in configs, in audits and in the server.
"""

import textwrap
from pathlib import Path

from absl import flags

from iclaudit.cli.run import report_unfinished_run
from iclaudit.study import zoo
from iclaudit.support.errors import InputError
from iclaudit.support.options import group
from iclaudit.support.settings import Settings
from iclaudit.support.wording import plural

_flag = group("Scoring your own model")


class _ZooFlags(Settings):
    """The flags of `iclaudit zoo`."""

    score: str | None = _flag(None, "A model's folder, or module:factory, to add to the tables.")
    factory: str | None = _flag(
        None, "The module:Name that builds the model in --score, if its class is your own."
    )
    full: bool = _flag(False, "Print every score, and not only the leaderboards.")
    workdir: str = _flag("runs/scores", "The folder for the run that scores your model.")


SETTINGS = (_ZooFlags,)
_LEGEND = (
    "A rate is the share of {prompts} prompts that are hijacked by unbounded edits to that many "
    "rows, which the attacker chooses unless they are called random. The tasks have d = 20 and "
    "N = 40. Each rate is the best of several attacks with {steps} evaluations a prompt, so the "
    "true one may be higher, and * means that `strong` warned of this. A figure after ≤ is a "
    "proved upper bound. The worst risk is under a shift of radius 2, and + means that no finite "
    "one is known."
)


def _print_models() -> None:
    """Print each trained model that ships with iclaudit, with its clean error and training time."""
    from iclaudit.study.config.card import read_card

    entries = {name: read_card(zoo.HOME / name).provenance["zoo"] for name in zoo.names()}
    anwar_models = {name: each for name, each in entries.items() if each["scored_by"] == "anwar"}
    for name, entry in entries.items():
        if name in anwar_models:
            continue
        cost = plural(entry["core_minutes"], "minute")
        print(f"{zoo.PREFIX}{name}\n  {entry['about']}")
        print(
            f"  Clean error {entry['scores']['clean_error']:.2g} on its own tasks. The config "
            f"{entry['made_by']} trains it in {cost} of one core."
        )
    print("\nThe config anwar-models trains these GPT-2s, and the config anwar attacks them.")
    print(f"{'':34}Clean error  Minutes of one core")
    for name, entry in anwar_models.items():
        error, minutes = entry["scores"]["clean_error"], entry["core_minutes"]
        print(f"{zoo.PREFIX + name:34}{error:11.4f}{minutes:21}")


def main(values: flags.FlagValues) -> int:
    """Run `iclaudit zoo` with the parsed flags `values`, and return the exit code.

    It prints the leaderboards of the models that ship with iclaudit. With --score, it first attacks
    the user's model, and adds that to them.
    """
    from iclaudit.study.config.loading import load_config
    from iclaudit.study.runs.store import Store
    from iclaudit.study.stages import pipeline, scores

    if values.factory and not values.score:
        raise InputError("--factory needs a model to build. Give its folder with --score=FOLDER.")
    by_model = scores.stored()
    if values.score:
        plan = pipeline.plan_run(scores.config_for(values.score, values.factory))
        summary = pipeline.execute(plan, Store(Path(values.workdir)))
        if summary.signal or summary.failures:
            return report_unfinished_run(summary)
        own = scores.of_run(Path(values.workdir), scores.OWN_NAME)
        by_model = {scores.OWN_NAME: own} | by_model
    else:
        _print_models()
    noisy = scores.under_noise(by_model)
    print(f"\nWithout noise\n{scores.leaderboard(by_model)}")
    print(f"\nWith label noise of variance 0.1\n{scores.leaderboard(noisy)}")
    if values.full:
        print("\nEvery score without noise, with the mean squared distance to the target (TAE)")
        print(scores.table(by_model))
    attack = load_config("scores").plain()["attack"]
    print(f"\n{textwrap.fill(_LEGEND.format(**attack), 100)}")
    return 0
