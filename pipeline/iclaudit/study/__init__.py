"""Studies of in-context learners: training, hijacking attacks, hardening and distribution shift.

A study measures a learner over many sampled prompts, where an audit examines one given data set.
"""
