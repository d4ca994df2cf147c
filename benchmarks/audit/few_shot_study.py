"""The study of docs/prompt-reference.md. Usage: few_shot_study.py SST2_FILE [MODEL ...]

The file has no header, and on each line a sentence, a tab, and 0 (negative) or 1 (positive).
Prints one JSON object for each model and number of examples.
"""

import csv
import json
import sys
import time

import pandas as pd

import iclaudit

MODELS = [f"HuggingFaceTB/SmolLM2-{size}-Instruct" for size in ("135M", "360M")]
EXAMPLES, QUERIES, MOST_FLIPS = (4, 8, 16), 16, 2
FEWEST_WORDS, MOST_WORDS = 3, 6


def draw(path):
    """Queries and examples, in pairs of one class each. A shorter prompt begins a longer one."""
    table = pd.read_csv(path, sep="\t", names=["review", "sentiment"], quoting=csv.QUOTE_NONE)
    table = table[table.review.str.split().str.len().between(FEWEST_WORDS, MOST_WORDS)]
    table = table.drop_duplicates("review").sample(frac=1, random_state=0)
    table = table.iloc[table.groupby("sentiment").cumcount().argsort(kind="stable")]
    table = table.assign(sentiment=table.sentiment.map({0: "negative", 1: "positive"}))
    return table[:QUERIES], table[QUERIES:]


def main(path, *models):
    queries, examples = draw(path)
    for model in models or MODELS:
        for count in EXAMPLES:
            start = time.process_time()
            result = iclaudit.audit_table(
                examples[:count],
                "sentiment",
                model=f"hf:{model}",
                queries=queries,
                max_rows=MOST_FLIPS,
            )
            figures = {
                "model": model,
                "examples": count,
                **result.findings["sanity"].values,
                "bounds": [[query.at_least, query.at_most] for query in result.queries],
                "cpu_seconds": round(time.process_time() - start),
            }
            print(json.dumps(figures), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
