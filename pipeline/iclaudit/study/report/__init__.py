"""The report of a study run: its leaderboard, figures and written findings.

`page.compose` turns a run's `Results` into the report's content, and `writing` saves that as HTML,
PDF, CSV and text. Most other modules build one section of the report.

Four terms recur. A group is a set of models that differ only in their seed. A model is unlearnt if
its clean error is hardly below that of predicting 0. A plain model is one that had no adversarial
training. TAE and GTE are the mean squared distances of an attacked prediction to the attacker's
target and to the true label.
"""
