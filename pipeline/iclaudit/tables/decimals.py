"""Whether a table's decimal mark is a point or a comma."""

from collections.abc import Mapping

from iclaudit.support.errors import InputError
from iclaudit.tables import spellings
from iclaudit.tables.cells import Cells, matches
from iclaudit.tables.names import quoted
from iclaudit.tables.spellings import Decimal


def _is_in_digits(cells: Cells) -> bool:
    """Whether at least half the written cells are numbers under some mark."""
    return bool(2 * matches(cells.digits, spellings.ANY_NUMBER).sum() >= len(cells.digits) > 0)


def may_use_commas(columns: Mapping[str, Cells]) -> bool:
    """Whether anything in the `columns` speaks for a decimal comma."""
    return any(
        (_is_in_digits(cells) and cells.digits.str.contains(",").any())
        or cells.may_group_with_points
        for cells in columns.values()
    )


def decimal_mark(columns: Mapping[str, Cells], title: str) -> Decimal:
    """The only mark under which some cell of the `columns` is a number. `title` is the table's."""
    evidence: set[Decimal] = set()
    example = ""
    for name, cells in columns.items():
        if not _is_in_digits(cells):
            continue
        text = cells.digits
        point = matches(text, spellings.NUMBER["."])
        comma = matches(text, spellings.NUMBER[","])
        if (point & ~comma).any():
            evidence.add(".")
        if (comma & ~point).any():
            evidence.add(",")
        marked = text.str.contains("[,.]" if cells.may_group_with_points else ",")
        if not example and len(found := text[marked & (point | comma)]):
            word = "comma" if "," in found.iloc[0] else "point"
            example = f"the {word} of {quoted(found.iloc[0])} in column {name!r}"
    if len(evidence) == 1 or not example:
        return "," if evidence == {","} else "."
    raise InputError(
        f"{title}: it is unclear whether {example} is a decimal mark. Pass --decimal=, if the "
        "table writes a half as 0,5, or --decimal=. if as 0.5."
    )
