"""Copies of a model that vote: `Vote`, its proof and its search."""
