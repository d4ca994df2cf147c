"""The poisoning searches and proofs that work on any model, and routines for building others."""
