"""Language models, whose context is the examples of a few-shot prompt."""
