"""Language models as in-context learners, whose training rows are a few-shot prompt's examples.

An `hf:` model (`local`) runs in this process, and predicts the class with the highest
log-probability. An `openai:` model (`remote`) runs on a server, and predicts the class that its
reply names.
"""
