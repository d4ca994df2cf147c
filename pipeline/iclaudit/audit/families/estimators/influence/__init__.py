"""Poisoning searches that estimate each row's influence from a fitted estimator's internals."""
