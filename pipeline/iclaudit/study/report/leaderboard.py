"""The leaderboard: each learner's clean error, result under attack and worst risk under shift."""

import re
from collections.abc import Iterable

import pandas as pd

from iclaudit.study.config.stages import WHOLE_BALL
from iclaudit.study.report.measures import (
    MEASURES,
    at_largest,
    found_and_proved,
    nonempty_columns,
)
from iclaudit.study.report.results import NOT_LEARNT_MARK, Results
from iclaudit.study.report.threats import attack_name, limits_text, ranking_attack, rows_text
from iclaudit.support.wording import percent

# Matches columns such as "label_k3" and "label_k3_tae". One with no metric holds a hijack rate.
_ATTACK_COLUMN = re.compile(
    r"(?P<kind>[a-z]+)_k(?P<k>\d+)(?:_(?P<measure>tae|robust_accuracy|largest_error))?"
)


def leaderboard(results: Results) -> pd.DataFrame:
    """Return the leaderboard of one task's `results`, with the most robust learner first.

    A row is the mean over models that differ only in their seed. Models that failed to learn the
    task come last, and have only their clean error.
    """
    train = results.tables["train"]
    failed = train[train["model"].isin(results.not_learnt)]
    boards = []
    if len(failed) < len(train):
        boards.append(_ranked(results.only_learnt()).assign(learnt=True))
    if not failed.empty:
        errors = failed.groupby("group", sort=False)[["clean_error"]].mean().reset_index()
        boards.append(errors.assign(learnt=False))
    return pd.concat(boards, ignore_index=True)


def _worst_risk_status(shifts: pd.DataFrame) -> str:
    """Return a label that says whether a worst-case risk is exact, searched for or unbounded."""
    if shifts["unbounded"].any():
        return "no bound known"
    if shifts["exact"].any():
        return "exact"
    return "found" if shifts["method"].isin(WHOLE_BALL).any() else "Gaussians only"


def _ranked(results: Results) -> pd.DataFrame:
    """Return each learner's clean error, result under attack and worst risk, most robust first."""
    train = results.tables["train"]
    clean_columns = ["clean_error", *nonempty_columns(train, "clean_accuracy")]
    board = train.groupby("group", sort=False)[clean_columns].mean()

    attacks = results.with_model_columns("attack")
    if not attacks.empty:
        ranking = at_largest(ranking_attack(attacks), "alpha")
        by_hijack_rate = results.measure == "hijack_rate"
        suffix = "" if by_hijack_rate else f"_{results.measure}"
        ranked_by = []
        for (kind, k), rows in ranking.groupby(["kind", "k"]):
            # Only a setting in which every group was attacked can rank the groups.
            if rows["group"].nunique() < ranking["group"].nunique():
                continue
            column = f"{kind}_k{k}{suffix}"
            ranked_by.append(column)
            board[column] = rows.groupby("group")[results.measure].mean()
            searched = rows[~rows["exact"]]
            if by_hijack_rate and nonempty_columns(searched, "hijack_rate_bound"):
                board[f"{column}_bound"] = searched.groupby("group")["hijack_rate_bound"].mean()
        board["attack"] = ranking.groupby("group")["attack"].first()
        sign = 1 if MEASURES[results.measure].rises_with_harm else -1
        harm = sign * board[ranked_by].mean(axis=1)
        board = board.iloc[harm.fillna(float("inf")).argsort(kind="stable")]

    shifts = results.with_model_columns("shift")
    if not shifts.empty:
        # The board shows the largest of the radii at which the most groups were measured.
        radius = shifts.groupby("radius")["group"].nunique()[::-1].idxmax()
        shifts = shifts[shifts["radius"] == radius]
        # A model's worst risk is the exact one if that is known, or else the largest one found.
        has_exact = shifts.groupby("model")["exact"].transform("any")
        worst = shifts[shifts["exact"] | ~has_exact].groupby(["group", "model"])["worst_risk"].max()
        board[f"worst_risk_radius{radius:g}"] = worst.groupby("group").mean()
        statuses = {group: _worst_risk_status(rows) for group, rows in shifts.groupby("group")}
        board["worst_risk_is"] = pd.Series(statuses)
    return board.reset_index()


def _attack_note(results: Results) -> str:
    """Return the sentences of the leaderboard's caption that describe the attack and its metric."""
    ranking = ranking_attack(results.tables["attack"])
    measure, name = MEASURES[results.measure], attack_name(ranking["attack"].iloc[0])
    certainty = "is exact" if ranking["exact"].all() else measure.caveat
    rows = rows_text(ranking["random_rows"].all())
    better = "lower" if measure.rises_with_harm else "higher"
    warning = " That attack can overstate a hardened model's robustness." if name == "paper" else ""
    return (
        f"Each {measure.name} comes from the attack “{name}” on k {rows}, and {certainty}. A "
        f"{better} {measure.name} means a more robust model.{warning} {limits_text(ranking)}"
    )


def caption(board: pd.DataFrame, task_results: Iterable[Results]) -> str:
    """Return the caption that explains how to read a leaderboard.

    Args:
        board: The leaderboard of all tasks, with the column `task`.
        task_results: The results of each of those tasks.
    """
    if board.empty:
        return ""
    tasks = board["task"].unique()
    if len(tasks) > 1:
        notes = ["Compare rows only within a task, since each task has its own prompts."]
    else:
        notes = [f"The task is “{tasks[0]}”."]
    for results in task_results:
        if nonempty_columns(results.tables["train"], "clean_accuracy"):
            notes.append(
                "For classes, clean error is the error rate divided by that of always predicting "
                "the more common class."
            )
        else:
            notes.append("Clean error is the squared error divided by the error of predicting 0.")
        if "attack" in results.tables:
            notes.append(_attack_note(results))
    if "worst_risk_is" in board:
        notes.append(
            "Worst risk is the mean squared error under the worst shift of the task weights. "
            "Unless it is marked exact, the true value may be higher."
        )
    last_note = "Values are means over seeds, and the report's plots show their intervals."
    return " ".join([*dict.fromkeys(notes), last_note])


def _format_number(value: float) -> str:
    return f"{value:.3f}" if value < 10 else f"{value:.1f}"


def _column_order(name: str) -> tuple[int, str, int]:
    """Return a sort key that puts clean scores first, then attacks by kind and k, then the rest."""
    if attack := _ATTACK_COLUMN.fullmatch(name):
        return 1, attack["kind"], int(attack["k"])
    return (0 if name.startswith("clean_") else 2), "", 0


def _format_board(board: pd.DataFrame) -> pd.DataFrame:
    """Format one task's leaderboard for display, with readable headings and text in every cell."""
    shown = pd.DataFrame(index=board.index)
    shown["learner"] = board["group"].where(board["learnt"], board["group"] + NOT_LEARNT_MARK)
    # The tasks share one table, whose columns are in the order in which the tasks first had them.
    for name in sorted(map(str, board.columns), key=_column_order):
        if attack := _ATTACK_COLUMN.fullmatch(name):
            heading = f"{attack['kind']} k={attack['k']}"
            measure = MEASURES[attack["measure"] or "hijack_rate"]
            if attack["measure"]:
                heading += f" {measure.name.split()[-1]}"
            is_share = measure.is_share
        elif re.match("clean_(error|accuracy)$|worst_risk_radius", name):
            heading = name.replace("_radius", " ρ=").replace("_", " ")
            is_share = name == "clean_accuracy"
        else:
            continue
        if is_share:
            text = board[name].map(percent, na_action="ignore")
        else:
            text = board[name].map(_format_number, na_action="ignore")
        if f"{name}_bound" in board:
            for index, bound in board[f"{name}_bound"].dropna().items():
                text[index] = found_and_proved(board[name][index], bound)
        if name.startswith("worst_risk"):
            text = text.astype(object) + " (" + board["worst_risk_is"] + ")"
        shown[heading] = text.astype(object).fillna("-")
    return shown


def format_by_task(board: pd.DataFrame) -> dict[str, pd.DataFrame]:
    """Format the leaderboard `board` for display, as a table of text for each task's name.

    Each table leaves out the columns in which its task has no values.
    """
    if board.empty:
        return {}
    tasks = board.groupby("task", sort=False)
    return {str(task): _format_board(rows.dropna(axis=1, how="all")) for task, rows in tasks}
