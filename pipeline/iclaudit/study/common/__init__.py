"""Utilities that all parts of a study share: graph compilation, randomness and statistics."""
