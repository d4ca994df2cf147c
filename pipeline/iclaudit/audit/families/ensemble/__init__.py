"""The partition ensemble behind `iclaudit.Vote`, with its certificate and an attack on it.

A hash splits the rows into disjoint parts, and one copy of the model, a member, is fitted to each
part. The ensemble predicts the class with most votes, or the median of the members' numbers. This
is deep partition aggregation (Levine and Feizi, arXiv 2006.14768), extended to regression.

`partition`, `member` and `estimator` are the ensemble as it is deployed. `model` and `part_model`
present it to an audit. `proof` certifies it against data poisoning and `search` attacks it, with
the help of `counting`, `part_costs` and `part_threat`.
"""
