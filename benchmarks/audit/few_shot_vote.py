"""Audits an ensemble of few-shot prompts that vote, for the table in docs/defences.md.

Usage: python benchmarks/audit/few_shot_vote.py SST2_FILE
"""

import sys

import iclaudit
from few_shot_study import MODELS, draw
from iclaudit.audit.output import terminal

EXAMPLES, PARTS = 24, 7


def main(path):
    queries, examples = draw(path)
    result = iclaudit.audit_table(
        examples[:EXAMPLES],
        "sentiment",
        model=f"hf:{MODELS[0]}",
        queries=queries,
        vote=PARTS,
        budget=8,
    )
    print(terminal.as_text(result, None))


if __name__ == "__main__":
    main(*sys.argv[1:])
