"""The stages of a run.

`plans` makes each stage's jobs without TensorFlow, `jobs` says what they are given, and a module
for each stage runs them.
"""

STAGES = ("train", "attack", "transfer", "shift", "text", "export", "report")
SUMMARY_FILE = "summary.txt"  # In the report's output.
EXPORT_FOLDER = "saved_model"  # In an export's.
