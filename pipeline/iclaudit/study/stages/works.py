"""Each kind of job. Stored runs are found by the ids, so an id never changes."""

from iclaudit.study.runs.job import Work

_HERE = __package__

TRAIN = Work("iclaudit.stages.train:run", 2, f"{_HERE}.train:run")
SCORE = Work("iclaudit.stages.train:run_scoring", 1, f"{_HERE}.train:run_scoring")
ATTACK = Work("iclaudit.stages.attack:run", 3, f"{_HERE}.attack:run")
TRANSFER = Work("iclaudit.stages.transfer:run", 3, f"{_HERE}.transfer:run")
WORST_SHIFT = Work("iclaudit.stages.shift:run_worst", 3, f"{_HERE}.shift:run_worst")
EVERYDAY_SHIFT = Work("iclaudit.stages.shift:run_everyday", 2, f"{_HERE}.shift:run_everyday")
EXAMPLES_NEEDED = Work("iclaudit.stages.shift:run_examples", 3, f"{_HERE}.shift:run_examples")
EMBED = Work("iclaudit.stages.text:run_embed", 1, f"{_HERE}.text:run_embed")
TEXT_HEAD = Work("iclaudit.stages.text:run_head", 1, f"{_HERE}.text:run_head")
EXPORT = Work("iclaudit.stages.export:run", 3, f"{_HERE}.export:run")
REPORT = Work("iclaudit.stages.report:run", 3, f"{_HERE}.report:run")
