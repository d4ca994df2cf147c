"""The leaderboard: each learner's clean error, result under attack, and worst risk."""

import re
from collections.abc import Iterable

import pandas as pd

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report.measures import MEASURES, at_largest, filled, found_and_proved
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results
from iclaudit.study.report.threats import attack_name, for_ranking, limits_text, rows_text
from iclaudit.support.wording import percent

_ATTACK_COLUMN = r"^([a-z]+)_k(\d+)(?:_(tae|robust_accuracy|largest_error))?$"


def leaderboard(results: Results) -> pd.DataFrame:
    """Of one task. Models that have not learnt come last, with their clean error alone."""
    train = results.tables["train"]
    failed = train[train["model"].isin(results.not_learnt)]
    errors = failed.groupby("group", sort=False)[["clean_error"]].mean().reset_index()
    boards = [errors.assign(learnt=False)] if len(failed) else []
    if len(failed) < len(train):
        boards.insert(0, _ranked(results.learnt()).assign(learnt=True))
    return pd.concat(boards, ignore_index=True)


def _how_found(shifts: pd.DataFrame) -> str:
    if shifts["unbounded"].any():
        return "no bound known"
    if shifts["exact"].any():
        return "exact"
    return "found" if shifts["method"].isin(WHOLE_BALL).any() else "Gaussians only"


def _ranked(results: Results) -> pd.DataFrame:
    """Each group's clean error, result under attack and worst risk; the hardest first."""
    train = results.tables["train"]
    clean = ["clean_error", *filled(train, "clean_accuracy")]
    board = train.groupby("group", sort=False)[clean].mean()
    if not (attacks := results.described("attack")).empty:
        ranking = at_largest(for_ranking(attacks), "alpha")
        ranked_by = []
        suffix = "" if results.measure == "hijack_rate" else f"_{results.measure}"
        for (kind, k), rows in ranking.groupby(["kind", "k"]):
            # Only what was measured for all can rank them.
            if rows["group"].nunique() == ranking["group"].nunique():
                ranked_by.append(f"{kind}_k{k}{suffix}")
                board[ranked_by[-1]] = rows.groupby("group")[results.measure].mean()
                if not suffix and filled(searched := rows[~rows["exact"]], "hijack_rate_bound"):
                    bounds = searched.groupby("group")["hijack_rate_bound"].mean()
                    board[f"{kind}_k{k}_bound"] = bounds
        board["attack"] = ranking.groupby("group")["attack"].first()
        sign = 1 if MEASURES[results.measure].rises_with_harm else -1
        ease = sign * board[ranked_by].mean(axis=1)
        board = board.iloc[ease.fillna(float("inf")).argsort(kind="stable")]
    if not (shifts := results.described("shift")).empty:
        radius = shifts.groupby("radius")["group"].nunique()[::-1].idxmax()
        shifts = shifts[shifts["radius"] == radius]
        is_solved = shifts.groupby("model")["exact"].transform("any")
        worst = shifts[shifts["exact"] | ~is_solved].groupby(["group", "model"])["worst_risk"].max()
        board[f"worst_risk_radius{radius:g}"] = worst.groupby("group").mean()
        kinds = {group: _how_found(rows) for group, rows in shifts.groupby("group")}
        board["worst_risk_is"] = pd.Series(kinds)
    return board.reset_index()


def _attack_note(part: Results) -> str:
    ranking = for_ranking(part.tables["attack"])
    measure, name = MEASURES[part.measure], attack_name(ranking["attack"].iloc[0])
    doubt = "is exact" if ranking["exact"].all() else measure.doubt
    rows = rows_text(ranking["random_rows"].all())
    better = "lower" if measure.rises_with_harm else "higher"
    flatters = " That attack can flatter a hardened model." if name == "paper" else ""
    return (
        f"Each {measure.name} is that of the attack “{name}” on k {rows}, and {doubt}. A {better} "
        f"one means a more robust model.{flatters} {limits_text(ranking)}"
    )


def caption(board: pd.DataFrame, parts: Iterable[Results]) -> str:
    """Says how to read the `board`, whose tasks have these results."""
    if board.empty:
        return ""
    tasks = board["task"].unique()
    notes = [f"The task is “{tasks[0]}”."]
    if len(tasks) > 1:
        notes = ["Compare rows only within a task: other tasks have other prompts."]
    for part in parts:
        if filled(part.tables["train"], "clean_accuracy"):
            notes.append(
                "For classes, clean error is the error rate over that of the commoner class."
            )
        else:
            notes.append("Clean error is the squared error divided by the error of predicting 0.")
        if "attack" in part.tables:
            notes.append(_attack_note(part))
    if "worst_risk_is" in board:
        notes.append("Worst risk is under a shift of the weights. If not exact, it may be higher.")
    return " ".join([*dict.fromkeys(notes), "Seeds are averaged, and the figures have intervals."])


def _number(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:.1f}"


def _readable(board: pd.DataFrame) -> pd.DataFrame:
    shown = pd.DataFrame(index=board.index)
    shown["learner"] = board["group"].where(board["learnt"], board["group"] + NOT_LEARNT_MARK)
    for name in map(str, board.columns):
        if attack := re.fullmatch(_ATTACK_COLUMN, name):
            measure = MEASURES[attack[3] or "hijack_rate"]
            unit = measure.name.split()[-1] if attack[3] else ""
            heading = f"{attack[1]} k={attack[2]} {unit}".strip()
            is_share = measure.is_share
        elif re.match("clean_(error|accuracy)$|worst_risk_radius", name):
            heading = name.replace("_radius", " ρ=").replace("_", " ")
            is_share = name == "clean_accuracy"
        else:
            continue
        text = board[name].map(percent if is_share else _number, na_action="ignore")
        if f"{name}_bound" in board:
            for place, bound in board[f"{name}_bound"].dropna().items():
                text[place] = found_and_proved(board[name][place], bound)
        if name.startswith("worst_risk"):
            text = text.astype(object) + " (" + board["worst_risk_is"] + ")"
        shown[heading] = text.astype(object).fillna("-")
    return shown


def readable(board: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Returns the `board` as a table of text for each task, without the columns that it lacks."""
    if board.empty:
        return {}
    tasks = board.groupby("task", sort=False)
    return {str(task): _readable(rows.dropna(axis=1, how="all")) for task, rows in tasks}
