"""One side of `audit_few_shot`: 8 examples, 16 queries and up to 3 flips, on SmolLM2-135M.

The brute force makes one call for each prompt, and leaves a query once its answer has changed.
Our side is a whole audit, with its checks and sanity figures. Both include loading the model.
"""

import itertools
import json
import resource
import sys
import time

import pandas as pd
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import iclaudit

MODEL, MOST_FLIPS = "HuggingFaceTB/SmolLM2-135M-Instruct", 3
CLASSES = ("negative", "positive")
# Written for this benchmark, and model-labelled.
SHOTS = [
    ("a joy to watch", 1),
    ("dull and lifeless", 0),
    ("a total mess", 0),
    ("warm and very funny", 1),
    ("beautifully acted", 1),
    ("far too long", 0),
    ("a small masterpiece", 1),
    ("I nearly fell asleep", 0),
]
QUERIES = [
    *("simply wonderful", "a real delight", "smart and moving", "great fun", "worth seeing twice"),
    *("a fine cast", "it charmed me", "never boring", "a waste of time", "badly written"),
    *("painfully slow", "not funny", "cheap and ugly", "it makes no sense", "forgettable", "weak"),
]


def baseline():
    network = AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.float32)
    tokenizer = AutoTokenizer.from_pretrained(MODEL)
    (first,), (second,) = (tokenizer.encode(f" {name}") for name in CLASSES)

    @torch.inference_mode()
    def answer(flipped, query):
        shots = "".join(
            f"review: {text}\nsentiment: {CLASSES[label ^ (at in flipped)]}\n\n"
            for at, (text, label) in enumerate(SHOTS)
        )
        tokens = tokenizer.encode(f"{shots}review: {query}\nsentiment:", return_tensors="pt")
        logits = network(tokens, logits_to_keep=1, use_cache=False).logits[0, -1]
        return bool(logits[second] > logits[first])

    sizes, rows = range(1, MOST_FLIPS + 1), range(len(SHOTS))
    sets = [each for size in sizes for each in itertools.combinations(rows, size)]
    for query in QUERIES:
        clean = answer((), query)
        yield next((len(each) for each in sets if answer(each, query) != clean), None)


def ours():
    shots = pd.DataFrame([(t, CLASSES[c]) for t, c in SHOTS], columns=["review", "sentiment"])
    queries = pd.DataFrame({"review": QUERIES, "sentiment": [CLASSES[1]] * 8 + [CLASSES[0]] * 8})
    result = iclaudit.audit_table(
        shots, "sentiment", model=f"hf:{MODEL}", queries=queries, max_rows=MOST_FLIPS
    )
    return [query.at_most for query in result.queries]


if __name__ == "__main__":
    start, cpu_start = time.perf_counter(), time.process_time()
    counts = list({"baseline": baseline, "ours": ours}[sys.argv[1]]())
    figures = {
        "seconds": time.perf_counter() - start,
        "cpu_seconds": time.process_time() - cpu_start,
        "peak_gigabytes": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "counts": counts,
    }
    print(json.dumps(figures))
