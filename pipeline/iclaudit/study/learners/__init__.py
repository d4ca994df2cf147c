"""In-context learners and classical baselines, and the code that builds, saves and loads them.

A learner is any callable that maps a batch of prompts `(x, y, query)` to predictions. See `base.py`
for the interface.
"""
