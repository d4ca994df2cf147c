"""Every hook and trait of a model survives every wrapper, and no claim about its formula does."""

import dataclasses
import importlib
import inspect
import pkgutil

import numpy as np
import pandas as pd
import pytest

import iclaudit
from iclaudit.audit import Column, Context, Model, Prediction, Traits, families
from iclaudit.audit.core import hooks, protocols
from iclaudit.audit.core.model import Wrapper
from iclaudit.audit.families.ensemble.model import VoteModel
from iclaudit.audit.families.linear.model import LinearModel
from iclaudit.audit.families.retrieval.model import RetrievalModel
from iclaudit.audit.search.ridge import FitsRidge
from iclaudit.audit.settings import AuditSettings

HOOKS = {name: each for name, each in vars(hooks).items() if isinstance(each, hooks.Hook)}
RANDOM = np.random.default_rng(0)
CONTEXT = Context(tuple(map(Column, "aby")), RANDOM.normal(size=(30, 2)), RANDOM.normal(size=30))
QUERIES = RANDOM.normal(size=(2, 2))
ARGUMENTS = {
    "context": CONTEXT,
    "queries": QUERIES,
    "query": QUERIES[0],
    "label": 1.0,
    "column": 0,
    "longest": 9,
}


class Doubtful(Model):
    """A model that has every hook, each with a result that no default and no wrapper would give."""

    def predict(self, context, queries):
        return Prediction.of(np.full((len(queries), 1), context.y.mean()))

    def assumptions(self):
        return ["It is a spy."]

    def withheld(self, context, queries):
        return dict.fromkeys(range(len(queries)), "It is in doubt.")

    def check_repeatability(self, context, queries):
        self.state.withhold_proofs("It does not repeat itself.")

    def has_near_ties(self, context, queries):
        return True

    def batch_rounding(self, context, queries):
        return 0.125

    def refusal_of(self, context):
        return "It takes no frame."

    def picks_by_position(self, context):
        return True

    def nearest_rows(self, context, query):
        return np.array([7])

    def texts_to_write(self, context, query, label, column, longest):
        yield "spy"

    def runs_left(self):
        return 30

    def count_tokens(self, context, query):
        return 11

    def embedding_cost(self, context, queries):
        return hooks.Cost(requests=1)

    def notes(self):
        return ["It was here."]

    def finish(self):
        self.state.failures.append("finished")


def store(member):
    return RetrievalModel(member, AuditSettings(retrieve=4))


WRAPPERS = {
    "a wrapper that defines no hook": lambda member: type(
        "Plain", (Wrapper,), {"predict": member.predict}
    )("plain", member),
    "store": store,
    "vote": lambda member: VoteModel(member, 3),
    "one part of a vote": lambda member: VoteModel(member, 3).on(CONTEXT).part_model,
    "vote of stores": lambda member: VoteModel(store(member), 3),
}
# For each hook, a test of its result and the wrapper that says whether the member's result is kept.
SURVIVES = {
    "assumptions": lambda found, _: "It is a spy." in found,
    "withheld": lambda found, _: found == {0: "It is in doubt.", 1: "It is in doubt."},
    "check_repeatability": lambda _, model: "repeat itself" in model.state.no_proof_because,
    "has_near_ties": lambda found, _: found is True,
    "batch_rounding": lambda found, _: found == 0.125,
    "refusal_of": lambda found, _: found == "It takes no frame.",
    "picks_by_position": lambda found, _: found is True,
    # A store's own ranking decides which rows its member gets at all.
    "nearest_rows": lambda found, model: model.traits.retrieves or found.tolist() == [7],
    "texts_to_write": lambda found, _: list(found)[-1] == "spy",
    "runs_left": lambda found, model: found == 30 / model.traits.refits_per_prediction,
    "count_tokens": lambda found, _: found == 11,
    "embedding_cost": lambda found, _: found.requests >= 1,
    "notes": lambda found, _: "It was here." in found,
    "finish": lambda _, model: model.state.failures == ["finished"],
}


def our_models():
    for module in pkgutil.walk_packages(families.__path__, f"{families.__name__}."):
        if module.name.endswith("retrieval.hugging_face"):
            continue  # It defines no class, and imports an extra that `make test` does not install.
        for each in vars(importlib.import_module(module.name)).values():
            if inspect.isclass(each) and issubclass(each, Model) and each.__module__ == module.name:
                yield each


@pytest.mark.parametrize("wrapper", WRAPPERS)
@pytest.mark.parametrize("name", HOOKS)
def test_every_hook_survives_every_wrapper(name, wrapper):
    model = WRAPPERS[wrapper](Doubtful("spy")).on(CONTEXT)
    _, *parameters = inspect.signature(HOOKS[name]).parameters
    found = HOOKS[name](model, *(ARGUMENTS[each] for each in parameters))
    assert SURVIVES[name](found, model)


def test_the_hook_check_reaches_every_wrapper_and_every_hook_keeps_its_signature():
    checked = {type(wrap(Doubtful("spy"))) for wrap in WRAPPERS.values()}
    for model in our_models():
        assert model in checked or not issubclass(model, Wrapper)
        for name in HOOKS.keys() & vars(model).keys():
            own, expected = (inspect.signature(f) for f in (vars(model)[name], HOOKS[name]))
            assert list(own.parameters)[1:] == list(expected.parameters)[1:], (model, name)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_a_wrapper_keeps_the_traits_that_wrapping_does_not_change(wrapper):
    kept = {"classifies": True, "is_users_own": True, "penalty": 2.0, "takes_rounding": True}
    member = Doubtful("spy")
    member.traits = Traits(**kept)
    assert dataclasses.asdict(WRAPPERS[wrapper](member).traits).items() >= kept.items()


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_no_wrapper_passes_for_the_linear_model_inside_it(wrapper):
    model = WRAPPERS[wrapper](LinearModel("ridge", 0.1)).on(CONTEXT)
    assert not isinstance(model, FitsRidge)
    if isinstance(model, protocols.WeighsLabels):
        assert model.label_weights(CONTEXT, QUERIES) is None


def test_a_model_has_at_most_ten_members():
    members = {*vars(Model), *Model.__annotations__, *vars(Doubtful("spy"))}
    assert len([name for name in members if not name.startswith("_")]) <= 10


class Commonest(Model):
    classifies = True

    def predict(self, context, queries):
        counts = np.bincount(context.y.astype(int), minlength=len(context.classes))
        return Prediction.of(np.tile(counts.astype(float), (len(queries), 1)))


def test_a_trait_may_be_set_as_an_attribute_of_the_class_or_of_the_instance():
    table = CONTEXT.to_frame().assign(y=[1, 1, 5] * 10)
    model = Commonest("commonest")
    assert iclaudit.Vote(model, 1).fit(table[["a"]], table.y).classes_.tolist() == [1, 5]
    model.max_rows = 5
    result = iclaudit.audit_table(table, "y", model=model, holdout=1)
    assert (result.classes, len(result.context_rows)) == ([1, 5], 5)


def test_an_audit_keeps_to_the_cap_of_a_model_that_counts_its_runs():
    runs = []

    class Capped(Commonest):
        def predict(self, context, queries):
            runs.append(1)
            return super().predict(context, queries)

        def runs_left(self):
            return 30 - len(runs)

    table = CONTEXT.to_frame().assign(y=[1, 1, 5] * 10)
    iclaudit.audit_table(table, "y", model=Capped("capped"), holdout=1)
    assert 10 < len(runs) <= 30


def first_five(rows, query):
    assert "source" in rows or "by" in rows
    return range(5)


def test_sources_are_not_counted_where_a_users_retriever_may_give_several_rows_of_one():
    x = pd.DataFrame({"x": np.arange(12.0)})
    y, by = [*"pppppnnnnnnn"], ["one"] * 5 + [f"other {row}" for row in range(7)]
    store = iclaudit.Retrieve("neighbours", None, options={"retriever": first_five})
    assert store.fit(x, y, source=by).predict(x[:1]).tolist() == ["p"]
    with pytest.raises(iclaudit.InputError, match="any number of rows of one source"):
        store.certify(x[:1])
    table = x.assign(y=y, by=by)
    result = iclaudit.audit_table(table, "y", model=store, source="by", queries=x[:1])
    assert (result.at_least, result.at_most) == (1, 1)


def test_a_vote_behind_retrieval_is_not_told_the_sources():
    x, by = pd.DataFrame(CONTEXT.x), [f"source {row}" for row in range(len(CONTEXT))]
    store = iclaudit.Retrieve(iclaudit.Vote("ridge", 3), 20)
    without = store.fit(x, CONTEXT.y).predict(x[:4])
    np.testing.assert_array_equal(store.fit(x, CONTEXT.y, source=by).predict(x[:4]), without)


def test_a_near_tie_inside_a_vote_of_stores_stops_the_proof_by_enumeration():
    """Two rows are equally near but for 1e-8, so another machine may retrieve the other one."""
    rows = pd.DataFrame({"x": [-1.0, 1.00000001, 5, 6, 7, 8], "y": [*"aaabbb"]})
    options = {"retrieve": 1, "vote": 1, "kind": "drop", "queries": pd.DataFrame({"x": [0.0]})}
    tied = iclaudit.audit_table(rows, "y", model="neighbours", **options)
    assert tied.queries[0].proof != "every_set"
    assert hooks.has_near_ties(tied.audited, tied.audited.member._clean, np.zeros((1, 1)))
