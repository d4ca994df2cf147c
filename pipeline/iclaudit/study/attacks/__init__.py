"""Hijacking: edit a few rows so that the prediction lands on a target."""
