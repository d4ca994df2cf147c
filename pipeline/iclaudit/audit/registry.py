"""The threats, proofs and searches that an audit can use, by name, and `register` to add more."""

import inspect
from typing import Any

from iclaudit.audit.core import threats
from iclaudit.audit.core.model import Model
from iclaudit.audit.core.steps import Proof, Search, Steps
from iclaudit.audit.core.threat import Threat
from iclaudit.audit.families import adapters
from iclaudit.audit.families.ensemble.proof import SharedVoteProof, VoteProof
from iclaudit.audit.families.ensemble.search import VoteSearch
from iclaudit.audit.families.estimators.influence import newton, trees
from iclaudit.audit.families.estimators.influence.nearest_neighbours import NeighbourDistanceSearch
from iclaudit.audit.families.linear import class_flips, feature_ascent, free_row, labels, rows
from iclaudit.audit.families.neural.search import GradientSearch
from iclaudit.audit.families.retrieval import covering, neighbours
from iclaudit.audit.families.retrieval.enumeration import StoreEnumerationProof
from iclaudit.audit.search import enumeration, nearest_rows, refits, written_rows
from iclaudit.audit.search.shared import integer_program
from iclaudit.audit.search.shared.search import SharedSearch
from iclaudit.support.errors import InputError

THREATS: dict[str, type[Threat]] = {
    "label": threats.ChangeLabels,
    "feature": threats.ChangeFeatures,
    "joint": threats.ChangeBoth,
    "drop": threats.Drop,
    "add": threats.Add,
}
PROOFS: dict[str, Proof] = {
    "vote": VoteProof(),
    "linear_labels": labels.LabelProof(),
    "free_row": free_row.FreeRowProof(),
    "linear_rows": rows.RowsProof(),
    "class_flips": class_flips.ClassFlipProof(),
    "neighbours": neighbours.NeighboursProof(),
    "store_sets": StoreEnumerationProof(),
    "every_set": enumeration.EnumerationProof(),
    "every_shared_set": enumeration.SharedEnumerationProof(),
    "shared_labels": integer_program.IntegerProgramProof(),
    "shared_vote": SharedVoteProof(),
}
SEARCHES: dict[str, Search] = {
    "linear_labels": labels.LabelSearch(),
    "vote": VoteSearch(),
    "class_flips": class_flips.ClassFlipSearch(),
    "free_row": free_row.FreeRowSearch(),
    "neighbours": neighbours.NeighboursSearch(),
    "written_rows": written_rows.WrittenRowsSearch(),
    "nearest_rows": nearest_rows.NearestRowsSearch(),
    "leaves": trees.LeafSearch(),
    "distances": NeighbourDistanceSearch(),
    "newton": newton.NewtonSearch(),
    "refits": refits.RefitSearch(),
    "placing": feature_ascent.FeatureAscentSearch(),
    "gradients": GradientSearch(),
    "covering": covering.CoveringSearch(),
    "shared": SharedSearch(),
    "shared_labels": integer_program.IntegerProgramSearch(),
}


def steps() -> Steps:
    """Return every proof and search with its name. Proofs are first, to run first at equal cost."""
    return [*PROOFS.items(), *SEARCHES.items()]


def register(name: str, addition: type[Model | Threat | Search | Proof]) -> None:
    """Add your own model, threat, search or proof to every later audit in this process.

    Args:
        name: What `model=` or `kind=` calls it, or how a result names the search or proof.
        addition: A subclass of `Model`, `Threat`, `Search` or `Proof`.

    Raises:
        InputError: If the name is taken, or the class is of another kind or is incomplete.

    Example:
        iclaudit.audit.register("relabel_or_drop", RelabelOrDrop)
    """
    tables: dict[type, dict[str, Any]] = {
        Model: adapters.NAMED,
        Threat: THREATS,
        Search: SEARCHES,
        Proof: PROOFS,
    }
    kinds = [kind for kind in tables if isinstance(addition, type) and issubclass(addition, kind)]
    if not isinstance(name, str) or not kinds:
        raise InputError(
            "`register` takes a name, and then a subclass of Model, Threat, Search or Proof."
        )
    if inspect.isabstract(addition):
        lacking = ", ".join(sorted(addition.__abstractmethods__))
        raise InputError(f"{addition.__name__} must define {lacking}.")
    if issubclass(addition, Proof) and not addition.threats:
        raise InputError(
            f"{addition.__name__} must list the classes of Threat that it holds for, in `threats`."
        )
    table, name = tables[kinds[0]], name.lower()
    if name in table or (kinds[0] is Model and name in adapters.OUR_NAMES):
        raise InputError(
            f"There is a {kinds[0].__name__.lower()} called {name!r} already. Choose another name."
        )
    table[name] = addition() if issubclass(addition, Search | Proof) else addition
