"""A guard against data leakage: no model is scored on rows of a table that it was trained on."""

from collections.abc import Iterable

from iclaudit.study.config.components import TaskSettings
from iclaudit.support.errors import InputError


def _leakage_cause(trained: TaskSettings, scored: TaskSettings) -> str | None:
    """Return why the `scored` task's test rows may overlap the `trained` task's training rows.

    A table's rows are shuffled in a way that depends only on their number, and the first are held
    out for scoring.

    Returns:
        The cause and its remedy, as the end of an error message, or None if no row can overlap.
    """
    old, new = trained.without_folder().options, scored.without_folder().options
    same_content = old.get("sha256") == new["sha256"]
    if not same_content and old["path"] != new["path"]:
        return None  # The tasks use different tables.
    if not same_content and "sha256" in old:
        return "that file has changed since. If it holds only new rows, give it another name"
    # What counts as missing decides which rows there are. With `drop_missing`, so do the columns.
    split_keys = ["drop_missing", "missing"]
    if old["drop_missing"]:
        split_keys += ["label", "features", "exclude", "categories"]
    changed = [key for key in split_keys if old.get(key) != new.get(key)]
    if new["held_out"] > old["held_out"]:
        changed.append("held_out")
    if not changed:
        return None
    settings = " and ".join(
        f"`{key}: {old[key]}`" if key in old else f"no `{key}`" for key in changed
    )
    return f"that training split the rows differently. Score it with {settings}"


def check_unseen(name: str, trained_on: Iterable[TaskSettings], scored: TaskSettings) -> None:
    """Check that a model was not trained on any held-out row of the table that is to score it.

    Args:
        name: The model's name, for the error message.
        trained_on: The `table` tasks that the model was trained on, with their files' hashes.
        scored: The task that is to score the model, with its file's hash. Any task that is not a
            table passes.

    Raises:
        InputError: If the model may have seen some of the scored rows.
    """
    if scored.kind != "table":
        return
    for trained in trained_on:
        if cause := _leakage_cause(trained, scored):
            raise InputError(
                f"{name} would be scored on rows that it has seen: it was trained on "
                f"{trained.without_folder().options['path']}, and {cause}."
            )
