"""Neural in-context learners, whose gradients steer the search."""
