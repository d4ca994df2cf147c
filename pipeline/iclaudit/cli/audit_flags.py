"""The flags of `iclaudit audit`: for each, how it is defined, its default and its help."""

import functools
from collections.abc import Callable
from typing import Any

from absl import flags

Flag = tuple[Callable[..., Any], Any, str]


class _NumberOrWord(flags.ArgumentParser[int | str]):
    def parse(self, argument: Any) -> int | str:
        return int(argument) if str(argument).isdecimal() else str(argument)


TEXT, LIST, SWITCH = flags.DEFINE_string, flags.DEFINE_list, flags.DEFINE_bool
NUMBER, WHOLE = flags.DEFINE_float, flags.DEFINE_integer
WHOLE_OR_WORD = functools.partial(flags.DEFINE, _NumberOrWord())


def _one_of(*choices: str) -> Callable[..., Any]:
    return functools.partial(flags.DEFINE, flags.EnumParser(choices, case_sensitive=False))


def _whole(least: int, most: int | None = None) -> Callable[..., Any]:
    return functools.partial(WHOLE, lower_bound=least, upper_bound=most)


GROUPS: dict[str, dict[str, Flag]] = {
    "The table": {
        "label": (TEXT, None, "The column to predict."),
        "features": (LIST, [], "The columns to predict from. Default: every usable one."),
        "exclude": (LIST, [], "Columns that are no features."),
        "categories": (
            LIST,
            None,
            "Columns to use as categories, or all. Default: every text column if the label is "
            "classes, and otherwise none.",
        ),
        "classes": (LIST, [], "All the label's classes, also those that no row shows."),
        "spellings": (
            _one_of("keep", "merge"),
            None,
            "Whether values that differ only in case or spacing are one.",
        ),
        "id": (TEXT, None, "The column that names rows in the output."),
        "sheet": (TEXT, None, "The worksheet. Default: the visible one that has the label."),
        "missing": (LIST, [], "Further marks of a missing value, such as ?."),
        "drop_missing": (SWITCH, False, "Leave out rows with missing values, and say which."),
        "decimal": (_one_of(".", ","), None, "The decimal mark, where it is unclear."),
    },
    "The queries": {
        "queries": (TEXT, None, "A table of rows to predict. Default: rows held out."),
        "holdout": (
            WHOLE_OR_WORD,
            10,
            "Rows to hold out as queries, up to a quarter of the table; or all, each in turn.",
        ),
        "context_rows": (WHOLE, None, "Draw a context of this many rows."),
        "seed": (_whole(0, 2**31 - 1), 0, "Decides the rows that are drawn, and the search."),
    },
    "The model": {
        "model": (
            TEXT,
            "ridge",
            "ols, ridge, a model's folder, module:factory, hf:NAME, openai:NAME or "
            "grpc://HOST:PORT/NAME.",
        ),
        "penalty": (NUMBER, 0.1, "Ridge's penalty, on standardised features."),
        "vote": (
            WHOLE_OR_WORD,
            None,
            "Audit this many copies of the model that vote, each fitted on its own part of the "
            "rows; or auto, the fewest that prove --min_rows.",
        ),
    },
    "A language model": {
        "template": (
            TEXT,
            None,
            "A file that says how one row is written, with {column} places and the label last. "
            "Default: a line for each column.",
        ),
        "system": (TEXT, None, "An instruction before the examples; in a chat, the system prompt."),
        "chat": (SWITCH, False, "Send each example as a user's turn and the assistant's reply."),
        "one_message": (SWITCH, False, "Send the examples and the query as one message of a chat."),
        "show_prompt": (SWITCH, False, "Print the first prompt, exactly, on standard error."),
        "rounding": (
            NUMBER,
            None,
            "The least that an output or a log-probability may be off by. Default: 0.0002 for hf:; "
            "0.01 for openai:, where more is measured, as it is for an estimator.",
        ),
        "base_url": (
            TEXT,
            None,
            "The server of an openai: model. A key is read from OPENAI_API_KEY.",
        ),
        "timeout": (NUMBER, 60, "Seconds to wait for the server."),
        "parallel": (WHOLE, 4, "The most requests at a time."),
        "cache": (
            TEXT,
            None,
            "The folder for a stopped audit's replies, or none. Default: ~/.cache/iclaudit.",
        ),
    },
    "What the attacker wants": {
        "move": (NUMBER, None, "How far, in the label's units. Default: its standard deviation."),
        "threshold": (NUMBER, None, "A value that the prediction must cross, in place of --move."),
        "direction": (_one_of("up", "down"), None, "Only up, or only down."),
        "classify": (SWITCH, False, "Read a label of numbers as classes."),
        "to": (TEXT, None, "The class to force, or whose probability --threshold is on."),
    },
    "What the attacker may do": {
        "kind": (TEXT, "label", "Edit each row's label, feature or both (joint); drop; or add."),
        "pool": (TEXT, None, "With --kind=add, a table of the only rows that may be added."),
        "lock": (LIST, [], "Columns that cannot be edited."),
        "max_change": (NUMBER, None, "The largest change, as a share of its column's range."),
        "widen": (
            NUMBER,
            0,
            "Widen each column's range by this share at both ends; inf lifts all limits.",
        ),
    },
    "The search and the output": {
        "budget": (
            WHOLE,
            None,
            "Edits to try for each query; by default 40 for an estimator. For openai:, the most "
            "requests in all; by default 2,000.",
        ),
        "max_rows": (WHOLE, None, "Look for no edit of more rows than this."),
        "min_rows": (_whole(1), None, "Act as a gate: each query must need this many rows."),
        "json": (SWITCH, False, "Print one JSON object."),
        "out": (TEXT, None, "A folder for queries.csv, edits.csv and audit.html."),
    },
}


def define(values: flags.FlagValues, *names: str) -> None:
    every = {name: flag for group in GROUPS.values() for name, flag in group.items()}
    for name in names:
        definer, default, meaning = every[name]
        definer(name, default, meaning, flag_values=values)
