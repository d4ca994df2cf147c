"""The stages of an audit: read the inputs, plan, run proofs and searches, and build the result."""
