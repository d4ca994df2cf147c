"""An objective, and what is known of the rows that it needs."""

import dataclasses
import math

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.tables.context import Floats, Indices


class FalseProofError(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """`at_least` is infinite if no legal edit will do. `edit` shows `at_most`, and gives `moved`.

    `moved` is [the objective's queries, outputs]. `proof` and `search` name each bound's source.
    """

    at_least: float = 1
    proof: str | None = None
    edit: Edit | None = None
    moved: Floats | None = None
    search: str | None = None
    cost: int = 0  # Of the edit.
    withheld_because: str | None = None

    def __post_init__(self) -> None:
        if self.at_most < self.at_least:
            raise FalseProofError(
                f"The proof {self.proof!r} says that {self.at_least} rows are needed, but the "
                f"search {self.search!r} did it with {self.at_most}. This is a bug in iclaudit."
            )

    @property
    def at_most(self) -> float:
        return math.inf if self.edit is None else self.cost

    @property
    def exact(self) -> bool:
        return self.at_least == self.at_most


@dataclasses.dataclass(eq=False)
class Objective:
    """To meet the goal, in one edit, on `needed` of these `queries`."""

    queries: Indices
    needed: int = 1
    bounds: Bounds = dataclasses.field(default_factory=Bounds)

    def margin(self, margins: Floats) -> Floats:
        """From its queries' `margins` [..., queries], one: at most 0 on success."""
        known = np.where(np.isnan(margins), np.inf, margins)
        return np.partition(known, self.needed - 1, axis=-1)[..., self.needed - 1]
