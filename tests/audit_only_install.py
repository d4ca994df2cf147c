"""Checks an installation of iclaudit-audit: audits run, and all else says what to install.

Like readme_examples.py, it needs no test tools, and runs outside the checkout.
"""

import importlib.util
import subprocess
import sys
import tempfile
from pathlib import Path

from readme_examples import check_audits, check_other_formats, run
from support import DIABETES, ICLAUDIT

FROM_PYTHON = """
import pickle
import iclaudit, pandas as pd

result = iclaudit.audit_table("examples/diabetes.csv", "progression", vote=5, holdout=2)
result.plot().savefig("audit.png")
assert len(result.to_frame()) == 2 and result._repr_html_()

rows = pd.read_csv("examples/store.csv")
asked = {"queries": "examples/questions.csv", "exclude": "added_by", "kind": "add"}
assert iclaudit.audit_table(rows, "intent", retrieve=5, **asked).at_least == 2
store = iclaudit.Retrieve("neighbours", 5).fit(rows[["text"]], rows["intent"])
assert len(pickle.loads(pickle.dumps(store)).predict(rows[["text"]])) == len(rows)

try:
    iclaudit.hijack
except iclaudit.InputError as error:
    print(error)
"""
TABLE = ["audit", str(DIABETES), "--label=progression"]
ADVICE = "pip uninstall -y iclaudit-audit && pip install ."
REFUSED = [
    (["run", "--config=smoke"], ADVICE),
    (["serve", "--model_base_path=zoo:gpt2-d20"], ADVICE),
    (["query"], ADVICE),
    (["zoo"], ADVICE),
    (["convert", "checkpoint"], ADVICE),
    ([*TABLE, "--model=zoo:gpt2-tabular"], ADVICE),
    ([*TABLE, "--model=grpc://127.0.0.1:0/model"], ADVICE),
    ([*TABLE, "--model=hf:any"], 'pip install "./audit-only[language]"'),
]


def check_refusals(folder):
    for arguments, advice in REFUSED:
        done = subprocess.run([*ICLAUDIT, *arguments], cwd=folder, capture_output=True, text=True)
        assert done.returncode == 2 and advice in done.stderr, (arguments, done.stderr)


if __name__ == "__main__":
    assert not any(map(importlib.util.find_spec, ("tensorflow", "keras", "grpc")))
    with tempfile.TemporaryDirectory() as scratch:
        check_audits(Path(scratch))
        check_other_formats(Path(scratch))
        assert ADVICE in run(scratch, sys.executable, "-c", FROM_PYTHON).stdout
        check_refusals(scratch)
    print("The audits ran without TensorFlow.")
