"""From a table's cells to numbers. What is left out is reported; what is unclear is refused."""

import dataclasses
import os
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, TypeAlias

import numpy as np
import pandas as pd
from numpy.typing import NDArray

from iclaudit.support.errors import InputError, suggest
from iclaudit.tables.files import check_size, name_key, read_frame, tidy_name

Source: TypeAlias = str | os.PathLike[str] | pd.DataFrame
Decimal = Literal[".", ","]

_LARGEST = 1e100
_EXPONENT = r"(?:[eE][-+]?\d+)?"
_NUMBER = {
    ".": rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:,\d{{3}})+)(?:\.\d*)?|\.\d+){_EXPONENT}",
    ",": rf"[-+]?(?:(?:\d+|[1-9]\d{{0,2}}(?:\.\d{{3}})+)(?:,\d*)?|,\d+){_EXPONENT}",
}
# A number with a sign or unit around it, such as $12, (4.5) or 7 %.
_NEARLY_A_NUMBER = r"[^\w]{0,3}\d[\d.,' ]*[^\w]{0,3}"


@dataclasses.dataclass(frozen=True)
class Table:
    features: list[str]
    label: str
    x: NDArray[np.float64]
    y: NDArray[np.float64] | None
    rows: NDArray[np.int64]  # Each row's number among the data rows, from 1.
    notes: list[str]


def _is_numeric(column: pd.Series) -> bool:
    return pd.api.types.is_numeric_dtype(column) and not pd.api.types.is_complex_dtype(column)


def _text(column: pd.Series) -> pd.Series:
    text = column.astype(str).str.strip().str.replace("\N{MINUS SIGN}", "-")
    return text.mask(column.isna() | (text == ""))


class _Sheet:
    """A table's named columns, without its blank rows."""

    def __init__(self, source: Source, names: Sequence[str], decimal: Decimal | None) -> None:
        self.title = "The table" if isinstance(source, pd.DataFrame) else str(source)
        self.notes: list[str] = []
        frame = source if isinstance(source, pd.DataFrame) else read_frame(Path(source), names)
        self._adopt(frame)
        has_commas = any(
            _text(column).str.fullmatch(r"[-+]?[\d.]*,[\d.,]+(?:[eE].*)?").any()
            for column in self.columns.values()
            if not _is_numeric(column)
        )
        if (has_commas or decimal == ",") and not isinstance(source, pd.DataFrame):
            # A cell such as 1.234 has been read as a fraction, which it may not be.
            self._adopt(read_frame(Path(source), names, as_text=True))
        self.decimal = decimal or (self._decimal_mark() if has_commas else ".")

    def _adopt(self, frame: pd.DataFrame) -> None:
        check_size(self.title, *frame.shape)
        self.notes = [frame.attrs["note"]] if "note" in frame.attrs else []
        columns = [frame.iloc[:, position] for position in range(frame.shape[1])]
        present = [(c if _is_numeric(c) else _text(c)).notna().to_numpy() for c in columns]
        kept = np.asarray(np.any(present, axis=0))
        if not kept.any():
            raise InputError(f"{self.title} has no data rows.")
        self.columns: dict[str, pd.Series] = {}
        self._names: dict[str, str] = {}
        for position, (header, column) in enumerate(zip(frame.columns, columns, strict=True)):
            if not (name := tidy_name(header)):
                if present[position].any():
                    self.notes.append(f"Column {position + 1} has no name, and was left out.")
            elif name_key(name) in self._names:
                raise InputError(f"{self.title} has two columns called {name!r}. Rename one.")
            else:
                self._names[name_key(name)], self.columns[name] = name, column[kept]

    def _decimal_mark(self) -> Decimal:
        """The mark for which some cell is a number while under the other it is not."""
        evidence, example = set(), ""
        for name, column in self.columns.items():
            if not _is_numeric(column):
                text = _text(column).dropna()
                point, comma = (text.str.fullmatch(_NUMBER[mark]) for mark in ".,")
                if 2 * (point | comma).sum() >= len(text):
                    evidence |= {
                        mark
                        for mark, own in ((".", point & ~comma), (",", comma & ~point))
                        if own.any()
                    }
                    found = text[text.str.contains(",")]
                    example = example or (
                        f"{found.iloc[0]!r} in column {name!r}" if len(found) else ""
                    )
        if len(evidence) == 1 or not example:
            return "," if evidence == {","} else "."
        raise InputError(
            f"{self.title}: it is unclear whether the comma of {example} is a decimal mark. "
            "Pass --decimal=, if it is, or --decimal=. if it groups thousands."
        )

    def has(self, name: str) -> bool:
        return name_key(name) in self._names

    def find(self, name: str) -> str:
        if not self.has(name):
            raise InputError(f"{self.title} has no column {name!r}. {suggest(name, self.columns)}")
        return self._names[name_key(name)]

    def numbers(self, name: str, *, required: bool) -> NDArray[np.float64] | None:
        """The column, with NaN where it is empty. None if it is text, unless it is `required`."""
        column = self.columns[name]
        if _is_numeric(column):
            return np.asarray(column.to_numpy(np.float64, na_value=np.nan))
        text = _text(column).str.lower().replace({"true": "1", "false": "0"})
        valid = text.str.fullmatch(_NUMBER[self.decimal]).fillna(False).to_numpy(bool)
        wrong = text.notna().to_numpy() & ~valid
        if wrong.any():
            numeric = text.str.fullmatch(_NEARLY_A_NUMBER).sum() + valid.sum()
            if not required and 4 * numeric < text.notna().sum():
                if text.iloc[-1] in ("total", "sum", "average", "mean"):
                    raise InputError(
                        f"{self.title}, data row {len(text)}: this is a row of totals. Remove it."
                    )
                return None
            row = int(wrong.argmax())
            raise InputError(
                f"{self.title}, data row {row + 1}, column {name!r}: "
                f"{tidy_name(column.iloc[row])!r:.60} is "
                "not a number. Correct it, or choose columns with --features."
            )
        grouping = "." if self.decimal == "," else ","
        return np.asarray(text.str.replace(grouping, "").str.replace(",", ".").astype(np.float64))

    def finish(
        self, columns: dict[str, NDArray[np.float64]], label: str, drop_missing: bool
    ) -> Table:
        names = list(columns)
        cells = np.column_stack(list(columns.values()))
        missing = np.isnan(cells)
        for flawed, problem in (
            (np.abs(cells) > _LARGEST, f"the value is infinite or beyond {_LARGEST:g}."),
            (
                missing & (not drop_missing),
                "the value is missing. Fill it in, or pass --drop_missing.",
            ),
        ):
            if flawed.any():
                row, column = np.argwhere(flawed)[0]
                raise InputError(
                    f"{self.title}, data row {row + 1}, column {names[column]!r}: {problem}"
                )
        whole = np.asarray(~missing.any(axis=1))
        if not whole.all():
            dropped = np.flatnonzero(~whole) + 1
            listed = ", ".join(map(str, dropped[:10])) + (", ..." if len(dropped) > 10 else "")
            self.notes.append(
                f"{self.title}: {len(dropped)} of {len(whole)} rows have missing values, and "
                f"were left out: {listed}."
            )
            cells = cells[whole]
        if not len(cells):
            raise InputError(f"{self.title} has no row without a missing value.")
        features = [name for name in names if name != label]
        y = cells[:, -1] if label in columns else None
        return Table(
            features, label, cells[:, : len(features)], y, np.flatnonzero(whole) + 1, self.notes
        )


def read_table(
    source: Source,
    label: str,
    features: Sequence[str] = (),
    *,
    decimal: Decimal | None = None,
    drop_missing: bool = False,
) -> Table:
    """Without `features`, every numeric column but the label is one, unless it adds nothing."""
    sheet = _Sheet(source, [label], decimal)
    label = sheet.find(label)
    names = list(dict.fromkeys(map(sheet.find, features))) or [
        name for name in sheet.columns if name != label
    ]
    if label in names:
        raise InputError(f"{label!r} cannot be both the label and a feature.")
    columns: dict[str, NDArray[np.float64]] = {}
    seen: dict[int, str] = {}
    for name in names:
        values, flaw = sheet.numbers(name, required=bool(features)), ""
        if values is None:
            flaw = "holds text"
        elif np.isnan(values).all():
            flaw = "is empty"
        elif np.nanmin(values) == np.nanmax(values):
            flaw = "is constant"
        elif (twin := seen.setdefault(hash(values.tobytes()), name)) != name:
            flaw = f"repeats {twin!r}"
        if values is not None and (features or not flaw):
            columns[name] = values
        if flaw:
            sheet.notes.append(
                f"Column {name!r} {flaw}, and was {'kept, as asked' if features else 'left out'}."
            )
    if not columns:
        raise InputError(
            f"{sheet.title} has no numeric column to use as a feature. {' '.join(sheet.notes)}"
        )
    labels = sheet.numbers(label, required=True)
    assert labels is not None
    return sheet.finish(columns | {label: labels}, label, drop_missing)


def read_queries(
    source: Source, like: Table, *, decimal: Decimal | None = None, drop_missing: bool = False
) -> Table:
    """Reads the features of `like`, in any order, and the label if every row has one."""
    sheet = _Sheet(source, like.features, decimal)
    columns = {name: sheet.numbers(sheet.find(name), required=True) for name in like.features}
    if sheet.has(like.label):
        labels = sheet.numbers(sheet.find(like.label), required=False)
        columns[like.label] = None if labels is None or np.isnan(labels).any() else labels
    return sheet.finish(
        {n: v for n, v in columns.items() if v is not None}, like.label, drop_missing
    )
