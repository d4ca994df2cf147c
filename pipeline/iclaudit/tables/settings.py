"""The options with which a user says how to read a table, wherever iclaudit takes one."""

from typing import Literal

from iclaudit.support.options import group
from iclaudit.support.settings import Settings, Several

# These options apply to every table that is read. The others choose the first table's columns.
CELL_OPTIONS = ("spellings", "sheet", "missing", "drop_missing", "decimal")
table_flag = group("The table")


class TableSettings(Settings):
    """The options for reading a table, which the reader's messages name as their remedies.

    Each is an argument of `read_table`, a flag of `iclaudit audit` and of `iclaudit query`, and a
    setting of a `table` task.
    """

    features: Several[str] = table_flag(
        (), "The columns to predict from. Default: every usable one."
    )
    exclude: Several[str] = table_flag((), "Columns to leave out of the features.")
    categories: Several[str] | None = table_flag(
        None,
        "Columns to treat as categorical, or the word all for every text column. Default: all if "
        "the label holds classes, and otherwise none.",
    )
    spellings: Literal["keep", "merge"] | None = table_flag(
        None, "Whether to keep apart or merge values that differ only in case or spacing."
    )
    sheet: str | None = table_flag(
        None, "The worksheet. Default: the visible one that has the label."
    )
    missing: Several[str] = table_flag(
        (), "Further texts that mark a missing value, such as ? or -999."
    )
    drop_missing: bool = table_flag(False, "Leave out rows with missing values, and say which.")
    decimal: Literal[".", ","] | None = table_flag(None, "The decimal mark, where it is unclear.")
