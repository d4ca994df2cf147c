"""The stages of a run.

A stage is a module with `plan(config, earlier_jobs)`, which returns its jobs without importing
TensorFlow, and the functions that those jobs name, which import it when they run.
"""

from iclaudit.stages import attack, export, report, shift, text, train, transfer

STAGES = {
    "train": train.plan,
    "attack": attack.plan,
    "transfer": transfer.plan,
    "shift": shift.plan,
    "text": text.plan,
    "export": export.plan,
    "report": report.plan,
}
