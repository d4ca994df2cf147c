"""Searches that ask a fitted estimator which rows matter, before they pay for a refit."""
