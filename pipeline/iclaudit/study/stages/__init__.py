"""The stages of a run.

A stage is a module with `plan(config, earlier_jobs)`, which returns its jobs without importing
TensorFlow, and the functions that those jobs name, which import it when they run.
"""

STAGES = ("train", "attack", "transfer", "shift", "text", "export", "report")
