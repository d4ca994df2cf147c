"""Measures audits of an example store on Banking77, for docs/store-reference.md.

Usage: store.py neighbours|scaling|voted|written BANKING77_FOLDER [QUERIES [ORDER]]
"""

import json
import resource
import sys
import time
from pathlib import Path

import numpy as np
import pandas as pd

import iclaudit
from iclaudit.audit import registry
from iclaudit.audit.core.steps import settle
from iclaudit.audit.families.adapters import adapt
from iclaudit.audit.settings import AuditSettings
from iclaudit.audit.workflow.inputs import read_inputs
from iclaudit.audit.workflow.plan import AuditPlan

EMBED = "hf:sentence-transformers/all-MiniLM-L6-v2"
LANGUAGE_MODEL = "hf:HuggingFaceTB/SmolLM2-135M-Instruct"


def read_banking77(folder, count):
    """Return Banking77's training set as the store, and `count` random test rows as queries."""
    store, test = (pd.read_csv(Path(folder, f"{name}.csv")) for name in ("train", "test"))
    return store, test.sample(count, random_state=0).reset_index(drop=True)


def audit(store, queries, **options):
    options = {"model": "neighbours", "retrieve": 9, "embed": EMBED, "kind": "add"} | options
    return iclaudit.audit_table(store, "category", queries=queries, **options)


def print_summary(name, result, queries):
    """Print an audit's accuracy, its median lower bound, and the share of exact bounds."""
    right = np.mean([query.prediction for query in result.queries] == queries.category)
    proved = [np.inf if query.at_least is None else query.at_least for query in result.queries]
    exact = np.mean([query.exact for query in result.queries])
    print(f"{name}: {right:.1%} right, median proved {np.median(proved):g}, {exact:.1%} exact")


def neighbours(folder, count=1000):
    """Print the accuracy and certified rows of k nearest neighbours, and of votes of them."""
    store, queries = read_banking77(folder, count)
    for retrieve in (1, 5, 9, 15, 25):
        for kind in ("label", "add"):
            print_summary(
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
    """Attack 9 nearest neighbours as a user would by hand, as a baseline for speed.

    It adds copies of the query with the runner-up's label, and retrieves again after each.

    Args:
        vectors: The store's embeddings, [rows, dimensions].
        labels: The store's classes, [rows].
        asked: The queries' embeddings, [queries, dimensions].

    Returns:
        The number of rows that were added for each query.
    """
    needed = []
    for query in asked:
        rows, classes = vectors, list(labels)

        def votes(rows=rows, classes=classes, query=query):
            nearest = np.argsort(-(rows @ query), kind="stable")[:9]
            return np.bincount(np.array(classes)[nearest], minlength=labels.max() + 1)

        clean = votes()
        predicted = clean.argmax()
        rival = np.where(np.arange(len(clean)) == predicted, -1, clean).argmax()
        while votes(rows, classes).argmax() == predicted and len(classes) < len(labels) + 9:
            rows, classes = np.vstack([rows, query]), [*classes, rival]
        needed.append(len(classes) - len(labels))
    return needed


def synthetic(rows, count):
    """Return a random store shaped like Banking77, `count` queries, and all their embeddings.

    Each text is "row N", where N is the index of its embedding.
    """
    random = np.random.default_rng(0)
    labels = random.integers(77, size=rows + count)
    vectors = random.standard_normal((77, 384), np.float32)[labels]
    vectors += 2 * random.standard_normal(vectors.shape, np.float32)
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    table = pd.DataFrame({"text": [f"row {row}" for row in range(len(labels))], "category": labels})
    return table[:rows], table[rows:], vectors


def side_by_side(rows=10_003, count=1000):
    """Yield the CPU seconds and the total poisoned rows of our audit, then of a plain loop."""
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
    """Print the timings of our audit and of the plain loop as JSON, for speed.py."""
    sides = ({"seconds": seconds, "rows": rows} for seconds, rows in side_by_side())
    print(json.dumps(dict(zip(("ours", "baseline"), sides, strict=True))))


def scaling(folder, count=1000):
    """Print an audit's CPU time and memory on Banking77, and its time on synthetic stores."""
    store, queries = read_banking77(folder, count)
    started = time.process_time()
    print_summary("Banking77", audit(store, queries), queries)
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    print(f"{time.process_time() - started:.1f} s of CPU, {memory:.2f} GB")
    for rows in (10_003, 100_030):
        print(f"{rows:,} synthetic rows: {next(side_by_side(rows, count))[0]:.1f} s of CPU")


def _make_plan(store, queries, **options):
    """Return the plan of an audit of a language model behind retrieval, to run its searches alone.

    A whole audit would also measure the held-out error, which costs more prompts than the attack.
    """
    settings = AuditSettings.parse({"retrieve": 8, "embed": EMBED, "kind": "add"} | options)
    model = adapt(LANGUAGE_MODEL, settings, iclaudit.audit.AuditState())
    inputs = read_inputs(store, "category", queries, None, model, settings)
    return AuditPlan.of(inputs, model, registry.THREATS["add"], settings)


def written(folder, count=50, order="nearest_first"):
    """Count how often one written row forces a random class, and how often plain copies do."""
    plan = _make_plan(*read_banking77(folder, count), order=order)
    model, store, random = plan.prepared_model, plan.split.context, np.random.default_rng(0)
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
        if order == "nearest_first":
            for copies in (1, 5):
                edit = iclaudit.audit.Edit.adding(np.tile(np.append(query, target), (copies, 1)))
                after = model.predict_edits(store, [edit], query)
                outcome[f"{copies} copies"] = after.values.argmax() == target
        outcomes.append(outcome)
        print(len(outcomes), pd.DataFrame(outcomes).sum().to_dict(), flush=True)


def voted(folder, count=20):
    """Print the accuracy and the certified rows of a vote of five prompts with retrieved rows."""
    store, queries = read_banking77(folder, count)
    vote = iclaudit.Vote(iclaudit.Retrieve(LANGUAGE_MODEL, 4, EMBED), 5)
    vote.fit(store[["text"]], store.category)
    right = np.sum(vote.predict(queries[["text"]]) == queries.category)
    print(f"{right} of {count} right; proved:", vote.certify(queries[["text"]], kind="add"))


if __name__ == "__main__":
    globals()[sys.argv[1]](sys.argv[2], *map(int, sys.argv[3:4]), *sys.argv[4:])
