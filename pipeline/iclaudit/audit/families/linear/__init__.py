"""The audit of ridge regression and least squares: the model, its proofs and its attacks.

- `model` fits them, with a bound on the rounding error.
- `labels` finds exactly how many poisoned labels change a prediction.
- `class_flips` does so where one of three or more classes must be made to win.
- `rows` proves lower bounds for dropped, added and rewritten rows.
- `free_row` solves the case of one row whose features have no limits.
- `feature_ascent` attacks by choosing the features of several rows.
"""
