"""What is known of the rows that one query needs."""

import dataclasses
import math

from iclaudit.core.context import Floats
from iclaudit.core.edit import Edit


class FalseProofError(RuntimeError):
    pass


@dataclasses.dataclass(frozen=True, eq=False)
class Bounds:
    """`at_least` is infinite if no legal edit will do. `edit` shows `at_most`, and gives `moved`.

    `proof` and `search` name where each bound came from.
    """

    at_least: float = 1
    proof: str | None = None
    edit: Edit | None = None
    moved: Floats | None = None
    search: str | None = None

    def __post_init__(self) -> None:
        if self.at_most < self.at_least:
            raise FalseProofError(
                f"The proof {self.proof!r} says that {self.at_least} rows are needed, but the "
                f"search {self.search!r} did it with {self.at_most}. This is a bug in iclaudit."
            )

    @property
    def at_most(self) -> float:
        return math.inf if self.edit is None else len(self.edit)

    @property
    def exact(self) -> bool:
        return self.at_least == self.at_most
