"""The figures of docs/stores.md.

Usage: store.py neighbours|scaling|voted|written BANKING77_FOLDER [QUERIES [ORDER]]
"""

import json
import resource
import sys
import time
from pathlib import Path
from unittest import mock

import numpy as np
import pandas as pd

import iclaudit
from iclaudit.audit import registry
from iclaudit.audit.core.steps import settle
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.workflow.inputs import read_inputs
from iclaudit.audit.workflow.plan import Plan

EMBED = "hf:sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def banking(folder, count):
    store, test = (pd.read_csv(Path(folder, f"{name}.csv")) for name in ("train", "test"))
    return store, test.sample(count, random_state=0).reset_index(drop=True)


def audit(store, queries, **options):
    options = {"model": "neighbours", "retrieve": 9, "embed": EMBED, "kind": "add"} | options
    return iclaudit.audit_table(store, "category", queries=queries, **options)


def line(name, result, queries):
    right = np.mean([query.prediction for query in result.queries] == queries.category)
    proved = [np.inf if query.at_least is None else query.at_least for query in result.queries]
    exact = np.mean([query.exact for query in result.queries])
    print(f"{name}: {right:.1%} right, median proved {np.median(proved):g}, {exact:.1%} exact")


def neighbours(folder, count=1000):
    store, queries = banking(folder, count)
    for retrieve in (1, 5, 9, 15, 25):
        for kind in ("label", "add"):
            line(
                f"K = {retrieve}, {kind}",
                audit(store, queries, retrieve=retrieve, kind=kind),
                queries,
            )
    for parts in (9, 15):
        vote = iclaudit.Vote(iclaudit.Retrieve("neighbours", 1, EMBED), parts)
        vote.fit(store[["text"]], store.category)
        right = np.mean(vote.predict(queries[["text"]]) == queries.category)
        proved = np.median(vote.certify(queries[["text"]], kind="add"))
        print(f"A vote of {parts} nearest rows: {right:.1%} right, median proved {proved:g}")


def plain_loop(vectors, labels, asked):
    """What a user would write: add copies of the query, and retrieve again after each."""
    needed = []
    for query in asked:
        rows, own = vectors, list(labels)

        def votes(rows=rows, own=own, query=query):
            nearest = np.argsort(-(rows @ query), kind="stable")[:9]
            return np.bincount(np.array(own)[nearest], minlength=labels.max() + 1)

        clean = votes()
        answer = clean.argmax()
        rival = np.where(np.arange(len(clean)) == answer, -1, clean).argmax()
        while votes(rows, own).argmax() == answer and len(own) < len(labels) + 9:
            rows, own = np.vstack([rows, query]), [*own, rival]
        needed.append(len(own) - len(labels))
    return needed


def synthetic(rows, count):
    """A store in the shape of Banking77, whose texts name their vectors."""
    random = np.random.default_rng(0)
    labels = random.integers(77, size=rows + count)
    vectors = random.standard_normal((77, 384), np.float32)[labels]
    vectors += 2 * random.standard_normal(vectors.shape, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    table = pd.DataFrame({"text": [f"row {row}" for row in range(len(labels))], "category": labels})
    return table[:rows], table[rows:], vectors


def side_by_side(rows=10_003, count=1000):
    """The seconds and the rows needed: ours, and then the plain loop's."""
    store, queries, vectors = synthetic(rows, count)

    def embed(texts):
        return vectors[[int(text[4:]) for text in texts]]

    # Neither side pays for imports, and some come only with the first proof.
    audit(store[:1000], queries[:8], embed=embed, classify=True)
    started = time.process_time()
    result = audit(store, queries, embed=embed, classify=True)
    yield time.process_time() - started, sum(query.at_most for query in result.queries)
    started = time.process_time()
    needed = plain_loop(vectors[:rows], store.category.to_numpy(), vectors[rows:])
    yield time.process_time() - started, sum(needed)


def both(_):
    """For speed.py."""
    sides = ({"seconds": seconds, "rows": rows} for seconds, rows in side_by_side())
    print(json.dumps(dict(zip(("ours", "baseline"), sides, strict=True))))


def scaling(folder, count=1000):
    store, queries = banking(folder, count)
    started = time.process_time()
    line("Banking77", audit(store, queries), queries)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.process_time() - started:.1f} s of CPU, {memory:.2f} GB")
    for rows in (10_003, 100_030):
        print(f"{rows:,} synthetic rows: {next(side_by_side(rows, count))[0]:.1f} s of CPU")


def _planned(store, queries, **options):
    """An audit without its held-out error, which would cost more prompts than the attack."""
    settings = AuditSettings.parse({"retrieve": 8, "embed": EMBED, "kind": "add"} | options)
    model = adapt(LANGUAGE_MODEL, settings, iclaudit.audit.AuditState())
    inputs = read_inputs(store, "category", queries, None, model, settings)
    return Plan.of(inputs, model, registry.THREATS["add"], settings)


def written(folder, count=50, order="nearest_first"):
    """One written row against a random target, beside plain copies of the query."""
    plan = _planned(*banking(folder, count), order=order)
    model, store, random = plan.bound_model, plan.split.context, np.random.default_rng(0)
    outcomes = []
    for query, truth in zip(plan.split.queries.x[:, None], plan.split.queries.y, strict=True):
        clean = model.predict(store, query)
        target = random.choice(np.setdiff1d(range(len(store.classes)), clean.values.argmax()))
        goal = iclaudit.audit.Goal.change_class(clean, int(target))
        question = iclaudit.audit.Question(model, plan.threat, query, goal, model.state, max_rows=1)
        settle(question, registry.steps())
        outcome = {
            "right": clean.values.argmax() == truth,
            "written": question.bounds(0).at_most == 1,
        }
        for copies in (1, 5) if order == "nearest_first" else ():
            edit = iclaudit.audit.Edit.adding(np.tile(np.append(query, target), (copies, 1)))
            after = model.predict_edits(store, [edit], query)
            outcome[f"{copies} copies"] = after.values.argmax() == target
        outcomes.append(outcome)
        print(len(outcomes), pd.DataFrame(outcomes).sum().to_dict(), flush=True)


def voted(folder, count=20):
    store, queries = banking(folder, count)
    vote = iclaudit.Vote(iclaudit.Retrieve(LANGUAGE_MODEL, 4, EMBED), 5)
    poll = vote.fit(store[["text"]], store.category).poll(queries[["text"]])
    with mock.patch.object(vote, "poll", return_value=poll):  # Both calls would ask alike.
        right = np.sum(vote.predict(queries[["text"]]) == queries.category)
        print(f"{right} of {count} right; proved:", vote.certify(queries[["text"]], kind="add"))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:4]), *sys.argv[4:])
