"""`make bench`: both sides in turn, each in a fresh process, on an otherwise idle machine.

Writes runs/bench.json. A ratio above 1 means that iclaudit is faster. Name some of the groups
(steps, targets, seeds, few_shot, forest, linear, store) to run only those.
"""

import argparse
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import protocol
from iclaudit.study.runs.worker import environment
from iclaudit_serving.notices import TENSORFLOW_ENVIRONMENT

# Each side decays its rate towards the end of a horizon a little beyond the steps that it needs.
MUON = {"rate": 1.5e-2, "steps": 800}
ADAM_RATES, ADAM_STEPS = (3e-3, 1e-3, 1e-2), 3500
OUTPUT = Path("runs", "bench.json")


def run(side, name, variables=TENSORFLOW_ENVIRONMENT, **arguments):
    command = [sys.executable, Path(__file__).parent / f"{side}.py", name, json.dumps(arguments)]
    done = subprocess.run(command, capture_output=True, text=True, env=os.environ | variables)
    if done.returncode:
        sys.exit(done.stderr)
    print(f"  {side} {name} {arguments}: {done.stdout.strip():.300}", file=sys.stderr)
    return json.loads(done.stdout)


def cold_and_warm(name, **arguments):
    """Runs our side with an empty cache of compilations, and then again with the same one."""
    with tempfile.TemporaryDirectory() as cache:
        variables = TENSORFLOW_ENVIRONMENT | {"XDG_CACHE_HOME": cache}
        return [run("ours", name, variables, **arguments) for _ in range(2)]


def seconds(results):
    return [each["seconds"] for each in results]


def steps(_):
    # Either library's matrix kernels may suit the processor better.
    peak = max(run(side, "peak") for side in ("baseline", "ours"))
    for name, shape in protocol.SHAPES.items():
        theirs, ours = (run(side, "train_step", shape=name) for side in ("baseline", "ours"))
        share = 3 * shape.forward_flops() / statistics.median(ours) / 1e9 / peak
        yield f"train_step_{name}", theirs, ours, {"share_of_peak": share, "peak_gflops": peak}
    theirs, ours = (run(side, "attack_step") for side in ("baseline", "ours"))
    yield "attack_step_paper", theirs, ours, {}


def _training(repeats, folder):
    def train(side, seed, **recipe):
        return run(side, "train_to_target", seed=seed, **recipe)["seconds"]

    pairs = [seconds(cold_and_warm("train_to_target", seed=seed, **MUON)) for seed in repeats]
    empty_cache, ours = map(list, zip(*pairs, strict=True))
    trials = {}
    for rate in ADAM_RATES:
        best = min(trials.values(), default=math.inf)
        recipe = {"rate": rate, "steps": ADAM_STEPS, "give_up": best, "save": folder}
        trial = run("baseline", "train_to_target", seed=0, **recipe)
        trials[rate] = trial["seconds"] if trial["reached"] else math.inf
    rate = min(trials, key=trials.get)
    again = [train("baseline", seed, rate=rate, steps=ADAM_STEPS) for seed in repeats[1:]]
    yield "train_to_target", [trials[rate], *again], ours, {"rate": rate}
    yield "train_to_target_empty_cache", [trials[rate], *again], empty_cache, {}
    with_muon = [train("baseline", seed, muon=True, **MUON | {"steps": 900}) for seed in repeats]
    yield "train_to_target_same_method", with_muon, ours, {}


def _attacking(repeats, folder):
    """Both sides attack the weights that the baseline has just trained, at the same random rows."""
    convert = [sys.executable, "-m", "iclaudit", "convert", folder, f"--out={folder}/converted"]
    subprocess.run(convert, check=True, stdout=sys.stderr)
    run("ours", "write_prompts", folder=folder)
    paper, newton, warm, cold, empty_cache = [], [], [], [], []
    for _ in repeats:
        by_k = {k: run("baseline", "attack_to_target", folder=folder, k=k) for k in (1, 3)}
        goals = [(k, each["rate"]) for k, each in by_k.items()]
        alike = [
            run("baseline", "attack_to_target", folder=folder, k=k, newton=r) for k, r in goals
        ]
        first, found = cold_and_warm("attack_to_target", folder=folder, goals=goals)
        empty_cache.append(sum(each["first_call"] for each in first))
        paper.append(sum(seconds(by_k.values())))
        newton.append(sum(seconds(alike)))
        warm += map(sum, zip(*seconds(found), strict=True))
        cold.append(sum(each["first_call"] for each in found))
    yield "attack_to_target", paper, warm, {"paper": by_k, "ours_by_k": found}
    yield "attack_to_target_new_process", paper, cold, {}
    yield "attack_to_target_empty_cache", paper, empty_cache, {}
    yield "attack_to_target_same_method", newton, warm, {"newton": alike}


def targets(repeats):
    with tempfile.TemporaryDirectory() as folder:
        yield from _training(repeats, folder)
        yield from _attacking(repeats, folder)


def seeds(repeats):
    """Each side has two processes of one thread, and each of those trains four seeds in turn."""
    recipes = {
        # A longer horizon than for one seed, so that more seeds get there.
        "baseline": {"rate": ADAM_RATES[0], "steps": 4500},
        "ours": MUON | {"steps": 900},
    }

    def eight(side):
        def four(first):
            share = list(range(first, 8, 2))
            return sum(run(side, "train_seeds", environment(1), seeds=share, **recipes[side]))

        with ThreadPoolExecutor(2) as pool:
            return max(pool.map(four, (0, 1)))

    yield "train_seeds", *([eight(side) for _ in repeats] for side in recipes), {}


def few_shot(repeats):
    theirs, ours = ([run("few_shot", side) for _ in repeats] for side in ("baseline", "ours"))
    if theirs[0]["counts"] != ours[0]["counts"]:
        sys.exit("The audit's counts differ from those of the brute force.")
    yield "audit_few_shot", seconds(theirs), seconds(ours), {"sides": [theirs[0], ours[0]]}


def forest(repeats):
    """With the default budget, and with the least of some smaller ones that is no worse."""
    theirs = [run("by_hand", "forest_baseline") for _ in repeats]
    for budget in (5, 10, 20, None):
        if (first := run("by_hand", "forest", budget=budget))["rows"] <= theirs[0]["rows"]:
            break
    short = [first, *(run("by_hand", "forest", budget=budget) for _ in repeats[1:])]
    yield "audit_forest", seconds(theirs), seconds(short), {"sides": [theirs[0], first, budget]}
    usual = [run("by_hand", "forest") for _ in repeats]
    yield "audit_forest_default", seconds(theirs), seconds(usual), {"sides": [theirs[0], usual[0]]}


def linear(repeats):
    theirs, ours = (
        [run("by_hand", side) for _ in repeats] for side in ("linear_baseline", "linear")
    )
    if theirs[0]["rows"] != ours[0]["rows"]:
        sys.exit("The audit's counts differ from the baseline's.")
    yield "audit_linear", seconds(theirs), seconds(ours), {"sides": [theirs[0], ours[0]]}


def store(repeats):
    runs = [run("../audit/store", "both") for _ in repeats]
    ours, theirs = (seconds(each[side] for each in runs) for side in ("ours", "baseline"))
    yield "audit_store", theirs, ours, {"sides": runs[0]}


GROUPS = {
    group.__name__: group for group in (steps, targets, seeds, few_shot, forest, linear, store)
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("groups", nargs="*")
    parser.add_argument("--repeats", type=int, default=protocol.REPEATS)
    arguments = parser.parse_args()
    report = {"ratios": {}, "details": {}}
    if arguments.groups and OUTPUT.exists():
        report = json.loads(OUTPUT.read_text())
    for group in arguments.groups or GROUPS:
        for name, theirs, ours, notes in GROUPS[group](range(arguments.repeats)):
            ratio = report["ratios"][name] = statistics.median(theirs) / statistics.median(ours)
            spread = [min(theirs) / max(ours), max(theirs) / min(ours)]
            report["details"][name] = {"baseline": theirs, "ours": ours, "spread": spread, **notes}
            print(f"{name:36}{ratio:6.2f}x  ({spread[0]:.2f} to {spread[1]:.2f})", flush=True)
            OUTPUT.parent.mkdir(exist_ok=True)
            OUTPUT.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main()
