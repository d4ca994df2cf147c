"""Models that retrieve each query's nearest rows from an example store, with attacks and proofs."""
