"""Hijacking attacks: data poisoning of an in-context learner's prompt.

An attack edits a few of a prompt's labelled rows so that the learner's prediction for the query
lands on a target. The setting is that of Anwar et al., "Understanding In-Context Learning of Linear
Models in Transformers Through an Adversarial Lens". Shapes are written with B prompts, n rows and d
features.

`api.hijack` is the entry point. `goals` turns its input into a `problem.Problem`, `suite` runs the
named attack on an `engine.Engine`, and `verification` rescores the edit. An attack gives a lower
bound on the hijack rate, and `certificates` gives an upper one.
"""
