"""The audit of neural in-context learners, with a poisoning search that follows their gradients."""
