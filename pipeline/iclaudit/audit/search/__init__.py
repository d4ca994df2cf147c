"""The searches and proofs that work on any model, and the routines that the families' own share."""
