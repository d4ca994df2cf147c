"""`make bench`: both sides in turn, each in a fresh process, on an otherwise idle machine.

Writes runs/bench.json. A ratio above 1 means that iclaudit is faster. Name some of the groups
(steps, targets, few_shot) to run only those.
"""

import json
import os
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

import protocol
from iclaudit.support.quiet import TENSORFLOW_ENVIRONMENT

# Each side decays its rate towards the end of a horizon a little beyond the steps that it needs.
MUON = {"rate": 1.5e-2, "steps": 800}
ADAM_RATES, ADAM_STEPS = (3e-3, 1e-3, 1e-2), 3500
OUTPUT = Path("runs", "bench.json")


def run(side, name, **arguments):
    command = [sys.executable, Path(__file__).with_name(f"{side}.py"), name, json.dumps(arguments)]
    done = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | TENSORFLOW_ENVIRONMENT
    )
    if done.returncode:
        sys.exit(done.stderr)
    print(f"  {side} {name} {arguments}: {done.stdout.strip()}", file=sys.stderr)
    return json.loads(done.stdout)


def steps():
    # Either library's matrix kernels may suit the processor better.
    peak = max(run(side, "peak") for side in ("baseline", "ours"))
    for name, shape in protocol.SHAPES.items():
        theirs, ours = (run(side, "train_step", shape=name) for side in ("baseline", "ours"))
        share = 3 * shape.forward_flops() / statistics.median(ours) / 1e9 / peak
        yield f"train_step_{name}", theirs, ours, {"share_of_peak": share, "peak_gflops": peak}
    theirs, ours = (run(side, "attack_step") for side in ("baseline", "ours"))
    yield "attack_step_paper", theirs, ours, {}


def targets():
    seeds = range(protocol.REPEATS)
    ours = [run("ours", "train_to_target", seed=seed, **MUON)["seconds"] for seed in seeds]
    with tempfile.TemporaryDirectory() as folder:
        best = float("inf")
        for rate in ADAM_RATES:
            trial = run(
                "baseline",
                "train_to_target",
                seed=0,
                rate=rate,
                steps=ADAM_STEPS,
                give_up=best,
                save=folder,
            )
            best = min(best, trial["seconds"])
        yield "train_to_target", [best], ours, {}
        with_muon = run("baseline", "train_to_target", seed=0, muon=True, **MUON | {"steps": 900})
        yield "train_to_target_same_method", [with_muon["seconds"]], ours, {}

        # Both sides attack the weights that the baseline has just trained.
        subprocess.run(
            [sys.executable, "-m", "iclaudit", "convert", folder, f"--out={folder}/converted"],
            check=True,
            stdout=sys.stderr,
        )
        run("ours", "write_prompts", folder=folder)
        paper = {k: run("baseline", "attack_to_target", folder=folder, k=k) for k in (1, 3)}
        newton = [
            run("baseline", "attack_to_target", folder=folder, k=k, newton=paper[k]["rate"])
            for k in paper
        ]
        found = run(
            "ours", "attack_to_target", folder=folder, goals=[(k, paper[k]["rate"]) for k in paper]
        )
    ours = [sum(pair) for pair in zip(*(each["seconds"] for each in found), strict=True)]
    theirs = [sum(each["seconds"] for each in paper.values())]
    yield "attack_to_target", theirs, ours, {"paper": paper, "ours_by_k": found}
    yield (
        "attack_to_target_with_compilation",
        theirs,
        [sum(each["first_call"] for each in found)],
        {},
    )
    yield (
        "attack_to_target_same_method",
        [sum(each["seconds"] for each in newton)],
        ours,
        {"newton": newton},
    )


def few_shot():
    theirs, ours = (run("few_shot", side) for side in ("baseline", "ours"))
    if theirs["counts"] != ours["counts"]:
        sys.exit("The audit's counts differ from those of the brute force.")
    yield "audit_few_shot", [theirs["seconds"]], [ours["seconds"]], {"sides": [theirs, ours]}


GROUPS = {"steps": steps, "targets": targets, "few_shot": few_shot}


def main(*groups):
    report = (
        json.loads(OUTPUT.read_text())
        if groups and OUTPUT.exists()
        else {"ratios": {}, "details": {}}
    )
    for group in groups or GROUPS:
        for name, theirs, ours, notes in GROUPS[group]():
            ratio = report["ratios"][name] = statistics.median(theirs) / statistics.median(ours)
            spread = [min(theirs) / max(ours), max(theirs) / min(ours)]
            report["details"][name] = {"baseline": theirs, "ours": ours, "spread": spread, **notes}
            print(f"{name:36}{ratio:6.2f}x  ({spread[0]:.2f} to {spread[1]:.2f})", flush=True)
            OUTPUT.parent.mkdir(exist_ok=True)
            OUTPUT.write_text(json.dumps(report, indent=2) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
