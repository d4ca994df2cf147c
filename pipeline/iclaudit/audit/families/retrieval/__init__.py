"""Example stores, from which the nearest rows are retrieved for each query."""
