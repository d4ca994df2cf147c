"""The stages of a run: training, attacks, transfer, shifts, text, export and the report.

`plans` lists each stage's jobs without loading TensorFlow, `jobs` defines their settings, and one
module for each stage does their work. `pipeline` plans and executes a whole run.
"""

STAGES = ("train", "attack", "transfer", "shift", "text", "export", "report")
SUMMARY_FILE = "summary.txt"  # In the report job's output.
EXPORT_FOLDER = "saved_model"  # In an export job's output.
