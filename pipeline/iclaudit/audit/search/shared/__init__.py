"""The searches and proofs for a single edit that changes the predictions of many queries."""
