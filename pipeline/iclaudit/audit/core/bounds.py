"""An attacker's objective, and the bounds on the number of poisoned rows that it takes."""

import dataclasses
import math

import numpy as np

from iclaudit.audit.core.edit import Edit
from iclaudit.tables.context import Floats, Indices


class FalseProofError(RuntimeError):
    """The error of a verified attack that uses fewer rows than a proof said were needed."""


@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """A certified lower bound and an attack's upper bound on the rows that an objective needs.

    If the context's rows have sources, both bounds count sources in place of rows.

    Attributes:
        at_least: The lower bound. It is 1 without a proof, 0 if the clean prediction may already
            meet the objective, and infinite if no legal edit does.
        proof: The name of the proof that gave `at_least`, if one did.
        edit: The cheapest verified edit that meets the objective, if one was found.
        moved: [the objective's queries, outputs]. The predictions after that edit.
        search: The name of the search that found the edit.
        cost: The number of rows that the edit uses. Read `at_most` for the bound.
        withheld_because: Why this objective's proof was withdrawn, if the reason is its own and
            not the whole audit's.

    Raises:
        FalseProofError: If the upper bound is below the lower one.
    """

    at_least: float = 1
    proof: str | None = None
    edit: Edit | None = None
    moved: Floats | None = None
    search: str | None = None
    cost: int = 0
    withheld_because: str | None = None

    def __post_init__(self) -> None:
        if self.at_most < self.at_least:
            raise FalseProofError(
                f"The proof {self.proof!r} says that {self.at_least} rows are needed, but the "
                f"search {self.search!r} succeeded with {self.at_most}. This is a bug in the "
                "proof. Please report it, unless you registered that proof yourself."
            )

    @property
    def at_most(self) -> float:
        """The upper bound: the cost of the best attack found, or infinity if there is none."""
        return math.inf if self.edit is None else self.cost

    @property
    def exact(self) -> bool:
        """Whether the lower and upper bounds are equal."""
        return self.at_least == self.at_most


@dataclasses.dataclass(eq=False)
class Objective:
    """One task for the attacker: to meet the goal on enough of some queries with a single edit.

    Attributes:
        queries: The indices of those queries in the question. Usually there is just one.
        needed: How many of them must meet the goal at the same time.
        bounds: What is known so far about the number of rows that this takes.
    """

    queries: Indices
    needed: int = 1
    bounds: Bounds = dataclasses.field(default_factory=Bounds)

    def margin(self, margins: Floats) -> Floats:
        """Return the objective's distance from success, which is at most 0 if it is met.

        That is the k-th smallest of its queries' margins, where k is `needed`.

        Args:
            margins: [..., the objective's queries], from `Goal.margin`. NaN counts as infinite.

        Returns:
            An array of the shape [...].
        """
        known = np.where(np.isnan(margins), np.inf, margins)
        return np.partition(known, self.needed - 1, axis=-1)[..., self.needed - 1]
